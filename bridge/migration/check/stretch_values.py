"""The values that two models compute in a stretch, and where the two stop having them in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from bridge.migration.check.model_run import Model
from bridge.migration.check.stretches import Stretch
from bridge.migration.trace.input_kinds import upstream
from bridge.migration.trace.operations import Op, Pointwise, Value, applies

_QUANTILES = np.linspace(0, 1, 17)
_MOST_OPS = 400  # a recurrent cell's stretch reaches back through every step, and the first steps say it all

# Whether the models agree once one value of one side is replaced by a function of it.
Attempt = Callable[[int, Value, Callable[[np.ndarray], np.ndarray]], bool]


def fingerprint(array: np.ndarray) -> np.ndarray:
    """The same whatever the order of the elements, and however often a broadcast repeats them."""
    ordered = np.sort(np.clip(array, -1e30, 1e30), axis=None)
    ranks = np.minimum((_QUANTILES * len(ordered)).astype(int), len(ordered) - 1)
    return np.append(ordered[ranks], ordered.mean(dtype=float))


def are_alike(a: np.ndarray, b: np.ndarray, tolerance: float) -> np.ndarray:
    """Of a fingerprint and one or more others. A mask's huge number does not loosen the rest."""
    sizes = np.sort(np.abs(a))
    typical = sizes[sizes <= 1e3 * max(sizes[len(sizes) // 4], 1)].max(initial=0)
    return np.asarray((np.abs(a - b) <= tolerance * (np.abs(a) + typical)).all(-1))


class StretchValues:
    """One side's values. `shared` are those that the other side computes too, and `lost` reach the end past those."""

    def __init__(self, model: Model, stretch: Stretch) -> None:
        self.stretch = stretch
        self._weights = model.weights
        self.graph = stretch.graph
        self.ops = stretch.ops[:_MOST_OPS]
        wanted = {*stretch.ends, *(value for op in self.ops for value in (*op.inputs, op.output))}
        self.arrays: dict[Value, np.ndarray] = {}
        for value, array in model.values(wanted).items():
            if "float" in str(getattr(array, "dtype", "")):
                self.arrays[value] = np.asarray(array)
        self.prints: dict[Value, np.ndarray] = {}
        for value, array in self.arrays.items():
            if self.graph.has_data(value) and array.size > 1 and array.min() < array.max():
                self.prints[value] = fingerprint(array)
        self.shared: set[Value] = set()
        self.lost: set[Value] = set()

    def compare(self, other: StretchValues, tolerance: float) -> None:
        theirs = np.array(list(other.prints.values())).reshape(-1, len(_QUANTILES) + 1)
        self.shared = {value for value, own in self.prints.items() if are_alike(own, theirs, tolerance).any()}
        made = {op.output for op in self.ops if self.graph.has_data(op.output)}
        apart = made.difference(value for op in self.ops for value in op.inputs).union(self.stretch.ends)
        for op in reversed(self.ops):
            if op.output in apart and op.output not in self.shared:
                apart.update(op.inputs)
        self.lost = (made & apart) - self.shared

    def forks(self) -> Iterator[Fork]:
        """The operations that take a shared value to where the other side never comes."""
        for op in self.ops:
            if op.output in self.lost and self.lost.isdisjoint(op.inputs):
                for value in self.shared.intersection(op.inputs):
                    yield Fork(op, value)

    def is_still_shared(self, op: Op) -> bool:
        """Whether the models had not parted before an operation, or only at a step that is part of it."""
        for value in self.lost.intersection(op.inputs):
            if not self.lost.isdisjoint(self.graph.program.op_of[value].inputs):
                return False
        return True

    def size_of(self, value: Value) -> int:
        return prod(self.graph.program.shapes[value] or ())

    def tables_added_at_a_fork(self) -> dict[str, np.ndarray]:
        """The rows of each matrix that are added, as they are, to a shared value, and give one that is not."""
        program = self.graph.program
        found: dict[str, np.ndarray] = {}
        for op in self.ops:
            if applies(op, Pointwise.ADD) and op.output in self.lost and self.shared.intersection(op.inputs):
                for added in (self.arrays.keys() & op.inputs) - self.shared:
                    sources = upstream(program, [added])
                    names = [name for name, value in program.weights.items() if value in sources]
                    table = self._weights[names[0]] if len(names) == 1 else None
                    if table is not None and table.squeeze().ndim == 2 and np.isin(self.arrays[added], table).all():
                        found.setdefault(names[0], self.arrays[added])
        return found

    def is_of_inputs(self, value: Value) -> bool:
        """Rows of a table are data, but those at fixed positions owe nothing to the inputs."""
        program = self.graph.program
        return not upstream(program, [value]).isdisjoint(port.value for port in program.inputs)

    def constant_in(self, op: Op) -> np.ndarray | None:
        """An operand that is neither data, nor a weight, nor all one number."""
        program = self.graph.program
        for value in op.inputs:
            array = self.arrays.get(value)
            if array is not None and array.size and not self.graph.has_data(value) and np.ptp(array) > 0:
                return array if upstream(program, [value]).isdisjoint(program.weights.values()) else None
        return None

    def made_from(self, start: Value) -> list[Value]:
        """In order."""
        found = {start: None}
        for op in self.ops:
            if not found.keys().isdisjoint(op.inputs):
                found[op.output] = None
        return list(found)[1:]


class Fork(NamedTuple):
    """An operation at which one model leaves the other."""

    op: Op
    shared: Value  # its operand that both compute
