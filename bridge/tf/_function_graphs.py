"""The graphs of the functions that live TF objects have, whether those were loaded or written in Python."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from bridge.formats.tensorflow import flat_graph, graph_file
from bridge.formats.tensorflow.flat_graph import FlatGraph
from bridge.keras_model.live_layers import own_members
from bridge.storage.paths import locate
from bridge.tf import _private

WHERE = locate("the model's functions")
_OF_KERAS = (*flat_graph.NOT_SERVED, "train_function", "test_function", "predict_function", "train_tf_function")


def loaded(obj: Any, only_signatures: bool = False) -> Iterator[Any]:
    """Its concrete functions that cannot be traced again: those from a SavedModel, and any that it was given."""
    is_loaded = type(obj).__module__.startswith("tensorflow.")
    for name, value in _attributes(obj).items():
        if issubclass(type(value), tf.types.experimental.ConcreteFunction):
            yield value
        elif is_loaded and name not in flat_graph.NOT_SERVED and not only_signatures:
            yield from getattr(value, "concrete_functions", ())


def written(obj: Any) -> Iterator[Any]:
    """Its own `tf.function`s, among its attributes, items and methods."""
    attributes = _attributes(obj)
    for name, value in (own_members(obj) | attributes).items():
        if _private.is_function(value) and not hasattr(value, "concrete_functions") and name not in _OF_KERAS:
            yield value if name in attributes else getattr(obj, name)


def _attributes(obj: Any) -> dict[str, Any]:
    """A table's functions only make it, and those inside a function are its own traces."""
    if hasattr(type(obj), "resource_handle") or _private.is_function(obj):
        return {}
    if isinstance(obj, Mapping | list | tuple):
        return {str(key): value for key, value in (obj.items() if isinstance(obj, Mapping) else enumerate(obj))}
    return dict(getattr(obj, "__dict__", {}))


def opened(function: Any, tables: Mapping[int, str]) -> tuple[FlatGraph, dict[str, str]]:
    """With its captures filled in. `tables` has each table's owner by its handle, and the result by its node."""
    graph_def = _as_saved(function)
    nodes = {node.name: node for node in graph_def.node}
    owners = {}
    shapes = {id(getattr(variable, "_handle", None)): variable.shape for variable in function.graph.variables}
    for captured, placeholder in zip(function.captured_inputs[::-1], function.inputs[::-1], strict=False):
        node = nodes[placeholder.op.name]
        if id(captured) in tables:
            node.op = "HashTableV2"
            owners[node.name] = tables[id(captured)]
        elif captured.dtype == tf.resource:
            node.op = "VarHandleOp"
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(shapes.get(id(captured))).as_proto())
        elif captured.dtype != tf.variant:
            node.op = "Const"
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(captured.numpy(), captured.dtype))
    parsed = graph_file.GraphDef.FromString(graph_def.SerializeToString())
    graph = FlatGraph.of_graph(WHERE, parsed, name=function.name.decode())
    inputs = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    graph.entries[0] = graph.entries[0]._replace(
        results=[output.name for output in function.outputs],
        inputs=[given.op.name for given in inputs],
        shapes=[[dim.size for dim in given.shape.as_proto().dim] for given in inputs],
    )
    return graph, owners


def _as_saved(function: Any) -> Any:
    """A SavedModel leaves out the attributes that have their defaults, and names a result as `top_k:indices:0`."""
    graph_def = function.graph.as_graph_def()
    saved_inputs = {node.name: node.input for node in function.function_def.node_def}
    for node in graph_def.node:
        for position, (name, saved) in enumerate(zip(node.input, saved_inputs.get(node.name, ()), strict=False)):
            if saved.startswith(name.partition(":")[0] + ":"):
                node.input[position] = saved
    for nodes in (graph_def.node, *(called.node_def for called in graph_def.library.function)):
        for node in nodes:
            _private.drop_defaults(node)
    return graph_def
