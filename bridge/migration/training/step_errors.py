"""How far two steps differ, beyond what rounding and an optimizer's epsilon explain."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bridge.core.optimizer_names import Follows
from bridge.migration.training.state_parts import StateParts
from bridge.migration.training.step_sizes import multiple_of, size
from bridge.migration.training.trainee import joined
from bridge.migration.training.twin_runs import TwinStep

TOLERANCE = 2e-4  # of a tensor's change. Right optimizers agree to about 3e-5
_ROUNDING = float(np.finfo(np.float32).eps)
DECAY_MISFIT = 0.5  # a small decay lies under as much rounding
_FEWEST_FOR_A_DIRECTION = 16
_TIMES_THE_NOISE = 8
_NEGLIGIBLE = 1e-5  # of the largest gradient. Below it, one is zero but for rounding
_USUAL_EPSILON = 1.2e-7  # Keras adds its 1e-7 before bias correction, and Optax after


def changes(step: TwinStep, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Of one tensor, in the source and in the target."""
    before = step.before[name].astype(np.promote_types(step.before[name].dtype, np.float64))
    return step.ours[name] - before, step.theirs[name] - before


def update_sizes(step: TwinStep, names: Sequence[str]) -> list[float]:
    """Of some tensors together, in the source and in the target."""
    start = joined(step.before, names)
    return [size(joined(after, names) - start) for after in (step.ours, step.theirs)]


class StepErrors:
    """`nudged` is the same step from weights that differ by one unit of rounding, which shows what that can do.

    `allowed` is how far each tensor may be off for other reasons.
    """

    def __init__(self, step: TwinStep, nudged: TwinStep, parts: StateParts, allowed: Mapping[str, float] = {}) -> None:
        self.step = step
        self.nudged = nudged
        self.parts = parts
        self.allowed = allowed
        self._weights = set(parts.weights)
        self._squares: dict[str, str] = {}  # each weight's second moment
        self._averaged: dict[str, str] = {}  # the weight that a slot may be an average of
        for tree, slots in parts.trees([name for name in parts.all_slots if name in step.before]).items():
            is_unsigned = all((step.ours[name] >= 0).all() for name in slots.values())
            if tree.follows is Follows.SQUARED_GRADIENT:
                self._squares |= slots
            elif tree.follows is Follows.UNKNOWN and is_unsigned:
                self._squares = slots | self._squares
            elif tree.follows is not Follows.GRADIENT:
                self._averaged |= {name: weight for weight, name in slots.items()}
        self._largest_root = max((size(step.ours[name]) for name in self._squares.values()), default=0.0) ** 0.5
        self._largest_change: dict[object, float] = defaultdict(float)
        for name in (*parts.weights, *parts.slots, *parts.statistics):
            if name in step.before:
                kin = self._kin(name)
                self._largest_change[kin] = max(self._largest_change[kin], size(changes(step, name)[0]))

    def differing(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.step.before and not self.error(name) <= TOLERANCE]

    def error(self, name: str) -> float:
        """The unexplained difference between a tensor's two changes, over their size."""
        ours, theirs = changes(self.step, name)
        if self.step.before[name].dtype.kind not in "fc":
            return 0.0 if np.array_equal(ours, theirs) else np.inf
        again = changes(self.nudged, name)
        noise = size(again[0] - ours) + size(again[1] - theirs)
        difference = ours - theirs
        rounding = 2 * _ROUNDING * np.abs(self.step.ours[name])
        if decay := self._decay(name, difference):  # it may be less than rounding, which has no direction
            difference = decay * self.step.before[name]
            noise = max(0, noise - size(rounding))
            rounding = 0 * rounding
        excess = size(np.maximum(np.abs(difference) - rounding - self._slack(name, ours, theirs), 0))
        power = 2 if name in self._squares.values() else 1
        floor = _NEGLIGIBLE**power * self._largest_change[self._kin(name)]
        excess -= _TIMES_THE_NOISE * noise + floor + self.allowed.get(name, 0)
        return 0.0 if excess <= 0 else excess / max(size(ours), size(theirs))

    def _decay(self, name: str, difference: np.ndarray) -> float:
        """The multiple of a weight by which its two updates differ, if they do so."""
        if name not in self._weights or difference.size < _FEWEST_FOR_A_DIRECTION:
            return 0.0
        decay = multiple_of(self.step.before[name].astype(difference.dtype), difference, DECAY_MISFIT)
        return decay if abs(decay) > _ROUNDING / 2 else 0.0

    def _kin(self, name: str) -> object:
        return self.parts.slots[name].tree if name in self.parts.slots else name in self.parts.statistics

    def _slack(self, name: str, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        """For each element. An optimizer that divides by a tiny gradient makes anything of it."""
        weight = self._averaged.get(name, name)
        if weight in self._squares and self.step.ours[self._squares[weight]].shape == ours.shape:
            floor = _USUAL_EPSILON + _NEGLIGIBLE * self._largest_root
            root = np.sqrt(np.abs(self.step.ours[self._squares[weight]]))
            return np.asarray((np.abs(ours) + np.abs(theirs)) * floor / (root + floor))
        return np.zeros(())
