"""Two models' training steps, taken from one state and seen under the target's names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.sources import InMemory
from bridge.core.tensor import Kind, TensorRecord
from bridge.migration.trace.traces import Traced
from bridge.rules import target_fit
from bridge.rules.application import applied
from bridge.rules.language import Rules, on_trial
from bridge.rules.target_fit import Fit

Arrays = dict[str, np.ndarray]  # a state, by its tensors' names


class Trainee:
    """One side: its state at the start, and its step."""

    def __init__(self, traced: Traced) -> None:
        assert traced.step is not None
        self.step = traced.step
        self.state = traced.state
        self.framework = traced.program.engine.name
        self.start = {tensor.name: _widened(tensor.read()) for tensor in self.state.tensors if _is_numeric(tensor)}
        self.dropout_rates: frozenset[float] = frozenset()

    def stepped(self, values: Arrays) -> Arrays:
        keys = {name: self.state.by_name[name].key for name in values}
        result = self.step.run({keys[name]: array for name, array in values.items()})
        self.dropout_rates = result.dropout_rates
        return {name: result.values[key] for name, key in keys.items()}

    def holding(self, values: Mapping[str, np.ndarray]) -> CheckpointRecord:
        tensors = []
        for tensor in self.state.tensors:
            is_given = tensor.name in values
            tensors.append(replace(tensor, source=InMemory(values[tensor.name])) if is_given else tensor)
        return replace(self.state, tensors=tensors)


class TwinStep(NamedTuple):
    """The tensors that the rules fill: before a step, and after the source's and the target's."""

    before: Arrays
    ours: Arrays
    theirs: Arrays
    source_after: Arrays  # the whole state, under the source's own names
    target_after: Arrays


class TwinRuns:
    """Both sides, and the rules between them."""

    def __init__(self, source: Trainee, target: Trainee, rules: Rules) -> None:
        self.source = source
        self.target = target
        self.rules = on_trial(rules)
        self._template = target.holding(target.start)

    def moved(self, values: Arrays) -> Arrays:
        mapped = applied(self.source.holding(values), self.rules)
        found = target_fit.match(mapped, self._template, "checked", Fit(partial=True, cast=True))
        return {leaf.name: tensor.read() for leaf, tensor in found.values.items() if leaf.name in self.target.start}

    def step(self, source_values: Arrays, target_values: Arrays) -> TwinStep:
        """The target keeps its own values only where the rules give it none."""
        before = self.moved(source_values)
        source_after = self.source.stepped(source_values)
        target_after = self.target.stepped(target_values | before)
        theirs = {name: target_after[name] for name in before}
        return TwinStep(before, self.moved(source_after), theirs, source_after, target_after)


def _is_numeric(tensor: TensorRecord) -> bool:
    return tensor.kind in (Kind.ARRAY, Kind.SCALAR) and tensor.source.dtype not in dtypes.OPAQUE


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype.name in ("bfloat16", "float16") else np.array(array)
