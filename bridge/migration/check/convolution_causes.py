"""Why two convolutions differ, from their settings in the traces."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from bridge.migration.check.stretches import Stretch
from bridge.migration.check.thresholds import before_reshapes
from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.layer_nodes import Node
from bridge.migration.trace.operations import (
    BroadcastOp,
    ConvolutionOp,
    Padding,
    SliceOp,
    TransposeOp,
    WindowKind,
    WindowOp,
)

PADDED_OTHERWISE = "the same array is padded with other values, such as zeros against a reflection"


def cause(stretches: Sequence[Stretch], kernels: Sequence[Node], sides: Sequence[str]) -> str:
    """Of the kernels at the ends of two stretches, if any, and of the padding before them."""
    convolutions = _convolutions(stretches, kernels)
    if len(convolutions) < 2:
        return _padding(stretches, [], sides)
    strides = [tuple(op.strides) for op in convolutions]
    dilations = list(map(_dilations, stretches, convolutions))
    for name, (ours, theirs) in (("strides", strides), ("dilations", dilations)):
        if ours and theirs and set(ours) - {1} != set(theirs) - {1}:
            return f"the {name} are {ours} in {sides[0]} and {theirs} in {sides[1]}"  # padding follows from these
    return _padding(stretches, convolutions, sides)


def vaguer_cause(stretches: Sequence[Stretch], kernels: Sequence[Node]) -> str:
    """For two convolutions whose inputs have the same values in each feature."""
    convolutions = _convolutions(stretches, kernels)
    if len(convolutions) < 2:
        return ""
    if not all(op.strides for op in convolutions):
        return "a transposed convolution has other padding or strides, which shifts or crops its result"
    if any(isinstance(op, BroadcastOp | TransposeOp | SliceOp) for stretch in stretches for op in stretch.ops):
        return "its input has the same values at other positions: a reshape, a transpose or a repeat differs"
    return ""


def _convolutions(stretches: Sequence[Stretch], kernels: Sequence[Node]) -> list[ConvolutionOp]:
    ops = [stretch.program.op_of[node.calls[0].result] for stretch, node in zip(stretches, kernels, strict=False)]
    return [op for op in ops if isinstance(op, ConvolutionOp)]


def _dilations(stretch: Stretch, op: ConvolutionOp) -> tuple[int, ...]:
    """TF dilates by moving blocks of an image into the batch."""
    program = stretch.program
    before = program.op_of.get(before_reshapes(program, op.inputs[0]))
    if not isinstance(before, WindowOp) or before.kind is not WindowKind.OTHER:
        return tuple(op.dilations)
    image, blocks = program.shapes[before.inputs[0]], program.shapes[before.output]
    if not image or not blocks or len(image) < 3 or blocks[0] == image[0]:
        return tuple(op.dilations)
    axes = len(image) - 2
    rate = round((blocks[0] / image[0]) ** (1 / axes))
    return (rate,) * axes if rate**axes * image[0] == blocks[0] else ()


def _padding(stretches: Sequence[Stretch], convolutions: Sequence[ConvolutionOp], sides: Sequence[str]) -> str:
    totals = []
    for side, stretch in enumerate(stretches):
        paddings = [op.padding for op in stretch.ops if isinstance(op, WindowOp)]
        totals.append(_total([*paddings, convolutions[side].padding] if convolutions else paddings))
    if None in totals or totals[0] == totals[1]:
        return ""
    if convolutions and [] in totals:
        bare = totals.index([])
        reads = [_size(stretch, op.inputs[0]) for stretch, op in zip(stretches, convolutions, strict=True)]
        gives = [_size(stretch, op.output) for stretch, op in zip(stretches, convolutions, strict=True)]
        if gives[0] == gives[1] and reads[bare] >= reads[1 - bare] and set(convolutions[bare].strides) == {1}:
            return PADDED_OTHERWISE  # by slices, as JAX pads with anything but a constant
    return f"padding is {totals[0] or 'none'} in {sides[0]} and {totals[1] or 'none'} in {sides[1]}"


def _size(stretch: Stretch, value: int) -> int:
    return prod(stretch.program.shapes[value] or ())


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


def groups_of(graph: LayerGraph, kernel: Node) -> int:
    """Zero for a kernel that is no convolution's."""
    op = graph.program.op_of[kernel.calls[0].result]
    if not isinstance(op, ConvolutionOp):
        return 0
    data, weights = (graph.program.shapes[value] for value in op.inputs)
    return data[op.data_axes[1]] // weights[op.kernel_axes[1]] if data and weights else 0
