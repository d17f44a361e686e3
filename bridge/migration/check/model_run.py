"""One run of a traced model, of which only the outputs and a summary of each layer are kept."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from bridge.migration.by_dataflow import ports
from bridge.migration.check.distances import EPSILON, RowSummary
from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.layer_nodes import Node, as_rows
from bridge.migration.trace.operations import Pointwise, Value, applies
from bridge.migration.trace.program import Program, Values
from bridge.migration.trace.traces import Weights
from bridge.migration.trace.weight_use import Call, WeightRole

Amendments = Mapping[Value, Callable[[Any], Any]]

# Frameworks approximate these in their own ways. Sums and products are left exact, since masks are made with them.
_APPROXIMATED = (
    Pointwise.ROOT, Pointwise.EXP, Pointwise.SIN, Pointwise.COS, Pointwise.ELU, Pointwise.SOFTPLUS, Pointwise.SIGMOID,
    Pointwise.TANH, Pointwise.ERF, Pointwise.POWER,
)  # fmt: skip
_NUDGE = 8 * EPSILON  # at most: more than one rounding, so that it is not itself rounded away
_PATTERN_LENGTH = 8191  # a prime, so that the pattern does not line up with any axis


class ModelResults(NamedTuple):
    """What one run gave."""

    layers: dict[Node, RowSummary]
    outputs: list[np.ndarray]
    ranges: dict[Value, tuple[float, float]]  # the least and the largest element of the values that were asked for


class Nudge:
    """Seeded changes about the size of a rounding error. How far they move a result shows how exact it can be."""

    def __init__(self, seed: int, margin: float, spared: Collection[float] = ()) -> None:
        self.seed, self.margin, self.spared = seed, margin, spared
        self._random = np.random.default_rng(seed)
        self._pattern = self._random.uniform(-1, 1, 2 * _PATTERN_LENGTH).astype(np.float32)

    def __call__(self, array: np.ndarray, size: float = _NUDGE) -> np.ndarray:
        start = self._random.integers(_PATTERN_LENGTH)
        factors = 1 + np.float32(size) * self._pattern[start : start + min(array.size, _PATTERN_LENGTH)]
        nudged = np.tile(factors.astype(array.dtype), array.size // _PATTERN_LENGTH + 1)[: array.size]
        nudged *= array.ravel()
        return nudged.reshape(array.shape)

    def of_narrow_constant(self, array: np.ndarray, unit: float) -> np.ndarray:
        """A constant that was written in bfloat16 stays rounded in float32, unless it is a number like 0.75 or 7."""
        if array.dtype.kind != "f" or (array.size == 1 and array.item() in self.spared):
            return array
        if array.size > 1 and 0 <= array.min() <= 1 and not (array % 1).any():
            return array  # positions, which must be exact
        eighths = np.frexp(array)[0] * 8
        is_exact = (eighths == np.rint(eighths)) | ((array == np.rint(array)) & (np.abs(array) <= 64))
        # Equal constants were rounded alike, so they move alike.
        bits = array.astype(np.float32).view(np.uint32) >> 13
        signs = np.sign(self._pattern[bits % _PATTERN_LENGTH])
        return np.where(is_exact, array, array * (1 + signs * unit / self.margin)).astype(array.dtype)


@dataclass(frozen=True)
class Model:
    """A traced model with the weights and the inputs to run it on."""

    graph: LayerGraph
    kernels: Mapping[Node, Node]  # to compare: each as it was paired, and as it is in this graph
    weights: Weights
    inputs: Sequence[np.ndarray]
    factors: Mapping[str, float] = field(default_factory=dict)  # by which some of the weights are multiplied

    @property
    def program(self) -> Program:
        return self.graph.program

    def values(self, wanted: Collection[Value]) -> Values:
        """Those of them that exist in the framework."""
        found = self.program.run(_RunWeights(self, None), self.inputs, wanted)
        return {value: found[value] for value in wanted if value in found}

    def results(
        self, nudge: Nudge | None = None, amendments: Amendments | None = None, ranges_of: Collection[Value] = ()
    ) -> ModelResults:
        program = self.program
        watcher = _Watcher(self.kernels, set(ranges_of))
        changes = dict(amendments or {})
        if nudge is not None:
            changes |= _nudged_results(program, nudge)
            program = _with_nudged_constants(program, nudge)
        hooks = {value: partial(watcher.see, value, changes.get(value)) for value in (*watcher.values, *changes)}
        given = {port.value for port in program.inputs} | program.constants.keys()
        values = program.run(_RunWeights(self, nudge), self.inputs, given & set(ranges_of), hooks)
        for value in given.intersection(ranges_of):
            watcher.see(value, None, values[value])
        outputs = [as_output(values[port.value]) for port in program.outputs]
        return ModelResults(watcher.summaries, outputs, watcher.ranges)

    def table_sizes(self) -> dict[Value, int]:
        """The indices with which tables are read, each with the number of rows that there are."""
        found: dict[Value, int] = {}
        for node in self.graph.others:
            if node.role is WeightRole.TABLE:
                rows = prod(node.place.shape) // node.width
                found |= {call.data: rows for call in node.calls if call.data is not None}
        return found


def as_output(array: Any) -> np.ndarray:
    found = np.asarray(array)
    return found if found.dtype.kind in "iubOSU" else ports.as_numbers(found)


class _RunWeights(Mapping[str, np.ndarray]):
    """A model's weights for one run. Each is changed as it is read, so that no second copy of them all is held."""

    def __init__(self, model: Model, nudge: Nudge | None) -> None:
        self.model, self.nudge = model, nudge
        self.nudged = {node.place.tensor for node in model.graph.nodes if node.role >= WeightRole.TABLE}

    def __getitem__(self, name: str) -> np.ndarray:
        array = self.model.weights[name]
        if name in self.model.factors:
            array = array * array.dtype.type(self.model.factors[name])
        if self.nudge is not None and name in self.nudged and array.dtype.kind == "f":
            array = self.nudge(array)
        return array

    def __iter__(self) -> Iterator[str]:
        return iter(self.model.weights)

    def __len__(self) -> int:
        return len(self.model.weights)


class _Watcher:
    """Sums up each kernel's results as soon as its last call has run."""

    def __init__(self, kernels: Mapping[Node, Node], ranges_of: set[Value]) -> None:
        self.summaries: dict[Node, RowSummary] = {}
        self.ranges: dict[Value, tuple[float, float]] = {}
        self._kernels, self._ranges_of = kernels, ranges_of
        self._rows: dict[Node, list[np.ndarray]] = defaultdict(list)
        self._calls: dict[Value, list[tuple[Node, Call]]] = defaultdict(list)
        for paired, node in kernels.items():
            for call in node.calls:
                self._calls[call.result].append((paired, call))
        self.values = {*self._calls, *ranges_of}

    def see(self, value: Value, change: Callable[[Any], Any] | None, array: Any) -> Any:
        if change is not None:
            array = change(array)
        for paired, call in self._calls.get(value, ()):
            node = self._kernels[paired]
            rows = as_rows(array, call.output_axes)
            self._rows[paired].append(rows if node.columns is None else rows[:, node.columns])
            if len(self._rows[paired]) == len(node.calls):
                parts = self._rows.pop(paired)
                self.summaries[paired] = RowSummary.of(np.concatenate(parts) if len(parts) > 1 else parts[0])
        if value in self._ranges_of and (numbers := np.asarray(array)).dtype.kind in "fiu":
            self.ranges[value] = (float(numbers.min(initial=0)), float(numbers.max(initial=0)))
        return array


def _nudged_results(program: Program, nudge: Nudge) -> Amendments:
    def nudged(size: float, array: Any) -> Any:
        numbers = np.asarray(array)
        return program.engine.put(nudge(numbers, size)) if numbers.dtype.kind == "f" else array

    found = {op.output: partial(nudged, _NUDGE) for op in program.ops if applies(op, *_APPROXIMATED)}
    for value, unit in program.rounded.items():
        if value not in program.constants:
            found[value] = partial(nudged, unit / nudge.margin)
    return found


def _with_nudged_constants(program: Program, nudge: Nudge) -> Program:
    nudged = {}
    with program.engine.context():
        for value, unit in program.rounded.items():
            if value in program.constants:
                nudged[value] = program.engine.put(nudge.of_narrow_constant(np.asarray(program.constants[value]), unit))
    return replace(program, constants=program.constants | nudged) if nudged else program
