"""The identities of the weights in an object graph: one path to each that every file of its model has."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

from bridge.core import limits
from bridge.core.errors import Malformed
from bridge.core.identity import NTH_LAYER, LayerPath, WeightIdentity
from bridge.formats.tensorflow.object_graph import ObjectNode
from bridge.keras_model import layer_positions

# Edges that only some files of a model have, or whose numbers count more than its layers with weights.
_REGISTERS = frozenset(
    {"variables", "trainable_variables", "non_trainable_variables", "_all_variables", "keras_api", "signatures",
     "_operations", "_functional", "_trainable_variables"}
)  # fmt: skip
_LISTED_LAYER = re.compile(r"layer(_with_weights)?-\d+")
_PUBLIC = {"_kernel": "kernel", "_embeddings": "embeddings"}


def identities(nodes: Sequence[ObjectNode], names: Mapping[int, str]) -> dict[int, WeightIdentity]:
    """`names` has the variable name of each node that is a weight."""
    graph = _ModelGraph(nodes, names.keys())
    outside = graph.paths_from(0, "", stop_at_models=True)
    found = {at: WeightIdentity(name, path=outside.get(at, "")) for at, name in names.items()}
    for model in reversed(graph.outermost_models(outside)):
        layers = graph.layers_of_weights(model)
        for at, path in graph.paths_from(model, outside[model]).items():
            if at in names:
                found[at] = WeightIdentity(names[at], outside[model], path, layers=tuple(layers.get(at, [(0,)])))
    exported = graph.exported()
    classes = layer_positions.likely_classes(names.values())
    for at, identity in found.items():
        if at in exported and not identity.path:
            identity = identity._replace(layers=((),), order=exported[at])
        if identity.path or identity.layers:  # in TF1, a name is all the identity that a variable has
            found[at] = identity._replace(automatic=layer_positions.automatic_in(identity.variable, classes))
    return found


def is_register(edge: str) -> bool:
    """Whether it is one of the ways in which Keras or a SavedModel lists what an object holds."""
    return edge in _REGISTERS or bool(_LISTED_LAYER.fullmatch(edge))


class _ModelGraph:
    """An object graph in which a Functional or Sequential model's layers with weights are `#1`, `#2` and so on."""

    def __init__(self, nodes: Sequence[ObjectNode], weights: Collection[int]) -> None:
        self.nodes = nodes
        self.weights = weights
        self._layers: dict[int, list[int]] = {}
        self._effort = 0

    def layers_of(self, at: int) -> list[int]:
        """Empty for what is no such model."""
        if at not in self._layers:
            edges = self.nodes[self.nodes[at].edges.get("_functional", at)].edges
            if "_operations" in edges:
                operations = self.nodes[edges["_operations"]].edges
                in_order = [operations[name] for name in sorted(operations, key=lambda name: (len(name), name))]
                self._layers[at] = [operation for operation in in_order if operation in self._holders]
            else:
                self._layers[at] = []
                while (layer := edges.get(f"layer_with_weights-{len(self._layers[at])}")) is not None:
                    self._layers[at].append(layer)
        return self._layers[at]

    @cached_property
    def _holders(self) -> set[int]:
        """The nodes that lead to a weight."""
        parents = defaultdict(list)
        for at, node in enumerate(self.nodes):
            for child in node.edges.values():
                parents[child].append(at)
        holders = set(self.weights)
        due = list(holders)
        while due:
            fresh = set(parents[due.pop()]) - holders
            holders |= fresh
            due += fresh
        return holders

    def _children(self, at: int) -> Iterator[tuple[str, int]]:
        """In an order that does not depend on how the object was built."""
        for number, layer in enumerate(self.layers_of(at), 1):
            yield f"{NTH_LAYER}{number}", layer
        for name, child in sorted(self.nodes[at].edges.items()):
            if not is_register(name):
                yield _PUBLIC.get(name, name), child

    def paths_from(self, start: int, path: str, stop_at_models: bool = False) -> dict[int, str]:
        """The shortest path to each node, outside any optimizer."""
        paths = {start: path}
        due = [start]
        for at in due:
            if self.nodes[at].is_optimizer or (stop_at_models and self.layers_of(at)):
                continue
            for name, child in self._children(at):
                self._spend(1 + len(paths[at]) // 256)
                if child not in paths:
                    paths[child] = f"{paths[at]}/{name}" if paths[at] else name
                    if self.nodes[child].edges:
                        due.append(child)
        return paths

    def outermost_models(self, outside: Mapping[int, str]) -> list[int]:
        """A checkpoint may hold a model, and beside it one that is a part of that."""
        models = [at for at in outside if self.nodes[at].edges and self.layers_of(at)]
        inner: set[int] = set()
        for model in models:
            if len(models) > 1 and model not in inner:
                inner |= self.paths_from(model, "").keys() - {model}
        return [model for model in models if model not in inner]

    def layers_of_weights(self, model: int) -> dict[int, list[LayerPath]]:
        found = defaultdict(list)
        due: list[tuple[LayerPath, int]] = [((), model)]
        for path, at in due:
            self._spend(1 + len(path))
            due += [((*path, number), layer) for number, layer in enumerate(self.layers_of(at), 1)]
            if not self.layers_of(at):
                for inside in self.paths_from(at, ""):
                    found[inside].append(path)
        return {at: sorted(paths) for at, paths in found.items()}

    def exported(self) -> dict[int, int]:
        """Keras 3 exports a model's variables as one list. Each has its position there."""
        edges = self.nodes[0].edges
        if "_all_variables" not in edges or "variables" not in edges:
            return {}
        listed = self.nodes[edges["variables"]].edges
        return {child: int(name) for name, child in listed.items() if name.isdecimal() and len(name) < 10}

    def _spend(self, effort: int) -> None:
        self._effort += effort
        if self._effort > 32 * min(limits.TENSORS, 10_000 + 4 * len(self.nodes)):
            raise Malformed("its object graph has more paths than the limit allows")
