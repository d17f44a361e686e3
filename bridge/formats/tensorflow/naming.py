"""Names for a TF checkpoint's tensors. The defaults are promised to users: docs/names.md has the rules."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bridge.core import tree
from bridge.core.checkpoint import Checkpoint
from bridge.core.sources import Source
from bridge.core.tensor import Path, Role, Tensor
from bridge.formats.tensorflow import graph, slots
from bridge.formats.tensorflow.graph import Node, Trail

_KERAS_EDGES = frozenset(
    {"layer_with_weights-0", "layer-0", "keras_api", "_all_variables", "_operations", "_functional", "_kernel",
     "_embeddings", "_inbound_nodes", "_trainable_variables_indices"}
)  # fmt: skip
_KERAS_WEIGHTS = re.compile(r".+/(\w*kernel|bias|gamma|beta|moving_mean|moving_variance|embeddings)")
_METRIC_EDGES = frozenset({"metrics", "_metrics", "layer_metrics", "_loss_tracker", "_compile_metrics"})
_METRIC_NAMES = re.compile(r"(.*/)?(total|count|(true|false)_(positives|negatives))(_\d+)?")
_UNNAMED = re.compile(r"(.*/)?([vV]ariable(_\d+)?)?")
_CONFIG = "OBJECT_CONFIG_JSON"


def checkpoint(format: str, where: str, sources: Mapping[str, Source], object_graph: bytes, names: str) -> Checkpoint:
    tensors = {key: Tensor(key, source, (), key) for key, source in sources.items()}
    if nodes := graph.parse(object_graph, where):
        _GraphNamer(nodes, tensors, where).name(use_variable_names=names != "paths")
    else:
        _name_by_keys(tensors)
    listed = list(tensors.values())
    _give_names(listed)
    containers: dict[Path, str] = {}
    if names == "keys":
        _flatten(listed)
    else:
        containers = tree.arrange(listed, where)
    walker = graph.Walker(object_graph, where) if nodes else None
    return Checkpoint(format, where, listed, containers, object_graph, True, walker)


def renamed(found: Checkpoint, names: str) -> Checkpoint:
    """A checkpoint whose names were stored with it, under the naming that was asked for."""
    if found._tf_graph and found._walk is None:
        found._walk = graph.Walker(found._tf_graph, found.path)
    if names == "keys":
        _flatten(found._tensors)
        return replace(found, _containers={})
    if names == "auto" or found._tf_graph is None or not found._tf_names:
        return found
    sources = {tensor.key: tensor._source for tensor in found._tensors}
    layouts = {tensor.key: tensor.layout for tensor in found._tensors}
    again = checkpoint(found.format, found.path, sources, found._tf_graph, names)
    for tensor in again._tensors:
        tensor.layout = layouts[tensor.key]
    return again


def _flatten(tensors: Sequence[Tensor]) -> None:
    names = {tensor.name: tensor.key for tensor in tensors}
    for tensor in tensors:
        tensor.aliases = tuple(alias for alias in (tensor.name, *tensor.aliases) if alias != tensor.key)
        tensor.name, tensor._path, tensor._box = tensor.key, (tensor.key,), ""
        if tensor._role and tensor._role.variable in names:
            tensor._role = tensor._role._replace(variable=names[tensor._role.variable])


def _give_names(tensors: Sequence[Tensor]) -> None:
    """Names follow the paths. A slot's role has its variable's key so far, and gets that variable's name."""
    names = tree.names_for([tensor._path for tensor in tensors])
    name_of_key = {tensor.key: name for tensor, name in zip(tensors, names, strict=True)}
    taken: set[Path] = set()
    for tensor, name in zip(tensors, names, strict=True):
        tensor.name = name
        while tensor._path in taken:
            tensor._path = (*tensor._path[:-1], name.replace("/", "%2F") + "~" * len(taken))
        taken.add(tensor._path)
        if tensor.aliases:
            tensor.aliases = tuple(alias for alias in dict.fromkeys(tensor.aliases) if alias != name)
        if tensor._role and tensor._role.variable:
            tensor._role = tensor._role._replace(variable=name_of_key[tensor._role.variable])


def _name_by_keys(tensors: Mapping[str, Tensor]) -> None:
    linked = slots.by_key({key: tensor._source for key, tensor in tensors.items()})
    optimizers = {link.optimizer for link in linked.values()}
    for key, tensor in tensors.items():
        tensor._path = _path_in_key(key)
        if link := linked.get(key):
            tensor._role = Role("slot", *link)
            if (name := "/".join(link)) not in tensors:
                tensor._path = tree.split(name)
        elif slots.is_optimizer_scalar(key, optimizers):
            tensor._role = Role("optimizer")


def _path_in_key(key: str) -> Path:
    owner, found, attribute = key.rpartition(graph.ATTRIBUTES)
    if not found:
        return tree.split(key)
    trail = tuple(map(graph.unescape, owner.split("/"))) if owner else ()
    return trail if trail and attribute == graph.VALUE else (*trail, graph.unescape(attribute))


class _GraphNamer:
    def __init__(self, nodes: Sequence[Node], tensors: Mapping[str, Tensor], where: str) -> None:
        self.nodes, self.tensors = nodes, tensors
        self.trails, self.inside_optimizer = graph.trails(nodes, where)
        self.variables: dict[int, Tensor] = {}
        self.variable_names: dict[int, str] = {}
        self.owners: dict[str, int] = {}  # what comes before /.ATTRIBUTES/ in a key
        for at, node in enumerate(nodes):
            for attribute, variable_name, key in node.attributes:
                if attribute == graph.VALUE and key in tensors:
                    self.variables[at], self.variable_names[at] = tensors[key], variable_name
                elif attribute == graph.VALUE and not any(other.startswith(key) for other in tensors):
                    raise ValueError(f"its object graph lists the tensor {key!r}, which is missing from the index")
                else:
                    self.owners[key.rpartition(graph.ATTRIBUTES)[0]] = at

    def name(self, use_variable_names: bool) -> None:
        for at, tensor in self.variables.items():
            self._place(tensor, self.trails[at])
        for key, tensor in self.tensors.items():
            if not tensor._path:
                self._place_other(key, tensor)
        linked = slots.in_graph(
            self.nodes,
            {at: (self.variable_names[at], tensor._source) for at, tensor in self.variables.items()},
            self.inside_optimizer,
        )
        self._mark_roles(linked)
        if use_variable_names:
            self._use_keras_names(linked)
        for at, link in linked.items():
            self._place_slot(self.variables[at], link)
        for at, name in self.variable_names.items():
            if name.endswith("seed_generator_state"):  # an export has Keras 3's dropout seeds, a checkpoint does not
                self.variables[at]._role = Role("bookkeeping")

    def _place(self, tensor: Tensor, trails: Sequence[Trail]) -> None:
        if trails:
            tensor._path = trails[0] or tree.BARE_LEAF
            if len(trails) > 1:
                tensor.aliases = tuple("/".join(trail) for trail in trails[1:])
            if tensor._path[-1] in ("_kernel", "_embeddings"):  # Keras 3's users know these without the underscore
                tensor.aliases += ("/".join([*trails[0][:-1], trails[0][-1][1:]]),)

    def _place_other(self, key: str, tensor: Tensor) -> None:
        """Tables, iterators, Python state, slots with no path, and whatever a registered saver wrote."""
        owner, found, _ = key.rpartition(graph.ATTRIBUTES)
        tensor._path = _path_in_key(key)
        if found and owner in self.owners:
            self._place(tensor, [(*trail, str(tensor._path[-1])) for trail in self.trails[self.owners[owner]]])
        if key.endswith(graph.ATTRIBUTES + _CONFIG):
            tensor._role = Role("bookkeeping")

    def _mark_roles(self, linked: Mapping[int, slots.GraphSlot]) -> None:
        trained = {
            variable
            for node in self.nodes
            if "_trainable_variables" in node.edges and node.is_optimizer
            for variable in self.nodes[node.edges["_trainable_variables"]].edges.values()
        }
        self.is_keras = any(not _KERAS_EDGES.isdisjoint(node.edges) for node in self.nodes if node.edges)
        for at, tensor in self.variables.items():
            if at in linked or at in trained:
                continue
            if tensor._path == (graph.SAVE_COUNTER,):
                tensor._role = Role("bookkeeping")
            elif at in self.inside_optimizer:
                tensor._role = Role("optimizer")
            elif self.is_keras and (
                _METRIC_NAMES.fullmatch(self.variable_names[at])
                or any(not _METRIC_EDGES.isdisjoint(trail) for trail in self.trails[at][:1])
            ):
                tensor._role = Role("metric")

    def _use_keras_names(self, linked: Mapping[int, slots.GraphSlot]) -> None:
        """A subclassed model leaves no mark on the graph. Its weights keep their paths, and gain an alias."""
        weights = {
            at: name
            for at, name in self.variable_names.items()
            if (self.is_keras or "/" in name) and at not in linked and self.variables[at]._role is None
        }
        uses = Counter(weights.values())
        paths = {tree.join(tensor._path) for tensor in self.tensors.values()} if weights else set()
        in_model = self._inside_keras_models() if self.is_keras else set()
        owners: dict[str, set[Path]] = defaultdict(set)
        for at, name in weights.items():
            if not str((path := self.variables[at]._path)[-1]).isdigit():
                owners[name.rpartition("/")[0]].add(path[:-1])
        for at, name in weights.items():
            tensor = self.variables[at]
            if uses[name] > 1 or name in paths or _UNNAMED.fullmatch(name):
                continue
            is_layer_weight = _KERAS_WEIGHTS.fullmatch(name)
            # In a Keras 3 subclass every layer's weights get the model's scope, which would lump them together.
            scope = name.rpartition("/")[0]
            names_its_layer = not scope or len(owners[scope]) < 2
            if at in self.inside_optimizer or (
                names_its_layer and (at in in_model or (self.is_keras and is_layer_weight))
            ):
                tensor.aliases = (tree.join(tensor._path), *tensor.aliases)
                tensor._path = tree.split(name)
            elif is_layer_weight:
                tensor.aliases = (*tensor.aliases, name)

    def _inside_keras_models(self) -> set[int]:
        pending = [at for at, n in enumerate(self.nodes) if not (_KERAS_EDGES.isdisjoint(n.edges) or n.is_optimizer)]
        seen = set(pending)
        while pending:
            for child in self.nodes[pending.pop()].edges.values():
                if child not in seen and not self.nodes[child].is_optimizer:
                    seen.add(child)
                    pending.append(child)
        return seen

    def _place_slot(self, tensor: Tensor, link: slots.GraphSlot) -> None:
        variable = self.variables[link.variable]
        optimizer = next(iter(self.trails[link.optimizer]), ()) or ("optimizer",)
        optimizers = dict.fromkeys(
            "/".join(trail) or "optimizer" for trail in [optimizer, *self.trails[link.optimizer]]
        )
        outside = tuple(f"{name}/" for name in optimizers)
        names = [tree.join(variable._path), *(alias for alias in variable.aliases if not alias.startswith(outside))]
        own = (tree.join(tensor._path), *tensor.aliases) if ".OPTIMIZER_SLOT" not in tensor.key else ()
        tensor.aliases = (*(f"{start}{link.slot}/{name}" for start in outside[:2] for name in names[:8]), *own)
        tensor._path = (*optimizer, link.slot, *variable._path)
        tensor._role = Role("slot", "/".join(optimizer), link.slot, variable.key)
