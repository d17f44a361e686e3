"""Puts a stored object graph back in the place of the tree of variables that was loaded from it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from bridge.core.sources import Source
from bridge.formats.tensorflow import object_graph
from bridge.formats.tensorflow.object_graph import ATTRIBUTES, ObjectNode, Trail


@dataclass(frozen=True)
class Origin:
    """What a tree cannot hold of a TF checkpoint: slot links, tied variables, tables, and the paths of Keras layers."""

    graph: bytes
    keys: Mapping[Trail, str]  # the stored key of what was loaded to each place in the tree
    opaque: Mapping[str, Source]  # what no variable can hold, by its key


def graft(
    origin: Origin, at: int, trail: Trail, nodes: list[ObjectNode], savers: dict[int, bytes], sources: dict[str, Source]
) -> dict[str, str]:
    """Changes the graph under node `at`, and `sources` to match. Returns the former key of each variable that moved.

    A variable that is at one of the origin's places takes the stored key. What was added keeps the path that it has.
    """
    found = {key: node for place, key in origin.keys.items() if (node := _variable_at(nodes, at, place)) is not None}
    former = {_under(trail, key): nodes[node].value_key or "" for key, node in found.items()}
    taken = {key: sources.pop(key) for key in set(former.values())}
    sources.update({new: taken[old] for new, old in former.items()})
    for key, source in origin.opaque.items():
        sources.setdefault(_under(trail, key), source)

    graph = object_graph.without(origin.graph, set(origin.keys.values()) - found.keys() - origin.opaque.keys())
    additions = _additions(nodes, at, origin.keys)
    number = _append(object_graph.parse(graph, "the loaded checkpoint"), at, trail, nodes)
    savers.update({number[node]: saver for node, saver in object_graph.registered_savers(graph).items()})
    for place, child in additions.items():
        _hang(nodes, at, place, child)

    stored_at = {nodes[node].value_key: node for node in number.values()}
    moved = {node: stored_at[new] for key, node in found.items() if (new := _under(trail, key)) in stored_at}
    for node in found.values():
        nodes[node].attributes = []
    for holder in nodes:  # whatever else refers to those variables
        holder.edges = {name: moved.get(child, child) for name, child in holder.edges.items()}
        holder.slots = [(moved.get(variable, variable), name, slot) for variable, name, slot in holder.slots]
    return former


def _variable_at(nodes: list[ObjectNode], at: int, place: Trail) -> int | None:
    for edge in place:
        if edge not in nodes[at].edges:
            return None
        at = nodes[at].edges[edge]
    return None if nodes[at].value_key is None else at


def _under(trail: Trail, key: str) -> str:
    """A registered saver makes up its own keys, which must stay as they are."""
    if not trail or ATTRIBUTES not in key:
        return key
    start = "/".join(map(object_graph.escape, trail))
    return start + key if key.startswith(ATTRIBUTES) else f"{start}/{key}"


def _additions(nodes: list[ObjectNode], at: int, loaded: Collection[Trail]) -> dict[Trail, int]:
    """The nodes under `at` that were not loaded, by their places."""
    containers = {place[:depth] for place in loaded for depth in range(len(place))}
    additions = {}
    visits: list[tuple[Trail, int]] = [((), at)]
    for place, parent in visits:
        for name, child in nodes[parent].edges.items():
            here, node = (*place, name), nodes[child]
            if here in containers and not (node.attributes or node.slots):
                visits.append((here, child))
            elif here not in loaded or node.value_key is None:
                additions[here] = child
    return additions


def _append(stored: list[ObjectNode], at: int, trail: Trail, nodes: list[ObjectNode]) -> dict[int, int]:
    """The stored root replaces node `at`. Returns the new number of each stored node."""
    number = {0: at} | {node: len(nodes) + node - 1 for node in range(1, len(stored))}
    renumbered = []
    for node in stored:
        edges = {name: number[child] for name, child in node.edges.items()}
        attributes = [(attribute, name, _under(trail, key)) for attribute, name, key in node.attributes]
        slots = [(number[v], name, number[slot]) for v, name, slot in node.slots if v in number and slot in number]
        renumbered.append(ObjectNode(edges, attributes, slots))
    nodes[at] = renumbered[0]
    nodes += renumbered[1:]
    return number


def _hang(nodes: list[ObjectNode], at: int, place: Trail, child: int) -> None:
    for edge in place[:-1]:
        if edge not in nodes[at].edges:
            nodes[at].edges[edge] = len(nodes)
            nodes.append(ObjectNode())
        at = nodes[at].edges[edge]
    nodes[at].edges[place[-1]] = child
