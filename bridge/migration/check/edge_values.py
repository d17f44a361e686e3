"""Probes with the values that a model guards against before its first layers: zeros, NaN, ids outside a table."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from math import ceil, prod

import numpy as np

from bridge.migration import opaque_calls
from bridge.migration.by_dataflow import ports
from bridge.migration.check import thresholds
from bridge.migration.check.checked_pair import CheckedPair, ProbeRefusedError
from bridge.migration.check.distances import is_discrete
from bridge.migration.check.probes import Probe, ProbeGroup
from bridge.migration.trace.input_kinds import InputKind, upstream
from bridge.migration.trace.operations import (
    ElementwiseOp,
    GatherOp,
    Op,
    OpaqueOp,
    Pointwise,
    Value,
    applies,
)
from bridge.migration.trace.program import Program
from bridge.migration.trace.weight_use import WeightRole

_LINEAR = (Pointwise.ADD, Pointwise.SUBTRACT, Pointwise.MULTIPLY, Pointwise.DIVIDE, Pointwise.NEGATE)
_STEEP_AT_ZERO = (Pointwise.LOG, Pointwise.ROOT, Pointwise.COMPARE, Pointwise.OTHER)
_NAN_TESTS = ("IsNan", "IsFinite")
_SEARCHES = ("Bucketize", "UpperBound", "LowerBound")
_MOST_BOUNDARIES = 256
_FIRST_IDS = 4  # among which vocabularies keep their special tokens
_FRACTION = 0.3
_SMALL = 0.01


class EdgeProber:
    """Makes the edge probes for one input. Each is made only where a trace shows that it may matter."""

    def __init__(self, pair: CheckedPair, position: int) -> None:
        self.pair, self.position = pair, position
        self.graph = pair.graphs[0]
        self.array = pair.inputs.traced[0][position]
        self.kind = pair.inputs.uses[position].kind
        positions = position, pair.inputs.target_position(position)
        self.fronts = [thresholds.front_of(graph, at) for graph, at in zip(pair.graphs, positions, strict=True)]
        compared = [thresholds.compared_with(graph, at) for graph, at in zip(pair.graphs, positions, strict=True)]
        self.special = list(dict.fromkeys([*compared[0], *compared[1]]))  # the numbers that may mean padding
        self.takes_minus_one = self.kind is InputKind.INDICES and self._takes_minus_one()
        if self.takes_minus_one and self.special:
            self.special = list(dict.fromkeys([-1, *self.special]))

    def groups(self) -> Iterator[ProbeGroup]:
        if not self.array.size or self.array.dtype.kind in "bcOSU":
            return
        if self.kind is InputKind.MASK:
            yield from self._segments()
        elif self.array.dtype.kind in "iu":
            yield from self._first_ids()
            yield from self._outside_ids()
        else:
            yield from self._boundaries()
            if self.kind is InputKind.DATA:
                yield from self._of_floats()

    def _probe(self, name: str, array: np.ndarray) -> Probe:
        arrays = list(self.pair.inputs.traced[0])
        arrays[self.position] = array.astype(self.array.dtype)
        return Probe(name, arrays, is_edge=True)

    def _with_every_other(self, number: float) -> np.ndarray:
        """As on a chessboard, so that no row and no column is all that number."""
        is_chosen = np.indices(self.array.shape).sum(0) % 2 == 0
        return np.where(is_chosen, np.asarray(number).astype(self.array.dtype), self.array)

    # Floats

    def _of_floats(self) -> Iterator[ProbeGroup]:
        numbers = ports.as_numbers(self.array)
        ops = [*self.fronts[0], *self.fronts[1]]
        is_curved = any(isinstance(op, ElementwiseOp) and not applies(op, *_LINEAR) for op in ops)
        if is_curved and not numbers.min() < 0 < numbers.max():
            yield ProbeGroup("the other sign", [self._probe("inputs of the other sign", -numbers)])
        if any(applies(op, *_STEEP_AT_ZERO) for op in ops) or self._divides_by_data():
            yield ProbeGroup("zeros", self._zeros())
        if (value := next(filter(None, self.special), 0)) and self.array.ndim > 2 and self.array.shape[-1] > 1:
            name = f"inputs with {value:g} in some features"
            yield ProbeGroup("the padding's value", [self._probe(name, self._with_every_other(value))])
        if floor := self._floor_of_a_logarithm():
            yield ProbeGroup("tiny values", [self._probe(f"inputs {floor:.3g} times as large", numbers * floor)])
        may_be_ids = any(isinstance(op, OpaqueOp | GatherOp) or applies(op, Pointwise.COMPARE) for op in self.fronts[0])
        if not may_be_ids and is_discrete(numbers) and numbers.max() > 1:
            yield ProbeGroup("fractions", [self._probe("inputs that are not whole numbers", numbers + _FRACTION)])
        if opaque_calls.has_one(self.graph.program) or any(map(_tests_for_nan, self.fronts[0])):
            yield ProbeGroup("NaN", [self._probe("inputs with NaN in them", self._with_every_other(np.nan))])

    def _floor_of_a_logarithm(self) -> float:
        """The small number that keeps it finite, or 0."""
        program = self.graph.program
        logarithms = [op for op in self.fronts[0] if applies(op, Pointwise.LOG)]
        guards = [program.op_of[op.inputs[0]] for op in logarithms if op.inputs[0] in program.op_of]
        return max((number for number in thresholds.scalars_of(program, guards) if 0 < number < _SMALL), default=0)

    def _divides_by_data(self) -> bool:
        for graph, front in zip(self.pair.graphs, self.fronts, strict=True):
            if any(applies(op, Pointwise.DIVIDE) and graph.has_data(op.inputs[1]) for op in front):
                return True
        return False

    def _zeros(self) -> Iterator[Probe]:
        scattered = self._with_every_other(0)
        if 0 not in self.special and self.array.ndim > 1:
            with_row = scattered.copy()
            with_row[-1] = 0
            yield self._probe("inputs with zeros in them, and a row of zeros", with_row)
        if 0 not in self.special or self.array.shape[-1:] > (1,):
            yield self._probe("inputs with zeros in them", scattered)

    def _boundaries(self) -> Iterator[ProbeGroup]:
        """A row at, below and above each number that a table of features may be cut into buckets at."""
        found: set[float] = set()
        if any(applies(op, Pointwise.COMPARE) or _is_named(op, _SEARCHES) for ops in self.fronts for op in ops):
            for graph, front in zip(self.pair.graphs, self.fronts, strict=True):
                found.update(_constants_in(graph.program, front))
        numbers = np.array(sorted(found.difference([0, *self.special])))
        if self.array.ndim not in (1, 2) or not 0 < len(numbers) <= _MOST_BOUNDARIES:
            return
        numbers = np.concatenate([numbers, numbers * 0.999, numbers * 1.001])
        batch = len(self.array)
        repeats = ceil(len(numbers) / batch)
        arrays = []
        for array in self.pair.inputs.traced[0]:
            arrays.append(np.concatenate([array] * repeats) if array.shape[:1] == (batch,) else array)
        arrays[self.position].T[...] = np.resize(numbers, batch * repeats)
        probe = Probe("inputs at and around the boundaries in the traces", arrays, is_edge=True)
        yield ProbeGroup("boundaries", [probe])

    # Integers

    def _segments(self) -> Iterator[ProbeGroup]:
        """A mask that is compared with itself numbers the sequences that are packed into a row."""
        value = self.graph.program.inputs[self.position].value
        own = {value, *(op.output for op in self.fronts[0])}
        if any(applies(op, Pointwise.COMPARE) and own.issuperset(op.inputs) for op in self.fronts[0]):
            length = self.array.shape[-1]
            segments = np.broadcast_to(1 + 3 * np.arange(length) // length, self.array.shape)
            yield ProbeGroup("packed sequences", [self._probe("several sequences packed into a row", segments)])

    def _first_ids(self) -> Iterator[ProbeGroup]:
        """Other probes leave out any that may mean padding. These are the ones that the source does not mask."""
        rows = self.pair.inputs.uses[self.position].rows
        if self.kind is not InputKind.INDICES or not self.special or rows <= _FIRST_IDS:
            return
        masks = [op.output for op in thresholds.masks_of(self.graph, self.position)]
        *runs, ordinary = (self._values(masks, np.full_like(self.array, at)) for at in range(_FIRST_IDS + 1))
        ids = [at for at, run in enumerate(runs) if all(map(np.array_equal, run, ordinary))]
        if ids and _FIRST_IDS not in self.special:
            mixed = self.array.copy()
            early = mixed[..., : _FIRST_IDS - 1] if mixed.ndim else mixed  # a last id may mark the end
            early[...] = np.resize(ids, early.shape)
            probe = self._probe(f"the ids {', '.join(map(str, ids))}", mixed)
            yield ProbeGroup("the first ids", [probe])

    def _outside_ids(self) -> Iterator[ProbeGroup]:
        lookups = self._lookups()
        if self.kind is InputKind.LENGTHS or not lookups:
            return
        if self.takes_minus_one and (not self.special or self.array.ndim < 2):
            yield ProbeGroup("negative ids", [self._probe("ids of -1", self._with_every_other(-1))])
        rows = max(lookups.values())
        large = rows + np.arange(self.array.size).reshape(self.array.shape) * 7 % (3 * rows) + 2
        if large.max() <= np.iinfo(self.array.dtype).max and self._stays_in_tables(large):
            yield ProbeGroup("larger ids", [self._probe("ids past the end of a table", large)])

    def _takes_minus_one(self) -> bool:
        """Whether the source has a rule of its own for it. That a framework counts from the end is none."""
        if self.array.dtype.kind != "i":
            return False
        if self._stays_in_tables(np.full_like(self.array, -1)):
            return True
        masks = [op.output for op in thresholds.masks_of(self.graph, self.position)]
        runs = [self._values(masks, np.full_like(self.array, number)) for number in (-1, 0, 1)]
        for at_minus_one, at_zero, at_one in zip(*runs, strict=False):
            if np.array_equal(at_zero, at_one) and not np.array_equal(at_minus_one, at_zero):
                return True
        return False

    def _lookups(self) -> dict[Value, int]:
        """The source's indices that are made from this input, each with the rows of its table."""
        program = self.graph.program
        found = {}
        for node in self.graph.others:
            index = node.calls[0].data
            if node.role is not WeightRole.TABLE or index is None or self.graph.frontiers.get(index):
                continue
            if program.inputs[self.position].value in upstream(program, [index]):
                found[_before_wrap(program, index)] = prod(node.place.shape) // node.width
        return found

    def _stays_in_tables(self, ids: np.ndarray) -> bool:
        lookups = self._lookups()
        indices = self._values(list(lookups), ids)
        pairs = zip(indices, lookups.values(), strict=False)
        return bool(indices) and all(((found >= 0) & (found < rows)).all() for found, rows in pairs)

    def _values(self, wanted: list[Value], array: np.ndarray) -> list[np.ndarray]:
        """Of the source, which is run no further than to them. None at all if it refuses the input."""
        inputs = self._probe("", array).inputs or ()
        with suppress(ProbeRefusedError), self.pair.refusal_by(0):
            values = self.graph.program.up_to(wanted).run(self.pair.weights.arrays[0], inputs, keep=())
            return [np.asarray(values[value]) for value in wanted]
        return []


def _before_wrap(program: Program, index: Value) -> Value:
    """An index as it was before `where(index < 0, index + rows, index)`, which JAX and Keras add to a lookup."""
    index = thresholds.before_reshapes(program, index)
    choice = program.op_of.get(index)
    if choice is None or not applies(choice, Pointwise.SELECT):
        return index
    for value in choice.inputs[1:]:
        added = program.op_of.get(value)
        if added is not None and applies(added, Pointwise.ADD) and added.inputs[0] in choice.inputs:
            return _before_wrap(program, added.inputs[0])
    return index


def _is_named(op: Op, names: tuple[str, ...]) -> bool:
    return isinstance(op, OpaqueOp) and op.name in names


def _tests_for_nan(op: Op) -> bool:
    return _is_named(op, _NAN_TESTS) or (applies(op, Pointwise.COMPARE) and op.inputs[0] == op.inputs[1])


def _constants_in(program: Program, ops: list[Op]) -> Iterator[float]:
    """The floats that go into some operations, however they were rearranged on the way."""
    for value in upstream(program, [op.output for op in ops]).intersection(program.constants):
        array = np.asarray(program.constants[value])
        if array.dtype.kind == "f" and array.size <= _MOST_BOUNDARIES:
            yield from array[np.abs(array) < thresholds.LARGEST_BOUND].tolist()
