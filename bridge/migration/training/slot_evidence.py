"""Which slot is which, by what the same gradients make of both optimizers from a fresh start."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from bridge.core.errors import MismatchError, RuleError
from bridge.migration.short_patterns import condensed, covering
from bridge.migration.trace.traces import Traced
from bridge.migration.training.state_parts import StateParts
from bridge.migration.training.step_errors import multiple_of
from bridge.migration.training.twin_runs import Arrays, Trainee, TwinRuns
from bridge.rules.application import applied, destinations
from bridge.rules.language import Rules, SlotRule, as_rule, on_trial
from bridge.rules.name_index import ancestors
from bridge.rules.patterns import literal
from bridge.rules.rule_record import RuleRecord
from bridge.rules.slot_trees import SlotTree
from bridge.rules.steps import Reshape, Scale

Trees = dict[SlotTree, dict[str, str]]  # each tree's slots, by their weights
_STEPS = 3
_MISFIT = 1e-3  # slots that are alike agree to about 1e-6
_PROBE = "moved slots"  # where the source's slots go, to be seen in the target's layouts


def with_slots(given: Rules, drafted: Rules, source: Traced, target: Traced) -> Rules:
    """The `given` rules with those of the slots, if each slot that the target uses has one partner."""
    try:
        return _SlotPairer(drafted, Trainee(source), Trainee(target)).added_to(given) or given
    except (MismatchError, RuleError):  # the weights' rules cannot be followed by slots of an unknown kind
        return given


class _SlotPairer:
    """`drafted` has the weights' rules."""

    def __init__(self, drafted: Rules, source: Trainee, target: Trainee) -> None:
        self.source = source
        self.target = target
        self.parts = StateParts(source.state), StateParts(target.state)
        self.ours = _trees(self.parts[0])
        self.theirs = _trees(self.parts[1])
        self.untied = sorted(set(self.parts[0].other_slots) - _slots_in(self.ours))  # Keras only numbers these
        self.rules = on_trial(replace(drafted, slots=()))
        self.source_values, self.target_values = self._trained_afresh()

    def added_to(self, given: Rules) -> Rules | None:
        moves = self._whole_trees()
        ours = {tree: slots for tree, slots in self.ours.items() if all(tree.prefix != m.source for m in moves)}
        theirs = {tree: slots for tree, slots in self.theirs.items() if all(tree.prefix != m.target for m in moves)}
        partners = self._single_slots(ours, theirs)
        if partners is None or not (moves or partners):
            return None
        records = [self._rule(name, other, factor) for other, (name, factor) in partners.items()]
        left = _slots_in(ours).union(self.untied) - {name for name, _ in partners.values()}
        kept = _slots_in(theirs) - partners.keys()
        factors = {abs(factor) for _, factor in partners.values()} | {abs(move.scale) for move in moves}
        guess = "slots are multiplied by factors that hold only while no setting changes, such as the learning rate"
        return replace(
            given,
            rules=[*given.rules, *map(as_rule, condensed(records, self.source.start, self.target.start))],
            slots=[*given.slots, *moves],
            source_only=[*given.source_only, *covering(left, self.source.state.by_name)],
            target_only=[*given.target_only, *covering(kept, self.target.state.by_name)],
            assumed=[*given.assumed, guess] if factors != {1} else given.assumed,
            accepted=given.accepted and factors == {1},
        )

    def _trained_afresh(self) -> tuple[Arrays, Arrays]:
        """Only the weights cross before each step, so each side's slots are its own work."""
        runs = TwinRuns(self.source, self.target, self._leaving(_slots_in(self.ours)))
        ours = _with_zeros(self.source.start, [*_slots_in(self.ours), *self.untied, *self.parts[0].counters])
        theirs = _with_zeros(self.target.start, [*_slots_in(self.theirs), *self.parts[1].counters])
        for _ in range(_STEPS):
            step = runs.step(ours, theirs)
            ours, theirs = step.source_after, step.target_after
        return ours, theirs

    def _leaving(self, names: Iterable[str]) -> Rules:
        return replace(
            self.rules, source_only=[*self.rules.source_only, *covering(set(names), self.source.state.by_name)]
        )

    def _whole_trees(self) -> list[SlotRule]:
        """Those whose slots have their weights' shapes, and so follow their weights' rules."""
        moves = []
        for tree in _like_their_weights(self.ours, self.source.start):
            others = _slots_in(self.ours) - set(self.ours[tree].values())
            probing = replace(self._leaving(others), slots=[SlotRule(tree.prefix, _PROBE, tree.root)])
            moved = applied(self.source.holding(self.source_values), probing).by_name
            for other in _like_their_weights(self.theirs, self.target.start):
                weights = [weight for weight in self.theirs[other] if f"{_PROBE}/{weight}" in moved]
                ours = _joined(moved[f"{_PROBE}/{weight}"].read() for weight in weights)
                theirs = _joined(self.target_values[self.theirs[other][weight]] for weight in weights)
                if factor := _factor(ours, theirs):
                    moves.append(SlotRule(tree.prefix, other.prefix, tree.root, other.root, factor))
        sources = [move.source for move in moves]
        targets = [move.target for move in moves]
        return [move for move in moves if sources.count(move.source) == targets.count(move.target) == 1]

    def _single_slots(self, ours: Trees, theirs: Trees) -> dict[str, tuple[str, float]] | None:
        """For each of the target's, such as Adafactor's rows and columns: the source's, and the factor."""
        sent = destinations(self.source.state, self._leaving(_slots_in(self.ours)))
        candidates: dict[str, list[str]] = defaultdict(list)
        for slots in ours.values():
            for weight, name in slots.items():
                for other in sent.get(weight, [weight]):
                    candidates[other].append(name)
        partners = {}
        for slots in theirs.values():
            for weight, name in slots.items():
                if not self.target_values[name].any() and self.target_values[name].size == 1:
                    continue  # it only holds a place
                if (partner := self._partner(name, candidates[weight])) is None:
                    return None
                partners[name] = partner
        is_one_to_one = len({name for name, _ in partners.values()}) == len(partners)
        return partners if is_one_to_one else None

    def _partner(self, name: str, candidates: Iterable[str]) -> tuple[str, float] | None:
        wanted = self.target_values[name].ravel()
        alike = [other for other in candidates if self.source_values[other].size == wanted.size]
        fitting = []
        for other in (*alike, *self.untied):
            values = self.source_values[other].ravel()
            if values.size == wanted.size and (factor := _factor(values, wanted)):
                fitting.append((other, factor))
        if len(fitting) == 1:
            return fitting[0]
        # A gradient that is zero but for rounding shows nothing. The training check judges this choice.
        used = [other for other in alike if self.source_values[other].any()] or alike
        return (used[0], 1.0) if len(used) == 1 else None

    def _rule(self, name: str, other: str, factor: float) -> RuleRecord:
        """With a step of its own, however idle, a slot does not take its weight's."""
        reshape = Reshape({"from": self.source.start[name].shape, "to": self.target.start[other].shape})
        return RuleRecord((literal(name),), (literal(other),), (reshape,) if factor == 1 else (reshape, Scale(factor)))


def _trees(parts: StateParts) -> Trees:
    """The known ones, and any other whose names end as the weights' do."""
    trees: Trees = defaultdict(dict)
    for name, slot in parts.slots.items():
        trees[slot.tree][slot.variable] = name
    shared = set.intersection(*(set(ancestors(weight)[:-1]) for weight in parts.weights)) if parts.weights else set()
    root = min(shared, key=len, default="")
    weights = set(parts.weights)
    for name in parts.other_slots:
        for prefix in ancestors(name)[:-1]:
            tree = SlotTree(prefix, root)
            if (weight := tree.weight_of(name)) in weights and weight is not None:
                trees[tree][weight] = name
                break
    return trees


def _slots_in(trees: Trees) -> set[str]:
    return {name for slots in trees.values() for name in slots.values()}


def _like_their_weights(trees: Trees, values: Arrays) -> list[SlotTree]:
    def fits(slots: Mapping[str, str]) -> bool:
        return all(weight in values and values[weight].shape == values[name].shape for weight, name in slots.items())

    return [tree for tree, slots in trees.items() if fits(slots)]


def _with_zeros(values: Arrays, names: Iterable[str]) -> Arrays:
    return values | {name: np.zeros_like(values[name]) for name in names}


def _joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(array.ravel() for array in arrays)])


def _factor(ours: np.ndarray, theirs: np.ndarray) -> float:
    """To the digits that the evidence gives, or zero where one is no multiple of the other."""
    factor = multiple_of(ours.astype(np.float64), theirs, _MISFIT)
    return float(np.sign(factor)) if abs(abs(factor) - 1) < _MISFIT else float(f"{factor:.5g}")
