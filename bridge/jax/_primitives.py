"""The meaning of JAX's primitives, as a program's operations. To add one, register a function with `_reads`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bridge.core.regions import Shape
from bridge.migration.trace.operations import (
    BroadcastOp,
    ConcatenateOp,
    ContractionOp,
    ConvolutionOp,
    ElementwiseOp,
    GatherOp,
    OpaqueOp,
    Padding,
    Pointwise,
    RandomOp,
    RankingOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    Value,
    WindowKind,
    WindowOp,
)
from bridge.migration.trace.program import Program

RANDOM = ("random_bits", "threefry2x32", "rng_bit_generator", "rng_uniform")
_FUNCTIONS = {
    "add": Pointwise.ADD,
    "add_any": Pointwise.ADD,
    "sub": Pointwise.SUBTRACT,
    "mul": Pointwise.MULTIPLY,
    "div": Pointwise.DIVIDE,
    "neg": Pointwise.NEGATE,
    "sqrt": Pointwise.ROOT,
    "rsqrt": Pointwise.ROOT,
    "integer_pow": Pointwise.POWER,
    "square": Pointwise.POWER,
    "exp": Pointwise.EXP,
    "log": Pointwise.LOG,
    "sin": Pointwise.SIN,
    "cos": Pointwise.COS,
    "min": Pointwise.MINIMUM,
    "clamp": Pointwise.CLAMP,
    "select_n": Pointwise.SELECT,
    "expm1": Pointwise.ELU,
    "log1p": Pointwise.SOFTPLUS,
    "logistic": Pointwise.SIGMOID,
    "tanh": Pointwise.TANH,
    "erf": Pointwise.ERF,
    "erfc": Pointwise.ERF,
    "complex": Pointwise.COMPLEX,
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), Pointwise.COMPARE),
    **dict.fromkeys(("abs", "sign", "floor", "ceil", "round", "rem"), Pointwise.OTHER),
    **dict.fromkeys(("and", "or", "not", "is_finite", "real", "imag", "conj"), Pointwise.OTHER),
}
_POOLS = {
    "reduce_window_max": WindowKind.MAX_POOL,
    "reduce_window_sum": WindowKind.AVERAGE_POOL,
    "reduce_window_min": WindowKind.OTHER,
    "reduce_window": WindowKind.OTHER,
}


@dataclass
class Equation:
    """One application of a primitive, with its operands and results as values of a program."""

    program: Program
    name: str
    parameters: Mapping[str, Any]
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def shape(self, position: int = 0) -> Shape:
        return self.program.shapes[self.inputs[position]] or ()

    def scalar(self, position: int) -> float | None:
        return self.program.scalars.get(self.inputs[position])


Reader = Callable[[Equation], None]
_READERS: dict[str, Reader] = {}


def describe(equation: Equation) -> None:
    """Adds to the program the operations that an equation stands for."""
    _READERS.get(equation.name, _opaque)(equation)


def _reads(*names: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        _READERS.update(dict.fromkeys(names, reader))
        return reader

    return register


def _opaque(eq: Equation) -> None:
    for output in eq.outputs:
        eq.program.add(OpaqueOp(eq.inputs, output, eq.name))


@_reads(*RANDOM)
def _random(eq: Equation) -> None:
    for output in eq.outputs:
        eq.program.add(RandomOp(eq.inputs, output))


# Elementwise functions


@_reads(*_FUNCTIONS)
def _elementwise(eq: Equation) -> None:
    eq.program.add(ElementwiseOp(eq.inputs, eq.output, _FUNCTIONS[eq.name]))


@_reads("max")
def _maximum(eq: Equation) -> None:
    function = Pointwise.RELU if 0 in (eq.scalar(0), eq.scalar(1)) else Pointwise.MAXIMUM
    eq.program.add(ElementwiseOp(eq.inputs, eq.output, function))


@_reads("pow")
def _power(eq: Equation) -> None:
    function = Pointwise.ROOT if eq.scalar(1) in (0.5, -0.5) else Pointwise.POWER
    eq.program.add(ElementwiseOp(eq.inputs, eq.output, function))


# Rearrangements


@_reads("squeeze", "expand_dims", "convert_element_type", "reduce_precision")
def _same_elements(eq: Equation) -> None:
    eq.program.add(ReshapeOp(eq.inputs, eq.output))


@_reads("reshape")
def _reshape(eq: Equation) -> None:
    array = eq.inputs[0]
    if (order := eq.parameters["dimensions"]) is not None:
        shape = tuple(eq.shape()[axis] for axis in order)
        array = eq.program.derive(TransposeOp, [array], shape, order)
    eq.program.add(ReshapeOp([array], eq.output))


@_reads("transpose")
def _transpose(eq: Equation) -> None:
    eq.program.add(TransposeOp(eq.inputs, eq.output, eq.parameters["permutation"]))


@_reads("broadcast_in_dim")
def _broadcast(eq: Equation) -> None:
    eq.program.add(BroadcastOp(eq.inputs, eq.output, eq.parameters["broadcast_dimensions"]))


@_reads("tile")
def _tile(eq: Equation) -> None:
    eq.program.add_tile(eq.inputs[0], eq.parameters["reps"], eq.output)


@_reads("concatenate")
def _concatenate(eq: Equation) -> None:
    eq.program.add(ConcatenateOp(eq.inputs, eq.output, eq.parameters["dimension"]))


@_reads("stack")
def _stack(eq: Equation) -> None:
    eq.program.add_stack(eq.inputs, eq.parameters["axis"], eq.output)


@_reads("unstack")
def _unstack(eq: Equation) -> None:
    for position, output in enumerate(eq.outputs):
        eq.program.add_item(eq.inputs[0], eq.parameters["axis"], position, output)


@_reads("split")
def _split(eq: Equation) -> None:
    eq.program.add_split(eq.inputs[0], eq.parameters["axis"], eq.outputs)


@_reads("rev")
def _reverse(eq: Equation) -> None:
    eq.program.add_flip(eq.inputs[0], eq.parameters["dimensions"], eq.output)


@_reads("slice")
def _slice(eq: Equation) -> None:
    starts = eq.parameters["start_indices"]
    strides = eq.parameters["strides"] or [1] * len(starts)
    slices = list(map(slice, starts, eq.parameters["limit_indices"], strides))
    eq.program.add(SliceOp(eq.inputs, eq.output, slices))


@_reads("dynamic_slice")
def _dynamic_slice(eq: Equation) -> None:
    """A slice where its start is known, and otherwise a lookup."""
    slices = []
    indexed_axes = []
    for axis, (length, size) in enumerate(zip(eq.shape(), eq.parameters["slice_sizes"], strict=True)):
        start = eq.scalar(1 + axis)
        if start is None and size < length:
            indexed_axes.append(axis)
        clamped = min(max(int(start or 0), 0), length - size)
        slices.append(slice(clamped, clamped + size))
    if indexed_axes:
        eq.program.add(GatherOp(eq.inputs, eq.output, indexed_axes))
    else:
        eq.program.add(SliceOp(eq.inputs[:1], eq.output, slices))


# Layers


@_reads("gather")
def _gather(eq: Equation) -> None:
    eq.program.add(GatherOp(eq.inputs, eq.output, eq.parameters["dimension_numbers"].start_index_map))


@_reads("dot_general")
def _dot(eq: Equation) -> None:
    _add_product(eq, eq.parameters["dimension_numbers"])


@_reads("ragged_dot")
def _ragged_dot(eq: Equation) -> None:
    _add_product(eq, (((1,), (1,)), ((), ())), group_axes=(0,))


@_reads("ragged_dot_general")
def _ragged_dot_general(eq: Equation) -> None:
    numbers = eq.parameters["ragged_dot_dimension_numbers"]
    if numbers.rhs_group_dimensions:
        _add_product(eq, numbers.dot_dimension_numbers, numbers.rhs_group_dimensions)
    else:
        _opaque(eq)


def _add_product(eq: Equation, dimension_numbers: Any, group_axes: Sequence[int] = ()) -> None:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    shared = dict(zip([*right_summed, *right_batch], [*left_summed, *left_batch], strict=True))
    left = list(range(len(eq.shape(0))))
    right = [shared.get(axis, len(left) + axis) for axis in range(len(eq.shape(1)))]
    not_free = [*shared.values(), *(right[axis] for axis in group_axes)]
    free = [label for label in (*left, *right) if label not in not_free]
    eq.program.add(ContractionOp(eq.inputs, eq.output, left, right, [*left_batch, *free], group_axes))


@_reads("argmax", "argmin", "top_k", "approx_top_k", "sort")
def _ranking(eq: Equation) -> None:
    for output in eq.outputs:
        eq.program.add(RankingOp(eq.inputs, output, eq.name))


@_reads("conv_general_dilated")
def _convolution(eq: Equation) -> None:
    data, kernel, result = eq.parameters["dimension_numbers"]
    op = ConvolutionOp(eq.inputs, eq.output, data, kernel, result, None)
    if all(factor == 1 for factor in eq.parameters["lhs_dilation"]):
        op.padding = _padding(eq.parameters["padding"])
        op.strides = eq.parameters["window_strides"]
        op.dilations = eq.parameters["rhs_dilation"]
    eq.program.add(op)


@_reads("pad")
def _pad(eq: Equation) -> None:
    eq.program.add(WindowOp(eq.inputs, eq.output, WindowKind.PAD, _padding(eq.parameters["padding_config"])))


@_reads(*_POOLS)
def _pool(eq: Equation) -> None:
    padding = _padding(eq.parameters["padding"])
    window = eq.parameters["window_dimensions"]
    for output in eq.outputs:
        eq.program.add(WindowOp(eq.inputs, output, _POOLS[eq.name], padding, window, eq.parameters["window_strides"]))


def _padding(amounts: Sequence[Sequence[int]]) -> Padding:
    return tuple((int(axis[0]), int(axis[1])) for axis in amounts)
