"""Which layer of a traced model feeds which.

Kernels are the graph's joints, because every implementation of a model has the same products in the same order. What
lies between two of them, such as a norm, is computed in many ways, and so is only placed between its neighbours.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from math import prod

import numpy as np

from bridge.migration.trace import places
from bridge.migration.trace.operations import ConcatenateOp, Value
from bridge.migration.trace.places import Place
from bridge.migration.trace.program import Port, Program, Values
from bridge.migration.trace.uses import Uses
from bridge.migration.trace.weight_use import Call, Summand, Use, WeightRole

Frontier = frozenset["Node"]
_NONE: Frontier = frozenset()


@dataclass(eq=False, repr=False)
class Node:
    """A weight, or the part of one that acts as a layer: one of a scanned stack, or one gate of a fused cell."""

    role: WeightRole
    place: Place
    ordered_place: Place | None  # the same elements in the order of the data's axes, where those could be followed
    calls: Sequence[Call]
    width: int  # its number of outputs
    columns: np.ndarray | None = None  # which outputs of its calls are its own, if not all
    piece: Value | None = None  # what it reads, if its calls read that joined to something else
    shift: float = 0.0
    behind: str = ""  # an unknown layer that `ordered_place` takes to move nothing
    layer: str = ""
    number: int = 0  # a kernel comes after all that feed it
    parents: Frontier = _NONE  # the nearest kernels upstream
    children: Frontier = _NONE  # and downstream
    summed_with: Frontier = _NONE  # for a bias, the kernels that it is added to
    attached: list[Node] = field(default_factory=list)  # for a kernel, the other weights beside it
    inputs: frozenset[Port] = frozenset()  # of the model, that what it meets depends on
    outputs: set[str] = field(default_factory=set)  # the labels of those that it is a last kernel of
    attends_as: str = ""
    depth: int = 0  # how many weights lie before it since the last kernel

    @property
    def is_kernel(self) -> bool:
        return self.role is WeightRole.KERNEL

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
    FIRST = auto()  # into query, key and value, but not into the halves that a rotary embedding turns
    NONE = auto()


class LayerGraph:
    def __init__(self, uses: Uses, cuts: Cuts = Cuts.ALL) -> None:
        self.program: Program = uses.program
        self.kernels: list[Node] = []
        self.frontiers: dict[Value, Frontier] = {}  # the nearest kernels upstream of each value
        self._uses = uses
        self.cuts = cuts
        self._nodes = _worth_pairing({use: list(self._nodes_of(use)) for use in uses.all})
        self.others = [node for nodes in self._nodes.values() for node in nodes if not node.is_kernel]
        self._ancestors: dict[Node, int] = {}  # as bits, by number
        self._starting: dict[Value, list[Node]] = defaultdict(list)
        for use, nodes in self._nodes.items():
            for call in use.calls:
                self._starting[call.result] += nodes
        self._link_upstream()
        self._link_downstream()
        self._link_sums()
        self._name()
        for attention in uses.attentions:
            for part, value in attention._asdict().items():
                for node in self.frontiers.get(value, _NONE):
                    node.attends_as = node.attends_as or part

    @property
    def nodes(self) -> list[Node]:
        return [*self.kernels, *self.others]

    @property
    def has_split(self) -> bool:
        return any(node.columns is not None or node.piece is not None for node in self.kernels)

    def starting_at(self, value: Value) -> list[Node]:
        """The nodes that have a call with this result."""
        return self._starting.get(value, [])

    def has_data(self, value: Value) -> bool:
        return self._uses.has_data(value)

    def _nodes_of(self, use: Use) -> Iterator[Node]:
        for piece, rows in self._pieces(use):
            for columns in self._portions(use):
                inputs, outputs = use.inputs[rows], use.outputs if columns is None else use.outputs[columns]
                place = self._place(use, inputs, outputs)
                if place is None:
                    continue
                ordered = None
                if use.data_order is not None and use.role is WeightRole.KERNEL and piece is None:
                    ordered = self._place(use, inputs[use.data_order], outputs)
                elif use.data_order is not None and use.role is not WeightRole.KERNEL and columns is None:
                    ordered = self._place(use, inputs, outputs[use.data_order])
                width = len(outputs)
                yield Node(use.role, place, ordered, use.calls, width, columns, piece, use.shift, use.behind)

    def _place(self, use: Use, inputs: np.ndarray, outputs: np.ndarray) -> Place | None:
        name, shape, start = self._uses.tensor_at(use.offset + int(inputs[0] + outputs[0]))
        return places.fitted(name, shape, use.offset - start, (use.window, inputs, outputs))

    def _portions(self, use: Use) -> Sequence[np.ndarray | None]:
        portions = _largest(use.portions.values() if self.cuts is Cuts.ALL else use.first_portions.values())
        if self.cuts is not Cuts.NONE and not use.is_taken_whole and len(portions) > 1:
            covered = np.sort(np.concatenate(portions))
            if np.array_equal(covered, np.arange(len(use.outputs))):
                return portions
        if self._place(use, use.inputs, use.outputs) is not None:
            return [None]
        # Several weights that the model concatenates before it uses them.
        starts = np.array([self._uses.tensor_at(use.offset + int(number))[2] for number in use.outputs])
        return [np.flatnonzero(starts == start) for start in dict.fromkeys(starts)]

    def _pieces(self, use: Use) -> Sequence[tuple[Value | None, slice]]:
        """A cell that concatenates its input and its state has in one kernel what others have in two."""
        data, _, axes, _ = use.calls[0]
        op = None if data is None else self.program.op_of.get(data)
        is_cell = (
            self.cuts is not Cuts.NONE and use.role is WeightRole.KERNEL and len(use.calls) > 1 and len(use.window) == 1
        )
        if is_cell and isinstance(op, ConcatenateOp) and list(axes) == [op.axis] and len(op.inputs) == 2:
            first = self.program.shapes[op.inputs[0]]
            if first is not None:
                return [(op.inputs[0], slice(first[op.axis])), (op.inputs[1], slice(first[op.axis], None))]
        return [(None, slice(None))]

    def _link_upstream(self) -> None:
        depths: dict[Value, int] = {}
        inputs = {port.value: frozenset([port]) for port in self.program.inputs}
        for op in self.program.ops:
            frontier = self._latest(self.frontiers.get(value, _NONE) for value in op.inputs)
            depth = max((depths.get(value, 0) for value in op.inputs), default=0)
            inputs[op.output] = frozenset().union(*(inputs.get(value, ()) for value in op.inputs))
            for use, kept in self._uses.narrowed.get(op.output, ()):
                frontier -= {
                    n for n in self._nodes.get(use, ()) if n.columns is not None and not np.isin(n.columns, kept).any()
                }
            starting = self.starting_at(op.output)
            for node in starting:
                if node.calls[0].result == op.output:
                    node.parents = frontier if node.piece is None else self.frontiers.get(node.piece, _NONE)
                    node.depth, node.inputs = depth, inputs[op.output]
                    if node.is_kernel:
                        self._add_kernel(node)
            if kernels := frozenset(node for node in starting if node.is_kernel):
                frontier, depth = self._latest([frontier, kernels]), 0
            self.frontiers[op.output], depths[op.output] = frontier, depth + 1 if starting else depth

    def _add_kernel(self, node: Node) -> None:
        node.number, ancestors = len(self.kernels), 0
        for parent in node.parents:
            ancestors |= self._ancestors[parent] | 1 << parent.number
            parent.children |= {node}
        self._ancestors[node] = ancestors
        self.kernels.append(node)

    def _latest(self, frontiers: Iterable[Frontier]) -> Frontier:
        distinct = {frontier for frontier in frontiers if frontier}
        if len(distinct) < 2:
            return next(iter(distinct), _NONE)
        nodes, behind = _NONE.union(*distinct), 0
        for node in nodes:
            behind |= self._ancestors[node]
        return frozenset(node for node in nodes if not behind >> node.number & 1)

    def _earliest(self, a: Frontier, b: Frontier) -> Frontier:
        if not a or not b or a == b:
            return a or b
        present = sum(1 << node.number for node in a | b)
        return frozenset(node for node in a | b if not self._ancestors[node] & present)

    def _link_downstream(self) -> None:
        for label, value in self.program.outputs:
            for node in self.frontiers.get(value, _NONE):
                node.outputs.add(label)
        ahead: dict[Value, Frontier] = {}
        for op in reversed(self.program.ops):
            frontier, starting = ahead.get(op.output, _NONE), self.starting_at(op.output)
            for node in starting:
                if not node.is_kernel and node.calls[0].result == op.output:
                    node.children = frontier
            frontier = self._earliest(frontier, frozenset(node for node in starting if node.is_kernel))
            for value in op.inputs:
                ahead[value] = self._earliest(ahead.get(value, _NONE), frontier)

    def _link_sums(self) -> None:
        for summands, shift in self._uses.sums:
            nodes = [node for summand in summands for node in self._summed(summand)]
            kernels = frozenset(node for node in nodes if node.is_kernel)
            biases = [node for node in nodes if not node.is_kernel and not node.summed_with]
            for position, bias in enumerate(biases if kernels else ()):
                bias.summed_with = kernels
                if position == 0:
                    bias.shift += shift
        for number, node in enumerate(self.others, len(self.kernels)):
            node.number = number
            for kernel in node.summed_with or node.parents | node.children:
                kernel.attached.append(node)

    def _summed(self, summand: Summand) -> list[Node]:
        nodes = self._nodes.get(summand.use, [])
        return [node for node in nodes if node.columns is None or summand.first_output in node.columns]

    def _name(self) -> None:
        """A layer is called by its weights' folder, unless that holds several kernels."""
        kernels_in = defaultdict(set)
        for node in self.kernels:
            kernels_in[node.place.tensor.rpartition("/")[0]].add(node.place.tensor)
        for node in self.nodes:
            folder = node.place.tensor.rpartition("/")[0]
            node.layer = folder if folder and len(kernels_in[folder]) < 2 else node.place.tensor


def _largest(portions: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Those that are in no other, in order."""
    kept: list[np.ndarray] = []
    for portion in sorted(portions, key=len, reverse=True):
        if not any(len(other) > len(portion) and np.isin(portion, other).all() for other in kept):
            kept.append(portion)
    return sorted(kept, key=lambda columns: columns[0])


def _worth_pairing(nodes_of: dict[Use, list[Node]]) -> dict[Use, list[Node]]:
    """Keeps the uses that together cover a tensor once, so that each element has one place on the other side."""
    by_tensor: dict[str, list[Node]] = defaultdict(list)
    for nodes in nodes_of.values():
        for node in nodes:
            by_tensor[node.place.tensor].append(node)
    kept: set[Node] = set()
    for name, nodes in by_tensor.items():
        layers = [node for node in nodes if node.role >= WeightRole.TABLE]  # a tied table is both
        covering = [node for node in nodes if node.place.is_whole][:1]
        if not (layers or covering) and sum(node.place.size for node in nodes) != prod(nodes[0].place.shape):
            # Only some rows are used, as of a table of positions that is longer than the input.
            covering = nodes[:1]
            nodes[0].place, nodes[0].ordered_place = places.whole(name, nodes[0].place.shape), None
        kept.update(layers or covering or nodes)
    return {use: [node for node in nodes if node in kept] for use, nodes in nodes_of.items()}
