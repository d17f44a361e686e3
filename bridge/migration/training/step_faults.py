"""Where two steps part, and the cause where the numbers show one."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from bridge.core.optimizer_names import Follows
from bridge.migration.training.cycles import cycle_of
from bridge.migration.training.step_errors import DECAY_MISFIT, StepErrors, changes, update_sizes
from bridge.migration.training.step_sizes import multiple_of, size
from bridge.migration.training.trainee import Arrays, joined
from bridge.migration.training.twin_runs import TwinRuns, TwinStep

GRADIENTS, OPTIMIZER, STATISTICS = "the gradients", "the optimizer", "the statistics"
_SLOT_TITLES = {
    Follows.GRADIENT: "the first moment", Follows.SQUARED_GRADIENT: "the second moment",
    Follows.WEIGHT: "the moving average", Follows.UNKNOWN: "the slot",
}  # fmt: skip
_NOTHING = 1e-5  # of the other side's gradient
_CLEAR_ROOT = 1e-3  # of the largest. A gradient below it may be only rounding
_LARGEST_DECAY = 0.5
_CAP_MISFIT = 0.2  # of what the cap takes away. A weight decay is not capped
_GOOD_FIT = 0.1  # the share of a difference that a cause may leave unexplained


class FaultKind(Enum):
    """The faults that right ports have too, late in a run."""

    ONE_RESTS = auto()
    CAPPED_RATE = auto()
    OTHER = auto()


class Fault(NamedTuple):
    """The first of the target's tensors that differs, the part of training that is to blame, and why."""

    tensor: str
    part: str
    cause: str
    kind: FaultKind = FaultKind.OTHER


class FaultFinder:
    """The search for the fault in one step, which started from `start`."""

    def __init__(self, runs: TwinRuns, start: Arrays, errors: StepErrors) -> None:
        self.runs = runs
        self.start = start
        self.errors = errors
        self.step = errors.step
        self.parts = errors.parts
        self.sides = side_names(runs)
        self._shifted_step = cache(self._shifted)

    def fault(self) -> Fault | None:
        """Causes come before their effects: a gradient reaches its slots, and those its weight."""
        slots = self.errors.differing(self.parts.all_slots)
        slots.sort(key=lambda name: self._follows(name) is not Follows.GRADIENT)
        averages = [name for name in slots if self._follows(name) is Follows.WEIGHT]
        moments = [name for name in slots if name not in averages]
        weights = self.errors.differing(self.parts.weights)
        statistics = self.errors.differing(self.parts.statistics)
        return (
            self._of_cycle([*weights, *slots])
            or self._of_dropout()
            or self._of_frozen(weights)
            or self._of_resting(statistics)
            or self._of_decay(moments, OPTIMIZER)
            or self._of_moments(moments)
            or self._of_capped_rate(weights)
            or self._of_weights(weights)
            or self._of_counts()
            or self._of_averages(averages, OPTIMIZER)
            or self._of_averages(statistics, STATISTICS)
        )

    def _follows(self, name: str) -> Follows:
        return self.parts.slots[name].tree.follows if name in self.parts.slots else Follows.UNKNOWN

    def _in_each(self, ours: object, theirs: object) -> str:
        return f"{ours} in {self.sides[0]} and {theirs} in {self.sides[1]}"

    def _of_cycle(self, differing: Sequence[str]) -> Fault | None:
        """Where one side's weights stay as they are, it may be accumulating."""
        if not differing or not any(self._is_resting(side) for side in (0, 1)):
            return None
        ours = cycle_of(self.runs.source).length
        theirs = cycle_of(self.runs.target).length
        if ours == theirs:
            return None
        return Fault(differing[0], OPTIMIZER, f"the batches in one update are {self._in_each(ours, theirs)}")

    def _is_resting(self, side: int) -> bool:
        return not any(changes(self.step, name)[side].any() for name in self.parts.weights if name in self.step.before)

    def _of_dropout(self) -> Fault | None:
        """Dropout written by hand may show no rate, so one side's alone is a cause only for a difference."""
        ours = self.runs.source.draws
        theirs = self.runs.target.draws
        differing = self.errors.differing(self.parts.weights) or self.errors.differing(self.parts.slots)
        if ours.rates != theirs.rates and (differing or (ours.rates - theirs.rates and theirs.rates - ours.rates)):
            rates = [", ".join(f"{rate:g}" for rate in sorted(side.rates)) or "0" for side in (ours, theirs)]
            cause = f"dropout's rate is {self._in_each(*rates)}"
        elif ours.has_noise != theirs.has_noise:
            cause = f"normal noise is drawn in {self.sides[theirs.has_noise]} only"
        elif not ours.may_have_the_shapes_of(theirs):
            shapes = [", ".join(str(list(shape)) for shape in sorted(set(side.shapes))) for side in (ours, theirs)]
            cause = f"dropout's masks are {self._in_each(*shapes)}: it is in another place, or spatial on one side"
        else:
            return None
        return Fault((differing or self.parts.weights)[0], GRADIENTS, cause)

    def _still_in(self, name: str) -> str:
        """The side on which a tensor does not change, if there is one."""
        unchanged = [
            side for side, change in zip(self.sides, changes(self.step, name), strict=True) if not change.any()
        ]
        return unchanged[0] if unchanged else ""

    def _of_frozen(self, weights: Sequence[str]) -> Fault | None:
        frozen = [name for name in weights if self._still_in(name)]
        if not frozen:
            return None
        side = self._still_in(frozen[0])
        if self._is_resting(self.sides.index(side)):
            cause = f"no weight changes in {side}: its rate is 0, or it skips this step"
            return Fault(frozen[0], OPTIMIZER, cause, FaultKind.ONE_RESTS)
        return Fault(frozen[0], GRADIENTS, f"frozen in {side} only")

    def _of_resting(self, statistics: Sequence[str]) -> Fault | None:
        """A norm that is in inference mode on one side also has other gradients."""
        for name in statistics:
            if side := self._still_in(name):
                cause = f"it is not updated in {side}: its norm is frozen or in inference mode there, or it is not kept"
                return Fault(name, STATISTICS, cause)
        return None

    def _shifted(self, follows: Follows, accumulators: bool) -> TwinStep:
        """The same step with one kind of state shifted. What is left of the shift shows its decay."""
        parts = self.runs.source.parts
        names = [name for name in parts.following(follows) if parts.is_accumulator(name) == accumulators]
        if follows is Follows.UNKNOWN:
            names += [*parts.other_slots, *parts.unknown, *parts.statistics]
        values = dict(self.start)
        for name in names:
            if name in values and values[name].dtype.kind == "f":
                values[name] = np.asarray(values[name] + (1 + size(values[name])), values[name].dtype)
        return self.runs.step(values)

    def _decays(self, name: str) -> tuple[float, float]:
        shifted = self._shifted_step(self._follows(name), self.parts.is_accumulator(name))
        shift = np.sum(shifted.before[name] - self.step.before[name], dtype=np.float64) or np.nan
        ours = np.sum(shifted.ours[name] - self.step.ours[name], dtype=np.float64) / shift
        theirs = np.sum(shifted.theirs[name] - self.step.theirs[name], dtype=np.float64) / shift
        return float(ours), float(theirs)

    def _of_decay(self, names: Sequence[str], part: str) -> Fault | None:
        for name in names:
            ours, theirs = self._decays(name)
            if abs(ours - theirs) > 5e-6:
                title = "its moving average" if part == STATISTICS else _SLOT_TITLES[self._follows(name)]
                return Fault(name, part, f"{title} decays by {self._in_each(f'{ours:.5g}', f'{theirs:.5g}')}")
        return None

    def _of_moments(self, moments: Sequence[str]) -> Fault | None:
        """Their decays agree, so what is added to them differs."""
        if not moments:
            return None
        name = moments[0]
        follows = self._follows(name)
        if follows is not Follows.GRADIENT and self.parts.following(Follows.GRADIENT):
            cause = f"{_SLOT_TITLES[follows]} takes the same gradient in another way"
            return Fault(name, OPTIMIZER, f"{cause}, as AdaBelief does, and Keras 3 where a batch repeats a token")
        if follows is not Follows.GRADIENT:
            return Fault(name, GRADIENTS, "compare the losses, their regularizers and any clip")
        kept = self._decays(name)[0] * self.step.before[name].astype(np.float64)
        ours = self.step.ours[name] - kept
        theirs = self.step.theirs[name] - kept
        if size(theirs) < _NOTHING * size(ours) or size(ours) < _NOTHING * size(theirs):
            side = self.sides[size(theirs) < size(ours)]
            if self._is_resting(0) and self._is_resting(1):
                return Fault(name, OPTIMIZER, f"the rate is 0 here, and only {side} applies it before momentum")
            cause = f"they are zero in {side} only, as behind a stop_gradient"
        elif factor := _factor(ours, theirs - ours):
            cause = f"they are {1 + factor:.4g} times as large in {self.sides[1]}: a clip, or the scale of the loss"
            if not self.parts.following(Follows.SQUARED_GRADIENT):
                cause += ". Or the learning rate, if it is applied before momentum"
        elif _factor(self.step.before.get(self.parts.slots[name].variable, 0 * ours), theirs - ours):
            cause = "they differ by a multiple of the weight: an L2 regularizer, or a decay that is added to them"
        else:
            cause = "compare the losses, their regularizers, any clip, and whether both are in training mode"
        return Fault(name, GRADIENTS, cause)

    def _of_capped_rate(self, weights: Sequence[str]) -> Fault | None:
        """One side's updates are those of a rate of `1 / sqrt(step)`, and the other's of the rate that it stores."""
        if not weights:
            return None
        sizes = update_sizes(self.step, weights)
        states = [self.step.source_after, self.runs.target.start | self.step.theirs]
        side = int(sizes[1] < sizes[0])
        trainee = (self.runs.source, self.runs.target)[side]
        rates = [states[side][name] for name in trainee.parts.rates]
        counts = [states[side][name] for name in trainee.parts.counters]
        for rate, count in product(rates, counts):
            if rate * np.sqrt(count) <= 1:
                continue
            excess = rate * np.sqrt(count / cycle_of(trainee).length)  # Keras counts the batches that it accumulates
            if abs(excess * sizes[side] - sizes[1 - side]) < _CAP_MISFIT * (excess - 1) * sizes[side]:
                cause = f"{self.sides[side]} caps its rate at 1 / sqrt(step), as Keras's Adafactor does"
                return Fault(weights[0], OPTIMIZER, f"{cause}. Give the other the same cap", FaultKind.CAPPED_RATE)
        return None

    def _of_weights(self, weights: Sequence[str]) -> Fault | None:
        if not weights:
            return None
        has_slots = any(name in self.step.before for name in (*self.parts.slots, *self.parts.other_slots))
        part = OPTIMIZER if has_slots else f"{GRADIENTS} or {OPTIMIZER}"
        factors = []
        for name in weights:
            ours, theirs = changes(self.step, name)
            factors.append(_factor(ours, theirs - ours))
        ours, theirs = changes(self.step, weights[0])
        weight = self.step.before[weights[0]]
        decay = multiple_of(weight, theirs - ours, DECAY_MISFIT)
        are_most = 2 * len(weights) > sum(name in self.step.before for name in self.parts.weights)
        if self.parts.slots and not has_slots:
            cause = f"the rules fill no slot, so {next(iter(self.parts.slots))} and the others start afresh"
        elif side := self._larger_epsilon(weights):
            cause = f"updates shrink most where gradients are small in {side}: its epsilon is larger"
        elif are_most and all(factors) and np.ptp(factors) < _GOOD_FIT * abs(factors[0]):
            digits = 3 if abs(factors[0]) > 0.005 else 5
            cause = f"updates are {1 + factors[0]:.{digits}g} times as large in {self.sides[1]}: the learning rate"
            cause += ", or another factor of all updates" if has_slots else ", a clip, or the scale of the loss"
        elif 0 < abs(decay) < _LARGEST_DECAY and (not factors[0] or _factor(weight, theirs - ours)):
            side = self.sides[int(decay < 0)]
            cause = f"weight decay takes {abs(decay):.2g} more of it at each step in {side}"
            cause += "" if are_most else ". Compare its mask, and any constraint"
        elif factors[0]:
            cause = "this update has a scale of its own on one side: Lamb, LARS, a rate for each layer, or a constraint"
        else:
            cause = "the updates differ: compare the optimizers' kinds, rates, Nesterov momentum and weight decay"
        return Fault(weights[0], part, cause)

    def _larger_epsilon(self, weights: Sequence[str]) -> str:
        """The side whose updates are the other's times `root / (root + epsilon)`, for the root of the second moment."""
        squares = {weight: name for name, weight in self.parts.following(Follows.SQUARED_GRADIENT).items()}
        names = [name for name in weights if squares.get(name) in self.step.before]
        root = np.sqrt(np.abs(joined(self.step.ours, [squares[name] for name in names])))
        start = joined(self.step.before, names)
        updates = [joined(after, names) - start for after in (self.step.ours, self.step.theirs)]
        if not root.any() or root.shape != start.shape:
            return ""
        is_clear = root > _CLEAR_ROOT * root.max()
        for side in (0, 1):
            smaller, larger = updates[side][is_clear], updates[1 - side][is_clear]
            if not _factor(smaller, larger - smaller) and _factor(smaller / root[is_clear], larger - smaller) > 0:
                return self.sides[side]
        return ""

    def _of_counts(self) -> Fault | None:
        for name in self.errors.differing(self.parts.numbers):
            return Fault(name, OPTIMIZER, f"it becomes {self._in_each(self.step.ours[name], self.step.theirs[name])}")
        return None

    def _of_averages(self, names: Sequence[str], part: str) -> Fault | None:
        if not names:
            return None
        if side := self._still_in(names[0]):
            return Fault(names[0], part, f"it is not updated in {side}")
        cause = "it averages other values" + (", as where one variance is unbiased" if part == STATISTICS else "")
        return self._of_decay(names, part) or Fault(names[0], part, cause)


def side_names(runs: TwinRuns) -> tuple[str, str]:
    if runs.source.framework == runs.target.framework:
        return "the old model", "the new model"
    return runs.source.framework, runs.target.framework


def _factor(basis: np.ndarray, difference: np.ndarray) -> float:
    return multiple_of(basis, difference, _GOOD_FIT)
