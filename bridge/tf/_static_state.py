"""The state that live TF objects keep outside their variables, which a restore cannot change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from bridge.core import static_state, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.sources import InMemory, Source
from bridge.core.static_state import KEYS, VALUES
from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow import baked_values, flat_graph
from bridge.keras_model import static_options
from bridge.tf import _variables
from bridge.tf._trackables import PresentedRoot
from bridge.transfer import static_strings

# Where a layer keeps each option that its configuration would have.
_ATTRIBUTES = {
    "mean": "input_mean",
    "variance": "input_variance",
    "bin_boundaries": "bin_boundaries",
    "idf_weights": "idf_weights_const",
}


def with_static_state(root: PresentedRoot) -> CheckpointRecord:
    """The root's checkpoint, with its tables and fixed statistics as its files would have them."""
    static_strings.recognize(root.checkpoint)
    groups = list(_groups(root))
    tensors = []
    for owner, (_, parts) in zip(tree.distinct(owner for owner, _ in groups), groups, strict=True):
        tensors += [static_state.record(owner, part, source) for part, source in parts.items()]
    return static_state.added(root.checkpoint, tensors)


def _groups(root: PresentedRoot) -> Iterator[tuple[str, dict[str, Source]]]:
    seen = set()
    for obj, trail in zip(root.objects, root.trails, strict=True):
        table = obj
        owner = "/".join(trail)
        parts: dict[str, Source] = {}
        if hasattr(obj, "count_params"):  # a Keras layer, which comes before its table
            owner = obj.name
            inner = getattr(obj, "_lookup_layer", obj)
            table = getattr(inner, "lookup_table", None)
            options = {name: getattr(inner, attribute, None) for name, attribute in _ATTRIBUTES.items()}
            parts = static_options.numbers(type(obj).__name__, options)
        if types := _types_if_static(table):
            parts = {} if id(table) in seen else _exported(table, *types) | parts
            seen.add(id(table))
        if parts:
            yield owner, parts


def _types_if_static(table: Any) -> tuple[Any, Any] | None:
    """A table of a loaded SavedModel is only a resource, with the function that made it."""
    if isinstance(table, tf.lookup.StaticHashTable):
        return table.key_dtype, table.value_dtype
    if isinstance(table, tf.saved_model.experimental.TrackableResource):
        for function in getattr(getattr(table, "_create_resource", None), "concrete_functions", ()):
            for op in function.graph.get_operations():
                if op.type in flat_graph.STATIC_TABLES:
                    return op.get_attr("key_dtype"), op.get_attr("value_dtype")
    return None


def _exported(table: Any, key_dtype: Any, value_dtype: Any) -> dict[str, Source]:
    if not tf.raw_ops.LookupTableSizeV2(table_handle=table.resource_handle):  # TF exports none that is uninitialized
        return dict.fromkeys((KEYS, VALUES), InMemory(np.empty(0, np.int64)))
    exported = tf.raw_ops.LookupTableExportV2(table_handle=table.resource_handle, Tkeys=key_dtype, Tvalues=value_dtype)
    keys = exported.keys.numpy()
    values = exported.values.numpy()
    order = np.argsort(values if value_dtype.is_integer else keys, kind="stable")
    return {KEYS: InMemory(keys[order]), VALUES: InMemory(values[order])}


def refuse_baked_changes(root: PresentedRoot, values: Mapping[TensorRecord, TensorRecord]) -> None:
    """The functions of a loaded SavedModel cannot be traced again."""
    functions = [function for obj in root.objects for function in _loaded_functions(obj)]
    if not functions:
        return
    read = {id(variable.handle) for function in functions for variable in function.variables}
    changes = {}
    used = set()
    trainable = set()
    for leaf, tensor in values.items():
        if (variable := root.variables.get(leaf.key)) is not None:
            old = replace(leaf, source=_variables.source_of(variable))
            changes[old] = tensor.source
            if id(variable.handle) in read:
                used.add(old)
            if variable.trainable:
                trainable.add(old)
    baked_values.refuse_changes(
        "the loaded SavedModel", changes, baked_values.GraphUses(_constants(functions), used, trainable)
    )


def _loaded_functions(obj: Any) -> Iterator[Any]:
    if not type(obj).__module__.startswith("tensorflow.") or hasattr(type(obj), "resource_handle"):
        return
    for name, value in getattr(obj, "__dict__", {}).items():
        if name == "signatures" and isinstance(value, Mapping):
            yield from value.values()
        elif name not in flat_graph.NOT_SERVED:
            yield from getattr(value, "concrete_functions", ())


def _constants(functions: Sequence[Any]) -> Iterator[Source]:
    for function in functions:
        for captured in function.captured_inputs:
            if captured.dtype.is_floating:
                yield _variables.in_memory(captured)
        graph_def = function.graph.as_graph_def()
        yield from _constants_among(graph_def.node)
        for called in graph_def.library.function:
            yield from _constants_among(called.node_def)


def _constants_among(nodes: Iterable[Any]) -> Iterator[Source]:
    for node in nodes:
        if node.op == "Const" and tf.as_dtype(node.attr["dtype"].type).is_floating:
            yield InMemory(tf.make_ndarray(node.attr["value"].tensor))
