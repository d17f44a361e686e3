"""The values of two models' weights, seen through the pairing of their layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from bridge.migration.by_dataflow import ports, ties
from bridge.migration.by_dataflow.structure import NodeMatch, Structure
from bridge.migration.check.distances import EPSILON, distance
from bridge.migration.trace.layer_nodes import Node
from bridge.migration.trace.program import rounding_of
from bridge.migration.trace.traces import Weights
from bridge.migration.trace.weight_use import WeightRole

_SAME = 64 * EPSILON  # a rule may have added two biases, or a constant


class PairedWeights:
    """Both models' weights, in float32 or wider. Where one side only rounds the other's values, it gets them whole."""

    def __init__(self, structure: Structure, source: Weights, target: Weights) -> None:
        self.structure = structure
        self.arrays = (_widened(source), _widened(target))
        self._has_lone_adapters = bool(structure.source.perspective.adapters or structure.target.perspective.adapters)
        self.rounded: set[str] = set()  # the target's tensors that differed from the source's only by rounding
        self._nodes_in: dict[tuple[int, str], list[Node]] = defaultdict(list)
        self._side_of: dict[Node, int] = {}
        for side, graph in enumerate((structure.source, structure.target)):
            for node in graph.nodes:
                self._nodes_in[side, node.place.tensor].append(node)
                self._side_of[node] = side
        for match in structure.matches:
            unit = max(rounding_of(target[node.place.tensor].dtype.name) for node in match.targets)
            source_unit = max(rounding_of(source[node.place.tensor].dtype.name) for node in match.sources)
            if unit or source_unit:
                self._undo_rounding(match, max(unit, source_unit))

    def not_finite(self, side: int) -> list[str]:
        """The tensors that hold a NaN."""
        return [name for name, array in self.arrays[side].items() if array.dtype.kind == "f" and np.isnan(array).any()]

    def difference(self, node: Node) -> str:
        """How the values of a paired weight differ. Empty if they do not."""
        match = self.structure.match_of[node]
        if (match.is_tie and not ties.is_one_sum(match)) or self._holds_an_adapter(match):
            return ""
        ours, theirs = self._total(match.sources), self._total(match.targets)
        name, source_name = match.targets[0].place.tensor, match.sources[0].place.tensor
        if ours.shape != theirs.shape or distance(ours, theirs) <= _SAME:
            return ""
        if distance(ours, theirs + (_shift(match.sources) - _shift(match.targets))) <= _SAME:
            return ""  # the weights are the same, and the models add other constants to them
        if distance(np.sort(ours), np.sort(theirs)) <= EPSILON:
            cause = "a transpose or a flip is missing, or one too many"
            if self.structure.source.perspective.sorts_halves and node.attends_as in ("query", "key"):
                cause = "the rotary embedding has interleaved pairs on one side, and halves on the other"
            return f"{name} has the right values in the wrong order: {cause}"
        is_varied = np.ptp(theirs) > 0
        for other in self.structure.source.nodes:
            is_alike = other.place.size == theirs.size and other not in match.sources
            if is_varied and is_alike and distance(self._values(other), theirs) <= _SAME:
                return f"{name} has the values of {other.place.tensor}: the layers are swapped"
        return f"{name} has other values than {source_name}"

    def scaled_together(self, node: Node) -> list[tuple[int, str]]:
        """The tensors of both sides to multiply, so that this node grows and the models stay alike. Maybe none."""
        found = [(self._side_of[node], node.place.tensor)]
        for side, name in found:  # it grows as fused and tied tensors lead to others
            for member in self._nodes_in[side, name]:
                match = self.structure.match_of.get(member)
                if match is None or self.arrays[side][name].dtype.kind != "f":
                    return []
                if _shift(match.sources) != _shift(match.targets) or self._holds_an_adapter(match):
                    return []
                tensors = {(self._side_of[other], other.place.tensor) for other in match.nodes}
                found += sorted(tensors.difference(found))
        return found

    def _holds_an_adapter(self, match: NodeMatch) -> bool:
        """Whether one side's weight may be the other's with its low-rank adapter added in."""
        if not self._has_lone_adapters or match.sources[0].role < WeightRole.TABLE:
            return False
        return not np.array_equal(self._total(match.sources), self._total(match.targets))

    def _undo_rounding(self, match: NodeMatch, unit: float) -> None:
        ours, theirs = self._total(match.sources), self._total(match.targets)
        if ours.shape != theirs.shape or not 0 < distance(ours, theirs) <= unit * len(match.nodes) / 2:
            return
        name = match.targets[0].place.tensor
        if name not in self.rounded:
            self.arrays[1][name] = self.arrays[1][name].copy()  # it may be the live model's own
            self.rounded.add(name)
        place = match.place_of(match.targets[0])
        array = self.arrays[1][name]
        place.write(array, place.read(array) + (ours - theirs))

    def _total(self, nodes: Sequence[Node]) -> np.ndarray:
        """Several nodes in one match are biases that are added up."""
        return np.asarray(sum(self._values(node) for node in nodes))

    def _values(self, node: Node) -> np.ndarray:
        match = self.structure.match_of.get(node)
        place = node.place if match is None else match.place_of(node)
        array = self.arrays[self._side_of[node]][place.tensor]
        return np.asarray(ports.as_numbers(place.read(array)) + node.shift)


def _widened(weights: Weights) -> Weights:
    return {name: a.astype(np.float32) if rounding_of(a.dtype.name) else a for name, a in weights.items()}


def _shift(nodes: Iterable[Node]) -> float:
    return sum(node.shift for node in nodes)
