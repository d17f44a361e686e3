"""One side of a training check: its state, and the step that takes it to the next."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.sources import InMemory
from bridge.core.tensor import Kind, TensorRecord
from bridge.migration.trace.traces import Traced
from bridge.migration.trace.train_step import Draws
from bridge.migration.training.state_parts import StateParts
from bridge.migration.training.step_sizes import size

Arrays = dict[str, np.ndarray]  # a state, by its tensors' names
_LEAST_SIZE = 0.1  # of a weight that is shaken, since a new model's may be zero


class Trainee:
    """A traced model that has `train=`. `start` is its state now."""

    def __init__(self, traced: Traced) -> None:
        assert traced.step is not None
        self.step = traced.step
        self.state = traced.state
        self.parts = StateParts(traced.state, traced.program.weights)
        self.framework = traced.program.engine.name
        self.start = {tensor.name: _widened(tensor.read()) for tensor in self.state.tensors if _is_numeric(tensor)}
        self.draws = Draws()
        self._keeps_below: bool | None = None

    @property
    def may_have_a_rate_elsewhere(self) -> bool:
        return self.step.reads_numbers_besides({tensor.key for tensor in self.state.tensors})

    def stepped(self, values: Arrays, times: int = 1) -> Arrays:
        for _ in range(times):
            values = self._run(values, self._dropout_keeps_below())
        return values

    def holding(self, values: Mapping[str, np.ndarray]) -> CheckpointRecord:
        tensors = []
        for tensor in self.state.tensors:
            is_given = tensor.name in values
            tensors.append(replace(tensor, source=InMemory(values[tensor.name])) if is_given else tensor)
        return replace(self.state, tensors=tensors)

    def shaken(self, values: Arrays, seed: int = 0) -> Arrays:
        """With other weights, which have other gradients."""
        random = np.random.default_rng(seed)
        shaken = dict(values)
        for name in self.parts.weights:
            weight = values[name]
            noise = random.normal(0, 0.2 * (size(weight) or _LEAST_SIZE), weight.shape)
            shaken[name] = np.asarray(weight + noise, weight.dtype)
        return shaken

    def _run(self, values: Arrays, keeps_below: bool) -> Arrays:
        keys = {name: self.state.by_name[name].key for name in values}
        result = self.step.run({keys[name]: array for name, array in values.items()}, keeps_below)
        self.draws = result.draws
        return {name: result.values[key] for name, key in keys.items()}

    def _dropout_keeps_below(self) -> bool:
        """`uniform < p` may keep or drop. Where all is dropped, fewer weights have a gradient."""
        if self._keeps_below is None:
            self._keeps_below = self.step.compares_below() and self._reached(True) > self._reached(False)
        return self._keeps_below

    def _reached(self, keeps_below: bool) -> int:
        before = with_zeros(self.shaken(self.start), self.parts.all_slots)
        after = self._run(before, keeps_below)
        return sum(int(np.count_nonzero(after[name] != before[name])) for name in before)


def with_zeros(values: Arrays, names: Iterable[str]) -> Arrays:
    return values | {name: np.zeros_like(values[name]) for name in names}


def changed(before: Arrays, after: Arrays, names: Iterable[str]) -> list[str]:
    return [name for name in names if not np.array_equal(before[name], after[name])]


def joined(values: Arrays, names: Iterable[str]) -> np.ndarray:
    """Some tensors as one vector."""
    return np.concatenate([np.zeros(0), *(values[name].ravel() for name in names)])


def _is_numeric(tensor: TensorRecord) -> bool:
    return tensor.kind in (Kind.ARRAY, Kind.SCALAR) and tensor.source.dtype not in dtypes.OPAQUE


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype.name in ("bfloat16", "float16") else np.array(array)
