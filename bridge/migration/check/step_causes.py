"""What each model does once the two have parted, in the words of the field: a norm, a pooling, a reversal."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.migration.check import known_functions, thresholds
from bridge.migration.check.stretch_values import StretchValues
from bridge.migration.trace.input_kinds import upstream
from bridge.migration.trace.operations import (
    ConcatenateOp,
    ContractionOp,
    Op,
    OpaqueOp,
    Pointwise,
    RankingOp,
    SliceOp,
    WindowKind,
    WindowOp,
    applies,
)
from bridge.migration.trace.weight_use import WeightRole

_NORM = "a norm"
_WINDOWS = {
    WindowKind.PAD: "padding",
    WindowKind.MAX_POOL: "max pooling",
    WindowKind.AVERAGE_POOL: "average pooling",
    WindowKind.RESIZE_NEAREST: "resizing",
    WindowKind.RESIZE_LINEAR: "resizing",
}
_CURVES = (Pointwise.RELU, Pointwise.LEAKY_RELU, Pointwise.ELU, Pointwise.SIGMOID, Pointwise.TANH, Pointwise.ERF)
_MOST_STEPS = 3


def steps_of(values: StretchValues) -> list[str]:
    """In order, each kind once. What a norm does to find its statistics is no step of its own."""
    program = values.graph.program
    lost = [op for op in values.ops if op.output in values.lost]
    found = []
    for op in lost:
        is_statistic = any(values.size_of(op.output) < values.size_of(end) for end in values.stretch.ends)
        roots = [other.output for other in lost if applies(other, Pointwise.ROOT)] if is_statistic else []
        if applies(op, Pointwise.ROOT) or op.output not in upstream(program, roots):
            found.append(_step(values, op))
    return list(dict.fromkeys(filter(None, found)))


def _step(values: StretchValues, op: Op) -> str:
    graph = values.graph
    roles = {node.role for node in graph.starting_at(op.output) if not node.summed_with}
    data = [value for value in op.inputs if graph.has_data(value)]
    if applies(op, Pointwise.ROOT) or roles & {WeightRole.MEAN, WeightRole.VARIANCE}:
        return _NORM
    if applies(op, *_CURVES) and data[0] in values.arrays and op.output in values.arrays:
        name = known_functions.activation(values.arrays[data[0]], values.arrays[op.output])
        return "relu" if name == "relu" else "an activation"
    if applies(op, Pointwise.ADD) and len({graph.frontiers.get(value) for value in data}) > 1:
        return "a sum of two branches"
    if applies(op, Pointwise.ADD) and values.constant_in(op) is not None:
        return "the sum with a constant array, such as a position encoding"
    if applies(op, Pointwise.ADD) and len(data) == 1 and not thresholds.scalars_of(graph.program, [op]):
        return "" if graph.starting_at(op.output) else "the sum with a table"
    if applies(op, Pointwise.MULTIPLY, Pointwise.DIVIDE) and values.shared.intersection(data):
        return "a scale factor" if thresholds.scalars_of(graph.program, [op]) else ""
    if isinstance(op, WindowOp):
        return _WINDOWS.get(op.kind, "")
    if isinstance(op, SliceOp) and is_reversal(op):
        return "a reversal"
    if isinstance(op, RankingOp):
        return "a ranking (top-k, sort or argmax)"
    if isinstance(op, OpaqueOp) and thresholds.is_running_count(op):
        return "a running sum"
    if isinstance(op, ContractionOp) and len(data) == 2:
        return "a product of two activations"
    return "a concatenation" if isinstance(op, ConcatenateOp) else ""


def is_reversal(op: Op) -> bool:
    return isinstance(op, SliceOp) and any((part.step or 1) < 0 for part in op.slices)


def other_order(values: Sequence[StretchValues], sides: Sequence[str]) -> str:
    """Empty unless the two take the same few steps, and begin with different ones."""
    ours, theirs = map(steps_of, values)
    if set(ours) != set(theirs) or not 1 < len(ours) <= _MOST_STEPS or ours[0] == theirs[0]:
        return ""
    return f"the order differs: {sides[0]} has {ours[0]} before {theirs[0]}, and {sides[1]} has it after"


def lead(values: Sequence[StretchValues], sides: Sequence[str]) -> str:
    """Where to look. It is no cause, since either side may only spell these steps in its own way."""
    ours, theirs = (", then ".join(steps_of(side)[:_MOST_STEPS]) for side in values)
    if ours == theirs:
        return ours and f"after the last values that they share, both have {ours}"
    listed = [f"{side} has {steps}" for side, steps in zip(sides, (ours, theirs), strict=True) if steps]
    return f"after the last values that they share, {' and '.join(listed)}"
