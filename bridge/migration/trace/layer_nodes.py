"""The nodes of a layer graph: each use of a weight, cut into the parts that act as layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from bridge.migration.trace import places
from bridge.migration.trace.operations import ConcatenateOp, Pointwise, Value, applies
from bridge.migration.trace.places import Halves, Place
from bridge.migration.trace.program import Port, Program, Values
from bridge.migration.trace.uses import Uses
from bridge.migration.trace.weight_use import Call, Use, WeightRole

Frontier = frozenset["Node"]


@dataclass(eq=False, repr=False)
class Node:
    """A weight, or the part of one that acts as a layer: one of a scanned stack, or one gate of a fused cell."""

    use: Use
    place: Place
    ordered_place: Place | None  # the same elements in the order of the data's axes, where those could be followed
    width: int  # its number of outputs
    columns: np.ndarray | None = None  # which outputs of its calls are its own, if not all in order
    piece: Value | None = None  # what it reads, if its calls read that joined to something else
    expert: int | None = None  # its position in a stack of experts that one product computes
    shift: float = 0.0
    layer: str = ""
    number: int = 0  # a kernel comes after all that feed it
    parents: Frontier = frozenset()  # the nearest kernels upstream
    children: Frontier = frozenset()  # and downstream
    summed_with: Frontier = frozenset()  # for a bias, the kernels that it is added to
    attached: list[Node] = field(default_factory=list)  # for a kernel, the other weights beside it
    inputs: frozenset[Port] = frozenset()  # of the model, that what it meets depends on
    outputs: set[str] = field(default_factory=set)  # the labels of those that it is a last kernel of
    attends_as: str = ""
    depth: int = 0  # how many weights lie before it since the last kernel

    @property
    def role(self) -> WeightRole:
        return self.use.role

    @property
    def calls(self) -> Sequence[Call]:
        return self.use.calls

    @property
    def behind(self) -> str:
        """An unknown layer that `ordered_place` takes to move nothing."""
        return self.use.behind

    @property
    def is_kernel(self) -> bool:
        return self.use.role is WeightRole.KERNEL

    @property
    def has_own_result(self) -> bool:
        """Whether `results` are what its partner computes too. Which rows an expert sees differs between models."""
        return self.piece is None and self.expert is None and not (self.use.is_routed or self.use.lacks_adapter)

    @property
    def is_turned(self) -> bool:
        """Whether a rotary embedding mixes any of its outputs."""
        return bool(self.rotary_distances.any())

    @property
    def rotary_distances(self) -> np.ndarray:
        """For each output, how far on the one is that a rotary embedding mixes it with."""
        return _rotary_distances(self.use, self.columns)

    @property
    def signature(self) -> tuple[int, int]:
        return self.place.size, self.width

    def __repr__(self) -> str:
        return f"<{self.role.name} {self.place.tensor}@{self.place.offset}>"

    def results(self, values: Values) -> np.ndarray:
        """What a kernel gave in all its calls, with a column for each output."""
        found = np.concatenate([as_rows(values[call.result], call.output_axes) for call in self.calls])
        return found if self.columns is None else found[:, self.columns]


def as_rows(array: object, axes: Sequence[int]) -> np.ndarray:
    found = np.asarray(array)
    found = np.moveaxis(found, axes, range(-len(axes), 0)).reshape(-1, prod(found.shape[axis] for axis in axes))
    return found.astype(np.promote_types(found.dtype, np.float32), copy=False)


class Cuts(Enum):
    """Where a kernel whose outputs go separate ways is cut into nodes."""

    ALL = auto()
    FIRST = auto()  # as it is first sliced, and not as those slices are sliced again
    NONE = auto()


UseKey = tuple[int, int]


def key_of(use: Use) -> UseKey:
    """Unlike an offset alone, it tells a table from the head that is tied to it."""
    return use.offset, int(use.inputs[-1])


@dataclass(frozen=True)
class Perspective:
    """A way to see a model as layers. Which one is right depends on how the other model is written.

    It names a use by its offset, and so also holds for the same model traced on another input.
    """

    cuts: Mapping[int, Cuts] = field(default_factory=dict)  # by a use's number of outputs. Otherwise, ALL
    summed_experts: Mapping[int, int] = field(default_factory=dict)  # products that sum over so many experts
    unstacked: Collection[int] = frozenset()  # stacks of experts, of which each is a node
    tables: Collection[UseKey] = frozenset()  # kernels that only ever meet one-hot rows
    joined: Collection[int] = frozenset()  # kernels of concatenated inputs, with a node for each input
    adapters: Collection[int] = frozenset()  # low-rank factors, which count as parts of the kernels beside them
    vocabulary: Mapping[int, int] = field(default_factory=dict)  # of padded uses, the rows or outputs that count
    sorts_halves: bool = False  # the outputs that a rotary embedding pairs are ordered as neighbours
    hides_routers: bool = False  # no kernel counts as coming after one that only chooses experts


class _Outputs(NamedTuple):
    """Some of a use's outputs, which make one node."""

    columns: np.ndarray | None  # None for all
    expert: int | None = None


class NodeMaker:
    """The nodes of one program's uses, from one perspective."""

    def __init__(self, uses: Uses, perspective: Perspective) -> None:
        self._uses = uses
        self._perspective = perspective
        self._adapted: set[Use] = set()
        for summands, _ in uses.sums:
            if any(summand.use.offset in perspective.adapters for summand in summands):
                self._adapted.update(summand.use for summand in summands)

    def nodes_by_use(self) -> dict[Use, list[Node]]:
        """Only those that together cover a tensor once, so that each element has one place on the other side."""
        nodes_of = {use: list(self._nodes_of(self._as_seen(use))) for use in self._uses.all}
        by_tensor: dict[str, list[Node]] = defaultdict(list)
        for nodes in nodes_of.values():
            for node in nodes:
                by_tensor[node.place.tensor].append(node)
        kept: set[Node] = set()
        for nodes in by_tensor.values():
            kept.update(self._covering(nodes))
        return {use: [node for node in nodes if node in kept] for use, nodes in nodes_of.items()}

    def _as_seen(self, use: Use) -> Use:
        if use.role is WeightRole.KERNEL and key_of(use) in self._perspective.tables:
            return replace(use, role=WeightRole.TABLE, data_order=None)
        if use.offset in self._perspective.summed_experts and len(use.input_sizes) == 2:
            return _with_experts_as_outputs(use, self._perspective.summed_experts[use.offset])
        if use.role is not WeightRole.KERNEL or use not in self._adapted or use.offset in self._perspective.adapters:
            return use
        if any(call.result not in self._totals for call in use.calls):
            return replace(use, lacks_adapter=True)
        return replace(use, calls=[call._replace(result=self._totals[call.result]) for call in use.calls])

    @cached_property
    def _totals(self) -> dict[Value, Value]:
        """For a result to which an adapter's is added directly, their sum."""
        adapters = [use for use in self._uses.all if use.offset in self._perspective.adapters]
        updates = {call.result for use in adapters for call in use.calls}
        totals = {}
        for op in self._uses.program.ops:
            if applies(op, Pointwise.ADD) and len(op.inputs) == 2 and op.inputs[1] in updates:
                totals[op.inputs[0]] = op.output
        return totals

    def _covering(self, nodes: list[Node]) -> list[Node]:
        """Of the nodes of one tensor."""
        if layers := [node for node in nodes if node.role >= WeightRole.TABLE]:  # a tied table is a kernel too
            return layers
        for node in nodes:
            if node.place.is_whole or node.use.offset in self._perspective.vocabulary:
                return [node]
        first = nodes[0]
        if sum(node.place.size for node in nodes) == prod(first.place.shape):
            return nodes
        # Only some rows are used, as of a table of positions that is longer than the input.
        first.place = places.whole(first.place.tensor, first.place.shape)
        first.ordered_place = None
        return [first]

    def _nodes_of(self, use: Use) -> Iterator[Node]:
        for piece, rows in self._pieces(use):
            inputs = use.inputs[rows]
            for columns, expert in self._parts(use):
                outputs = use.outputs if columns is None else use.outputs[columns]
                place = self._place(use, inputs, outputs)
                if place is None:
                    continue
                ordered = None
                if use.data_order is not None and use.role is WeightRole.KERNEL and piece is None:
                    ordered = self._place(use, inputs[use.data_order], outputs)
                elif use.data_order is not None and use.role is not WeightRole.KERNEL and columns is None:
                    ordered = self._place(use, inputs, outputs[use.data_order])
                if self._perspective.sorts_halves and (halves := halves_of(use, columns)):
                    place = place._replace(halves=halves)
                    ordered = ordered._replace(halves=halves) if ordered and use.role is WeightRole.KERNEL else None
                    columns = halves.interleaved(_listed(use, columns))
                yield Node(use, place, ordered, len(outputs), columns, piece, expert, use.shift)

    def _place(self, use: Use, inputs: np.ndarray, outputs: np.ndarray) -> Place | None:
        name, shape, start = self._uses.weights.tensor_at(use.offset + int(inputs[0] + outputs[0]))
        return places.fitted(name, shape, use.offset - start, (use.window, inputs, outputs))

    def _cuts(self, use: Use) -> Cuts:
        return self._perspective.cuts.get(len(use.outputs), Cuts.ALL)

    def _parts(self, use: Use) -> list[_Outputs]:
        size = self._perspective.vocabulary.get(use.offset)
        if size is not None and size < len(use.outputs) and use.role is not WeightRole.TABLE:
            return [_Outputs(np.arange(size))]
        parts = []
        for columns in self._portions(use):
            if use.offset in self._perspective.unstacked:
                parts += _by_expert(use, columns)
            else:
                parts.append(_Outputs(columns))
        return parts

    def _portions(self, use: Use) -> Sequence[np.ndarray | None]:
        cuts = self._cuts(use)
        portions = _largest(use.portions.values() if cuts is Cuts.ALL else use.first_portions.values())
        if cuts is not Cuts.NONE and not use.is_taken_whole and len(portions) > 1:
            covered = np.sort(np.concatenate(portions))
            if np.array_equal(covered, np.arange(len(use.outputs))):
                return portions
        if self._place(use, use.inputs, use.outputs) is not None:
            return [None]
        # Several weights that the model concatenates before it uses them.
        starts = np.array([self._uses.weights.tensor_at(use.offset + int(number)).start for number in use.outputs])
        return [np.flatnonzero(starts == start) for start in dict.fromkeys(starts)]

    def _pieces(self, use: Use) -> Sequence[tuple[Value | None, slice]]:
        """A layer that concatenates its inputs, as a cell may its state, has in one kernel what others have in two."""
        if use.role is WeightRole.TABLE:
            return [(None, slice(self._perspective.vocabulary.get(use.offset)))]
        program = self._uses.program
        op = concatenation_before(program, use)
        if op is None or self._cuts(use) is Cuts.NONE:
            return [(None, slice(None))]
        is_cell = len(use.calls) > 1 or not all(map(self._uses.has_data, op.inputs))  # its first state is constant
        if not (is_cell and len(op.inputs) == 2) and use.offset not in self._perspective.joined:
            return [(None, slice(None))]
        bounds = accumulate(((program.shapes[value] or ())[op.axis] for value in op.inputs), initial=0)
        return [(value, slice(*span)) for value, span in zip(op.inputs, pairwise(bounds), strict=True)]


def concatenation_before(program: Program, use: Use) -> ConcatenateOp | None:
    """The one that makes a kernel's input, along the axis that the kernel sums over."""
    call = use.calls[0]
    op = None if call.data is None else program.op_of.get(call.data)
    if use.role is not WeightRole.KERNEL or len(use.window) > 1 or not isinstance(op, ConcatenateOp):
        return None
    is_known = all(program.shapes[value] is not None and all(program.shapes[value] or ()) for value in op.inputs)
    return op if is_known and list(call.input_axes) == [op.axis] else None


def halves_of(use: Use, columns: np.ndarray | None) -> Halves | None:
    """Among these outputs, those that a rotary embedding turns into each other without being neighbours."""
    return None if use.partners is None else places.halves_of(_rotary_distances(use, columns))


def _rotary_distances(use: Use, columns: np.ndarray | None) -> np.ndarray:
    """Zero for an output whose partner is not among these."""
    columns = _listed(use, columns)
    if use.partners is None:
        return np.zeros_like(columns)
    positions = np.full(len(use.outputs), -1)
    positions[columns] = np.arange(len(columns))
    of_partners = positions[use.partners[columns]]
    return np.where(of_partners < 0, 0, of_partners - np.arange(len(columns)))


def _listed(use: Use, columns: np.ndarray | None) -> np.ndarray:
    return np.arange(len(use.outputs), dtype=np.int64) if columns is None else columns


def _with_experts_as_outputs(use: Use, count: int) -> Use:
    """Of two summed axes of one size, the experts' is taken to be the outer in the tensor."""
    rows = use.inputs.reshape(use.input_sizes)
    if rows.shape[0] != count or (rows.shape[1] == count and rows[0, 1] > rows[1, 0]):
        rows = rows.T
    outputs = np.add.outer(rows[:, 0], use.outputs).ravel()
    routed = replace(use, inputs=rows[0], outputs=outputs, data_order=None, stack_size=count)
    is_square = rows.shape[0] == rows.shape[1]
    return replace(routed, is_routed=True, reads_by_expert=True, is_taken_whole=True, has_guessed_experts=is_square)


def _by_expert(use: Use, columns: np.ndarray | None) -> list[_Outputs]:
    columns = _listed(use, columns)
    experts = columns // (len(use.outputs) // use.stack_size)
    return [_Outputs(columns[experts == expert], int(expert)) for expert in np.unique(experts)]


def _largest(portions: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Those that are in no other, in order."""
    kept: list[np.ndarray] = []
    for portion in sorted(portions, key=len, reverse=True):
        if not any(len(other) > len(portion) and np.isin(portion, other).all() for other in kept):
            kept.append(portion)
    return sorted(kept, key=lambda columns: columns[0])
