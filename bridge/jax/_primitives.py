"""The meaning of JAX's primitives, as a program's operations. To add one, register a function with `_reads`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bridge.migration.trace.op_readers import FrameworkOp, OpReaders, opaque
from bridge.migration.trace.operations import (
    BroadcastOp,
    ConcatenateOp,
    ContractionOp,
    ConvolutionOp,
    GatherOp,
    Padding,
    Pointwise,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    WindowKind,
    WindowOp,
)

RANDOM = ("random_bits", "threefry2x32", "rng_bit_generator", "rng_uniform")
_FUNCTIONS = {
    Pointwise.ADD: "add add_any",
    Pointwise.SUBTRACT: "sub",
    Pointwise.MULTIPLY: "mul",
    Pointwise.DIVIDE: "div",
    Pointwise.NEGATE: "neg",
    Pointwise.ROOT: "sqrt rsqrt",
    Pointwise.POWER: "pow integer_pow square",
    Pointwise.EXP: "exp",
    Pointwise.LOG: "log",
    Pointwise.SIN: "sin",
    Pointwise.COS: "cos",
    Pointwise.MINIMUM: "min",
    Pointwise.MAXIMUM: "max",
    Pointwise.CLAMP: "clamp",
    Pointwise.COMPARE: "eq ne lt le gt ge",
    Pointwise.SELECT: "select_n",
    Pointwise.ELU: "expm1",
    Pointwise.SOFTPLUS: "log1p",
    Pointwise.SIGMOID: "logistic",
    Pointwise.TANH: "tanh",
    Pointwise.ERF: "erf erfc",
    Pointwise.COMPLEX: "complex",
    Pointwise.OTHER: "abs sign floor ceil round rem and or not is_finite real imag conj",
}
_POOLS = {
    "reduce_window_max": WindowKind.MAX_POOL,
    "reduce_window_sum": WindowKind.AVERAGE_POOL,
    "reduce_window_min": WindowKind.OTHER,
    "reduce_window": WindowKind.OTHER,
}

READERS = OpReaders[FrameworkOp](
    _FUNCTIONS,
    reshapes="squeeze expand_dims convert_element_type reduce_precision",
    rankings="argmax argmin top_k approx_top_k sort",
    stack="stack",
    unstack="unstack",
    is_random=RANDOM.__contains__,
)
_reads = READERS.reads


# Rearrangements


@_reads("reshape")
def _reshape(op: FrameworkOp) -> None:
    array = op.inputs[0]
    if (order := op.attributes["dimensions"]) is not None:
        shape = tuple(op.shape(op.inputs[0])[axis] for axis in order)
        array = op.program.derive(TransposeOp, [array], shape, order)
    op.program.add(ReshapeOp([array], op.output))


@_reads("transpose")
def _transpose(op: FrameworkOp) -> None:
    op.program.add(TransposeOp(op.inputs, op.output, op.attributes["permutation"]))


@_reads("broadcast_in_dim")
def _broadcast(op: FrameworkOp) -> None:
    op.program.add(BroadcastOp(op.inputs, op.output, op.attributes["broadcast_dimensions"]))


@_reads("tile")
def _tile(op: FrameworkOp) -> None:
    op.program.add_tile(op.inputs[0], op.attributes["reps"], op.output)


@_reads("concatenate")
def _concatenate(op: FrameworkOp) -> None:
    op.program.add(ConcatenateOp(op.inputs, op.output, op.attributes["dimension"]))


@_reads("split")
def _split(op: FrameworkOp) -> None:
    op.program.add_split(op.inputs[0], op.attributes["axis"], op.outputs)


@_reads("rev")
def _reverse(op: FrameworkOp) -> None:
    op.program.add_flip(op.inputs[0], op.attributes["dimensions"], op.output)


@_reads("slice")
def _slice(op: FrameworkOp) -> None:
    starts = op.attributes["start_indices"]
    strides = op.attributes["strides"] or [1] * len(starts)
    slices = list(map(slice, starts, op.attributes["limit_indices"], strides))
    op.program.add(SliceOp(op.inputs, op.output, slices))


@_reads("dynamic_slice")
def _dynamic_slice(op: FrameworkOp) -> None:
    """A slice where its start is known, and otherwise a lookup."""
    slices = []
    indexed_axes = []
    for axis, (length, size) in enumerate(zip(op.shape(op.inputs[0]), op.attributes["slice_sizes"], strict=True)):
        start = op.scalar(1 + axis)
        if start is None and size < length:
            indexed_axes.append(axis)
        clamped = min(max(int(start or 0), 0), length - size)
        slices.append(slice(clamped, clamped + size))
    if indexed_axes:
        op.program.add(GatherOp(op.inputs, op.output, indexed_axes))
    else:
        op.program.add(SliceOp(op.inputs[:1], op.output, slices))


# Layers


@_reads("gather")
def _gather(op: FrameworkOp) -> None:
    op.program.add(GatherOp(op.inputs, op.output, op.attributes["dimension_numbers"].start_index_map))


@_reads("dot_general")
def _dot(op: FrameworkOp) -> None:
    _add_product(op, op.attributes["dimension_numbers"])


@_reads("ragged_dot")
def _ragged_dot(op: FrameworkOp) -> None:
    _add_product(op, (((1,), (1,)), ((), ())), group_axes=(0,))


@_reads("ragged_dot_general")
def _ragged_dot_general(op: FrameworkOp) -> None:
    numbers = op.attributes["ragged_dot_dimension_numbers"]
    if numbers.rhs_group_dimensions:
        _add_product(op, numbers.dot_dimension_numbers, numbers.rhs_group_dimensions)
    else:
        opaque(op)


def _add_product(op: FrameworkOp, dimension_numbers: Any, group_axes: Sequence[int] = ()) -> None:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    shared = dict(zip([*right_summed, *right_batch], [*left_summed, *left_batch], strict=True))
    left = list(range(len(op.shape(op.inputs[0]))))
    right = [shared.get(axis, len(left) + axis) for axis in range(len(op.shape(op.inputs[1])))]
    not_free = [*shared.values(), *(right[axis] for axis in group_axes)]
    free = [label for label in (*left, *right) if label not in not_free]
    op.program.add(ContractionOp(op.inputs, op.output, left, right, [*left_batch, *free], group_axes))


@_reads("conv_general_dilated")
def _convolution(op: FrameworkOp) -> None:
    data, kernel, result = op.attributes["dimension_numbers"]
    convolution = ConvolutionOp(op.inputs, op.output, data, kernel, result, None)
    if all(factor == 1 for factor in op.attributes["lhs_dilation"]):
        convolution.padding = _padding(op.attributes["padding"])
        convolution.strides = op.attributes["window_strides"]
        convolution.dilations = op.attributes["rhs_dilation"]
    op.program.add(convolution)


@_reads("pad")
def _pad(op: FrameworkOp) -> None:
    op.program.add(WindowOp(op.inputs, op.output, WindowKind.PAD, _padding(op.attributes["padding_config"])))


@_reads(*_POOLS)
def _pool(op: FrameworkOp) -> None:
    padding = _padding(op.attributes["padding"])
    window = op.attributes["window_dimensions"]
    for output in op.outputs:
        op.program.add(WindowOp(op.inputs, output, _POOLS[op.name], padding, window, op.attributes["window_strides"]))


def _padding(amounts: Sequence[Sequence[int]]) -> Padding:
    return tuple((int(axis[0]), int(axis[1])) for axis in amounts)
