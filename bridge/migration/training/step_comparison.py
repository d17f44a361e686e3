"""The comparison of a few training steps of two models."""

from __future__ import annotations

from collections.abc import Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from bridge.core.errors import MismatchError, RuleError, counted
from bridge.migration.trace.traces import Traced
from bridge.migration.training.other_times import OtherTimes
from bridge.migration.training.step_faults import side_names
from bridge.migration.training.step_judge import StepFailure, StepJudge, not_finite
from bridge.migration.training.trainee import Arrays, Trainee
from bridge.migration.training.twin_runs import TwinRuns
from bridge.rules.checked_spans import Spans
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
    reached: int = 0  # the last of the later updates that agreed
    notes: Sequence[str] = ()  # on differences that a run from the present step need not meet
    spans: Spans = MappingProxyType({})  # of the source's numbers, within which they agree


def compared(source: Traced, target: Traced, rules: Rules) -> TrainingOutcome:
    """Each step starts from the source's state on both sides, so that rounding does not add up."""
    try:
        return _outcome(StepJudge(TwinRuns(Trainee(source), Trainee(target), rules)))
    except (MismatchError, RuleError) as error:
        return _not_compared(str(error))


def _outcome(judge: StepJudge) -> TrainingOutcome:
    state = judge.runs.source.start
    for number in range(1, _STEPS + 1):
        for before, step in judge.up_to_an_update(state):
            if broken := not_finite(step):
                return _not_compared(f"{broken} is not finite")
            if failure := judge.judged(before, step, f"at step {number}"):
                return _failed(failure)
            state = step.source_after
    if not judge.has_trained:
        return _not_compared(f"no weight changes in {' or '.join(side_names(judge.runs))}")
    larger = _with_larger_weights(state, judge.ours.weights, _LARGER)
    times = OtherTimes(judge, _with_larger_weights(state, judge.ours.weights, 1))
    if failure := judge.probed(larger, f"with kernels {_LARGER} times as large") or times.later_failure():
        return _failed(failure)
    spans = times.spans()
    summary = f"{counted(_STEPS, 'training step')} agree; {counted(len(judge.compared), 'tensor')} compared"
    reached = times.reached if times.reached > times.done else 0
    return TrainingOutcome(True, judge.largest_error, None, summary, reached, times.notes, spans)


def _with_larger_weights(values: Arrays, weights: Sequence[str], factor: int) -> Arrays:
    """Biases may be far smaller than they will become."""
    larger = dict(values)
    for name in weights:
        weight = values[name]
        larger[name] = weight * factor if weight.ndim > 1 else np.asarray(weight + np.sign(weight) * _LARGER_BIAS)
    return larger


def _failed(failure: StepFailure) -> TrainingOutcome:
    return TrainingOutcome(False, failure.error, failure.first, failure.text)


def _not_compared(why: str) -> TrainingOutcome:
    return TrainingOutcome(False, np.inf, None, f"training could not be compared: {why}")
