"""The rules that are about an optimizer, which have nothing to do once `optimizer=False` has left it out."""

from __future__ import annotations

from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.optimizer_names import is_optimizer_name
from bridge.rules.language import Rules, as_rule, records_of
from bridge.rules.name_index import NameIndex
from bridge.rules.patterns import literal
from bridge.rules.slot_trees import SlotTree


def set_aside(rules: Rules, checkpoint: CheckpointRecord) -> Rules:
    """The other rules, for a checkpoint without its optimizer. A target keeps what those set aside would have made."""
    names = NameIndex.of(checkpoint)
    source_only = list(rules.source_only)
    target_only = list(rules.target_only)

    def is_left_out(text: str) -> bool:
        drafted = rules.source_model.optimizer
        is_in_drafted = bool(drafted) and text.startswith(f"{literal(drafted)}/")
        return (is_in_drafted or is_optimizer_name(text)) and not names.matching(text)

    kept_rules = []
    for rule in records_of(rules):
        if any(map(is_left_out, rule.sources)):
            source_only += rule.sources
            target_only += rule.targets
        else:
            kept_rules.append(as_rule(rule))
    kept_moves = []
    for move in rules.slots:
        if not move.as_weights and is_left_out(_all_of(move.source)):
            target_only.append(_all_of(move.target))
        else:
            kept_moves.append(move)
    kept = replace(rules, rules=kept_rules, slots=kept_moves, source_only=source_only, target_only=target_only)
    return replace(kept, source_means={}, target_means={}, trains_alike={})


def _all_of(tree: str) -> str:
    return SlotTree(literal(tree), "").name_for("{rest*}")
