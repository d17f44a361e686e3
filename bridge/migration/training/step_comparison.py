"""The comparison of a few training steps of two models."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bridge.core.errors import MismatchError, RuleError, counted, table
from bridge.migration.sides import leaf
from bridge.migration.trace.traces import Traced
from bridge.migration.training.cycles import cycle_of, products
from bridge.migration.training.state_evidence import loss_scale_of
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
# Updates to jump to. What a run does now and then falls on such numbers, and a piecewise rate changes just after.
_LATER = (30, 100, 300, 1_000, 3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000)
_SURELY_REACHED = 300
COVERED = f"training: {_STEPS} steps on the given batch, then one with larger weights"
_CALLBACK = "A callback that sets the rate between steps is not seen. If one makes up for this, accept the rules"


class TrainingOutcome(NamedTuple):
    """What a comparison found. `first` has the source's and the target's names of the tensor that differs."""

    ok: bool
    error: float
    first: tuple[str, str] | None
    text: str
    reached: int = 0  # the last of the later updates that agreed
    may_lie_past_the_run: bool = False
    far_off: str = ""  # such a difference, long after the present step
    last_counts: Mapping[str, int] = {}  # the source's, when they last agreed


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
        self.cycle = cycle_of(runs.source)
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
        if failure := self._probed(self._with_larger_weights(state, _LARGER), f"with kernels {_LARGER} times as large"):
            return failure
        summary = f"{counted(_STEPS, 'training step')} agree; {counted(len(self.compared), 'tensor')} compared"
        return self._later(state, TrainingOutcome(True, self.largest_error, None, summary))

    def _later(self, state: Arrays, so_far: TrainingOutcome) -> TrainingOutcome:
        clocks = self._clocks()
        done = min((int(state[name]) // pace for name, pace in clocks.items()), default=_LATER[-1])
        start = self._with_larger_weights(state, 1)

        def counts_after(update: int) -> dict[str, int]:
            return {name: int(state[name]) + (update - done) * pace for name, pace in clocks.items()}

        def failure_at(update: int) -> TrainingOutcome | None:
            counts = {name: np.asarray(count, state[name].dtype) for name, count in counts_after(update - 1).items()}
            return self._probed(start | counts, f"at update {update:,}")

        for update in [update for update in _LATER if update > done]:
            if failure := failure_at(update):
                between = range(max(so_far.reached, done) + 1, update)
                last = between.start - 1 + bisect_left(between, True, key=lambda at: failure_at(at) is not None)
                text = f"{failure.text}\nThey agree up to update {last:,}."
                if failure.may_lie_past_the_run and update > max(_SURELY_REACHED, 3 * done):
                    far_off = f"if the run gets that far, {text}"
                    return so_far._replace(far_off=far_off, reached=last, last_counts=counts_after(last))
                has_rate = any(leaf(name) == "learning_rate" for name in self.ours.numbers)
                return failure._replace(text=f"{text} {_CALLBACK}" if has_rate else text)
            so_far = so_far._replace(reached=update)
        return so_far

    def _probed(self, state: Arrays, when: str) -> TrainingOutcome | None:
        for before, step in self._up_to_an_update(state):
            if _not_finite(step):
                break
            if failure := self._judged(before, step, when):
                return failure
        return None

    def _clocks(self) -> dict[str, int]:
        """The counts that tell the time, each with what an update adds to it. Empty if anything else tells it too."""
        source, cycle = self.runs.source, self.cycle
        scale = set(loss_scale_of(source) or ())
        units = {name: unit for name, unit in cycle.units.items() if unit != "pending" and name not in scale}
        may_wrap = any(unit == "batches" and name not in self.ours.counters for name, unit in units.items())
        has_powers = any(not name.endswith("learning_rate") for name in set(products(source, cycle)) - scale)
        if may_wrap or has_powers or self.runs.has_rate_of_one_step:
            return {}
        return {name: cycle.length if unit == "batches" else 1 for name, unit in units.items()}

    def _up_to_an_update(self, state: Arrays) -> Iterator[tuple[Arrays, TwinStep]]:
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

    def _judged(self, state: Arrays, step: TwinStep, when: str) -> TrainingOutcome | None:
        errors = StepErrors(step, step, self.runs.target.parts)
        if errors.differing(step.before):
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
        first = origin, fault.tensor
        return TrainingOutcome(False, error, first, text, may_lie_past_the_run=fault.may_lie_past_the_run)

    def _nudged(self, values: Arrays) -> Arrays:
        random = np.random.default_rng(0)
        nudged = dict(values)
        for name in self.ours.weights:
            towards = random.choice([-np.inf, np.inf], values[name].shape).astype(values[name].dtype)
            nudged[name] = np.where(values[name] == 0, values[name], np.nextafter(values[name], towards))
        return nudged

    def _with_larger_weights(self, values: Arrays, factor: int) -> Arrays:
        """Biases may be far smaller than they will become."""
        larger = dict(values)
        for name in self.ours.weights:
            weight = values[name]
            larger[name] = weight * factor if weight.ndim > 1 else np.asarray(weight + np.sign(weight) * _LARGER_BIAS)
        return larger


def _not_finite(step: TwinStep) -> str:
    """Where the old model itself has no answer, there is nothing to compare with."""
    return next((name for name, array in step.ours.items() if not np.isfinite(array).all()), "")


def _not_compared(why: str) -> TrainingOutcome:
    return TrainingOutcome(False, np.inf, None, f"training could not be compared: {why}")
