"""The functions of the SavedModels that were loaded into a root. They cannot be traced again, so their graphs stay."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from bridge.core import dtypes
from bridge.core.sources import Source
from bridge.core.static_state import Group
from bridge.formats.tensorflow import (
    baked_constants,
    flat_graph,
    graph_constants,
    graph_file,
    keras_operations,
    static_tables,
)
from bridge.formats.tensorflow.flat_graph import FlatGraph, GraphOp
from bridge.keras_model import live_statics
from bridge.storage.paths import locate
from bridge.tf._trackables import PresentedRoot


class LoadedFunctions:
    """`groups` has their tables and arrays as their files would, and `constants` all their floats."""

    def __init__(self, root: PresentedRoot) -> None:
        self.functions = [function for obj in root.objects for function in _functions_of(obj)]
        self.constants: dict[Hashable, Source] = {}  # once each, since every function has its own copies
        self._where = locate("the loaded SavedModel")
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
        graph_def = function.graph.as_graph_def()
        owners = self._fill_in_captures(function, graph_def)
        for op in function.graph.get_operations():
            if op.type in flat_graph.STATIC_TABLES:  # TF1's functions find their tables by name
                owners[op.name] = op.name
                self._tables[op.name] = self._tables.get(op.name) or _rows(_shared_handle(op), op)
        graph = FlatGraph.of_graph(self._where, graph_file.GraphDef.FromString(graph_def.SerializeToString()))
        for table, parts in static_tables.for_unknown_keys(graph, self._where).items():
            if table.name in owners:
                self._tables[owners[table.name]] |= parts
        for table, weights in keras_operations.idf_weights(graph, self._where).items():
            if table.name in owners:
                self._tables[owners[table.name]]["idf_weights"] = weights
        self._bucketizers += [op for op in graph.served if op.kind == "Bucketize"]
        for layer, mean, variance in keras_operations.statistics(graph.served):
            sources = [graph_constants.source_of(constant.node, self._where) for constant in (mean, variance)]
            self._statistics.setdefault(layer, dict(zip(("mean", "variance"), sources, strict=True)))
        known = [source for _, parts in (*self._arrays, *self._statistics.items()) for source in parts.values()]
        self._arrays += baked_constants.groups(graph.served, known, self._where)
        for source in (graph_constants.source_of(op.node, self._where) for op in graph.served if op.kind == "Const"):
            if dtypes.is_inexact(source.dtype):
                self.constants.setdefault(baked_constants.sample(source), source)

    def _fill_in_captures(self, function: Any, graph_def: Any) -> dict[str, str]:
        """Puts a constant or a table in the place of its placeholder. Returns each such table's owner by its node."""
        nodes = {node.name: node for node in graph_def.node}
        owners = {}
        for captured, placeholder in zip(function.captured_inputs[::-1], function.inputs[::-1], strict=False):
            node = nodes[placeholder.op.name]
            if id(captured) in self._owners:
                node.op = "HashTableV2"
                owners[node.name] = self._owners[id(captured)]
            elif captured.dtype not in (tf.resource, tf.variant):
                node.op = "Const"
                node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(captured.numpy(), captured.dtype))
        return owners


def _functions_of(obj: Any) -> Iterator[Any]:
    if not type(obj).__module__.startswith("tensorflow.") or hasattr(type(obj), "resource_handle"):
        return
    for name, value in getattr(obj, "__dict__", {}).items():
        if name == "signatures" and isinstance(value, Mapping):
            yield from value.values()
        elif name not in flat_graph.NOT_SERVED:
            yield from getattr(value, "concrete_functions", ())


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
