"""TF's object graph: its keys, the paths through it, and building one."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from bridge.core import limits, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import Malformed
from bridge.formats.tensorflow import protobufs

KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
ATTRIBUTES = "/.ATTRIBUTES/"
VALUE = "VARIABLE_VALUE"
SAVE_COUNTER = "save_counter"
Trail = tuple[str, ...]

_LISTED_PATHS = 8  # for each node, beyond one for each edge into it; a lookup follows any other


@dataclass(slots=True)
class ObjectNode:
    """One object in a checkpoint's graph: a variable, a container, a layer or an optimizer."""

    edges: dict[str, int] = field(default_factory=dict)
    attributes: list[tuple[str, str, str]] = field(default_factory=list)  # attribute, variable's name, key
    slots: Sequence[tuple[int, str, int]] = ()  # variable's node, slot's name, slot's node

    @property
    def value_key(self) -> str | None:
        return next((key for attribute, _, key in self.attributes if attribute == VALUE), None)

    @property
    def is_optimizer(self) -> bool:
        edges = self.edges
        return bool(self.slots) or "_iterations" in edges or ("iter" in edges and "decay" in edges)


def escape(edge: str) -> str:
    return edge.replace(".", "..").replace("/", ".S")


def unescape(segment: str) -> str:
    return re.sub(r"\.([.S])", lambda found: "/" if found[1] == "S" else ".", segment)


def key_at(trail: Sequence[str]) -> str:
    return "/".join(map(escape, trail)) + ATTRIBUTES + VALUE


def parse(data: bytes, where: object) -> list[ObjectNode]:
    found = protobufs.parse(protobufs.Graph, data).nodes
    limits.check(len(found), 4 * limits.TENSORS, "the number of objects", where)
    nodes = []
    for stored in found:
        node = ObjectNode()
        if edges := stored.edges:
            node.edges = {edge.name: edge.node for edge in edges}
            protobufs.require_text(*node.edges)
            if min(node.edges.values()) < 0 or max(node.edges.values()) >= len(found):
                raise Malformed("its object graph has an edge to nowhere")
        if attributes := stored.attributes:
            node.attributes = [(item.name, item.variable_name, item.key) for item in attributes]
            for fields in node.attributes:
                protobufs.require_text(*fields)
        if slots := stored.slots:
            node.slots = [(slot.variable, slot.name, slot.node) for slot in slots]
            protobufs.require_text(*(name for _, name, _ in node.slots))
        nodes.append(node)
    return nodes


def serialize(nodes: Sequence[ObjectNode], savers: Mapping[int, bytes] | None = None) -> bytes:
    """Gives the root a `save_counter` with no value if it has none: then both read() and restore() consume it all."""
    graph = protobufs.Graph()
    for node in nodes:
        stored = graph.nodes.add()
        for name, child in node.edges.items():
            stored.edges.add(node=child, name=name)
        for attribute, variable_name, key in node.attributes:
            stored.attributes.add(name=attribute, variable_name=variable_name, key=key)
        for variable, name, slot in node.slots:
            stored.slots.add(variable=variable, name=name, node=slot)
        stored.has_values.value = True
    for at, saver in (savers or {}).items():
        graph.nodes[at].saver = saver
    if SAVE_COUNTER not in nodes[0].edges:
        graph.nodes[0].edges.add(node=len(nodes), name=SAVE_COUNTER)
        graph.nodes.add().has_values.value = True
    return bytes(graph.SerializeToString())


def registered_savers(data: bytes) -> dict[int, bytes]:
    return {at: node.saver for at, node in enumerate(protobufs.parse(protobufs.Graph, data).nodes) if node.saver}


def for_tree(checkpoint: CheckpointRecord) -> tuple[bytes, list[str]]:
    """A graph with the shape of any tree, and each tensor's key in it."""
    nodes = [ObjectNode()]
    keys = []
    for tensor in checkpoint.tensors:
        node, trail = nodes[0], []
        for step in tensor.path:
            edge = str(step)
            trail.append(edge)
            if edge not in node.edges:
                node.edges[edge] = len(nodes)
                nodes.append(ObjectNode())
            node = nodes[node.edges[edge]]
        if node.attributes:  # the keys 1 and "1" of one dict
            raise Malformed(f"two tensors would have the TF key {key_at(trail)!r}")
        keys.append(key_at(trail))
        node.attributes.append((VALUE, tree.join(tensor.path), keys[-1]))
    return serialize(nodes), keys


def without(data: bytes, dropped: Collection[str]) -> bytes:
    """The graph, no longer promising values under the dropped keys."""
    graph = protobufs.parse(protobufs.Graph, data)
    owners = {key.rpartition(ATTRIBUTES)[0] for key in dropped if ATTRIBUTES in key}
    for node in graph.nodes:
        for position in reversed(range(len(node.attributes))):
            attribute = node.attributes[position]
            is_group = attribute.name not in (VALUE, "OBJECT_CONFIG_JSON")  # a table's keys and values
            if attribute.key in dropped or (is_group and attribute.key.rpartition(ATTRIBUTES)[0] in owners):
                del node.attributes[position]
    return bytes(graph.SerializeToString())


def trails(nodes: Sequence[ObjectNode], where: object) -> tuple[list[list[Trail]], set[int]]:
    """Paths to each node, best first, and the nodes that can be reached only through an optimizer."""
    found: list[list[Trail]] = [[] for _ in nodes]
    found[0].append(())
    inside_optimizer: set[int] = set()
    queue: deque[tuple[int, Trail, tuple[int, ...]]] = deque([(0, (), (0,))])
    postponed: deque[tuple[int, Trail, tuple[int, ...]]] = deque()
    budget = 16 * limits.TENSORS
    for current in (queue, postponed):
        while current:
            at, trail, ancestors = visit = current.popleft()
            if current is queue and nodes[at].is_optimizer:
                postponed.append(visit)
                continue
            is_best = found[at][0] is trail
            if len(trail) >= limits.NESTING // 2:
                limits.check(len(trail) + 1 if is_best else 0, limits.NESTING // 2, "the nesting of objects", where)
                continue
            for name, child in nodes[at].edges.items():
                paths = found[child]
                if (is_best or len(paths) < _LISTED_PATHS) and child not in ancestors:
                    if not paths and current is postponed:
                        inside_optimizer.add(child)
                    paths.append((*trail, name))
                    budget -= len(ancestors)
                    if nodes[child].edges:
                        current.append((child, paths[-1], (*ancestors, child)))
                if budget < 0:
                    raise Malformed("its object graph has more paths than the limit allows")
    return found, inside_optimizer
