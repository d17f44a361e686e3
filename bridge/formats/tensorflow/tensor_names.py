"""Names for a TF checkpoint's tensors. The defaults are promised to users: docs/names.md has the rules."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from bridge.core import tree
from bridge.core.errors import Malformed
from bridge.core.sources import Source
from bridge.core.tensor import Path, Purpose, Role, TensorRecord
from bridge.formats.tensorflow import graph_identities, object_graph, slot_links
from bridge.formats.tensorflow.object_graph import ObjectNode, Trail

_KERAS_EDGES = frozenset(
    {"layer_with_weights-0", "layer-0", "keras_api", "_all_variables", "non_trainable_variables", "_operations",
     "_functional", "_kernel", "_embeddings", "_inbound_nodes", "_trainable_variables_indices"}
)  # fmt: skip
_KERAS_WEIGHTS = re.compile(r".+/(\w*kernel|bias|gamma|beta|moving_mean|moving_variance|embeddings)")
_METRIC_EDGES = frozenset({"metrics", "_metrics", "layer_metrics", "_loss_tracker", "_compile_metrics"})
_METRIC_NAMES = re.compile(r"(.*/)?(total|count|(true|false)_(positives|negatives))(_\d+)?")
# The ways to a layer's own variable. Keras 3 tracks a metric's only in an export's list of all of them.
_OF_A_LAYER, _OF_AN_OLD_LAYER = re.compile("^(?!.*_all_variables/)"), re.compile(r"layer_with_weights-\d+/\w+$")
_UNNAMED = re.compile(r"(.*/)?([vV]ariable(_\d+)?)?")
_CONFIG = "OBJECT_CONFIG_JSON"


def named_tensors(
    sources: Mapping[str, Source], graph: bytes | None, where: str, use_variable_names: bool
) -> tuple[list[TensorRecord], bool]:
    """The tensors, and whether the graph is that of a Keras model."""
    tensors = {key: TensorRecord(key, source, (), key) for key, source in sources.items()}
    if graph and (nodes := object_graph.parse(graph, where)):
        namer = _GraphNamer(nodes, tensors, where)
        namer.name(use_variable_names)
        is_keras = namer.is_keras
    else:
        _name_by_keys(tensors)
        is_keras = False
    listed = list(tensors.values())
    _give_names(listed)
    return listed, is_keras


def _give_names(tensors: Sequence[TensorRecord]) -> None:
    """Names follow the paths. A slot's role has its variable's key so far, and gets that variable's name."""
    names = tree.names_for([tensor.path for tensor in tensors])
    name_of_key = {tensor.key: name for tensor, name in zip(tensors, names, strict=True)}
    taken: set[Path] = set()
    for tensor, name in zip(tensors, names, strict=True):
        tensor.name = name
        while tensor.path in taken:
            tensor.path = (*tensor.path[:-1], name.replace("/", "%2F") + "~" * len(taken))
        taken.add(tensor.path)
        if tensor.aliases:
            tensor.aliases = tuple(alias for alias in dict.fromkeys(tensor.aliases) if alias != name)
        if tensor.role and tensor.role.variable:
            tensor.role = tensor.role._replace(variable=name_of_key[tensor.role.variable])


def _name_by_keys(tensors: Mapping[str, TensorRecord]) -> None:
    linked = slot_links.by_key({key: tensor.source for key, tensor in tensors.items()})
    optimizers = {link.optimizer for link in linked.values()}
    for key, tensor in tensors.items():
        tensor.path = _path_in_key(key)
        if link := linked.get(key):
            tensor.role = Role(Purpose.SLOT, *link)
            if (name := "/".join(link)) not in tensors:
                tensor.path = tree.split(name)
        elif slot_links.is_optimizer_scalar(key, optimizers):
            tensor.role = Role(Purpose.OPTIMIZER)


def _path_in_key(key: str) -> Path:
    owner, found, attribute = key.rpartition(object_graph.ATTRIBUTES)
    if not found:
        return tree.split(key)
    trail = tuple(map(object_graph.unescape, owner.split("/"))) if owner else ()
    return trail if trail and attribute == object_graph.VALUE else (*trail, object_graph.unescape(attribute))


class _GraphNamer:
    """An object graph with its tensors, to which it gives paths, aliases and roles."""

    def __init__(self, nodes: Sequence[ObjectNode], tensors: Mapping[str, TensorRecord], where: str) -> None:
        self.nodes, self.tensors = nodes, tensors
        self.trails, self.inside_optimizer = object_graph.trails(nodes, where)
        self.variables: dict[int, TensorRecord] = {}
        self.variable_names: dict[int, str] = {}
        self.owners: dict[str, int] = {}  # what comes before /.ATTRIBUTES/ in a key
        for at, node in enumerate(nodes):
            for attribute, variable_name, key in node.attributes:
                if attribute == object_graph.VALUE and key in tensors:
                    self.variables[at], self.variable_names[at] = tensors[key], variable_name
                elif attribute == object_graph.VALUE and not any(other.startswith(key) for other in tensors):
                    raise Malformed(f"its object graph lists the tensor {key!r}, which is missing from the index")
                else:
                    self.owners[key.rpartition(object_graph.ATTRIBUTES)[0]] = at

    def name(self, use_variable_names: bool) -> None:
        for at, tensor in self.variables.items():
            self._place(tensor, self.trails[at])
        for key, tensor in self.tensors.items():
            if not tensor.path:
                self._place_other(key, tensor)
        linked = slot_links.in_graph(
            self.nodes,
            {at: (self.variable_names[at], tensor.source) for at, tensor in self.variables.items()},
            self.inside_optimizer,
        )
        self._mark_roles(linked)
        if use_variable_names:
            self._use_keras_names(linked)
        for at, link in linked.items():
            self._place_slot(self.variables[at], link)
        for at, name in self.variable_names.items():
            is_of_tf_keras = self.is_keras and re.search(r"(random|dropout|noise)\w*/StateVar$", name)
            if name.endswith("seed_generator_state") or is_of_tf_keras:  # only some files of a model have its seeds
                self.variables[at].role = Role(Purpose.BOOKKEEPING)
        self._give_identities()

    def _give_identities(self) -> None:
        """In a graph of plain modules, a tensor's name is its path, and there is no more to tell."""
        if leaves := graph_identities.of_orbax_export(self.nodes, self.variable_names):
            for at, identity in leaves.items():
                self.variables[at].identity = identity
                self.variables[at].aliases += (identity.variable,)
            return
        if not self.is_keras and not any("/" in name for name in self.variable_names.values()):
            return
        weights = {at: name for at, name in self.variable_names.items() if self.variables[at].role is None}
        for at, identity in graph_identities.identities(self.nodes, weights).items():
            self.variables[at].identity = identity

    def _place(self, tensor: TensorRecord, trails: Sequence[Trail]) -> None:
        if trails:
            tensor.path = trails[0] or tree.BARE_LEAF
            if len(trails) > 1:
                tensor.aliases = tuple("/".join(trail) for trail in trails[1:])
            if tensor.path[-1] in ("_kernel", "_embeddings"):  # Keras 3's users know these without the underscore
                tensor.aliases += ("/".join([*trails[0][:-1], trails[0][-1][1:]]),)

    def _place_other(self, key: str, tensor: TensorRecord) -> None:
        """Tables, iterators, Python state, slots with no path, and whatever a registered saver wrote."""
        owner, found, _ = key.rpartition(object_graph.ATTRIBUTES)
        tensor.path = _path_in_key(key)
        if found and owner in self.owners:
            self._place(tensor, [(*trail, str(tensor.path[-1])) for trail in self.trails[self.owners[owner]]])
        if key.endswith(object_graph.ATTRIBUTES + _CONFIG):
            tensor.role = Role(Purpose.BOOKKEEPING)

    def _mark_roles(self, linked: Mapping[int, slot_links.GraphSlot]) -> None:
        trained = {
            variable
            for node in self.nodes
            if "_trainable_variables" in node.edges and node.is_optimizer
            for variable in self.nodes[node.edges["_trainable_variables"]].edges.values()
        }
        self.is_keras = any(not _KERAS_EDGES.isdisjoint(node.edges) for node in self.nodes if node.edges)
        self.is_keras_2 = any("layer-0" in node.edges or "keras_api" in node.edges for node in self.nodes)
        for at, tensor in self.variables.items():
            if at in linked or at in trained:
                continue
            if tensor.path == (object_graph.SAVE_COUNTER,):
                tensor.role = Role(Purpose.BOOKKEEPING)
            elif at in self.inside_optimizer:
                tensor.role = Role(Purpose.OPTIMIZER)
            elif self.is_keras and self._is_of_a_metric(at):
                tensor.role = Role(Purpose.METRIC)

    def _is_of_a_metric(self, at: int) -> bool:
        """A layer may have a `count` too. Metrics count in floats, and most of tf-keras's have no scope."""
        name = self.variable_names[at]
        trails = ["/".join(trail) for trail in self.trails[at]]
        of_a_layer = _OF_AN_OLD_LAYER if self.is_keras_2 else _OF_A_LAYER
        is_a_weight = "int" in self.variables[at].source.dtype or ("/" in name and any(map(of_a_layer.search, trails)))
        is_listed_so = any(not _METRIC_EDGES.isdisjoint(trail) for trail in self.trails[at][:1])
        return is_listed_so or bool(_METRIC_NAMES.fullmatch(name) and not is_a_weight)

    def _use_keras_names(self, linked: Mapping[int, slot_links.GraphSlot]) -> None:
        """A subclassed model leaves no mark on the graph. Its weights keep their paths, and gain an alias."""
        weights = {
            at: name
            for at, name in self.variable_names.items()
            if (self.is_keras or "/" in name) and at not in linked and self.variables[at].role is None
        }
        uses = Counter(weights.values())
        paths = {tree.join(tensor.path) for tensor in self.tensors.values()} if weights else set()
        in_model = self._inside_keras_models() if self.is_keras else set()
        owners: dict[str, set[Path]] = defaultdict(set)
        for at, name in weights.items():
            if not str((path := self.variables[at].path)[-1]).isdigit():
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
                tensor.aliases = (tree.join(tensor.path), *tensor.aliases)
                tensor.path = tree.split(name)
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

    def _place_slot(self, tensor: TensorRecord, link: slot_links.GraphSlot) -> None:
        variable = self.variables[link.variable]
        optimizer = next(iter(self.trails[link.optimizer]), ()) or ("optimizer",)
        optimizers = dict.fromkeys(
            "/".join(trail) or "optimizer" for trail in [optimizer, *self.trails[link.optimizer]]
        )
        outside = tuple(f"{name}/" for name in optimizers)
        names = [tree.join(variable.path), *(alias for alias in variable.aliases if not alias.startswith(outside))]
        own = (tree.join(tensor.path), *tensor.aliases) if ".OPTIMIZER_SLOT" not in tensor.key else ()
        tensor.aliases = (*(f"{start}{link.slot}/{name}" for start in outside[:2] for name in names[:8]), *own)
        tensor.path = (*optimizer, link.slot, *variable.path)
        tensor.role = Role(Purpose.SLOT, "/".join(optimizer), link.slot, variable.key)
