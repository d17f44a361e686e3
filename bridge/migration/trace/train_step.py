"""The user's own training step, as a function from one state to the next."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from bridge.core.regions import Shape

# Dropout keeps a value where a uniform draw is at least its rate. Holding every draw here leaves only the factor
# 1 / (1 - rate), which is the same in both frameworks.
HIGHEST_DRAW = 1 - 2**-24


@dataclass
class Draws:
    """What a step draws at random. `shapes` are those of its uniform draws."""

    rates: set[float] = field(default_factory=set)  # of its dropouts
    shapes: list[Shape] = field(default_factory=list)
    has_noise: bool = False

    def may_have_the_shapes_of(self, other: Draws) -> bool:
        """Loops and replicas cut the same draws up otherwise. A side with none may draw in a way of its own."""
        if not self.shapes or not other.shapes or sum(map(prod, self.shapes)) == sum(map(prod, other.shapes)):
            return True
        ours = [_sizes(shape) for shape in set(self.shapes)]
        theirs = [_sizes(shape) for shape in set(other.shapes)]
        shared = set.union(*ours) & set.union(*theirs)
        return all(sizes & shared for sizes in (*ours, *theirs))


def _sizes(shape: Shape) -> set[int]:
    """A mask may be shared by a batch and, as by default in Flax's attention, by the heads."""
    return {prod(shape[start:]) for start in range(3 if len(shape) > 3 else 2)}


class StepResult(NamedTuple):
    """The state after a step, by the tensors' stored keys, and what was drawn on the way."""

    values: Mapping[str, np.ndarray]
    draws: Draws


class TrainStep(Protocol):
    """What `train=` gave. It runs on one device, in float32, and on copies."""

    def run(self, values: Mapping[str, np.ndarray], keeps_below: bool) -> StepResult:
        """With `keeps_below`, `draw < p` is true, as a dropout that is written that way needs."""

    def reads_numbers_besides(self, keys: Collection[str]) -> bool:
        """Whether it reads a scalar variable, such as a rate, that is not one of these tensors."""

    def numbers(self) -> set[float]:
        """Its constants that are one number, or a short list."""

    def compares_below(self) -> bool:
        """Whether it may have a `draw < p`."""


def held_comparison(is_below: bool, threshold: float, keeps_below: bool) -> tuple[bool, float]:
    """The result of comparing a held draw with a threshold, and the rate of that dropout."""
    if is_below and keeps_below:
        return True, round(1 - threshold, 4)
    return not is_below, round(threshold, 4)
