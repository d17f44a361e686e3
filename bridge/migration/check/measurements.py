"""Runs two traced models, and measures how far apart they are at each paired kernel and at the outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bridge.migration.by_dataflow import ports
from bridge.migration.trace.layer_nodes import Node, as_rows
from bridge.migration.trace.operations import Value
from bridge.migration.trace.program import Port, Program, Values
from bridge.migration.trace.traces import Weights

Pair = tuple[Node, Node]
_SMALLEST_MASK = 5e3  # BERT's is 1e4


class Model(NamedTuple):
    program: Program
    weights: Weights
    inputs: Sequence[np.ndarray]


class Errors(NamedTuple):
    """None where the two have different shapes."""

    kernels: dict[Node, float | None]  # by the source's node
    outputs: dict[Port, float | None]
    target_values: Values


class Measurer:
    def __init__(self, source: Model, target: Model, pairs: Sequence[Pair], outputs: ports.Paired) -> None:
        self.target = target
        self.pairs = [(a, b) for a, b in pairs if a.has_own_result and b.has_own_result]
        self.outputs = outputs
        self.source_values = source.program.run(source.weights, source.inputs, _watched([a for a, _ in self.pairs]))

    def free(self) -> Errors:
        """As the model would run by itself."""
        program, weights, inputs = self.target
        return self._errors(program.run(weights, inputs, _watched([b for _, b in self.pairs])))

    def guided(self, tolerance: float) -> Errors:
        """Where a kernel agrees, the target goes on from the source's result, so that rounding does not pile up."""
        program, weights, inputs = self.target
        guides: dict[Value, list[_Guide]] = defaultdict(list)
        for source, target in self.pairs:
            guide = _Guide(target, source.results(self.source_values), tolerance)
            for call in target.calls:
                guides[call.result].append(guide)
        own: Values = {}

        def amend(value: Value, array: Any) -> Any:
            own[value] = array
            result = np.array(array)
            for guide in guides[value]:
                guide.amend(value, result)
            return program.engine.put(result)

        amendments: dict[Value, Callable[[Any], Any]] = {value: partial(amend, value) for value in guides}
        return self._errors(program.run(weights, inputs, _watched([b for _, b in self.pairs]), amendments) | own)

    def _errors(self, values: Values) -> Errors:
        kernels = {a: rows_apart(a.results(self.source_values), b.results(values)) for a, b in self.pairs}
        outputs: dict[Port, float | None] = {}
        for source, target in self.outputs.pairs:
            ours = ports.as_numbers(self.source_values[source.value])
            theirs = ports.laid_out_as(ports.as_numbers(values[target.value]), ours.shape)
            outputs[source] = None if theirs is None else apart(ours, theirs)
        return Errors(kernels, outputs, values)


class _Guide:
    """Hands out the source's rows, call by call."""

    def __init__(self, node: Node, rows: np.ndarray, tolerance: float) -> None:
        self.node, self.rows, self.allowed = node, rows, tolerance * float(np.abs(rows).max(initial=0))
        self.axes = {call.result: call.output_axes for call in node.calls}

    def amend(self, value: Value, result: np.ndarray) -> None:
        axes, columns = self.axes[value], slice(None) if self.node.columns is None else self.node.columns
        own = as_rows(result, axes).copy()
        wanted, self.rows = self.rows[: len(own)], self.rows[len(own) :]
        if len(wanted) == len(own) and np.abs(own[:, columns] - wanted).max(initial=0) <= self.allowed:
            own[:, columns] = wanted
            features_last = np.moveaxis(result, axes, range(-len(axes), 0))
            features_last[...] = own.reshape(features_last.shape)


def _watched(kernels: Sequence[Node]) -> list[Value]:
    return [value for node in kernels for call in node.calls for value in (call.data, call.result) if value is not None]


def apart(a: np.ndarray, b: np.ndarray) -> float:
    """The largest difference, relative to the largest value. A NaN is infinitely far from anything."""
    if a.dtype == object or b.dtype == object:
        return 0.0 if np.array_equal(a, b) else np.inf
    size = float(max(np.abs(a).max(initial=0), np.abs(b).max(initial=0)))
    if size > _SMALLEST_MASK:
        # Entries that are masked with a huge number would dwarf all the others.
        is_masked = (np.abs(a) > _SMALLEST_MASK) & (np.abs(b) > _SMALLEST_MASK) & (np.sign(a) == np.sign(b))
        rest, masked = np.abs(a[~is_masked]), np.abs(a[is_masked])
        if rest.size and masked.size and masked.min() > 20 * rest.max():
            return apart(a[~is_masked], b[~is_masked])
    with np.errstate(invalid="ignore", over="ignore"):
        gap = float(np.abs(a - b).max(initial=0))
    if not np.isfinite(gap):
        return np.inf
    return gap / size if gap else 0.0


def rows_apart(a: np.ndarray, b: np.ndarray) -> float | None:
    """Whatever the order of the rows, and however often one side repeats them, as a broadcast does."""
    fewer, more = sorted((a, b), key=len)
    if a.shape[1] != b.shape[1] or not len(fewer) or len(more) % len(fewer):
        return None
    in_order = apart(a, b) if len(a) == len(b) else np.inf
    if in_order < 1e-3:
        return in_order
    in_any_order = apart(np.sort(fewer, 0).repeat(len(more) // len(fewer), 0), np.sort(more, 0))
    if len(a) != len(b):
        return in_any_order if in_any_order < 0.05 else None
    return in_any_order if in_any_order < in_order / 10 else in_order
