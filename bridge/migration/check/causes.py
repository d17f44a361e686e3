"""Why two models differ at a layer or an output: the true cause, or none."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bridge.core.errors import counted, some
from bridge.migration.check import stretches, thresholds
from bridge.migration.check.checked_pair import CheckedPair
from bridge.migration.check.distances import RowSummary, distance, short
from bridge.migration.check.measurements import Measurement, Point
from bridge.migration.check.stretch_values import StretchValues
from bridge.migration.check.stretches import Stretch
from bridge.migration.check.value_causes import ValueExplainer
from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.layer_nodes import Node, as_rows
from bridge.migration.trace.operations import (
    ConcatenateOp,
    ConvolutionOp,
    Padding,
    RandomOp,
    Value,
    WindowKind,
    WindowOp,
)
from bridge.migration.trace.program import Port

Row = tuple[str, str]
_SAME = 2e-5


def stretches_before(pair: CheckedPair, point: Point, graphs: Sequence[LayerGraph] = ()) -> tuple[Stretch, Stretch]:
    """In the graphs that were paired, or in others of the same models."""
    found = []
    for side, graph in enumerate(graphs or pair.graphs):
        if isinstance(point, Port):
            found.append(Stretch(graph, [graph.program.outputs[pair.output_positions[point][side]].value]))
        else:
            node = pair.partner[point] if side else point
            if graph is not pair.graphs[side]:
                node = next(kernel for kernel in graph.kernels if kernel.place == node.place)
            found.append(Stretch.before(graph, node))
    return found[0], found[1]


def last_layer(pair: CheckedPair, point: Point) -> Node | None:
    """A kernel itself, or the last paired layer before an output."""
    if isinstance(point, Node):
        return point
    kernels = sorted(pair.graphs[0].frontiers.get(point.value, ()), key=lambda node: node.number)
    before = [*kernels, *stretches_before(pair, point)[0].layers]
    return next((node for node in reversed(before) if node in pair.structure.match_of), None)


def name_of(pair: CheckedPair, point: Point) -> str:
    node = last_layer(pair, point)
    layers = f"{node.layer} = {pair.structure.match_of[node].targets[0].layer}" if node else ""
    if isinstance(point, Node):
        return layers
    return output_name(point) + (f", after {layers}" if layers else "")


def output_name(port: Port) -> str:
    return f"output {port.label}" if port.label else "the output"


def differing_weights(pair: CheckedPair, point: Point) -> Iterator[str]:
    """Of the biases, norms and tables before a point."""
    for side, stretch in enumerate(stretches_before(pair, point)):
        for node in stretch.layers:
            if node not in pair.structure.match_of:
                yield f"only {pair.sides[side]} has {node.place.tensor} here"
            elif side == 0 and (cause := pair.weights.difference(node)):
                yield cause


class Explainer:
    """The rows of a failed check's table, for the first point at which a measurement differs."""

    def __init__(self, measurement: Measurement, point: Point) -> None:
        self.measurement, self.point = measurement, point
        self.pair = measurement.pair
        self.sides = self.pair.sides
        self.models = measurement.models
        self.stretches = stretches_before(self.pair, point, [model.graph for model in self.models])
        self.values = [
            StretchValues(model, stretch) for model, stretch in zip(self.models, self.stretches, strict=True)
        ]
        earlier = [gap.error for gap in measurement.layers.values() if gap.agrees]
        self.tolerance = max(_SAME, 4 * max(earlier, default=0))
        self.values[0].compare(self.values[1], self.tolerance)
        self.values[1].compare(self.values[0], self.tolerance)
        self.kernels = [model.kernels[point] for model in self.models] if isinstance(point, Node) else []
        self.inputs = self._inputs()
        self.input_error = self.inputs[0].distance(self.inputs[1]) if self.inputs else None

    def rows(self) -> list[Row]:
        weights = self.pair.weights.difference(self.point) if isinstance(self.point, Node) else ""
        rows = [(name_of(self.pair, self.point), weights or self._symptom())]
        is_first = isinstance(self.point, Node) and not self.point.parents
        if is_first and self.pair.inputs.differ:
            return [*rows, ("before it", "the two models were traced on different inputs")]
        if self._has_same_input():
            return rows + [("", cause) for cause in self._kernel_causes() if not weights]
        label = f"between it and {'the input' if is_first else 'the last that agrees'}"
        layers = [node.layer for node in self.stretches[0].layers if not node.summed_with]
        if layers:
            label += f": {some(list(dict.fromkeys(layers)), 4)}"
        causes = list(dict.fromkeys(self._stretch_causes())) or [stretches.last_resort(*self.stretches, self.sides)]
        return [*rows, (label, causes[0]), *(("", cause) for cause in causes[1:6])]

    def _inputs(self) -> list[RowSummary]:
        """What the two kernels read in their first calls, or the two outputs. Empty if either is not at hand."""
        found = []
        for side, values in enumerate(self.values):
            arrays = [values.arrays.get(end) for end in values.stretch.ends]
            if not arrays or any(array is None or not array.ndim for array in arrays):
                return []
            axes = self.kernels[side].calls[0].input_axes if self.kernels else [-1]
            found.append(RowSummary.of(np.concatenate([as_rows(array, axes) for array in arrays])))
        return found

    def _has_same_input(self) -> bool:
        if not self.kernels or self.input_error is None or len(self.kernels[0].calls) > 2:
            return False
        gap = self.measurement.gap(self.point)
        return self.input_error <= min(self.tolerance, gap.error / 100)

    def _symptom(self) -> str:
        gap = self.measurement.gap(self.point)
        if not gap.fits:
            return self._misfit()
        if not np.isfinite(gap.error):
            return self._not_finite()
        if not self.kernels:
            return f"differs by {short(gap.error)}"
        if self.input_error and not self._has_same_input():
            return f"its input differs by {short(self.input_error)}"
        return f"its output differs by {short(gap.error)}"

    def _not_finite(self) -> str:
        arrays = []
        for side, results in enumerate(self.measurement.results):
            if isinstance(self.point, Node):
                arrays.append(results.layers[self.point].quantiles)
            else:
                arrays.append(self.pair.output_of(results, side, self.point))
        sides = [
            side for side, a in zip(self.sides, arrays, strict=True) if a.dtype.kind == "f" and not np.isfinite(a).all()
        ]
        return f"is not finite in {' and '.join(sides)}" if sides else "differs"

    def _misfit(self) -> str:
        if isinstance(self.point, Port):
            positions = self.pair.output_positions[self.point]
            ours, theirs = (self.measurement.results[side].outputs[positions[side]].shape for side in (0, 1))
            return f"has the shape {ours} in {self.sides[0]} and {theirs} in {self.sides[1]}"
        shapes = [self.models[side].program.shapes[node.calls[0].result] for side, node in enumerate(self.kernels)]
        if shapes[0] != shapes[1]:
            return f"its output has the shape {shapes[0]} in {self.sides[0]} and {shapes[1]} in {self.sides[1]}"
        calls = [counted(len(node.calls), "time") for node in self.kernels]
        return f"it is called {calls[0]} in {self.sides[0]} and {calls[1]} in {self.sides[1]}"

    # Causes

    def _convolutions(self) -> list[ConvolutionOp]:
        ops = [self.models[side].program.op_of[node.calls[0].result] for side, node in enumerate(self.kernels)]
        return [op for op in ops if isinstance(op, ConvolutionOp)]

    def _kernel_causes(self) -> Iterator[str]:
        if len(convolutions := self._convolutions()) == 2:
            for name in ("strides", "dilations"):
                ours, theirs = (tuple(getattr(op, name)) for op in convolutions)
                if ours and theirs and set(ours) != set(theirs):
                    yield f"the {name} are {ours} in {self.sides[0]} and {theirs} in {self.sides[1]}"
                    return  # padding follows from these
        if cause := self._padding():
            yield cause

    def _stretch_causes(self) -> Iterator[str]:
        for side, stretch in zip(self.sides, self.stretches, strict=True):
            if any(isinstance(op, RandomOp) for op in stretch.ops):
                yield dropout_in(side)
                return
        sure = [
            *differing_weights(self.pair, self.point),
            *stretches.settings_differences(*self.stretches, self.sides),
        ]
        yield from sure
        if not sure and (cause := self._from_values()):
            yield cause

    def _from_values(self) -> str:
        cause = ValueExplainer(self.values, self.sides, self._attempt).cause()
        if not cause or "ReLU6" in cause:
            cause = self._clip() or cause
        cause = cause or self._capacity() or self._order() or next(self._kernel_causes(), "") or self._padding_values()
        if not cause and self.measurement.probe.is_padded:
            return "they agree until the input is padded: a mask is missing, or treats padding in another way"
        return cause

    def _clip(self) -> str:
        """Only if a clip is where the values part."""
        for values in self.values:
            for op in values.ops:
                if thresholds.limits_of(values.graph, op) and op.output in values.lost and values.is_still_shared(op):
                    return stretches.clip_difference(*self.stretches, self.sides)
        return ""

    def _capacity(self) -> str:
        ours, theirs = (stretch.capacity or "unlimited" for stretch in self.stretches)
        if ours == theirs or self.measurement.probe.is_given:
            return ""
        return f"the capacity is {ours} in {self.sides[0]} and {theirs} in {self.sides[1]}"

    def _order(self) -> str:
        if not self.inputs or self.inputs[0].quantiles.shape != self.inputs[1].quantiles.shape:
            return ""
        ours, theirs = (summary.quantiles[:, np.argsort(summary.quantiles.sum(0))] for summary in self.inputs)
        if distance(ours, theirs) > self.tolerance or (self.input_error or 0) <= self.tolerance:
            return ""
        if any(isinstance(op, ConcatenateOp) for stretch in self.stretches for op in stretch.ops):
            return "the same features come in another order: the order of a concatenation differs"
        return "the same features come in another order, as after another reshape, transpose or split"

    def _padding(self) -> str:
        convolutions = self._convolutions()
        totals = []
        for side, stretch in enumerate(self.stretches):
            paddings = [op.padding for op in stretch.ops if isinstance(op, WindowOp)]
            totals.append(_total([*paddings, convolutions[side].padding] if len(convolutions) == 2 else paddings))
        if None in totals or totals[0] == totals[1]:
            return ""
        return f"padding is {totals[0] or 'none'} in {self.sides[0]} and {totals[1] or 'none'} in {self.sides[1]}"

    def _padding_values(self) -> str:
        forks = [fork.op for values in self.values for fork in values.forks()]
        is_padding = any(isinstance(op, WindowOp) and op.kind is WindowKind.PAD for op in forks)
        if is_padding and self.inputs and self.inputs[0].rows == self.inputs[1].rows:
            return "the same array is padded with other values, such as zeros against a reflection"
        return ""

    def _attempt(self, side: int, value: Value, change: Callable[[np.ndarray], np.ndarray]) -> bool:
        def amend(array: Any) -> Any:
            numbers = np.asarray(array)
            return self.models[side].program.engine.put(change(numbers).astype(numbers.dtype))

        return self.measurement.is_mended(self.point, side, {value: amend})


def dropout_in(side: str) -> str:
    return f"dropout, or other noise, is on in {side}; trace it in inference mode"


def lone_layers(pair: CheckedPair) -> Iterator[Row]:
    """The kernels that have no partner."""
    groups = []
    for side, graph in zip(pair.sides, pair.graphs, strict=True):
        lone = [node for node in graph.kernels if node not in pair.structure.match_of]
        if lone:
            yield f"only {side} has", some(list(dict.fromkeys(node.layer for node in lone)))
            groups.append(_groups_of(graph, lone[0]))
    tied = [node for node in pair.graphs[0].kernels if node in pair.structure.match_of and node not in pair.partner]
    if tied:
        yield "not told apart", some(list(dict.fromkeys(node.layer for node in tied)))
    if len(groups) == 2 and all(groups) and groups[0] != groups[1]:
        yield (
            "",
            f"a convolution's number of groups is {groups[0]} in {pair.sides[0]} and {groups[1]} in {pair.sides[1]}",
        )


def _groups_of(graph: LayerGraph, kernel: Node) -> int:
    """Zero for a kernel that is no convolution's."""
    op = graph.program.op_of[kernel.calls[0].result]
    if not isinstance(op, ConvolutionOp):
        return 0
    data, weights = (graph.program.shapes[value] for value in op.inputs)
    return data[op.data_axes[1]] // weights[op.kernel_axes[1]] if data and weights else 0


def _total(paddings: Sequence[Padding | None]) -> list[tuple[int, int]] | None:
    """Over the axes that are padded at all, since one side may pad first where the other lets a layer do it."""
    total: list[tuple[int, int]] = []
    for padding in paddings:
        if padding is None:
            return None
        padded = [pair for pair in padding if pair != (0, 0)]
        if total and padded and len(padded) != len(total):
            return None
        if total and padded:
            padded = [(a[0] + b[0], a[1] + b[1]) for a, b in zip(total, padded, strict=True)]
        total = padded or total
    return total
