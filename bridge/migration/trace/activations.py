"""What is known of the values that data has reached: the terms that each sums, and where its elements came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bridge.migration.trace.grids import Grid
from bridge.migration.trace.operations import BroadcastOp, ReshapeOp, SliceOp, TransposeOp, Value
from bridge.migration.trace.program import Program
from bridge.migration.trace.weight_use import Use


@dataclass(eq=False)
class Term:
    """A kernel's result or a bias, inside a value. The grid says which of the use's outputs each element has."""

    use: Use
    grid: Grid
    is_whole: bool = True  # no slice has cut its outputs
    is_summed: bool = False  # its sum has ended, so what is added later is not interchangeable with it
    is_consumed: bool = False  # something other than a sum or a rearrangement has taken it

    def outputs(self) -> np.ndarray:
        if self.is_whole:
            return np.arange(len(self.use.outputs))
        found = np.unique(self.grid.merged(self.grid.varying) + self.grid.offset)
        if not self.use.is_routed:
            return found
        # A row is the result of one expert, so a cut of it is a cut of them all.
        starts = np.arange(0, len(self.use.outputs), len(self.use.outputs) // self.use.stack_size)
        return np.ravel(np.add.outer(starts, found))


class Pick(NamedTuple):
    """Rows that were looked up in a table, and may yet prove to be some experts' kernels or biases."""

    table: Use
    grid: Grid  # of one row's elements, in the value's shape

    @property
    def stacked(self) -> Grid:
        """With a first axis for the rows."""
        return Grid(self.grid.offset, (self.table.inputs, *self.grid.axes))


class Activation(NamedTuple):
    """A value that depends on the model's inputs."""

    terms: tuple[Term, ...] = ()
    shift: float = 0.0  # a constant that has been added to the terms
    scale: float = 1.0  # by which they have been multiplied, as in x / 6 + 0.5
    behind: str = ""  # an unknown layer since the last kernel
    origin: Grid | None = None  # where each element was in the result of the last kernel
    scores_of: tuple[Value, Value] | None = None  # for attention scores, `origin` marks the axes of the second instead
    pick: Pick | None = None
    is_weighed: bool = False  # the scores have been through a softmax or the like, so the products cannot be regrouped

    @property
    def live_terms(self) -> list[Term]:
        return [term for term in self.terms if not term.is_consumed]

    def order_along(self, axes: Sequence[int], count: int) -> np.ndarray | None:
        """The order that puts `count` elements along these axes back as the last kernel made them."""
        if self.origin is None or self.scores_of:
            return None
        numbers = self.origin.merged(axes)
        return np.argsort(numbers) if len(np.unique(numbers)) == len(numbers) == count else None


def shared_values(program: Program) -> set[Value]:
    """Those that are read in several places, as the start of a residual branch is. Slices of a value count as one."""
    readers = Counter(port.value for port in program.outputs)
    whole_readers = readers.copy()  # also behind reshapes
    sliced: set[Value] = set()
    for op in reversed(program.ops):
        for value in set(op.inputs):
            readers[value] += 1
            if isinstance(op, SliceOp):
                sliced.add(value)
            elif isinstance(op, ReshapeOp | TransposeOp | BroadcastOp):
                whole_readers[value] += whole_readers[op.output]
                if op.output in sliced:
                    sliced.add(value)
            else:
                whole_readers[value] += 1
    return {value for value, count in readers.items() if count > 1 and whole_readers[value] + (value in sliced) > 1}
