"""A model's layer graph: which layer feeds which.

Kernels are the graph's joints, because every implementation of a model has the same products in the same order. What
lies between two of them, such as a norm, is computed in many ways, and so is only placed between its neighbours.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

import numpy as np

from bridge.migration.trace.layer_nodes import Frontier, NodeMaker, Perspective
from bridge.migration.trace.layer_nodes import Node as Node
from bridge.migration.trace.operations import Op, RankingOp, Value
from bridge.migration.trace.program import Program
from bridge.migration.trace.uses import Uses
from bridge.migration.trace.weight_use import OutputSubset

_NONE: Frontier = frozenset()


class LayerGraph:
    """The nodes of one program, each linked to the kernels around it."""

    def __init__(self, uses: Uses, perspective: Perspective | None = None) -> None:
        self.program: Program = uses.program
        self.uses = uses
        self.perspective = perspective or Perspective()
        self.kernels: list[Node] = []
        self.others: list[Node] = []
        self.frontiers: dict[Value, Frontier] = {}  # the nearest kernels upstream of each value
        self._nodes = NodeMaker(uses, self.perspective).nodes_by_use()
        self._ancestors: dict[Node, int] = {}  # as bits, by number
        self._starting: dict[Value, list[Node]] = defaultdict(list)
        self._adapters: set[Node] = set()
        for node in chain(*self._nodes.values()):
            for call in node.calls:
                self._starting[call.result].append(node)
            if not node.is_kernel:
                self.others.append(node)
            elif node.use.offset in self.perspective.adapters:
                self._adapters.add(node)
        self._hidden = self._adapters | (self._routers() if self.perspective.hides_routers else _NONE)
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

    def starting_at(self, value: Value) -> list[Node]:
        """The nodes that have a call with this result."""
        return self._starting.get(value, [])

    def has_data(self, value: Value) -> bool:
        return self.uses.has_data(value)

    def _kernels_at(self, value: Value) -> Frontier:
        return frozenset(node for node in self.starting_at(value) if node.is_kernel)

    def _routers(self) -> Frontier:
        """The kernels whose results are ranked.

        One model picks an expert's rows before it computes them, and another masks them afterwards.
        """
        ranked: set[Value] = set()
        routers = _NONE
        for op in reversed(self.program.ops):
            if isinstance(op, RankingOp):
                ranked.update(op.inputs)
            elif op.output in ranked and self._kernels_at(op.output):
                routers |= self._kernels_at(op.output)
            elif op.output in ranked:
                ranked.update(op.inputs)
        return routers

    def _link_upstream(self) -> None:
        depths: dict[Value, int] = {}
        inputs = {port.value: frozenset([port]) for port in self.program.inputs}
        for op in self.program.ops:
            frontier = self._frontier_before(op)
            depth = max((depths.get(value, 0) for value in op.inputs), default=0)
            inputs[op.output] = frozenset().union(*(inputs.get(value, ()) for value in op.inputs))
            starting = self.starting_at(op.output)
            for node in starting:
                if node.calls[0].result == op.output:
                    upstream = frontier if node.piece is None else self.frontiers.get(node.piece, _NONE)
                    node.parents = _beside(node, upstream)
                    node.depth = depth
                    node.inputs = inputs[op.output]
                    if node.is_kernel:
                        self._add_kernel(node)
            if kernels := self._kernels_at(op.output) - self._hidden:
                frontier = self._latest([frontier, kernels])
                depth = 0
            self.frontiers[op.output] = frontier
            depths[op.output] = depth + 1 if starting else depth

    def _frontier_before(self, op: Op) -> Frontier:
        """Without the parts of a fused kernel that a slice leaves behind."""
        frontier = self._latest(self.frontiers.get(value, _NONE) for value in op.inputs)
        for use, kept in self.uses.narrowed.get(op.output, ()):
            for node in self._nodes.get(use, ()):
                if node.columns is not None and not np.isin(node.columns, kept).any():
                    frontier -= {node}
        return frontier

    def _add_kernel(self, node: Node) -> None:
        node.number = len(self.kernels)
        ancestors = 0
        for parent in node.parents:
            ancestors |= self._ancestors[parent] | 1 << parent.number
            parent.children |= {node}
        self._ancestors[node] = ancestors
        self.kernels.append(node)

    def _latest(self, frontiers: Iterable[Frontier]) -> Frontier:
        """The kernels among these that feed none of the others."""
        distinct = {frontier for frontier in frontiers if frontier}
        if len(distinct) < 2:
            return next(iter(distinct), _NONE)
        nodes = _NONE.union(*distinct)
        behind = 0
        for node in nodes:
            behind |= self._ancestors[node]
        return frozenset(node for node in nodes if not behind >> node.number & 1)

    def _earliest(self, a: Frontier, b: Frontier) -> Frontier:
        """The kernels among these that none of the others feeds."""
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
            frontier = ahead.get(op.output, _NONE)
            for node in self.starting_at(op.output):
                if not node.is_kernel and node.calls[0].result == op.output:
                    node.children = _beside(node, frontier)
            frontier = self._earliest(frontier, self._kernels_at(op.output) - self._adapters)
            for value in op.inputs:
                ahead[value] = self._earliest(ahead.get(value, _NONE), frontier)

    def _link_sums(self) -> None:
        for summands, shift in self.uses.sums:
            nodes = [node for summand in summands for node in self._summed(summand)]
            kernels = frozenset(node for node in nodes if node.is_kernel)
            biases = [node for node in nodes if not node.is_kernel and not node.summed_with]
            if not kernels:
                continue
            for bias in biases:
                bias.summed_with = _beside(bias, _with_its_columns(bias, kernels))
                if bias.use is biases[0].use:
                    bias.shift += shift
        for number, node in enumerate(self.others, len(self.kernels)):
            node.number = number
            for kernel in node.summed_with or node.parents | node.children:
                kernel.attached.append(node)

    def _summed(self, summand: OutputSubset) -> list[Node]:
        use, outputs = summand
        nodes = self._nodes.get(use, [])
        return [
            node for node in nodes if node.columns is None or outputs[0] in node.columns or node.columns[0] in outputs
        ]

    def _name(self) -> None:
        """A layer is called by its weights' folder, unless that holds several kernels."""
        kernels_in = defaultdict(set)
        for node in self.kernels:
            kernels_in[node.place.tensor.rpartition("/")[0]].add(node.place.tensor)
        for node in self.nodes:
            folder = node.place.tensor.rpartition("/")[0]
            node.layer = folder if folder and len(kernels_in[folder]) < 2 else node.place.tensor


def _with_its_columns(bias: Node, kernels: Frontier) -> Frontier:
    """Of several portions of one kernel, in a sum that is cut only later, a bias goes with its own."""
    if bias.columns is None:
        return kernels
    own = {kernel for kernel in kernels if kernel.columns is not None and bias.columns[0] in kernel.columns}
    uses = {kernel.use for kernel in own}
    return frozenset(kernel for kernel in kernels if kernel in own or kernel.use not in uses)


def _beside(node: Node, kernels: Frontier) -> Frontier:
    """Inside a stack of experts, each one meets only its own kernels."""
    if node.expert is None or (node.is_kernel and not node.use.reads_by_expert):
        return kernels
    return frozenset(kernel for kernel in kernels if kernel.expert in (None, node.expert))
