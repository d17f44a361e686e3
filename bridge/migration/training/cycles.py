"""What one side does from one update to the next: how many batches it takes, and what it counts and accumulates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bridge.core.optimizer_names import Follows
from bridge.migration.training.step_sizes import multiple_of
from bridge.migration.training.trainee import Arrays, Trainee, changed, joined, with_zeros

_MOST_BATCHES = 1000
_MOST_UPDATES = 12
_MISFIT = 1e-3


class Cycle(NamedTuple):
    """With no accumulation, its length is 1."""

    length: int
    accumulators: Sequence[str]
    are_means: bool  # and not sums
    units: dict[str, str]  # each count's, as the rule step `recount` has them
    changing: set[str]  # all that updates change
    updates: int  # until they have, since Lookahead's slow weights change only now and then


_MEASURED: WeakKeyDictionary[Trainee, Cycle] = WeakKeyDictionary()


def cycle_of(side: Trainee) -> Cycle:
    if side not in _MEASURED:
        _MEASURED[side] = _measured(side)
    return _MEASURED[side]


def _measured(side: Trainee) -> Cycle:
    """Every step has the same batch, so until the weights change it has the same gradient."""
    start = _at_a_beginning(side)
    first = side.stepped(start)
    averages = side.parts.following(Follows.WEIGHT)
    filled = [name for name in changed(start, first, side.parts.all_slots) if name not in averages]
    last = side.stepped(first)
    counts = [_numbers(side, state) for state in (start, first, last)]
    are_means = False
    while len(counts) <= _MOST_BATCHES and not changed(start, last, side.parts.weights):
        factor = multiple_of(joined(first, filled), joined(last, filled), _MISFIT)
        if not np.isclose(factor, [1, len(counts) - 1], _MISFIT).any():
            break
        are_means = factor < 1.5
        last = side.stepped(last)
        counts.append(_numbers(side, last))
    accumulates = bool(filled) and not joined(last, filled).any() and not changed(start, first, side.parts.weights)
    length = len(counts) - 1 if accumulates else 1
    changing = {*changed(start, first, start), *changed(start, last, start)}
    updates = 1
    rare = [name for name in (*side.parts.other_slots, *side.parts.unknown) if start[name].size > 1]
    while not changing.issuperset(rare) and len(counts) <= _MOST_UPDATES * length:
        last = side.stepped(last)
        counts.append(_numbers(side, last))
        if newly := set(changed(start, last, rare)) - changing:
            changing |= newly
            updates = len(counts) // length
    accumulators = _with_their_trees(side, filled) if accumulates else []
    return Cycle(length, accumulators, accumulates and are_means, _units(counts, length), changing, updates)


def products(side: Trainee, cycle: Cycle) -> list[str]:
    """The numbers that change and are no counts, such as a power of a beta."""
    floats = [name for name in side.parts.numbers if side.start[name].dtype.kind == "f" and name not in cycle.units]
    return [name for name in floats if name in cycle.changing]


def _at_a_beginning(side: Trainee) -> Arrays:
    """Of what has no known kind, only what a step changes is set to zero. The rest may be settings."""
    parts = side.parts
    start = side.shaken(side.start)
    moving = changed(start, side.stepped(start), [*parts.unknown, *parts.numbers])
    moving = [name for name in moving if start[name].shape or start[name].dtype.kind in "iu"]
    return with_zeros(start, [*parts.slots, *parts.other_slots, *parts.counters, *moving])


def _numbers(side: Trainee, state: Arrays) -> Arrays:
    return {name: state[name] for name in side.parts.numbers}


def _with_their_trees(side: Trainee, names: Sequence[str]) -> list[str]:
    """A weight may have no gradient on this batch."""
    found = dict.fromkeys(names)
    for slots in side.parts.trees(side.parts.all_slots).values():
        if not found.keys().isdisjoint(slots.values()):
            found |= dict.fromkeys(slots.values())
    return list(found)


def _units(counts: Sequence[Arrays], length: int) -> dict[str, str]:
    batches = np.arange(len(counts))
    series = {"batches": batches}
    if length > 1:
        series |= {"updates": batches // length, "pending": batches % length}
    units = {}
    for name, start in counts[0].items():
        for unit, expected in series.items():
            if np.array_equal([state[name] - start for state in counts], expected):
                units[name] = unit
    return units
