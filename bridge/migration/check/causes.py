"""Why two models differ at a layer or an output: the true cause, or none."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bridge.core.errors import counted, some
from bridge.migration.check import convolution_causes, step_causes, stretches, thresholds
from bridge.migration.check.checked_pair import CheckedPair, ProbeRefusedError
from bridge.migration.check.distances import RowSummary, distance, short
from bridge.migration.check.measurements import Measurement, Point
from bridge.migration.check.model_run import ModelResults
from bridge.migration.check.stretch_values import StretchValues
from bridge.migration.check.stretches import Stretch
from bridge.migration.check.value_causes import ValueExplainer
from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.layer_nodes import Node, as_rows
from bridge.migration.trace.operations import ConcatenateOp, Pointwise, RandomOp, Value, WindowKind, WindowOp, applies
from bridge.migration.trace.program import BranchChangedError, Port
from bridge.migration.trace.weight_use import WeightRole

Row = tuple[str, str]
_SAME = 2e-5
_GROSS = 0.01
_FEWEST_VALUES = 6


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
    """Of the biases, norms and tables before a point. In a compiled call, none is seen to have a partner."""
    if pair.hides_layers:
        return
    for side, stretch in enumerate(stretches_before(pair, point)):
        for node in stretch.layers:
            if node not in pair.structure.match_of:
                yield f"only {pair.sides[side]} has {node.place.tensor} here"
            elif side == 0 and (cause := pair.weights.difference(node)):
                yield cause


def explainer_of(measurement: Measurement, point: Point) -> Explainer:
    """A kernel whose results differ is not to blame if the models have values in common again soon after it."""
    while isinstance(point, Node) and not measurement.pair.weights.difference(point):
        later: list[Point] = [node for node in measurement.layers if node in point.children]
        later += [port for port in measurement.outputs if port.label in point.outputs]
        differing = [other for other in later if not measurement.gap(other).agrees]
        is_recurrent = any(len(model.kernels[point].calls) > 1 for model in measurement.models)  # its first steps agree
        if not differing or is_recurrent or measurement.gap(point).error < _GROSS:
            break
        if not Explainer(measurement, differing[0]).has_rejoined_after(point):
            break
        point = differing[0]
    return Explainer(measurement, point)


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
            cause = "" if weights else self._with_same_input()
            return [*rows, ("", cause)] if cause else rows
        label = f"between it and {'the input' if is_first else 'the last that agrees'}"
        layers = [node.layer for node in self.stretches[0].layers if not node.summed_with]
        if layers:
            label += f": {some(list(dict.fromkeys(layers)), 4)}"
        with np.errstate(all="ignore"):
            causes = list(dict.fromkeys(self._stretch_causes())) or self._leads()
        return [*rows, (label, causes[0]), *(("", cause) for cause in causes[1:6])]

    def has_rejoined_after(self, kernel: Node) -> bool:
        """Whether both models compute some value of about the size of an earlier kernel's results from them."""
        own = self.models[0].kernels[kernel]
        size = own.width * min(results.layers[kernel].rows for results in self.measurement.results)
        values = self.values[0]
        for value in values.shared:
            is_varied = len(np.unique(values.prints[value])) > _FEWEST_VALUES  # unlike a mask or a saturated function
            if is_varied and values.arrays[value].size * 2 > size and own in values.graph.frontiers.get(value, ()):
                return True
        return False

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
        if self.input_error is not None and self.input_error > self.tolerance:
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
        counts = {len(node.calls) for node in self.kernels}
        if shapes[0] != shapes[1] and (len(counts) == 1 or 1 in counts):
            return f"its output has the shape {shapes[0]} in {self.sides[0]} and {shapes[1]} in {self.sides[1]}"
        calls = [counted(len(node.calls), "time") for node in self.kernels]
        return f"it is called {calls[0]} in {self.sides[0]} and {calls[1]} in {self.sides[1]}"

    # Causes

    def _with_same_input(self) -> str:
        """Inputs are compared feature by feature, whatever the order of their rows."""
        if cause := convolution_causes.cause(self.stretches, self.kernels, self.sides):
            return cause
        reverses = any(step_causes.is_reversal(op) for stretch in self.stretches for op in stretch.ops)
        if reverses and self._concatenates():
            return "its features have the same values at other positions: a part of a concatenation is in reverse order"
        return convolution_causes.vaguer_cause(self.stretches, self.kernels)

    def _concatenates(self) -> bool:
        return any(isinstance(op, ConcatenateOp) for stretch in self.stretches for op in stretch.ops)

    def _leads(self) -> list[str]:
        leads = step_causes.lead(self.values, self.sides), stretches.lone_constants(*self.stretches, self.sides)
        return ["the traces show no sure cause", *filter(None, leads)]

    def _stretch_causes(self) -> Iterator[str]:
        for side, stretch in zip(self.sides, self.stretches, strict=True):
            if any(isinstance(op, RandomOp) for op in stretch.ops):
                yield dropout_in(side)
                return
        sure = [
            *differing_weights(self.pair, self.point),
            *stretches.settings_differences(*self.stretches, self.sides),
        ]
        if sure and (cause := self._norm_weights()):
            yield cause
        yield from sure
        if not sure and (cause := self._from_values()):
            yield cause

    def _norm_weights(self) -> str:
        """What it means that one side has a norm's weights here, and the other lacks them."""
        paired = self.pair.structure.match_of
        for side, (name, other) in enumerate((self.sides, self.sides[::-1])):
            lone = [node for node in self.stretches[side].layers if node not in paired]
            roles = {node.role for node in lone}
            has_root = [any(applies(op, Pointwise.ROOT) for op in stretch.ops) for stretch in self.stretches]
            if self.models[side].graph is not self.pair.graphs[side] or not has_root[side]:
                continue
            if WeightRole.VARIANCE in roles and has_root[1 - side] and WeightRole.SCALE not in roles:
                return f"{name} normalises with running statistics, and {other} with the input's, as in training mode"
            if WeightRole.SCALE in roles and not has_root[1 - side]:
                spare = [node for node in self.pair.graphs[1 - side].others if node not in paired]
                if any(node.role is WeightRole.SCALE for node in spare):
                    return f"a norm is here in {name}, and in another place in {other}, as in pre-norm and post-norm"
                return f"a norm is missing: only {name} has one here"
        return ""

    def _from_values(self) -> str:
        probe = self.measurement.probe
        gap = self.measurement.gap(self.point)
        if probe.is_edge:
            return "they agree until the input has such values: one side guards against them, or does so another way"
        if gap.fits and not np.isfinite(gap.error):
            return "one side overflows, divides by zero or masks a whole row with -inf, where the other is guarded"
        explainer = ValueExplainer(self.values, self.sides, self._attempt)
        cause = self._recurrence() or explainer.cause(is_padded=probe.is_padded)
        if not cause or "ReLU6" in cause:
            cause = self._clip() or cause
        cause = cause or self._capacity() or self._order()
        cause = cause or convolution_causes.cause(self.stretches, self.kernels, self.sides) or self._padding_values()
        if not cause and probe.is_padded:
            return "they agree until the input is padded: a mask is missing, or treats padding in another way"
        return cause or step_causes.other_order(self.values, self.sides) or self._affine()

    def _affine(self) -> str:
        if not self.inputs or self.inputs[0].quantiles.shape != self.inputs[1].quantiles.shape:
            return ""
        ours, theirs = (summary.quantiles.astype(float) for summary in self.inputs)
        if len(np.unique(ours[:, 0])) < _FEWEST_VALUES or (self.input_error or 0) < _GROSS:
            return ""
        standardised = [(array - array.mean(0)) / array.std(0) for array in (ours, theirs)]
        if distance(*standardised) > self.tolerance:
            return ""
        return "each feature has the same values but for a scale or a shift, as after another normalisation"

    def _recurrence(self) -> str:
        if not self.kernels or len(self.kernels[0].calls) < 3:
            return ""
        states = [values.arrays.get(values.stretch.ends[0]) for values in self.values]
        are_zero = [state is not None and not state.any() for state in states]
        if are_zero[0] != are_zero[1] and not self.kernels[0].piece and not self.kernels[1].piece:
            return f"the initial state is zero only in {self.sides[are_zero.index(True)]}"
        steps = len(self.kernels[1].calls)
        inputs = []
        for array in self.models[1].inputs:
            axes = [axis for axis, size in enumerate(array.shape) if size == steps]
            inputs.append(np.flip(array, tuple(axes[:1])))
        if self._is_mended_by(1, replace(self.models[1], inputs=inputs).results):
            return "one side runs over the steps in reverse, and the other forwards"
        return ""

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
        if self.kernels and (self.input_error or 0) <= self.tolerance:
            return ""
        ours, theirs = (summary.quantiles[:, np.argsort(summary.quantiles.sum(0))] for summary in self.inputs)
        if distance(ours, theirs) > self.tolerance or (self.input_error or 0) <= self.tolerance:
            return self._rearrangement()
        if self._concatenates():
            return "the same features come in another order: the order of a concatenation differs"
        return "the same features come in another order, as after another reshape, transpose or split"

    def _rearrangement(self) -> str:
        arrays = [np.sort(values.arrays[values.stretch.ends[-1]], axis=None) for values in self.values]
        tolerance = min(self.tolerance, self.measurement.gap(self.point).error / 100)
        if arrays[0].shape != arrays[1].shape or distance(*arrays) > tolerance:
            return ""
        reverses = [any(map(step_causes.is_reversal, stretch.ops)) for stretch in self.stretches]
        if reverses[0] != reverses[1]:
            return f"the same values come in another order: only {self.sides[reverses.index(True)]} reverses them"
        return "the same values come in another order: a reshape or a transpose differs, as where heads are merged"

    def _padding_values(self) -> str:
        forks = [fork.op for values in self.values for fork in values.forks()]
        is_padding = any(isinstance(op, WindowOp) and op.kind is WindowKind.PAD for op in forks)
        if is_padding and self.inputs and self.inputs[0].rows == self.inputs[1].rows:
            return convolution_causes.PADDED_OTHERWISE
        return ""

    def _attempt(self, side: int, value: Value, change: Callable[[np.ndarray], np.ndarray]) -> bool:
        def amend(array: Any) -> Any:
            numbers = np.asarray(array)
            return self.models[side].program.engine.put(change(numbers).astype(numbers.dtype))

        return self._is_mended_by(side, partial(self.models[side].results, amendments={value: amend}))

    def _is_mended_by(self, side: int, run: Callable[[], ModelResults]) -> bool:
        """A model that cannot run with a change is not mended by it, and its fault stands."""
        with suppress(ProbeRefusedError, BranchChangedError), self.pair.refusal_by(side):
            return self.measurement.is_mended(self.point, side, run())
        return False


def dropout_in(side: str) -> str:
    return f"dropout, or other noise, is on in {side}; trace it in inference mode"
