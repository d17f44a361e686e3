"""The counts that tell a run's time, and the updates that are worth jumping to."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from bridge.migration.training.cycles import Cycle, products
from bridge.migration.training.state_evidence import loss_scale_of
from bridge.migration.training.trainee import Arrays
from bridge.migration.training.twin_runs import TwinRuns

_USUAL_UPDATES = (10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000)
_LAST_UPDATE = 2**24  # float32 counts no further
_MOST_AIMED = 12


class Clocks:
    """The source's counts. There are none if anything else tells the time too, as a power of a beta does."""

    def __init__(self, runs: TwinRuns, cycle: Cycle) -> None:
        source = runs.source
        scale = set(loss_scale_of(source) or ())
        units = {name: unit for name, unit in cycle.units.items() if unit != "pending" and name not in scale}
        may_wrap = any(unit == "batches" and name not in source.parts.counters for name, unit in units.items())
        has_powers = bool(set(products(source, cycle)) - scale - set(source.parts.rates))
        if may_wrap or has_powers or runs.has_rate_of_one_step:
            units = {}
        self.paces = {name: cycle.length if unit == "batches" else 1 for name, unit in units.items()}

    def updates_done(self, state: Arrays) -> int:
        return min((int(state[name]) // pace for name, pace in self.paces.items()), default=0)

    def counts_after(self, state: Arrays, update: int) -> dict[str, int]:
        skipped = update - self.updates_done(state)
        return {name: int(state[name]) + skipped * pace for name, pace in self.paces.items()}

    def set_before(self, state: Arrays, update: int) -> Arrays:
        counts = self.counts_after(state, update - 1)
        return state | {name: np.asarray(count, state[name].dtype) for name, count in counts.items()}

    def updates_to_try(self, numbers: Iterable[float]) -> list[int]:
        """Any whole number in a step may be a boundary or a period.

        The update just after one is left out: Keras's schedules change there, and Optax's one sooner.
        """
        if not self.paces:
            return []
        whole = {int(number) for number in numbers if _USUAL_UPDATES[0] < number < _LAST_UPDATE and number % 1 == 0}
        aimed = sorted(whole)[-_MOST_AIMED:]
        return sorted({*_USUAL_UPDATES, *aimed, *(number + 2 for number in aimed)} - {number + 1 for number in aimed})
