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

    def run(self, values: Mapping[str, np.ndarray]) -> StepResult: ...
