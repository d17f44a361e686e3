"""One training step of two models, judged: whether they agree, and if not, why."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bridge.core.errors import table
from bridge.migration.training.clocks import Clocks
from bridge.migration.training.cycles import cycle_of
from bridge.migration.training.step_errors import StepErrors, changes, update_sizes
from bridge.migration.training.step_faults import Fault, FaultFinder, FaultKind
from bridge.migration.training.step_sizes import size
from bridge.migration.training.trainee import Arrays, changed
from bridge.migration.training.twin_runs import TwinRuns, TwinStep
from bridge.rules.application import applied

_SCHEDULE_ROUNDING = 0.01  # of what one update changes in a rate. Optax's warm-up subtracts from its peak in float32
_COUNT_ROUNDING = 4 * float(np.finfo(np.float32).eps)


class StepFailure(NamedTuple):
    """`first` has the source's and the target's names of the tensor that differs."""

    error: float
    first: tuple[str, str]
    text: str
    kind: FaultKind


class StepJudge:
    """Judges steps from any state of the source, and keeps count of those that agreed."""

    def __init__(self, runs: TwinRuns) -> None:
        self.runs = runs
        self.ours = runs.source.parts
        self.largest_error = 0.0
        self.has_trained = False
        self.cycle = cycle_of(runs.source)
        self.clocks = Clocks(runs, self.cycle)
        self.largest_update = 0.0  # among those that agreed
        self.compared: set[str] = set()

    def probed(self, state: Arrays, when: str) -> StepFailure | None:
        for before, step in self.up_to_an_update(state):
            if not_finite(step):
                break
            if failure := self.judged(before, step, when):
                return failure
        return None

    def up_to_an_update(self, state: Arrays) -> Iterator[tuple[Arrays, TwinStep]]:
        """One step. If that only accumulates, also the one that ends its cycle. Each comes with its state before."""
        step = self.runs.step(state)
        yield state, step
        if changed(state, step.source_after, self.ours.weights):
            return
        state = step.source_after
        for _ in range(self.cycle.length - 1):
            after = self.runs.source.stepped(state)
            if changed(state, after, self.ours.weights):
                yield state, self.runs.step(state)
                return
            state = after

    def judged(self, state: Arrays, step: TwinStep, when: str) -> StepFailure | None:
        errors = StepErrors(step, step, self.runs.target.parts)
        if errors.differing(step.before):
            nudged = self.runs.step(self._nudged(state))
            errors = StepErrors(step, nudged, self.runs.target.parts, self._rate_rounding(state, step))
        weights = [name for name in errors.parts.weights if name in step.before]
        self.compared.update(step.before)
        self.has_trained |= any(changes(step, name)[0].any() for name in weights)
        if fault := FaultFinder(self.runs, state, errors).fault():
            return self._failure(fault, step, when)
        self.largest_error = max([self.largest_error, *map(errors.error, weights)])
        self.largest_update = max(self.largest_update, self.update_size(step))
        return None

    def _rate_rounding(self, state: Arrays, step: TwinStep) -> dict[str, float]:
        """How far a schedule's rounding may move each tensor: a small part of what being one update later does."""
        if not self.clocks.paces:
            return {}
        done = self.clocks.updates_done(state)
        later = self.runs.moved(self.runs.source.stepped(self.clocks.set_before(state, done + 2)))
        share = _SCHEDULE_ROUNDING + _COUNT_ROUNDING * done
        return {name: share * size(later[name] - ours) for name, ours in step.ours.items() if ours.dtype.kind == "f"}

    def _failure(self, fault: Fault, step: TwinStep, when: str) -> StepFailure:
        made = applied(self.runs.source.state, self.runs.rules).by_name.get(fault.tensor)
        origin = (made.origin or made.name).partition(" (")[0] if made else fault.tensor
        ours, theirs = changes(step, fault.tensor)
        error = size(ours - theirs) / (max(size(ours), size(theirs)) or 1)
        rows = [(f"{origin} = {fault.tensor}", fault.cause)]
        text = f"training differs {when}, and the fault is in {fault.part}:{table(rows)}"
        return StepFailure(error, (origin, fault.tensor), text, fault.kind)

    def _nudged(self, values: Arrays) -> Arrays:
        random = np.random.default_rng(0)
        nudged = dict(values)
        for name in self.ours.weights:
            towards = random.choice([-np.inf, np.inf], values[name].shape).astype(values[name].dtype)
            nudged[name] = np.where(values[name] == 0, values[name], np.nextafter(values[name], towards))
        return nudged

    def update_size(self, step: TwinStep) -> float:
        weights = [name for name in self.runs.target.parts.weights if name in step.before]
        return max(update_sizes(step, weights))


def not_finite(step: TwinStep) -> str:
    """Where the old model itself has no answer, there is nothing to compare with."""
    return next((name for name, array in step.ours.items() if not np.isfinite(array).all()), "")
