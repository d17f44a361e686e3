"""Numbers the elements of an array, and follows those numbers through rearrangements, without making the array."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from bridge.core.regions import Shape
from bridge.migration.trace.operations import BroadcastOp, ElementwiseOp, Op, ReshapeOp, SliceOp, TransposeOp

_LONGEST_AXIS = 1 << 25


class Grid(NamedTuple):
    """An element's number is `offset` plus one entry of each axis. Every axis starts at zero."""

    offset: int
    axes: tuple[np.ndarray, ...]

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.axes))

    @property
    def varying(self) -> list[int]:
        """The axes along which the number changes. The others are broadcast."""
        return [position for position, axis in enumerate(self.axes) if axis.any()]

    def merged(self, positions: Iterable[int]) -> np.ndarray:
        return _outer_sum([self.axes[position] for position in positions])

    def transposed(self, order: Sequence[int]) -> Grid:
        return Grid(self.offset, tuple(self.axes[position] for position in order))

    def broadcast(self, shape: Shape, positions: Sequence[int] | None = None) -> Grid:
        """By default, as NumPy does."""
        if positions is None:
            positions = range(len(shape) - len(self.axes), len(shape))
        own = dict(zip(positions, self.axes, strict=True))
        axes = (own[n] if n in own and len(own[n]) == size else _zeros(size) for n, size in enumerate(shape))
        return Grid(self.offset, tuple(axes))

    def sliced(self, slices: Sequence[slice]) -> Grid | None:
        axes = [axis[part] for axis, part in zip(self.axes, slices, strict=True)]
        if not all(map(len, axes)):
            return None
        return Grid(self.offset + sum(int(axis[0]) for axis in axes), tuple(axis - axis[0] for axis in axes))

    def reshaped(self, shape: Shape) -> Grid | None:
        """None if the numbers are no longer a sum over the axes."""
        if shape == self.shape:
            return self
        if prod(shape) != prod(self.shape) or 0 in shape:
            return None
        old = [axis for axis in self.axes if len(axis) > 1]
        sizes = [size for size in shape if size > 1]
        new = []
        while old:
            joined, cut = [old.pop(0)], [sizes.pop(0)]
            while (have := prod(map(len, joined))) != prod(cut):
                if have < prod(cut):
                    joined.append(old.pop(0))
                else:
                    cut.append(sizes.pop(0))
            axes = _separated(_outer_sum(joined), cut) if have <= _LONGEST_AXIS else None
            if axes is None:
                return None
            new += axes
        return Grid(self.offset, tuple(new.pop(0) if size > 1 else _zeros(1) for size in shape))

    def resized(self, shape: Shape) -> Grid | None:
        """An axis that changes its size is numbered afresh, at the same spacing."""
        if len(shape) != len(self.axes):
            return None
        axes = []
        for axis, size in zip(self.axes, shape, strict=True):
            if len(axis) == 1 and size > 1:
                return None
            axes.append(axis if len(axis) == size else np.arange(size, dtype=np.int64) * int(np.abs(axis[1:]).min()))
        return Grid(self.offset, tuple(axes))


def numbered(shape: Shape, positions: Sequence[int] | None = None, offset: int = 0, slack: int = 1) -> Grid:
    """Counts over the axes at `positions`, the last fastest. `slack` leaves room for each axis to grow."""
    axes, stride = [_zeros(size) for size in shape], 1
    for position in reversed(range(len(shape)) if positions is None else positions):
        axes[position] = np.arange(shape[position], dtype=np.int64) * stride
        stride *= shape[position] * slack
    return Grid(offset, tuple(axes))


def concatenated(grids: Sequence[Grid], position: int) -> Grid | None:
    first = grids[0]
    for grid in grids[1:]:
        if not all(n == position or np.array_equal(axis, first.axes[n]) for n, axis in enumerate(grid.axes)):
            return None
    joined = np.concatenate([grid.axes[position] + grid.offset - first.offset for grid in grids])
    return Grid(first.offset, (*first.axes[:position], joined, *first.axes[position + 1 :]))


def moved(op: Op, grid: Grid, shape: Shape | None) -> Grid | None:
    """The grid of an operation's result, of this shape, from an operand's. None if elements cannot be followed."""
    if isinstance(op, TransposeOp):
        return grid.transposed(op.order)
    if isinstance(op, SliceOp):
        return grid.sliced(op.slices)
    if shape is None:
        return None
    if isinstance(op, ReshapeOp):
        return grid.reshaped(shape)
    if isinstance(op, BroadcastOp):
        return grid.broadcast(shape, op.axes)
    return grid.broadcast(shape) if isinstance(op, ElementwiseOp) else None


def _zeros(size: int) -> np.ndarray:
    return np.zeros(size, np.int64)


def _outer_sum(axes: Sequence[np.ndarray]) -> np.ndarray:
    total = axes[0] if axes else _zeros(1)
    for axis in axes[1:]:
        total = np.add.outer(total, axis).ravel()
    return total


def _separated(numbers: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray] | None:
    if len(sizes) == 1:
        return [numbers]
    axes = [numbers[:: prod(sizes[n + 1 :])][:size] for n, size in enumerate(sizes)]
    return axes if np.array_equal(_outer_sum(axes), numbers) else None
