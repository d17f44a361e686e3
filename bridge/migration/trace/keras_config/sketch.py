"""Builds a program whose instructions are NumPy's, from arrays that have only a shape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from typing import Any, Concatenate

import numpy as np

from bridge.core.regions import Shape
from bridge.migration.trace.operations import (
    ConcatenateOp,
    ContractionOp,
    ConvolutionOp,
    ElementwiseOp,
    GatherOp,
    Op,
    OpaqueOp,
    Padding,
    Pointwise,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    UnknownLayerOp,
    Value,
    WindowKind,
    WindowOp,
)
from bridge.migration.trace.program import Details, Engine, Instruction, Program

_MOST_VALUES = 1_000_000
_MOST_ELEMENTS = 1 << 31


class NotUnderstood(Exception):
    """The configuration asks for something that has no program here, or that does not fit its weights."""


@contextmanager
def _quietly() -> Iterator[None]:
    with np.errstate(all="ignore"):
        yield


def _put(array: np.ndarray) -> np.ndarray:
    found = np.asarray(array)
    return found.astype(np.float32) if found.dtype.itemsize < 4 and found.dtype.kind not in "iub" else found


class Sketch:
    """A program under construction, whose instructions are NumPy's."""

    def __init__(self) -> None:
        self.program = Program(Engine("Keras", _put, _quietly))

    def new(self, shape: Sequence[int]) -> SketchArray:
        if min(shape, default=1) < 1 or prod(shape) > _MOST_ELEMENTS or len(self.program.shapes) > _MOST_VALUES:
            raise NotUnderstood(f"an array would have the shape {tuple(shape)}, or there would be too many")
        return SketchArray(self, self.program.value(tuple(shape)), tuple(shape))

    def weight(self, key: str, shape: Shape) -> SketchArray:
        if key not in self.program.weights:
            self.program.weights[key] = self.new(shape).value
        return SketchArray(self, self.program.weights[key], shape)

    def constant(self, values: Any) -> SketchArray:
        array = np.asarray(values, np.float32)
        return SketchArray(self, self.program.constant(array), array.shape)

    def zeros(self, shape: Sequence[int]) -> SketchArray:
        array = self.new(shape)
        self.program.fix(array.value, np.broadcast_to(np.float32(0), shape))
        return array

    def emit(
        self,
        run: Callable[..., Any],
        op_type: Callable[Concatenate[Sequence[Value], Value, Details], Op],
        inputs: Sequence[SketchArray],
        shape: Sequence[int],
        /,
        *details: Details.args,
        **named: Details.kwargs,
    ) -> SketchArray:
        """Adds an operation, with the NumPy function that computes it."""
        output = self.new(shape)
        values = [array.value for array in inputs]
        self.program.add(op_type(values, output.value, *details, **named))
        self.program.instructions.append(Instruction(lambda *arrays: [run(*arrays)], values, [output.value]))
        return output

    def opaque(self, inputs: Sequence[SketchArray], shape: Sequence[int], name: str) -> SketchArray:
        """A program with one of these can only be analysed. It has an instruction so that its inputs are not pruned."""

        def run(*arrays: np.ndarray) -> None:
            raise NotUnderstood(f"{name} cannot be run")

        return self.emit(run, UnknownLayerOp, inputs, shape, name)


@dataclass(frozen=True, eq=False)
class SketchArray:
    """A value of a sketch. Computing with it adds operations to the program."""

    sketch: Sketch
    value: Value
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise NotUnderstood(f"an array of the shape {self.shape} has no axis {axis}")
        return axis % self.rank

    def apply(self, function: Pointwise, run: Callable[..., Any], *others: SketchArray | float) -> SketchArray:
        """Elementwise."""
        operands = [
            self,
            *(other if isinstance(other, SketchArray) else self.sketch.constant(other) for other in others),
        ]
        rank = max(operand.rank for operand in operands)
        padded = [(1,) * (rank - operand.rank) + operand.shape for operand in operands]
        shape = [max(sizes) for sizes in zip(*padded, strict=True)]
        if any(size not in (1, full) for own in padded for size, full in zip(own, shape, strict=True)):
            raise NotUnderstood(f"the shapes {padded} do not broadcast")
        return self.sketch.emit(run, ElementwiseOp, operands, shape, function)

    def __add__(self, other: SketchArray | float) -> SketchArray:
        return self.apply(Pointwise.ADD, np.add, other)

    def __sub__(self, other: SketchArray | float) -> SketchArray:
        return self.apply(Pointwise.SUBTRACT, np.subtract, other)

    def __mul__(self, other: SketchArray | float) -> SketchArray:
        return self.apply(Pointwise.MULTIPLY, np.multiply, other)

    def __truediv__(self, other: SketchArray | float) -> SketchArray:
        return self.apply(Pointwise.DIVIDE, np.divide, other)

    def __matmul__(self, kernel: SketchArray) -> SketchArray:
        rows = "abcdefghijklmnopqrstuvw"[: self.rank - 1]
        return self.einsum(f"{rows}y,yz->{rows}z", kernel)

    def root(self) -> SketchArray:
        return self.apply(Pointwise.ROOT, np.sqrt)

    def reshape(self, shape: Sequence[int]) -> SketchArray:
        rest = prod(self.shape) // max(1, prod(size for size in shape if size != -1))
        sizes = [rest if size == -1 else size for size in shape]
        if prod(sizes) != prod(self.shape):
            raise NotUnderstood(f"the shape {self.shape} cannot become {tuple(shape)}")
        return self.sketch.emit(lambda x: np.reshape(x, sizes), ReshapeOp, [self], sizes)

    def transpose(self, order: Sequence[int]) -> SketchArray:
        if sorted(order) != list(range(self.rank)):
            raise NotUnderstood(f"{list(order)} is no order of {self.rank} axes")
        shape = [self.shape[axis] for axis in order]
        return self.sketch.emit(lambda x: np.transpose(x, order), TransposeOp, [self], shape, order)

    def moved(self, axis: int, to: int) -> SketchArray:
        order = [other for other in range(self.rank) if other != self.axis(axis)]
        order.insert(self.axis(to), self.axis(axis))
        return self.transpose(order)

    def cut(self, axis: int, part: slice) -> SketchArray:
        slices = [part if other == self.axis(axis) else slice(None) for other in range(self.rank)]
        shape = [len(range(size)[own]) for size, own in zip(self.shape, slices, strict=True)]
        return self.sketch.emit(lambda x: x[tuple(slices)], SliceOp, [self], shape, slices)

    def split(self, count: int) -> list[SketchArray]:
        size = self.shape[self.axis(-1)] // count
        return [self.cut(-1, slice(number * size, (number + 1) * size)) for number in range(count)]

    def item(self, axis: int, position: int) -> SketchArray:
        return self.cut(axis, slice(position, position + 1)).reshape(self.shape[:axis] + self.shape[axis + 1 :])

    def reduce(self, function: Callable[..., Any], axes: Sequence[int]) -> SketchArray:
        """Keeps the axes, with the size 1."""
        over = tuple({self.axis(axis) for axis in axes})
        shape = [1 if axis in over else size for axis, size in enumerate(self.shape)]
        return self.sketch.emit(lambda x: function(x, over, keepdims=True), OpaqueOp, [self], shape, function.__name__)

    def slide(
        self, kind: WindowKind, shape: Sequence[int], padding: Padding | None, run: Callable[..., Any]
    ) -> SketchArray:
        return self.sketch.emit(run, WindowOp, [self], shape, kind, padding)

    def einsum(self, equation: str, other: SketchArray) -> SketchArray:
        operands, _, result = equation.partition("->")
        left, _, right = operands.partition(",")
        sizes = dict(zip(left + right, self.shape + other.shape, strict=False))
        shapes = tuple(tuple(sizes.get(label) for label in labels) for labels in (left, right))
        is_plain = all(len(set(labels)) == len(labels) for labels in (left, right, result))
        if shapes != (self.shape, other.shape) or not is_plain or not sizes.keys() >= set(result):
            raise NotUnderstood(f"the shapes {self.shape} and {other.shape} do not fit {equation}")
        shape = [sizes[label] for label in result]
        run = partial(np.einsum, equation, optimize=True)
        return self.sketch.emit(run, ContractionOp, [self, other], shape, list(left), list(right), list(result))

    def look_up(self, rows: SketchArray) -> SketchArray:
        def run(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
            return table.take(indices.astype(int), 0, mode="clip")

        return self.sketch.emit(run, GatherOp, [self, rows], (*rows.shape, *self.shape[1:]), (0,))

    def convolve(
        self, kernel: SketchArray, padding: Padding, strides: Shape, dilations: Shape, spreads: Shape | None = None
    ) -> SketchArray:
        """Channels are last, and the kernel is (*window, in / groups, out). `spreads` dilate the input."""
        if kernel.rank != self.rank or self.shape[-1] % kernel.shape[-2]:
            raise NotUnderstood(f"the kernel {kernel.shape} does not fit {self.shape}")
        *window, per_group, features = kernel.shape
        groups = self.shape[-1] // per_group
        apart = spreads or (1,) * len(window)
        spread = [(size - 1) * step + 1 for size, step in zip(self.shape[1:-1], apart, strict=True)]
        shape = (self.shape[0], *window_counts(spread, window, padding, strides, dilations), features)
        if features % groups:
            raise NotUnderstood(f"the kernel {kernel.shape} does not fit {self.shape}")

        def run(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
            dilated = np.zeros((len(x), *spread, x.shape[-1]), weights.dtype)
            dilated[(slice(None), *(slice(None, None, step) for step in apart))] = x
            total = np.zeros((groups, prod(shape[:-1]), features // groups), weights.dtype)
            for at, seen in taps(padded(dilated, padding, 0), window, strides, dilations, shape[1:-1]):
                rows = seen.reshape(-1, groups, per_group).swapaxes(0, 1)
                total += rows @ weights[at].reshape(per_group, groups, -1).swapaxes(0, 1)
            return total.swapaxes(0, 1).reshape(shape)

        last = self.rank - 1
        axes = (0, last, *range(1, last))
        kernel_axes = (last, last - 1, *range(last - 1))
        if spreads:
            return self.sketch.emit(run, ConvolutionOp, [self, kernel], shape, axes, kernel_axes, axes, None)
        return self.sketch.emit(
            run, ConvolutionOp, [self, kernel], shape, axes, kernel_axes, axes, padding, strides, dilations
        )


def concatenate(arrays: Sequence[SketchArray], axis: int) -> SketchArray:
    first = arrays[0]
    axis = first.axis(axis)
    if len({(array.rank, array.shape[:axis], array.shape[axis + 1 :]) for array in arrays}) > 1:
        raise NotUnderstood(f"the shapes {[array.shape for array in arrays]} cannot be joined")
    shape = (*first.shape[:axis], sum(array.shape[axis] for array in arrays), *first.shape[axis + 1 :])
    return first.sketch.emit(lambda *parts: np.concatenate(parts, axis), ConcatenateOp, arrays, shape, axis)


def window_counts(
    sizes: Sequence[int], window: Sequence[int], padding: Padding, strides: Shape, dilations: Shape
) -> list[int]:
    axes = zip(sizes, window, padding, strides, dilations, strict=True)
    return [(size + sum(pad) - (width - 1) * gap - 1) // stride + 1 for size, width, pad, stride, gap in axes]


def padded(x: np.ndarray, padding: Padding, value: float) -> np.ndarray:
    """Along the axes between the batch and the channels. A negative amount crops."""
    grown = np.pad(x, [(0, 0), *((max(0, a), max(0, b)) for a, b in padding), (0, 0)], constant_values=value)
    return grown[(slice(None), *(slice(max(0, -a), b if b < 0 else None) for a, b in padding))]


def taps(
    x: np.ndarray, window: Sequence[int], strides: Shape, dilations: Shape, counts: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Each position in a window, with what it sees as the window slides."""
    for at in product(*map(range, window)):
        axes = zip(at, strides, dilations, counts, strict=True)
        yield at, x[(slice(None), *(slice(i * d, i * d + (n - 1) * s + 1, s) for i, s, d, n in axes))]
