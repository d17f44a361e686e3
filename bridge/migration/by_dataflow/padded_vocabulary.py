"""A vocabulary that one model has rounded up, so that its table and its head divide evenly among devices."""

from __future__ import annotations

from collections.abc import Iterable

from bridge.migration.by_dataflow import rearrangements
from bridge.migration.by_dataflow.structure import Structure
from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.layer_nodes import Node
from bridge.migration.trace.places import Place
from bridge.migration.trace.weight_use import Use, WeightRole
from bridge.rules.steps import Step, Trim

_LEAST_UNIT = 4  # of which a padded size is a multiple
_USUAL_UNITS = (64, 128)  # which may more than double a small vocabulary


def is_rounded_up(size: int, padded: int) -> bool:
    return size < padded and padded % _LEAST_UNIT == 0 and (padded < 2 * size or padded in _USUAL_UNITS)


def real_sizes(structure: Structure, graph: LayerGraph, other: LayerGraph) -> dict[int, int]:
    """By offset, for each use of a graph that is the other's with padding, its size without that."""
    sizes = {}
    vocabularies = set()
    for table in lone_tables(structure, graph):
        rows = len(table.use.inputs)
        alike = {len(node.use.inputs) for node in lone_tables(structure, other) if node.width == table.width}
        smaller = [size for size in alike if is_rounded_up(size, rows)]
        if len(smaller) == 1:
            sizes[table.use.offset] = smaller[0]
            vocabularies.add((rows, smaller[0]))
    lone = {node.signature for node in other.kernels if node not in structure.match_of}
    for head in graph.kernels:
        if head in structure.match_of or head.columns is not None:
            continue
        candidates = [size for padded, size in vocabularies if padded == head.width]
        for size in [_outputs_read(head.use), *candidates]:
            if size < head.width and (head.place.size // head.width * size, size) in lone:
                sizes[head.use.offset] = size
                sizes |= {
                    bias.use.offset: size for bias in head.attached if bias.summed_with and bias.width == head.width
                }
                break
    return sizes


class PaddedTensors:
    """The tensors of one model that end in padding."""

    def __init__(self, graph: LayerGraph) -> None:
        self._padded = {node.place.tensor for node in graph.nodes if node.use.offset in graph.perspective.vocabulary}
        self._trims: dict[str, Step] = {}

    def without_padding(self, place: Place) -> Place:
        """The same elements, in a tensor that has been cut down to them."""
        if place.tensor not in self._padded or (box := rearrangements.box_of(place, place.shape)) is None:
            return place
        region, inside = box
        shorter = [axis for axis, size in enumerate(place.shape) if region[axis] != (0, size)]
        if len(shorter) != 1 or region[shorter[0]][0] != 0:
            return place
        (axis,) = shorter
        self._trims[place.tensor] = Trim({"to": inside.shape[axis], "from": place.shape[axis], "axis": axis})
        return inside

    def trims(self, tensors: Iterable[str]) -> list[Step]:
        return [self._trims[name] for name in tensors if name in self._trims]


def slices_padding_away(graph: LayerGraph) -> bool:
    """Whether a model itself shows where its vocabulary ends."""
    return any(_outputs_read(node.use) == graph.perspective.vocabulary.get(node.use.offset) for node in graph.kernels)


def _outputs_read(use: Use) -> int:
    """How many of a kernel's outputs come before those that the model slices away."""
    if use.is_taken_whole or not use.portions:
        return len(use.outputs)
    return 1 + max(int(portion[-1]) for portion in use.portions.values())


def lone_tables(structure: Structure, graph: LayerGraph) -> list[Node]:
    """Those with no partner that the model's input looks things up in, unlike a table of positions."""
    tables = [node for node in graph.others if node.role is WeightRole.TABLE and node not in structure.match_of]
    return [node for node in tables if node.inputs]
