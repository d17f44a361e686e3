"""What a root's functions hold. Those of a loaded SavedModel cannot be traced again, so their graphs stay."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from bridge.core import dtypes
from bridge.core.sources import Source
from bridge.core.static_state import Group
from bridge.formats.tensorflow import baked_constants, flat_graph, graph_constants, keras_operations, static_tables
from bridge.formats.tensorflow.flat_graph import GraphOp
from bridge.keras_model import live_statics
from bridge.tf import _function_graphs
from bridge.tf._function_graphs import WHERE
from bridge.tf._trackables import PresentedRoot


class LoadedFunctions:
    """`groups` has their tables and arrays as their files would, and `constants` all their floats."""

    def __init__(self, root: PresentedRoot) -> None:
        self.functions = [function for obj in root.objects for function in _function_graphs.loaded(obj)]
        self.constants: dict[Hashable, Source] = {}  # once each, since every function has its own copies
        self._tables: dict[str, dict[str, Source]] = {}
        self._owners: dict[int, str] = {}  # by the table's handle
        self._arrays: list[Group] = []
        self._statistics: dict[str, dict[str, Source]] = {}
        self._bucketizers: list[GraphOp] = []
        for obj, trail in zip(root.objects, root.trails, strict=True):
            if (maker := _maker_of_table(obj)) is not None:
                self._owners[id(obj.resource_handle)] = "/".join(trail)
                self._tables["/".join(trail)] = _rows(obj.resource_handle, maker)
        for function in self.functions:
            self._add(function)
        self.groups = [*self._tables.items(), *self._statistics.items(), *self._arrays]
        self.groups += keras_operations.boundaries(self._bucketizers)

    def _add(self, function: Any) -> None:
        graph, owners = _function_graphs.opened(function, self._owners)
        for op in function.graph.get_operations():
            if op.type in ("HashTable", "HashTableV2"):  # TF1's functions find their tables by name
                owners[op.name] = op.name
                self._tables[op.name] = self._tables.get(op.name) or _rows(_shared_handle(op), op)
        for table, parts in static_tables.for_unknown_keys(graph, WHERE).items():
            if table.name in owners:
                self._tables[owners[table.name]] |= parts
        for table, weights in keras_operations.idf_weights(graph, WHERE).items():
            if table.name in owners:
                self._tables[owners[table.name]]["idf_weights"] = weights
        self._bucketizers += [op for op in graph.served if op.kind == "Bucketize"]
        for layer, mean, variance, _ in keras_operations.statistics(graph.served):
            sources = [graph_constants.source_of(constant.node, WHERE) for constant in (mean, variance)]
            self._statistics.setdefault(layer, dict(zip(("mean", "variance"), sources, strict=True)))
        known = [source for _, parts in (*self._arrays, *self._statistics.items()) for source in parts.values()]
        self._arrays += baked_constants.groups(graph.served, known, WHERE, graph.entries)
        for source in (graph_constants.source_of(op.node, WHERE) for op in graph.served if op.kind == "Const"):
            if dtypes.is_inexact(source.dtype):
                self.constants.setdefault(baked_constants.sample(source), source)


def _maker_of_table(obj: Any) -> Any:
    """A static table of a loaded SavedModel is only a resource, with the function that made it."""
    if isinstance(obj, tf.saved_model.experimental.TrackableResource):
        for function in getattr(getattr(obj, "_create_resource", None), "concrete_functions", ()):
            for op in function.graph.get_operations():
                if op.type in flat_graph.STATIC_TABLES:
                    return op
    return None


def _shared_handle(op: Any) -> Any:
    attributes = {name: op.get_attr(name) for name in ("key_dtype", "value_dtype", "container")}
    return tf.raw_ops.HashTableV2(shared_name=op.get_attr("shared_name") or op.name, **attributes)


def _rows(handle: Any, maker: Any) -> dict[str, Source]:
    if not tf.raw_ops.LookupTableSizeV2(table_handle=handle):  # TF exports none that is uninitialized
        return live_statics.rows(np.empty(0, np.int64), np.empty(0, np.int64))
    keys, values = tf.raw_ops.LookupTableExportV2(
        table_handle=handle, Tkeys=maker.get_attr("key_dtype"), Tvalues=maker.get_attr("value_dtype")
    )
    return live_statics.rows(keys.numpy(), values.numpy())
