"""The comparison of a few training steps of two models."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bridge.core.errors import MismatchError, RuleError, counted, table
from bridge.migration.sides import leaf
from bridge.migration.trace.traces import Traced
from bridge.migration.training.clocks import Clocks
from bridge.migration.training.cycles import cycle_of
from bridge.migration.training.step_errors import StepErrors, changes
from bridge.migration.training.step_faults import Fault, FaultFinder, FaultKind, side_names
from bridge.migration.training.step_sizes import size
from bridge.migration.training.trainee import Arrays, Trainee, changed, joined
from bridge.migration.training.twin_runs import TwinRuns, TwinStep
from bridge.rules.application import applied
from bridge.rules.language import Rules

_STEPS = 3
_LARGER = 4  # kernels of this size make gradients that reach a clip, and a weight decay that shows
_LARGER_BIAS = 0.25
_CREEPING = 0.01  # of the largest update
_SCHEDULE_ROUNDING = 0.01  # of what one update changes in a rate. Optax's warm-up subtracts from its peak in float32
_COUNT_ROUNDING = 4 * float(np.finfo(np.float32).eps)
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
    kind: FaultKind = FaultKind.OTHER
    notes: Sequence[str] = ()  # on differences that a run from the present step need not meet
    alike_from: Mapping[str, int] = {}  # the source's counts between those
    alike_until: Mapping[str, int] = {}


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
        self.clocks = Clocks(runs, self.cycle)
        self.largest_update = 0.0  # among those that agreed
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
        return self._at_other_times(state, TrainingOutcome(True, self.largest_error, None, summary))

    def _at_other_times(self, state: Arrays, outcome: TrainingOutcome) -> TrainingOutcome:
        start = self._with_larger_weights(state, 1)
        done = self.clocks.updates_done(state)
        updates = self.clocks.updates_to_try({*self.runs.source.step.numbers(), *self.runs.target.step.numbers()})
        last, failure = self._agreement(start, done, [update for update in updates if update > done])
        if failure is not None:
            text = f"{failure.text}\nThey agree up to update {last:,}."
            if last < max(_SURELY_REACHED, 3 * done) or not self._may_lie_past_the_run(start, last + 1, failure):
                has_rate = any(leaf(name) == "learning_rate" for name in self.ours.numbers)
                return failure._replace(text=f"{text} {_CALLBACK}" if has_rate else text)
            until = self.clocks.counts_after(state, last)
            outcome = outcome._replace(notes=[f"if the run gets that far, {text}"], alike_until=until)
        # A port may well leave out a warm-up that is over.
        first, failure = self._agreement(start, done, [update for update in updates[::-1] if update < done - _STEPS])
        if failure is not None:
            note = f"earlier in the run, {failure.text}\nThey agree from update {first:,}."
            since = self.clocks.counts_after(state, first - 1)
            outcome = outcome._replace(notes=[*outcome.notes, note], alike_from=since)
        return outcome._replace(reached=last if last > done else 0)

    def _agreement(self, state: Arrays, agreed: int, updates: Sequence[int]) -> tuple[int, TrainingOutcome | None]:
        """The farthest update that agrees, going from one that does through these, and the failure beyond it."""
        for update in updates:
            if failure := self._failure_at(state, update):
                between = range(agreed, update, 1 if update > agreed else -1)
                beyond = bisect_left(between, True, lo=1, key=lambda at: self._failure_at(state, at) is not None)
                return between[beyond - 1], failure
            agreed = update
        return agreed, None

    def _failure_at(self, state: Arrays, update: int) -> TrainingOutcome | None:
        return self._probed(self.clocks.set_before(state, update), f"at update {update:,}")

    def _may_lie_past_the_run(self, state: Arrays, update: int, failure: TrainingOutcome) -> bool:
        """Right ports part where Keras caps a rate, or where a schedule has run out and a formula creeps on."""
        if failure.kind is not FaultKind.ONE_RESTS:
            return failure.kind is FaultKind.CAPPED_RATE
        steps = self._up_to_an_update(self.clocks.set_before(state, update))
        return max(self._update_size(step) for _, step in steps) < _CREEPING * self.largest_update

    def _update_size(self, step: TwinStep) -> float:
        weights = [name for name in self.runs.target.parts.weights if name in step.before]
        return max(size(joined(after, weights) - joined(step.before, weights)) for after in (step.ours, step.theirs))

    def _probed(self, state: Arrays, when: str) -> TrainingOutcome | None:
        for before, step in self._up_to_an_update(state):
            if _not_finite(step):
                break
            if failure := self._judged(before, step, when):
                return failure
        return None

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
            nudged = self.runs.step(self._nudged(state))
            errors = StepErrors(step, nudged, self.runs.target.parts, self._rate_rounding(state, step))
        weights = [name for name in errors.parts.weights if name in step.before]
        self.compared.update(step.before)
        self.has_trained |= any(changes(step, name)[0].any() for name in weights)
        if fault := FaultFinder(self.runs, state, errors).fault():
            return self._failure(fault, step, when)
        self.largest_error = max([self.largest_error, *map(errors.error, weights)])
        self.largest_update = max(self.largest_update, self._update_size(step))
        return None

    def _rate_rounding(self, state: Arrays, step: TwinStep) -> dict[str, float]:
        """How far a schedule's rounding may move each tensor: a small part of what being one update later does."""
        if not self.clocks.paces:
            return {}
        done = self.clocks.updates_done(state)
        later = self.runs.moved(self.runs.source.stepped(self.clocks.set_before(state, done + 2)))
        share = _SCHEDULE_ROUNDING + _COUNT_ROUNDING * done
        return {name: share * size(later[name] - ours) for name, ours in step.ours.items() if ours.dtype.kind == "f"}

    def _failure(self, fault: Fault, step: TwinStep, when: str) -> TrainingOutcome:
        made = applied(self.runs.source.state, self.runs.rules).by_name.get(fault.tensor)
        origin = (made.origin or made.name).partition(" (")[0] if made else fault.tensor
        ours, theirs = changes(step, fault.tensor)
        error = size(ours - theirs) / (max(size(ours), size(theirs)) or 1)
        rows = [(f"{origin} = {fault.tensor}", fault.cause)]
        text = f"training differs {when}, and the fault is in {fault.part}:{table(rows)}"
        return TrainingOutcome(False, error, (origin, fault.tensor), text, kind=fault.kind)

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
