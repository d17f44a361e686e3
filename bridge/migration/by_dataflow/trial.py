"""Tells tied layers apart by what each does to the numbers.

All the members of a tie get the same weights, so both models compute the same thing however they are paired. Then one
member at a time gets other weights. Partners move the next layers in the same way, and the others do not. That takes a
short run for each member, where trying the pairings would take one for each permutation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bridge.core import dtypes
from bridge.keras_model import static_digests
from bridge.migration.by_dataflow import ports
from bridge.migration.by_dataflow.structure import NodeMatch, Structure
from bridge.migration.trace import trial_weights
from bridge.migration.trace.kept_run import KeptRun
from bridge.migration.trace.layer_graph import LayerGraph, Node
from bridge.migration.trace.operations import Value
from bridge.migration.trace.places import Place
from bridge.migration.trace.traces import Traced, Weights
from bridge.migration.trace.weight_use import WeightRole

Response = dict[Hashable, np.ndarray]  # by what was watched: a match's number, or an output's
_Drawn = dict[Hashable, np.ndarray]  # kernels and tables, by their matches and their layout

_NEAR = 0.2  # partners' responses may be this far apart, relative to their size, where the models differ a little
_FAINT = 1e-12
_CLEARLY = 4  # and any other must be this many times as far


class Outcome(NamedTuple):
    """What a trial found of a tie."""

    groups: dict[Node, int]  # the nodes that responded alike share a number
    silent: list[Node]  # nothing depends on these, on this input


class Trial:
    """Two models on the same random weights, ready to have one tied layer changed at a time."""

    def __init__(self, structure: Structure, source: Traced, target: Traced) -> None:
        self.structure = structure
        inputs = ports.telling_inputs(source, target)
        drawn: _Drawn = {}
        self.source = _TrialModel(structure, structure.source, source, inputs[0], drawn, has_biases=False)
        if has_biases := self.source.has_died_out():
            self.source = _TrialModel(structure, structure.source, source, inputs[0], drawn, has_biases)
        self.target = _TrialModel(structure, structure.target, target, inputs[1], drawn, has_biases)
        self.outputs = ports.paired(source.program.outputs, target.program.outputs).sure
        self.noise = max(1e-3, 8 * source.program.rounding, 8 * target.program.rounding)

    def run(self, match: NodeMatch, to_the_end: bool) -> Outcome:
        """Watches the next kernels, or the outputs."""
        watched = {} if to_the_end else self._next_kernels(match)
        outputs = [] if watched else self.outputs
        responses: dict[Node, Response] = {}
        for node in match.sources:
            responses[node] = self.source.response(node, watched, [port.value for port, _ in outputs])
        for node in match.targets:
            responses[node] = self.target.response(node, watched, [port.value for _, port in outputs])
        silent = [node for node, response in responses.items() if not any(map(np.any, response.values()))]
        sources, targets = ([node for node in nodes if node not in silent] for nodes in (match.sources, match.targets))
        distances = np.array([[_distance(responses[a], responses[b]) for b in targets] for a in sources])
        groups: dict[Node, int] = {}
        for number, source in enumerate(sources if targets else ()):
            row = distances[number]
            is_near = (row <= max(self.noise, _CLEARLY * row.min())) & (row.min() < _NEAR)
            partners = [target for target, near in zip(targets, is_near, strict=True) if near]
            joined = {groups[partner] for partner in partners if partner in groups}
            groups |= {node: number for node, group in groups.items() if group in joined}
            groups |= dict.fromkeys([source, *partners], number)
        return Outcome(groups, silent)

    def _next_kernels(self, match: NodeMatch) -> dict[int, NodeMatch]:
        found = (self.structure.match_of.get(child) for node in match.nodes for child in node.children)
        return {m.number: m for m in found if m is not None and all(node.has_own_result for node in m.nodes)}


class _TrialModel:
    """One side of a trial."""

    def __init__(
        self,
        structure: Structure,
        graph: LayerGraph,
        trace: Traced,
        inputs: Sequence[np.ndarray],
        drawn: _Drawn,
        has_biases: bool,
    ):
        self.structure, self.graph, self.inputs, self.has_biases = structure, graph, inputs, has_biases
        self.own = set(graph.kernels)
        state = trace.state
        self.weights: Weights = {}
        nodes_in = defaultdict(list)
        for node in graph.nodes:
            tensor = state[node.place.tensor]
            may_be_one = tensor.is_fixed or static_digests.may_be_adapted(tensor)
            is_constant = may_be_one and node not in structure.match_of  # the other side may have it as one
            if dtypes.is_inexact(tensor.source.dtype) and not is_constant:
                nodes_in[tensor.name].append(node)
        for name, nodes in nodes_in.items():
            self.weights[name] = self._tensor(nodes, state[name].dtype, drawn)
        self.all_weights = trial_weights.completed(self.weights, graph.program.weights, state)

    def _tensor(self, nodes: Sequence[Node], dtype: np.dtype[Any], drawn: _Drawn) -> np.ndarray:
        """Kernels and tables that would hold the same values share one array, even across the two sides."""
        matches = [self.structure.match_of.get(node) for node in nodes]
        places = [self._place(node)._replace(tensor="") for node in nodes]
        key = (*matches, *places, dtype)
        if key in drawn:
            return drawn[key]
        tensor = np.zeros(places[0].shape, dtype)
        for node, place in zip(nodes, places, strict=True):
            place.write(tensor, self._common_values(node))
        if all(matches) and all(node.role >= WeightRole.TABLE for node in nodes):
            drawn[key] = tensor
        return tensor

    @cached_property
    def before(self) -> KeptRun:
        results = {call.result for kernel in self.graph.kernels for call in kernel.calls}
        return KeptRun(self.graph.program, self.all_weights, self.inputs, results)

    def has_died_out(self) -> bool:
        """With neither biases nor norms, a deep model can shrink its input to nothing."""
        last = [call.result for kernel in self.graph.kernels[-1:] for call in kernel.calls]
        return bool(last) and all(
            np.abs(ports.as_numbers(self.before.values[value])).max(initial=0) < _FAINT for value in last
        )

    def response(self, node: Node, watched: dict[int, NodeMatch], outputs: Sequence[Value]) -> Response:
        """Kernels are summed up by feature, since the order of their rows differs between implementations."""
        name, match = node.place.tensor, self.structure.match_of[node]
        if name not in self.weights:
            return {}
        tensor = self.weights[name].copy()
        self._place(node).write(tensor, trial_weights.random_values(match.sources[0], node.place.size, match.number, 1))
        kernels = [(number, kernel) for number, m in watched.items() for kernel in m.nodes if kernel in self.own]
        wanted = {*outputs, *(call.result for _, kernel in kernels for call in kernel.calls)}
        before = self.before.values
        after = self.before.with_weight(name, tensor, wanted)
        response: Response = {}
        for number, kernel in kernels:
            change = kernel.results(after) - kernel.results(before)
            response[number] = response.get(number, 0) + np.stack([change.mean(0), np.abs(change).mean(0)])
        for position, value in enumerate(outputs):
            if (array := ports.as_numbers(after[value])).dtype != object:
                response["output", position] = np.nan_to_num(array - ports.as_numbers(before[value]))
        return response

    def _place(self, node: Node) -> Place:
        match = self.structure.match_of.get(node)
        return node.place if match is None else match.place_of(node)

    def _common_values(self, node: Node) -> np.ndarray | float:
        """Biases are zero if they can be, because one side may have two where the other has one."""
        match = self.structure.match_of.get(node)
        roles = {other.role for other in match.nodes} if match else {node.role}
        if self.has_biases and roles == {WeightRole.BIAS} and match and len(match.sources) == len(match.targets):
            return np.asarray(trial_weights.random_values(match.sources[0], node.place.size, match.number) - node.shift)
        if roles <= {WeightRole.BIAS, WeightRole.MEAN}:
            return -node.shift
        if roles <= {WeightRole.SCALE, WeightRole.VARIANCE}:
            return 1 - node.shift
        if match is None:
            return trial_weights.random_values(node, node.place.size, 0)
        return trial_weights.random_values(match.sources[0], node.place.size, match.number)


def _distance(a: Response, b: Response) -> float:
    apart = size = 0.0
    for key in a.keys() & b.keys():
        if (other := ports.laid_out_as(b[key], a[key].shape)) is not None:
            apart += float(np.linalg.norm(a[key] - other)) ** 2
            size += max(float(np.linalg.norm(a[key])), float(np.linalg.norm(other))) ** 2
    return float(np.sqrt(apart / size)) if size > 0 and np.isfinite(apart) else np.inf
