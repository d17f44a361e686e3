"""The identities of the weights in an object graph: one path to each that every file of its model has."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

from bridge.core import limits
from bridge.core.errors import Malformed
from bridge.core.identity import NTH_LAYER, LayerPath, ListOrder, Outline, WeightIdentity
from bridge.formats.tensorflow.object_graph import ObjectNode
from bridge.keras_model import layer_positions, model_outline

# Edges that only some files of a model have, or whose numbers count more than its layers with weights.
_REGISTERS = frozenset(
    {"variables", "trainable_variables", "non_trainable_variables", "_all_variables", "keras_api", "signatures",
     "_operations", "_functional", "_trainable_variables"}
)  # fmt: skip
_NUMBERED_LAYER = re.compile(r"(?:layer-)?([0-9]{1,9})")
_NUMBERED_BY_FLAX = re.compile(r"\b([A-Z]\w*)_\d+/")
_LISTED_LAYER = re.compile(r"layer(_with_weights)?-\d+")


def identities(nodes: Sequence[ObjectNode], names: Mapping[int, str]) -> dict[int, WeightIdentity]:
    """`names` has the variable name of each node that is a weight."""
    graph = _ModelGraph(nodes, names.keys())
    outside = graph.paths_from(0, "", stop_at_models=True)
    found = {at: WeightIdentity(name, path=outside.get(at, "")) for at, name in names.items()}
    for model in reversed(graph.outermost_models(outside)):
        layers = graph.layers_of_weights(model)
        for at, path in graph.paths_from(model, outside[model]).items():
            if at in names:
                places = tuple(layers.get(at, [(0,)]))
                found[at] = WeightIdentity(names[at], outside[model], path, layers=places, order=graph.orders.get(at))
    outlines = graph.outlines()
    exported = _exported(nodes, names)
    classes = layer_positions.likely_classes(names.values())
    for at, identity in found.items():
        identity = identity._replace(outline=outlines.get(at, ())) if identity.path else exported.get(at, identity)
        if identity.path or identity.layers:  # in TF1, a name is all the identity that a variable has
            found[at] = identity._replace(automatic=layer_positions.automatic_in(identity.variable, classes))
    return found


def _exported(nodes: Sequence[ObjectNode], names: Mapping[int, str]) -> dict[int, WeightIdentity]:
    """Keras 3 exports a model's variables as one list. From JAX they have no scopes, and trained ones come first."""
    edges = nodes[0].edges
    if edges.keys().isdisjoint(("_all_variables", "non_trainable_variables")) or "variables" not in edges:
        return {}
    trained = set(nodes[edges.get("trainable_variables", edges["variables"])].edges.values())
    listed = ListOrder.AS_BUILT if any("/" in name for name in names.values()) else ListOrder.TRAINED_FIRST
    found = {}
    for number, at in nodes[edges["variables"]].edges.items():
        if at in names and number.isdecimal() and len(number) < 10:
            found[at] = WeightIdentity(
                names[at],
                layers=((),),
                order=int(number),
                listed=listed,
                is_frozen=at not in trained,
                outline=model_outline.UNKNOWN,
                trained_as=int(number) if at in trained else None,
            )
    return found


def of_orbax_export(nodes: Sequence[ObjectNode], names: Mapping[int, str]) -> dict[int, WeightIdentity]:
    """It lists a tree's leaves, and calls each variable by its path there."""
    lists = [at for edge, at in nodes[0].edges.items() if edge.lstrip("_") == "tf_var_leaves"]
    paths = {at: names[at].replace(".", "/") for listed in lists for at in nodes[listed].edges.values() if at in names}
    if len(set(paths.values())) < len(paths):  # early releases left them unnamed
        return {}
    found = {}
    for at, path in paths.items():
        automatic = tuple(_NUMBERED_BY_FLAX.findall(path))
        found[at] = WeightIdentity(path, keys=(path,), listed=ListOrder.BY_NAME, automatic=automatic)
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
        self.orders: dict[int, int] = {}  # of weights in their layers, where a SavedModel lists those

    def layers_of(self, at: int) -> list[int]:
        """Empty for what is no such model."""
        if at not in self._layers:
            edges = self._edges_of_model(at)
            if "_operations" in edges:
                self._layers[at] = [layer for layer in self._numbered_layers(at).values() if layer in self._holders]
            else:
                self._layers[at] = []
                while (layer := edges.get(f"layer_with_weights-{len(self._layers[at])}")) is not None:
                    self._layers[at].append(layer)
        return self._layers[at]

    def _edges_of_model(self, at: int) -> Mapping[str, int]:
        return self.nodes[self.nodes[at].edges.get("_functional", at)].edges

    def _numbered_layers(self, model: int) -> dict[int, int]:
        """All of them, with weights or without, in order."""
        edges = self._edges_of_model(model)
        if "_operations" in edges:
            edges = self.nodes[edges["_operations"]].edges
        numbered = {int(found[1]): at for name, at in edges.items() if (found := _NUMBERED_LAYER.fullmatch(name))}
        return dict(sorted(numbered.items()))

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
                yield layer_positions.PUBLIC.get(name, name), child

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
                if "variables" in self.nodes[at].edges:
                    listed = self.nodes[self.nodes[at].edges["variables"]].edges.values()
                    self._spend(len(listed))
                    self.orders |= {weight: order for order, weight in enumerate(listed)}
        return {at: sorted(paths) for at, paths in found.items()}

    def outlines(self) -> dict[int, Outline]:
        """For each node, a view of every model that it is in."""
        found: dict[int, Outline] = defaultdict(tuple)
        for model, node in enumerate(self.nodes):
            if "_functional" not in node.edges and node.edges and len(self.layers_of(model)) > 1:
                view = model_outline.by_numbers(self._marks(model, 0), "3" if "_operations" in node.edges else "2")
                for at in self.paths_from(model, "").keys() & self.weights:
                    found[at] += (view,)
        return {at: tuple(sorted(set(views))) for at, views in found.items()}

    def _marks(self, model: int, depth: int) -> str:
        limits.check(depth, limits.NESTING, "the nesting of models", "an object graph")
        with_weights = set(self.layers_of(model))
        marks = []
        before = -1
        for number, layer in self._numbered_layers(model).items():
            self._spend(1 + number - before)
            marks += [model_outline.NO_WEIGHTS] * (number - before - 1)  # Keras 3 numbers operations too
            before = number
            if layer not in with_weights:
                marks.append(model_outline.NO_WEIGHTS)
            else:
                marks.append(self._marks(layer, depth + 1) if self.layers_of(layer) else model_outline.WEIGHTS)
        return model_outline.marked(marks)

    def _spend(self, effort: int) -> None:
        self._effort += effort
        if self._effort > 32 * min(limits.TENSORS, 10_000 + 4 * len(self.nodes)):
            raise Malformed("its object graph has more paths than the limit allows")
