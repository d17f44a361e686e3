"""Builds a program whose instructions are NumPy's, from arrays that have only a shape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np

from bridge.core.regions import Shape
from bridge.migration.trace.program import (
    Contraction,
    Convolution,
    Does,
    Engine,
    Instruction,
    Padding,
    Program,
    Value,
    Window,
)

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
        self, does: Does, inputs: Sequence[SketchArray], shape: Sequence[int], detail: Any, run: Callable[..., Any]
    ) -> SketchArray:
        output, values = self.new(shape), [array.value for array in inputs]
        self.program.means(does, values, output.value, detail)
        self.program.instructions.append(Instruction(lambda *arrays: [run(*arrays)], values, [output.value]))
        return output

    def opaque(self, inputs: Sequence[SketchArray], shape: Sequence[int], name: str) -> SketchArray:
        """A program with one of these can only be analysed. It has an instruction so that its inputs are not pruned."""

        def run(*arrays: np.ndarray) -> None:
            raise NotUnderstood(f"{name} cannot be run")

        result = self.emit(Does.OTHER, inputs, shape, name, run)
        self.program.unknown[result.value] = name
        return result


@dataclass(frozen=True, eq=False)
class SketchArray:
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

    def apply(self, name: str, function: Callable[..., Any], *others: SketchArray | float) -> SketchArray:
        """Elementwise. `name` is the one that traces give the function."""
        operands = [
            self,
            *(other if isinstance(other, SketchArray) else self.sketch.constant(other) for other in others),
        ]
        rank = max(operand.rank for operand in operands)
        padded = [(1,) * (rank - operand.rank) + operand.shape for operand in operands]
        shape = [max(sizes) for sizes in zip(*padded, strict=True)]
        if any(size not in (1, full) for own in padded for size, full in zip(own, shape, strict=True)):
            raise NotUnderstood(f"the shapes {padded} do not broadcast")
        return self.sketch.emit(Does.ELEMENTWISE, operands, shape, name, function)

    def __add__(self, other: SketchArray | float) -> SketchArray:
        return self.apply("add", np.add, other)

    def __sub__(self, other: SketchArray | float) -> SketchArray:
        return self.apply("subtract", np.subtract, other)

    def __mul__(self, other: SketchArray | float) -> SketchArray:
        return self.apply("multiply", np.multiply, other)

    def __truediv__(self, other: SketchArray | float) -> SketchArray:
        return self.apply("divide", np.divide, other)

    def __matmul__(self, kernel: SketchArray) -> SketchArray:
        rows = "abcdefghijklmnopqrstuvw"[: self.rank - 1]
        return self.einsum(f"{rows}y,yz->{rows}z", kernel)

    def root(self) -> SketchArray:
        return self.apply("root", np.sqrt)

    def reshape(self, shape: Sequence[int]) -> SketchArray:
        rest = prod(self.shape) // max(1, prod(size for size in shape if size != -1))
        sizes = [rest if size == -1 else size for size in shape]
        if prod(sizes) != prod(self.shape):
            raise NotUnderstood(f"the shape {self.shape} cannot become {tuple(shape)}")
        return self.sketch.emit(Does.RESHAPE, [self], sizes, None, lambda x: np.reshape(x, sizes))

    def transpose(self, order: Sequence[int]) -> SketchArray:
        if sorted(order) != list(range(self.rank)):
            raise NotUnderstood(f"{list(order)} is no order of {self.rank} axes")
        shape = [self.shape[axis] for axis in order]
        return self.sketch.emit(Does.TRANSPOSE, [self], shape, order, lambda x: np.transpose(x, order))

    def moved(self, axis: int, to: int) -> SketchArray:
        order = [other for other in range(self.rank) if other != self.axis(axis)]
        order.insert(self.axis(to), self.axis(axis))
        return self.transpose(order)

    def cut(self, axis: int, part: slice) -> SketchArray:
        slices = [part if other == self.axis(axis) else slice(None) for other in range(self.rank)]
        shape = [len(range(size)[own]) for size, own in zip(self.shape, slices, strict=True)]
        return self.sketch.emit(Does.SLICE, [self], shape, slices, lambda x: x[tuple(slices)])

    def split(self, count: int) -> list[SketchArray]:
        size = self.shape[self.axis(-1)] // count
        return [self.cut(-1, slice(number * size, (number + 1) * size)) for number in range(count)]

    def item(self, axis: int, position: int) -> SketchArray:
        return self.cut(axis, slice(position, position + 1)).reshape(self.shape[:axis] + self.shape[axis + 1 :])

    def reduce(self, function: Callable[..., Any], axes: Sequence[int]) -> SketchArray:
        """Keeps the axes, with the size 1."""
        over = tuple({self.axis(axis) for axis in axes})
        shape = [1 if axis in over else size for axis, size in enumerate(self.shape)]
        return self.sketch.emit(Does.OTHER, [self], shape, "reduce", lambda x: function(x, over, keepdims=True))

    def slide(self, shape: Sequence[int], padding: Padding | None, run: Callable[..., Any]) -> SketchArray:
        return self.sketch.emit(Does.SLIDE, [self], shape, Window("window", padding), run)

    def einsum(self, equation: str, other: SketchArray) -> SketchArray:
        operands, _, result = equation.partition("->")
        left, _, right = operands.partition(",")
        sizes = dict(zip(left + right, self.shape + other.shape, strict=False))
        shapes = tuple(tuple(sizes.get(label) for label in labels) for labels in (left, right))
        is_plain = all(len(set(labels)) == len(labels) for labels in (left, right, result))
        if shapes != (self.shape, other.shape) or not is_plain or not sizes.keys() >= set(result):
            raise NotUnderstood(f"the shapes {self.shape} and {other.shape} do not fit {equation}")
        shape, labels = [sizes[label] for label in result], Contraction(left, right, result)
        return self.sketch.emit(
            Does.CONTRACT, [self, other], shape, labels, lambda a, b: np.einsum(equation, a, b, optimize=True)
        )

    def look_up(self, rows: SketchArray) -> SketchArray:
        shape = (*rows.shape, *self.shape[1:])
        return self.sketch.emit(
            Does.LOOK_UP, [self, rows], shape, (0,), lambda table, at: table.take(at.astype(int), 0, mode="clip")
        )

    def convolve(
        self, kernel: SketchArray, padding: Padding, strides: Shape, dilations: Shape, spreads: Shape | None = None
    ) -> SketchArray:
        """Channels are last, and the kernel is (*window, in / groups, out). `spreads` dilate the input."""
        if kernel.rank != self.rank or self.shape[-1] % kernel.shape[-2]:
            raise NotUnderstood(f"the kernel {kernel.shape} does not fit {self.shape}")
        *window, per_group, features = kernel.shape
        groups, apart = self.shape[-1] // per_group, spreads or (1,) * len(window)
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

        last, data = self.rank - 1, (0, self.rank - 1, *range(1, self.rank - 1))
        detail = Convolution(data, (last, last - 1, *range(last - 1)), data, None if spreads else padding)
        return self.sketch.emit(Does.CONVOLVE, [self, kernel], shape, detail, run)


def concatenate(arrays: Sequence[SketchArray], axis: int) -> SketchArray:
    first = arrays[0]
    axis = first.axis(axis)
    if len({(array.rank, array.shape[:axis], array.shape[axis + 1 :]) for array in arrays}) > 1:
        raise NotUnderstood(f"the shapes {[array.shape for array in arrays]} cannot be joined")
    shape = (*first.shape[:axis], sum(array.shape[axis] for array in arrays), *first.shape[axis + 1 :])
    return first.sketch.emit(Does.CONCATENATE, arrays, shape, axis, lambda *parts: np.concatenate(parts, axis))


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
