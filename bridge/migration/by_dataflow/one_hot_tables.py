"""Tables that one model looks up by index, and the other by a product with one-hot rows."""

from __future__ import annotations

from bridge.migration.by_dataflow import padded_vocabulary
from bridge.migration.by_dataflow.structure import Structure
from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.layer_nodes import UseKey, key_of


def kernels(structure: Structure, graph: LayerGraph, other: LayerGraph) -> set[UseKey]:
    """A graph's first kernels that are as large as a table of the other's with no partner, but for padding."""
    tables = padded_vocabulary.lone_tables(structure, other)
    found = set()
    for node in graph.kernels:
        if node.parents or len(node.use.window) > 1 or node.columns is not None:
            continue
        for table in tables:
            small, large = sorted([len(node.use.inputs), len(table.use.inputs)])
            if table.width == node.width and (small == large or padded_vocabulary.is_rounded_up(small, large)):
                found.add(key_of(node.use))
    return found
