"""The correspondence that the user's own rules give."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord
from bridge.migration.correspondence import Correspondence
from bridge.migration.short_patterns import covering
from bridge.rules import slot_trees
from bridge.rules.application import destinations
from bridge.rules.language import Rules
from bridge.rules.name_index import AnyOf
from bridge.rules.selection import selected


def correspondence(given: Rules, source: CheckpointRecord, target: CheckpointRecord) -> Correspondence:
    found = Correspondence()
    origins: dict[tuple[str, ...], list[str]] = defaultdict(list)
    if given.rules or given.source_only:
        for name, others in destinations(source, given).items():
            origins[tuple(others)].append(name)
    for targets, sources in origins.items():
        found.settle(sources, targets)
    is_spared = AnyOf(given.target_only)
    found.settle((), [tensor.name for tensor in target.tensors if is_spared(tensor)])
    return found


def leaving_out(rules: Rules, source: CheckpointRecord, include: Sequence[str], exclude: Sequence[str]) -> Rules:
    """The rules, with what a selection leaves out, and the slots of that, as `source_only`."""
    if not include and not exclude:
        return rules
    kept = selected(source, include, exclude, optimizer=True).by_name
    left = source.by_name.keys() - kept.keys()
    for tensor, slot in slot_trees.find(source).items():
        if slot.variable not in kept:
            left.add(tensor.name)
    return replace(rules, source_only=[*rules.source_only, *covering(left, source.by_name)])
