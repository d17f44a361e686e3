"""What the same gradients make of two optimizers, when each starts afresh."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from bridge.migration.short_patterns import covering
from bridge.migration.training.cycles import Cycle, products
from bridge.migration.training.step_sizes import multiple_of, size
from bridge.migration.training.trainee import Arrays, Trainee, joined, with_zeros
from bridge.migration.training.twin_runs import TwinRuns
from bridge.rules.language import Rules, on_trial

_UPDATES = 3
_LATER = 100_000  # updates, by which a schedule has another rate
SAME_DECAY = 2e-5
_MISFIT = 0.05
_NO_EFFECT = 1e-3  # of a tensor's change


class FreshRun:
    """One side's run. `values` is its state at the end, and `accumulated` its state after one batch."""

    def __init__(self, side: Trainee, cycle: Cycle) -> None:
        self.side = side
        self.cycle = cycle
        parts = side.parts
        changing = cycle.changing
        self.slots = [*parts.slots, *parts.other_slots, *_unknown_slots(side, changing)]
        self.products = products(side, cycle)
        fresh = with_zeros(side.start, [*self.slots, *parts.counters])
        self.values = _at_update(fresh, cycle, 1)  # at 0, Keras's moving average takes the weights as they are
        self.values |= {name: np.full_like(side.start[name], 0.5) for name in self.products}
        self.accumulated: Arrays = {}
        self.first_update: Arrays = {}

    @cached_property
    def rates(self) -> list[str]:
        """The settings that the first update is in proportion to, whatever they are called."""
        side = self.side
        fresh = _at_update(with_zeros(side.shaken(side.start), self.slots), self.cycle, 1)

        def update(doubled: Collection[str]) -> np.ndarray:
            before = fresh | {name: np.asarray(fresh[name] * 2) for name in doubled}
            after = side.stepped(before, self.cycle.length)
            return np.asarray(joined(after, side.parts.weights) - joined(before, side.parts.weights))

        usual = update([])
        floats = [name for name in side.parts.numbers if fresh[name].dtype.kind == "f"]
        settings = [name for name in floats if name not in self.cycle.changing]
        return [name for name in settings if abs(multiple_of(usual, update([name]), _MISFIT) - 2) < _MISFIT]

    def later_and_faster(self) -> FreshRun:
        """A run that has not begun, far into any schedule and at twice any rate that its state holds."""
        run = FreshRun(self.side, self.cycle)
        run.values = _at_update(run.values, self.cycle, _LATER)
        for name in self.rates:
            run.values[name] = np.asarray(run.values[name] * 2, run.values[name].dtype)
        return run

    def update(self) -> None:
        after_one = self.side.stepped(self.values)
        self.values = self.side.stepped(after_one, self.cycle.length - 1)
        self.accumulated = self.accumulated or {name: after_one[name] for name in self.cycle.accumulators}
        self.first_update = self.first_update or {name: self.values[name] for name in self.slots}

    @cached_property
    def _after_another_update(self) -> Arrays:
        return self.side.stepped(self.values, self.cycle.length)

    def affected_by(self, names: Collection[str]) -> set[str]:
        """The tensors that come out of the next update otherwise, if some slots go into it otherwise."""
        usual = self._after_another_update
        other = self.side.stepped(self._shifted(names), self.cycle.length)
        affected = set()
        for name in (*self.slots, *self.side.parts.weights):
            if not size(other[name] - usual[name]) <= _NO_EFFECT * size(usual[name] - self.values[name]):
                affected.add(name)
        return affected

    def decays(self, names: Collection[str]) -> dict[str, float]:
        """How much of each of some slots an update keeps. That tells apart two which have been equal so far."""
        shifted = self._shifted(names)
        after = self.side.stepped(shifted, self.cycle.length)
        decays = {}
        for name in names:
            kept = np.sum(after[name] - self._after_another_update[name], dtype=np.float64)
            decays[name] = float(kept / (np.sum(shifted[name] - self.values[name], dtype=np.float64) or 1))
        return decays

    def idle(self, names: Collection[str]) -> set[str]:
        """The slots whose values no update reads: placeholders, and what is worked out anew from other slots."""
        if not names:
            return set()
        affected = self.affected_by(names)
        placeholders = {name for name in names if self.values[name].size <= 1 and name not in self.cycle.changing}
        idle = placeholders | (set(names) - affected)
        if idle and len(idle) < len(names):
            affected = self.affected_by(idle)
        return idle if affected <= placeholders else set()

    def _shifted(self, names: Iterable[str]) -> Arrays:
        shifted = dict(self.values)
        for name in names:
            slot = self.values[name]
            ramp = np.linspace(1, 2, slot.size).reshape(slot.shape)
            shifted[name] = np.asarray(slot + ramp * (1 + size(slot)), slot.dtype)
        return shifted


def weights_only(drafted: Rules, source: FreshRun, but_for: Collection[str] = ()) -> Rules:
    """The draft, with the optimizer's state left behind."""
    left = {*source.slots, *source.side.parts.numbers}.difference(but_for)
    source_only = [*drafted.source_only, *covering(left, source.side.state.by_name)]
    return on_trial(replace(drafted, slots=(), source_means={}, target_means={}, source_only=source_only))


def train_both(drafted: Rules, source: FreshRun, target: FreshRun, seed: int = 0) -> None:
    """Only the weights cross before each update, so each side's slots are its own work."""
    runs = TwinRuns(source.side, target.side, weights_only(drafted, source))
    updates = max(_UPDATES, source.cycle.updates + 1, target.cycle.updates + 1)
    for update in range(updates):
        source.values = source.side.shaken(source.values, seed * updates + update)
        target.values = target.values | runs.moved(source.values)
        source.update()
        target.update()


def _unknown_slots(side: Trainee, changing: Collection[str]) -> list[str]:
    """Those that change, the rest of their trees, and trees of placeholders. A teacher's weights are none."""
    found = {name for name in side.parts.unknown if name in changing}
    if not found:
        return []
    for slots in side.parts.trees(side.parts.unknown).values():
        if not found.isdisjoint(slots.values()) or all(side.start[name].size <= 1 for name in slots.values()):
            found.update(slots.values())
    return [name for name in side.parts.unknown if name in found]


def _at_update(values: Arrays, cycle: Cycle, updates: int) -> Arrays:
    """With each count as it is after so many updates."""
    counts = {"batches": updates * cycle.length, "updates": updates, "pending": 0}
    return values | {name: np.full_like(values[name], counts[unit]) for name, unit in cycle.units.items()}
