"""The values of a program that are computed from weights alone, and the weights in each."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from bridge.core.regions import Shape
from bridge.migration.trace import grids
from bridge.migration.trace.grids import Grid
from bridge.migration.trace.operations import ConcatenateOp, ElementwiseOp, Op, Pointwise, Value, applies
from bridge.migration.trace.program import Program
from bridge.migration.trace.weight_use import WeightRole


class Ingredient(NamedTuple):
    """A weight inside a value that no data has reached."""

    grid: Grid
    is_aligned: bool = True  # the grid still has the value's shape
    is_negated: bool = False
    is_rooted: bool = False
    shift: float = 0.0

    def role_in(self, op: Op, position: int) -> WeightRole:
        """Where it meets the data, as the operand at this position of anything but a product or a lookup."""
        if not self.is_aligned:
            return WeightRole.OTHER
        if applies(op, Pointwise.MULTIPLY, Pointwise.DIVIDE):
            return WeightRole.VARIANCE if self.is_rooted else WeightRole.SCALE
        if applies(op, Pointwise.ADD, Pointwise.SUBTRACT):
            return WeightRole.BIAS if self.is_negated == _negates(op, position) else WeightRole.MEAN
        return WeightRole.OTHER


class StoredTensor(NamedTuple):
    """A weight, among all the weights laid end to end."""

    name: str
    shape: Shape
    start: int  # the number of its first element


class WeightExpressions:
    """The ingredients of each value that has weights in it and no data. The elements of all weights are numbered."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._ingredients: dict[Value, tuple[Ingredient, ...]] = {}
        self._tensors: list[StoredTensor] = []
        start = 0
        for name, value in program.weights.items():
            shape = program.shapes[value] or ()
            self._tensors.append(StoredTensor(name, shape, start))
            if prod(shape):
                self._ingredients[value] = (Ingredient(grids.numbered(shape, offset=start)),)
            start += prod(shape)
        self._starts = [tensor.start for tensor in self._tensors]

    def __contains__(self, value: Value) -> bool:
        return value in self._ingredients

    def ingredients(self, value: Value) -> tuple[Ingredient, ...]:
        return self._ingredients.get(value, ())

    def tensor_at(self, number: int) -> StoredTensor:
        """The weight that has an element."""
        return self._tensors[bisect_right(self._starts, number) - 1]

    def main_grid(self, value: Value, needed: Iterable[int] = ()) -> Grid | None:
        """Of the weights in a value, as under weight normalisation, the one that varies along the most axes.

        None if that one is broadcast along one of the `needed` axes.
        """
        aligned = [ingredient.grid for ingredient in self.ingredients(value) if ingredient.is_aligned]
        grid = max(aligned, key=lambda grid: len(grid.varying), default=None)
        if grid is None or any(len(grid.axes[axis]) > 1 and axis not in grid.varying for axis in needed):
            return None
        return grid

    def follow(self, op: Op) -> None:
        """Records the result of an operation that has no data among its operands."""
        if isinstance(op, ConcatenateOp) and (joined := self._concatenated(op)):
            self._ingredients[op.output] = (Ingredient(joined),)
            return
        found = {}
        for position, value in enumerate(op.inputs):
            for ingredient in self.ingredients(value):
                moved = self._moved(ingredient, op, position)
                found[moved.grid.offset, moved.is_aligned] = moved
        self._ingredients[op.output] = tuple(found.values())

    def _concatenated(self, op: ConcatenateOp) -> Grid | None:
        parts = []
        for value in op.inputs:
            inside = self.ingredients(value)
            if len(inside) != 1 or not inside[0].is_aligned:
                return None
            parts.append(inside[0].grid)
        return grids.concatenated(parts, op.axis)

    def _moved(self, ingredient: Ingredient, op: Op, position: int) -> Ingredient:
        if isinstance(op, ElementwiseOp):
            ingredient = self._after_arithmetic(ingredient, op, position)
        if ingredient.is_aligned and (grid := grids.moved(op, ingredient.grid, self._program.shapes[op.output])):
            return ingredient._replace(grid=grid)
        return ingredient._replace(is_aligned=False)

    def _after_arithmetic(self, ingredient: Ingredient, op: ElementwiseOp, position: int) -> Ingredient:
        if _negates(op, position):
            return ingredient._replace(is_negated=not ingredient.is_negated)
        if op.function is Pointwise.ROOT:
            return ingredient._replace(is_rooted=True)
        return ingredient._replace(shift=ingredient.shift + constant_added(self._program, op))


def constant_added(program: Program, op: ElementwiseOp) -> float:
    if op.function is not Pointwise.ADD:
        return 0.0
    return sum(program.scalars.get(value, 0.0) for value in op.inputs)


def _negates(op: Op, position: int) -> bool:
    return applies(op, Pointwise.NEGATE) or (applies(op, Pointwise.SUBTRACT) and position == 1)
