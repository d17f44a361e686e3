"""The comparison of a few training steps of two models."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bridge.core.errors import MismatchError, RuleError, counted, table
from bridge.migration.trace.traces import Traced
from bridge.migration.training.cycles import cycle_of
from bridge.migration.training.step_errors import StepErrors, changes
from bridge.migration.training.step_faults import Fault, FaultFinder, side_names
from bridge.migration.training.step_sizes import size
from bridge.migration.training.trainee import Arrays, Trainee, changed
from bridge.migration.training.twin_runs import TwinRuns, TwinStep
from bridge.rules.application import applied
from bridge.rules.language import Rules

_STEPS = 3
_LARGER = 4  # kernels of this size make gradients that reach a clip, and a weight decay that shows
_LARGER_BIAS = 0.25
COVERED = f"training: {_STEPS} steps on the given batch, then one with larger weights"


class TrainingOutcome(NamedTuple):
    """What a comparison found. `first` has the source's and the target's names of the tensor that differs."""

    ok: bool
    error: float
    first: tuple[str, str] | None
    text: str


def compared(source: Traced, target: Traced, rules: Rules) -> TrainingOutcome:
    """Each step starts from the source's state on both sides, so that rounding does not add up."""
    try:
        return _Comparison(TwinRuns(Trainee(source), Trainee(target), rules)).outcome()
    except (MismatchError, RuleError) as error:
        return _not_compared(str(error))


class _Comparison:
    """One run of the steps."""

    def __init__(self, runs: TwinRuns) -> None:
        self.runs = runs
        self.ours = runs.source.parts
        self.largest_error = 0.0
        self.has_trained = False
        self.cycle_length = 0  # until a step leaves the weights as they are
        self.compared: set[str] = set()

    def outcome(self) -> TrainingOutcome:
        state = self.runs.source.start
        for number in range(1, _STEPS + 1):
            for before, step in self._up_to_an_update(state):
                if broken := _not_finite(step):
                    return _not_compared(f"{broken} is not finite")
                if failure := self._judged(before, step, f"at step {number}"):
                    return failure
                state = step.source_after
        if not self.has_trained:
            return _not_compared(f"no weight changes in {' or '.join(side_names(self.runs))}")
        for before, step in self._up_to_an_update(self._with_larger_weights(state)):
            if _not_finite(step):
                break
            if failure := self._judged(before, step, f"with kernels {_LARGER} times as large"):
                return failure
        summary = f"{counted(_STEPS, 'training step')} agree; {counted(len(self.compared), 'tensor')} compared"
        return TrainingOutcome(True, self.largest_error, None, summary)

    def _up_to_an_update(self, state: Arrays) -> Iterator[tuple[Arrays, TwinStep]]:
        """One step. If that only accumulates, also the one that ends its cycle. Each comes with its state before."""
        step = self.runs.step(state)
        yield state, step
        if changed(state, step.source_after, self.ours.weights):
            return
        self.cycle_length = self.cycle_length or cycle_of(self.runs.source).length
        state = step.source_after
        for _ in range(self.cycle_length - 1):
            after = self.runs.source.stepped(state)
            if changed(state, after, self.ours.weights):
                yield state, self.runs.step(state)
                return
            state = after

    def _judged(self, state: Arrays, step: TwinStep, when: str) -> TrainingOutcome | None:
        errors = StepErrors(step, self.runs.step(self._nudged(state)), self.runs.target.parts)
        weights = [name for name in errors.parts.weights if name in step.before]
        self.compared.update(step.before)
        self.has_trained |= any(changes(step, name)[0].any() for name in weights)
        self.largest_error = max([self.largest_error, *map(errors.error, weights)])
        fault = FaultFinder(self.runs, state, errors).fault()
        return None if fault is None else self._failure(fault, step, when)

    def _failure(self, fault: Fault, step: TwinStep, when: str) -> TrainingOutcome:
        made = applied(self.runs.source.state, self.runs.rules).by_name.get(fault.tensor)
        origin = (made.origin or made.name).partition(" (")[0] if made else fault.tensor
        ours, theirs = changes(step, fault.tensor)
        error = size(ours - theirs) / (max(size(ours), size(theirs)) or 1)
        rows = [(f"{origin} = {fault.tensor}", fault.cause)]
        text = f"training differs {when}, and the fault is in {fault.part}:{table(rows)}"
        return TrainingOutcome(False, error, (origin, fault.tensor), text)

    def _nudged(self, values: Arrays) -> Arrays:
        random = np.random.default_rng(0)
        nudged = dict(values)
        for name in self.ours.weights:
            towards = random.choice([-np.inf, np.inf], values[name].shape).astype(values[name].dtype)
            nudged[name] = np.where(values[name] == 0, values[name], np.nextafter(values[name], towards))
        return nudged

    def _with_larger_weights(self, values: Arrays) -> Arrays:
        """Biases may be far smaller than they will become."""
        larger = dict(values)
        for name in self.ours.weights:
            weight = values[name]
            larger[name] = weight * _LARGER if weight.ndim > 1 else np.asarray(weight + np.sign(weight) * _LARGER_BIAS)
        return larger


def _not_finite(step: TwinStep) -> str:
    """Where the old model itself has no answer, there is nothing to compare with."""
    return next((name for name, array in step.ours.items() if not np.isfinite(array).all()), "")


def _not_compared(why: str) -> TrainingOutcome:
    return TrainingOutcome(False, np.inf, None, f"training could not be compared: {why}")
