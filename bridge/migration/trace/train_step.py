"""The user's own training step, as a function from one state to the next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

# Dropout keeps a value where a uniform draw is at least its rate. Holding every draw here leaves only the factor
# 1 / (1 - rate), which is the same in both frameworks.
HIGHEST_DRAW = 1 - 2**-24


class StepResult(NamedTuple):
    """The state after a step, by the tensors' stored keys, and the rates of the dropouts on the way."""

    values: Mapping[str, np.ndarray]
    dropout_rates: frozenset[float]


class TrainStep(Protocol):
    """What `train=` gave. It runs on one device, in float32, and on copies."""

    def run(self, values: Mapping[str, np.ndarray], keeps_below: bool) -> StepResult:
        """With `keeps_below`, `draw < p` is true, as a dropout that is written that way needs."""

    def compares_below(self) -> bool:
        """Whether it may have a `draw < p`."""


def held_comparison(is_below: bool, threshold: float, keeps_below: bool) -> tuple[bool, float]:
    """The result of comparing a held draw with a threshold, and the rate of that dropout."""
    if is_below and keeps_below:
        return True, round(1 - threshold, 4)
    return not is_below, round(threshold, 4)
