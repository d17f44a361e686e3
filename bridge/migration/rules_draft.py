"""The draft of the rules from one checkpoint to another: weights first, then optimizer state, then what is left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.migration import given_rules, loss_scale, opaque_calls, stock_restore
from bridge.migration.answers import Answer
from bridge.migration.by_name import (
    answered_layers,
    layout_doubts,
    named_layers,
    partitioned_tables,
    settings_notes,
    unpaired_weights,
)
from bridge.migration.by_name.answered_layers import TracedAnswers
from bridge.migration.by_name.layer_pairs import LayerPairs
from bridge.migration.by_name.layers import Settings
from bridge.migration.by_name.recipes import Recipes
from bridge.migration.correspondence import Correspondence, TensorNames, as_lines, merged
from bridge.migration.optimizer import averages, optimizers
from bridge.migration.short_patterns import condensed, covering
from bridge.migration.sides import Side
from bridge.rules.language import Rules, SlotRule, as_rule
from bridge.rules.model_table import ModelTable
from bridge.rules.patterns import literal
from bridge.rules.slot_trees import SlotTree

_MOST_NOTED, _MOST_ASSUMED = 6, 20  # layers that one line names


@dataclass(frozen=True)
class Evidence:
    """What a draft goes by before names and shapes, surest first."""

    given: Rules = field(default_factory=Rules)
    answers: Sequence[Answer] = ()
    traced: Correspondence = field(default_factory=Correspondence)
    traced_answers: TracedAnswers = field(default_factory=TracedAnswers)
    export: opaque_calls.Export | None = None


class RulesDraft:
    """Everything that has been found about two checkpoints, and the rules that follow from it."""

    def __init__(
        self,
        source: CheckpointRecord,
        target: CheckpointRecord,
        settings: Sequence[Settings],
        evidence: Evidence,
        optimizer: bool = True,
        ema: bool = False,
    ) -> None:
        self.given = evidence.given
        covered = given_rules.correspondence(self.given, source, target)
        self.ours = _source_side(source, settings[0], evidence, covered)
        self.theirs = _target_side(target, settings[1], evidence, covered)
        self.found = self._weights(evidence, covered, trains_on=optimizer and self.theirs.has_optimizer)
        averages.draft(self.ours, self.theirs, self.given.slots, optimizer, ema, self.found)
        optimizers.draft(self.ours, self.theirs, self.given.slots, optimizer, self.found)
        self.found.source_only.update(t.name for t in self.ours.incidental if t.name not in target.by_name)
        self.found.target_only.update(t.name for t in self.theirs.incidental if t.name not in source.by_name)

    def rules(self, check: Any = None, tested: TensorNames | None = None) -> Rules:
        """A check that passed turns the guesses about the tensors that it `tested` into notes."""
        proved = []
        unproved = []
        for guess in self.found.guesses:
            if (
                check is not None
                and check.ok
                and tested is not None
                and guess.is_proved_by(tested, bool(check.training))
            ):
                proved.append(guess)
            else:
                unproved.append(guess)
        notes = [*self.given.notes, *as_lines([*self.found.notes, *proved], _MOST_NOTED)]
        assumed = list(dict.fromkeys([*self.given.assumed, *as_lines(unproved, _MOST_ASSUMED)]))
        has_new_doubts = set(assumed) != set(self.given.assumed) or (check is not None and not check.ok)
        return replace(
            self._without_remarks,
            notes=list(dict.fromkeys(notes)),
            assumed=assumed,
            check=self.given.failed_check if check is None else check,
            accepted=self.given.accepted and not has_new_doubts,
        )

    def _weights(self, evidence: Evidence, covered: Correspondence, trains_on: bool) -> Correspondence:
        recipes = Recipes(self.ours.belief, self.theirs.belief)

        def after(earlier: Correspondence) -> LayerPairs:
            return LayerPairs(self.ours, self.theirs, recipes, earlier)

        answered = answered_layers.correspondence(evidence.answers, after(covered), evidence.traced_answers)
        known = merged(covered, answered, evidence.traced)
        known = merged(known, opaque_calls.correspondence(evidence.export, self.ours, self.theirs, known))
        known = merged(known, partitioned_tables.correspondence(after(known)))
        named = named_layers.correspondence(after(known))
        paired = merged(known, named)
        doubts = layout_doubts.correspondence(named, evidence.traced, after(paired))
        unpaired = unpaired_weights.correspondence(after(paired), bool(evidence.traced.groups), trains_on)
        settings = settings_notes.correspondence(paired.layers, self.ours, self.theirs)
        return merged(doubts, settings, paired, unpaired)

    @cached_property
    def _without_remarks(self) -> Rules:
        sources = self.ours.checkpoint.by_name
        targets = self.theirs.checkpoint.by_name
        drafted = [group.rule for group in self.found.groups if group.rule is not None]
        changing = [rule for rule in drafted if rule.steps or rule.sources != rule.targets]
        rules = [*self.given.rules, *map(as_rule, condensed(changing, sources, targets))]
        return Rules(
            rules,
            slots=[*self.given.slots, *self._needed_moves(has_rules=bool(rules))],
            source_only=[*self.given.source_only, *covering(self.found.source_only, sources), *self._in_files_only()],
            target_only=[*self.given.target_only, *covering(self.found.target_only, targets)],
            source_means=self.given.source_means,
            target_means=self.given.target_means,
            mesh=self.given.mesh,
            source_tree=stock_restore.outline(self.ours, self.theirs),
            target_tree=stock_restore.outline(self.theirs, self.ours),
            undecided=self.found.undecided,
            source_model=ModelTable.of(self.ours.checkpoint, {name for name, to in self.found.sent.items() if to}),
            target_model=ModelTable.of(self.theirs.checkpoint, set().union(*self.found.sent.values())),
            paired=self._paired(),
        )

    def _in_files_only(self) -> list[str]:
        """Patterns of what the source's files hold besides the state of a live model."""
        patterns = stock_restore.bookkeeping(self.ours, self.theirs)
        for place in loss_scale.copies_in_files(self.ours.checkpoint):
            if place not in loss_scale.copies_in_files(self.theirs.checkpoint):
                patterns.append(f"{literal(place)}/{{number}}")
        return patterns

    def _needed_moves(self, has_rules: bool) -> list[SlotRule]:
        """A tree that stays needs no move, unless its names and shapes may not show that it follows the weights."""
        unclear = set()
        if has_rules:
            unclear = {tree.prefix for tree in (self.ours.trees if self.given.source_only else self.ours.averages)}
        return [
            move for move in self.found.moves if move != move.inverse() or move.scale != 1 or move.source in unclear
        ]

    def _paired(self) -> tuple[int, int]:
        """How many of the source's layers go somewhere, and how many the user has not left out."""
        paired = wanted = 0
        for layer in self.ours.layers:
            if any(self.ours.covered.get(name, True) for name in layer.tensor_names):
                wanted += 1
                paired += any(self.found.sent.get(name) for name in layer.tensor_names)
        return paired, wanted


def _source_side(source: CheckpointRecord, settings: Settings, evidence: Evidence, covered: Correspondence) -> Side:
    declared = [SlotTree(move.source, move.source_root) for move in evidence.given.slots]
    traced = {*evidence.traced.sent, *evidence.traced.source_asked}
    return Side(source, settings, declared, traced, covered.sent, [answer.source for answer in evidence.answers])


def _target_side(target: CheckpointRecord, settings: Settings, evidence: Evidence, covered: Correspondence) -> Side:
    declared = [SlotTree(move.target, move.target_root) for move in evidence.given.slots if not move.as_weights]
    traced = {*evidence.traced.filled, *evidence.traced.target_asked}
    return Side(target, settings, declared, traced, covered.filled, [answer.target for answer in evidence.answers])
