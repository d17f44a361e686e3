"""The meaning of TF's operations, as a program's own. To add one, register a function with `_reads`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bridge.migration.trace.op_readers import NotInGraphError, OpReaders, opaque
from bridge.migration.trace.operations import (
    BroadcastOp,
    ConcatenateOp,
    ContractionOp,
    ConvolutionOp,
    ElementwiseOp,
    GatherOp,
    Labels,
    OpaqueOp,
    Pointwise,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    Value,
    WindowKind,
    WindowOp,
)
from bridge.tf._executed_op import ExecutedOp

_FUNCTIONS = {
    Pointwise.ADD: "Add AddV2 AddN",
    Pointwise.SUBTRACT: "Sub",
    Pointwise.MULTIPLY: "Mul MulNoNan",
    Pointwise.DIVIDE: "RealDiv Div DivNoNan",
    Pointwise.NEGATE: "Neg",
    Pointwise.ROOT: "Sqrt Rsqrt",
    Pointwise.POWER: "Pow Square",
    Pointwise.EXP: "Exp Softmax LogSoftmax",
    Pointwise.LOG: "Log",
    Pointwise.SIN: "Sin",
    Pointwise.COS: "Cos",
    Pointwise.MINIMUM: "Minimum",
    Pointwise.MAXIMUM: "Maximum",
    Pointwise.COMPARE: "Equal NotEqual Less LessEqual Greater GreaterEqual",
    Pointwise.SELECT: "SelectV2",
    Pointwise.RELU: "Relu",
    Pointwise.ELU: "Elu Selu Expm1",
    Pointwise.SOFTPLUS: "Softplus",
    Pointwise.SIGMOID: "Sigmoid",
    Pointwise.TANH: "Tanh",
    Pointwise.ERF: "Erf Erfc",
    Pointwise.COMPLEX: "Complex",
    Pointwise.OTHER: (
        "SquaredDifference Abs Sign Log1p Softsign Reciprocal LogicalAnd LogicalOr LogicalNot Floor Ceil Round "
        "Real Imag Conj"
    ),
}
_RESIZES = {
    "ResizeNearestNeighbor": WindowKind.RESIZE_NEAREST,
    "ResizeBilinear": WindowKind.RESIZE_LINEAR,
    **dict.fromkeys(("ResizeBicubic", "ResizeArea"), WindowKind.OTHER),
}


def is_random(name: str) -> bool:
    return any(word in name for word in ("Random", "TruncatedNormal", "Multinomial")) and "GetKeyCounter" not in name


READERS = OpReaders[ExecutedOp](
    _FUNCTIONS,
    reshapes="Reshape Squeeze ExpandDims Cast",
    rankings="ArgMax ArgMin TopKV2 ApproxTopK",
    stack="Pack",
    unstack="Unpack",
    is_random=is_random,
)
_reads = READERS.reads


# Elementwise functions


@_reads("Relu6")
def _relu6(op: ExecutedOp) -> None:
    program = op.program
    positive = program.derive(ElementwiseOp, op.inputs, program.shapes[op.output], Pointwise.RELU)
    program.add(ElementwiseOp([positive, program.constant(np.float32(6))], op.output, Pointwise.MINIMUM))


@_reads("ClipByValue")
def _clip(op: ExecutedOp) -> None:
    data, low, high = op.inputs
    function = Pointwise.RELU if op.scalar(1) == 0 else Pointwise.MAXIMUM
    raised = op.program.derive(ElementwiseOp, [data, low], op.program.shapes[data], function)
    op.program.add(ElementwiseOp([raised, high], op.output, Pointwise.MINIMUM))


@_reads("LeakyRelu")
def _leaky_relu(op: ExecutedOp) -> None:
    slope = op.program.constant(np.float32(op.attributes["alpha"]))
    op.program.add(ElementwiseOp([*op.inputs, slope], op.output, Pointwise.LEAKY_RELU))


@_reads("BiasAdd", "BiasAddV1")
def _bias_add(op: ExecutedOp) -> None:
    data, bias = op.inputs
    op.program.add(ElementwiseOp([data, _along_channels(op, bias)], op.output, Pointwise.ADD))


@_reads("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _batch_norm(op: ExecutedOp) -> None:
    """In training, and as a layer norm, it takes its statistics from the data."""
    program = op.program
    data = op.inputs[0]
    scale, bias, mean, variance = (_along_channels(op, vector) for vector in op.inputs[1:])
    if op.attributes["is_training"]:
        mean = variance = program.derive(OpaqueOp, [data], None, "moments")
    epsilon = program.constant(np.float32(op.attributes["epsilon"]))
    spread = program.derive(ElementwiseOp, [variance, epsilon], program.shapes[variance], Pointwise.ADD)
    spread = program.derive(ElementwiseOp, [spread], program.shapes[variance], Pointwise.ROOT)
    for function, operand in ((Pointwise.SUBTRACT, mean), (Pointwise.MULTIPLY, spread), (Pointwise.MULTIPLY, scale)):
        data = program.derive(ElementwiseOp, [data, operand], program.shapes[data], function)
    program.add(ElementwiseOp([data, bias], op.output, Pointwise.ADD))


def _along_channels(op: ExecutedOp, vector: Value) -> Value:
    if not op.is_channels_first:
        return vector
    spatial_rank = len(op.shape(op.inputs[0])) - 2
    return op.program.derive(ReshapeOp, [vector], (*op.shape(vector), *[1] * spatial_rank))


# Rearrangements


@_reads("Transpose")
def _transpose(op: ExecutedOp) -> None:
    order = op.known(1)
    op.program.add(TransposeOp(op.inputs[:1], op.output, [axis % len(order) for axis in order]))


@_reads("BroadcastTo")
def _broadcast(op: ExecutedOp) -> None:
    op.program.add(BroadcastOp(op.inputs[:1], op.output))


@_reads("Tile")
def _tile(op: ExecutedOp) -> None:
    op.program.add_tile(op.shaped(0), op.known(1), op.output)


@_reads("Concat", "ConcatV2")
def _concatenate(op: ExecutedOp) -> None:
    axis_at = 0 if op.name == "Concat" else len(op.inputs) - 1
    parts = [value for position, value in enumerate(op.inputs) if position != axis_at]
    op.program.add(ConcatenateOp(parts, op.output, op.known(axis_at) % len(op.shape(op.output))))


@_reads("Split", "SplitV")
def _split(op: ExecutedOp) -> None:
    array_at, axis_at = (1, 0) if op.name == "Split" else (0, 2)
    if any(op.program.shapes[output] is None for output in op.outputs):
        raise NotInGraphError
    op.program.add_split(op.shaped(array_at), op.known(axis_at), op.outputs)


@_reads("ReverseV2")
def _reverse(op: ExecutedOp) -> None:
    op.program.add_flip(op.shaped(0), op.known(1), op.output)


@_reads("Slice")
def _slice(op: ExecutedOp) -> None:
    slices = [slice(start, start + size) for start, size in zip(op.known(1), op.shape(op.output), strict=True)]
    op.program.add(SliceOp(op.inputs[:1], op.output, slices))


@_reads("StridedSlice")
def _strided_slice(op: ExecutedOp) -> None:
    def has(mask: str, position: int) -> bool:
        return bool(op.attributes[f"{mask}_mask"] >> position & 1)

    slices: list[slice] = []
    ellipsis_at = None
    for n, (start, stop, step) in enumerate(zip(op.known(1), op.known(2), op.known(3), strict=True)):
        if has("ellipsis", n):
            ellipsis_at = len(slices)
        elif has("shrink_axis", n):
            slices.append(slice(start, start + 1 or None))
        elif not has("new_axis", n):
            slices.append(slice(None if has("begin", n) else start, None if has("end", n) else stop, step))
    at = len(slices) if ellipsis_at is None else ellipsis_at
    slices[at:at] = [slice(None)] * (len(op.shape(op.inputs[0])) - len(slices))
    op.program.add_slice(op.inputs[0], slices, op.output)


# Layers


@_reads("Gather", "GatherV2")
def _gather(op: ExecutedOp) -> None:
    table, rows = op.inputs[:2]
    axis = 0 if op.name == "Gather" else op.known(2) % len(op.shape(table))
    if op.program.shapes[rows] == () and (row := op.scalar(1)) is not None:
        op.program.add_item(table, axis, int(row), op.output)
    else:
        op.program.add(GatherOp([table, rows], op.output, [axis]))


@_reads("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(op: ExecutedOp) -> None:
    flags = op.attributes
    left = "ki" if flags.get("transpose_a") or flags.get("adj_x") else "ik"
    right = "jk" if flags.get("transpose_b") or flags.get("adj_y") else "kj"
    op.program.add(ContractionOp(op.inputs, op.output, *_labels(f"...{left},...{right}->...ij", op.ranks())))


@_reads("Einsum")
def _einsum(op: ExecutedOp) -> None:
    left, right, result = _labels(op.attributes["equation"].decode(), op.ranks())
    if len(op.inputs) == 2:
        op.program.add(ContractionOp(op.inputs, op.output, left, right, result))
    elif len(left) == len(result):
        op.program.add(TransposeOp(op.inputs, op.output, [left.index(label) for label in result]))
    else:
        opaque(op)


def _labels(equation: str, ranks: Sequence[int]) -> tuple[Labels, Labels, Labels]:
    """The axes under an ellipsis are labelled by their distance from its end, as they are broadcast."""

    def of_term(term: str, unnamed: int) -> Labels:
        before, ellipsis, after = term.partition("...")
        elided = range(unnamed, 0, -1) if ellipsis else ()
        return [*before, *elided, *after]

    operands, result = equation.split("->")
    terms = operands.split(",")
    unnamed = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    return of_term(terms[0], unnamed[0]), of_term(terms[-1], unnamed[-1]), of_term(result, max(unnamed))


@_reads("Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _convolution(op: ExecutedOp) -> None:
    data, kernel = op.inputs
    *window, inputs, outputs = op.shape(kernel)
    if op.name == "DepthwiseConv2dNative":
        kernel = op.program.derive(ReshapeOp, [kernel], (*window, 1, inputs * outputs))
    spatial_rank = len(window)
    axes = op.data_axes(spatial_rank + 2)
    kernel_axes = [spatial_rank + 1, spatial_rank, *range(spatial_rank)]
    padding = op.padding(window)
    op.program.add(ConvolutionOp([data, kernel], op.output, axes, kernel_axes, axes, padding, op.strides, op.dilations))


@_reads("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def _transposed_convolution(op: ExecutedOp) -> None:
    """It is a plain convolution of spread-out data, with the kernel flipped and its channel axes swapped."""
    _, kernel, data = op.inputs
    spatial_rank = len(op.shape(kernel)) - 2
    flipped = op.program.value(op.shape(kernel))
    op.program.add_flip(kernel, range(spatial_rank), flipped)
    axes = op.data_axes(spatial_rank + 2)
    kernel_axes = [spatial_rank, spatial_rank + 1, *range(spatial_rank)]
    op.program.add(ConvolutionOp([data, flipped], op.output, axes, kernel_axes, axes, None))


@_reads("Pad", "PadV2", "MirrorPad")
def _pad(op: ExecutedOp) -> None:
    op.program.add(WindowOp(op.inputs[:1], op.output, WindowKind.PAD, tuple(map(tuple, op.known(1)))))


@_reads("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def _pool(op: ExecutedOp) -> None:
    kind = WindowKind.MAX_POOL if op.name.startswith("Max") else WindowKind.AVERAGE_POOL
    window = op.spatial(op.attributes["ksize"])
    op.program.add(WindowOp(op.inputs[:1], op.output, kind, op.padding(window), window, op.strides))


@_reads(*_RESIZES)
def _resize(op: ExecutedOp) -> None:
    op.program.add(WindowOp(op.inputs[:1], op.output, _RESIZES[op.name], None))


@_reads("SpaceToBatch", "SpaceToBatchND", "BatchToSpace", "BatchToSpaceND")
def _around_a_dilated_convolution(op: ExecutedOp) -> None:
    op.program.add(WindowOp(op.inputs[:1], op.output, WindowKind.OTHER, None))
