"""The rules for training state that no table explains, from what each side's own step does to it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bridge.core import log
from bridge.core.errors import MismatchError, RuleError, some
from bridge.migration import given_rules
from bridge.migration.loss_scale import LossScale
from bridge.migration.optimizer.counters import LOOP_COUNTERS
from bridge.migration.short_patterns import covering
from bridge.migration.sides import leaf
from bridge.migration.training.cycles import cycle_of
from bridge.migration.training.fresh_runs import FreshRun, train_both
from bridge.migration.training.slot_evidence import SlotPairing
from bridge.migration.training.trainee import Trainee
from bridge.rules.application import applied
from bridge.rules.language import Rule, Rules, on_trial
from bridge.rules.patterns import literal
from bridge.rules.slot_trees import SlotTree

Drafter = Callable[[Rules], Rules]  # the whole draft that follows from some given rules
_NO_PARTNER = "from the same gradients, no slot of the other side becomes a multiple of this, so the optimizers differ"
_NO_COUNT = "no count of the source's goes as this does, so it keeps the target's own value"
_MARK = 1008  # a count that the end of no cycle follows, since 1009 is prime


def loss_scale_of(side: Trainee) -> LossScale | None:
    """The number that falls when a gradient is not finite, and the count that then starts again."""
    parts = side.parts
    floats = [name for name in parts.numbers if side.start[name].dtype.kind == "f"]
    counts = [name for name in parts.numbers if name not in floats and name not in parts.counters]
    if not floats or not any(name in side.start for name in counts):
        return None
    before = side.start | {name: np.full_like(side.start[name], np.nan) for name in parts.weights}
    after = side.stepped(before | {name: np.full_like(before[name], _MARK) for name in counts})
    scales = [name for name in floats if 0 < after[name] < before[name] and leaf(name) != "learning_rate"]
    restarted = [name for name in counts if after[name] == 0]
    return LossScale(scales[0], restarted[0]) if len(scales) == len(restarted) == 1 else None


def with_training_state(given: Rules, draft: Drafter, source: Trainee, target: Trainee) -> Rules:
    """The `given` rules, with those of what the steps show: accumulation, counts and slots."""
    drafted = draft(given)
    covered = given_rules.correspondence(given, source.state, target.state)
    is_unclear = _has_unknown_state(source, covered.sent) or _has_unknown_state(target, covered.filled)
    try:
        filled = applied(source.state, on_trial(drafted))
        lacks_a_count = any(name not in filled and name not in covered.filled for name in target.parts.counters)
    except RuleError:  # its questions may leave two tensors with one name
        lacks_a_count = False
    if not (is_unclear or lacks_a_count or drafted.undecided):
        return given
    try:
        drafter = _StateDrafter(given, drafted, source, target)
        found = drafter.rules(draft, lacks_a_count)
        filled = applied(source.state, on_trial(draft(found)))
    except (MismatchError, RuleError) as error:  # such as a weight's rule that slots of an unknown kind cannot follow
        log.debug(f"training steps give no rules: {error}")
        return given
    if unfilled := [name for name in drafter.theirs.unknown_counts if name not in filled]:
        return replace(found, assumed=[*found.assumed, f"{some(unfilled)}: {_NO_COUNT}"], accepted=False)
    return found


def with_measured_momentum(given: Rules, draft: Drafter, source: Trainee, target: Trainee) -> Rules | None:
    """Optax's `trace` has whatever scale the rest of its chain gives it, which a table can only guess."""
    drafted = draft(given)
    if not any("trace" in (leaf(move.source), leaf(move.target)) for move in drafted.slots):
        return None
    with suppress(MismatchError, RuleError):
        drafter = _StateDrafter(given, drafted, source, target)
        pairing = drafter.pairing(drafter.ours.slots, drafter.theirs.slots)
        if pairing.is_complete:
            return pairing.added_to(given)
    return None


def _has_unknown_state(side: Trainee, covered: Collection[str]) -> bool:
    parts = side.parts
    numbers = [name for name in parts.numbers if name not in parts.counters and "learning_rate" not in name]
    return any(name not in covered for name in (*parts.other_slots, *parts.unknown, *numbers))


class _OpenState:
    """What the given rules leave open of one side's state."""

    def __init__(self, side: Trainee, covered: Collection[str], moved: Collection[str]) -> None:
        self.run = FreshRun(side, cycle_of(side))
        self.cycle = self.run.cycle
        trees = [SlotTree(prefix, "") for prefix in moved]
        slots = [name for name in self.run.slots if not any(tree.weight_of(name) for tree in trees)]
        slots = [name for name in slots if name not in covered]
        accumulators = set(self.cycle.accumulators)
        self.accumulators = [name for name in slots if name in accumulators]
        self.slots = [name for name in slots if name not in accumulators]
        self.products = [name for name in self.run.products if name not in covered]
        self.units = {}
        for name, unit in self.cycle.units.items():
            if name not in covered:
                self.units[name] = "calls" if leaf(name) in LOOP_COUNTERS and unit == "batches" else unit
        self.has_unknown_slots = any(name not in side.parts.slots for name in self.slots)
        integers = [name for name in side.parts.numbers if side.start[name].dtype.kind in "iu" or name in self.units]
        counts = [name for name in integers if name in self.cycle.changing and name not in covered]
        self.unknown_counts = [name for name in counts if name not in side.parts.counters]

    def means(self) -> dict[str, str] | None:
        """As rules list them. None if the state does not count the gradients that they are the mean of."""
        if not self.cycle.are_means:
            return {}
        counts = [name for name, unit in self.cycle.units.items() if unit == "pending"]
        patterns = covering(set(self.cycle.accumulators), self.run.side.state.by_name)
        return dict.fromkeys(patterns, counts[0]) if counts else None

    def float_type_of_counts(self) -> str:
        kinds = {self.run.side.state.by_name[name].source.dtype for name in self.units}
        return min(kinds) if len(kinds) == 1 and "float" in min(kinds) else ""


class _StateDrafter:
    """`drafted` is what follows from the `given` rules without this evidence."""

    def __init__(self, given: Rules, drafted: Rules, source: Trainee, target: Trainee) -> None:
        self.given = given
        self.drafted = drafted
        covered = given_rules.correspondence(given, source.state, target.state)
        self.ours = _OpenState(source, covered.sent, [move.source for move in given.slots])
        self.theirs = _OpenState(target, covered.filled, [move.target for move in given.slots])

    def rules(self, draft: Drafter, lacks_a_count: bool) -> Rules:
        ours = self.ours
        theirs = self.theirs
        accumulates = ours.cycle.length > 1 or theirs.cycle.length > 1
        rules = self._with_accumulators() if accumulates else self.given
        if rules is None:
            return self.given
        if accumulates or lacks_a_count or ours.unknown_counts or theirs.unknown_counts:
            rules = self._with_counts(rules)
        has_unknown_slots = ours.has_unknown_slots or theirs.has_unknown_slots
        if ours.slots and theirs.slots and (has_unknown_slots or draft(rules).undecided):
            pairing = self.pairing(ours.slots, theirs.slots)
            if pairing.is_complete:
                return self._with_products(pairing.added_to(rules))
            if alone := [*pairing.singles.ours.left, *pairing.singles.theirs.left]:
                return replace(rules, notes=[*rules.notes, f"{some(alone)}: {_NO_PARTNER}"])
        return rules

    def pairing(self, ours: Collection[str], theirs: Collection[str]) -> SlotPairing:
        if not self.ours.run.first_update:
            train_both(self.drafted, self.ours.run, self.theirs.run)
        return SlotPairing(self.drafted, self.ours.run, self.theirs.run, ours, theirs)

    def _with_accumulators(self) -> Rules | None:
        """Cycles of different lengths pair too, so that the check can say what is wrong."""
        rules = self.given
        source_means = self.ours.means()
        target_means = self.theirs.means()
        if source_means is None or target_means is None or 1 in (self.ours.cycle.length, self.theirs.cycle.length):
            return None
        if self.ours.accumulators or self.theirs.accumulators:
            pairing = self.pairing(self.ours.accumulators, self.theirs.accumulators)
            if not pairing.is_complete:
                return None
            rules = pairing.added_to(rules)
        if bool(source_means) == bool(target_means) or rules.source_means or rules.target_means:
            return rules
        return replace(rules, source_means=source_means, target_means=target_means)

    def _with_counts(self, rules: Rules) -> Rules:
        ours = self.ours.units
        theirs = self.theirs.units
        if not ours or not theirs:
            return rules
        recount = {"from": list(ours.values()), "to": list(theirs.values()), "every": self.ours.cycle.length}
        steps: list[dict[str, Any]] = [{"recount": recount}]
        if dtype := self.ours.float_type_of_counts():
            steps.insert(0, {"cast": {"from": dtype, "to": "int64"}})
        if dtype := self.theirs.float_type_of_counts():
            steps.append({"cast": {"from": "int64", "to": dtype}})
        rule = Rule(list(map(literal, ours)), list(map(literal, theirs)), steps=steps)
        return replace(rules, rules=[*rules.rules, rule])

    def _with_products(self, rules: Rules) -> Rules:
        """They all started equal, so those that still are have been multiplied alike."""
        found = []
        others = {name: self.theirs.run.values[name] for name in self.theirs.products}
        for name in self.ours.products:
            equal = [other for other in others if np.isclose(self.ours.run.values[name], others[other], atol=0)]
            if len(equal) == 1:
                del others[equal[0]]
                found.append(Rule(literal(name), literal(equal[0])))
        return replace(rules, rules=[*rules.rules, *found])
