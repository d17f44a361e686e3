"""The lookup tables of a graph in a file. Our own reader gives their rows, so no initializer is run."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from bridge.core import dtypes
from bridge.core.errors import BridgeError, parsing
from bridge.core.sources import Source
from bridge.core.static_state import KEYS, VALUES
from bridge.formats.tensorflow import graph_file, static_tables
from bridge.formats.tensorflow.flat_graph import FlatGraph
from bridge.tf._stored_graph import StoredGraph


def filled(graph: StoredGraph, nodes: list[Any]) -> dict[str, Any]:
    """A table of this process for each of these nodes, by its name. It lives as long as its handle."""
    if not nodes:
        return {}
    stored = graph_file.MetaGraphDef.FromString(graph.meta.SerializeToString())
    with parsing(graph.file):
        contents = static_tables.contents(FlatGraph.of_meta_graph(graph.file, stored), graph.file)
    by_identity = {table.name if table.object_id is None else table.object_id: table for table in contents}
    handles = {}
    for node in nodes:
        table = by_identity.get(graph.objects.get(node.name, node.name))
        if table is None or not {KEYS, VALUES} <= contents[table].keys():
            raise BridgeError(
                f"{graph.checkpoint.path} was not run: its outputs need the table {node.name!r} ({node.op}), whose "
                "rows are not among its files. Name the tensor after its lookup in feeds=, and give the ids"
            )
        handles[node.name] = _table(contents[table][KEYS], contents[table][VALUES])
    return handles


def _table(*columns: Source) -> Any:
    keys, values = (tf.constant(column.read().view(dtypes.to_numpy(column.dtype))) for column in columns)
    handle = tf.raw_ops.AnonymousHashTable(key_dtype=keys.dtype, value_dtype=values.dtype)
    tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)
    return handle
