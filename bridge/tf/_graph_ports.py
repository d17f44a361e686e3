"""The inputs and outputs of a graph from a file, and the part of it that lies between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from bridge.core.errors import BridgeError, some
from bridge.tf import _private
from bridge.tf._graph_nodes import CONTROL, TensorName
from bridge.tf._stored_graph import GraphSignature, StoredGraph

_PIPELINES = ("IteratorGetNext", "QueueDequeue")
_LAYERS = ("Conv", "Depthwise", "MatMul", "BatchMatMul", "Einsum", "Gather", "ResourceGather", "Cudnn")
_NO_RESULTS = ("Shape", "Size", "Rank", "Assign", "Apply", "ResourceApply", "SparseApply")
_INSIDE_CONTROL_FLOW = ("Switch", "Enter", "Exit")
_MOST_LISTED = 20
_FIRST_WITH_UNKNOWN_SHAPES = 22  # earlier versions of the format write one as a scalar's


def named(graph: StoredGraph, name: object, aliases: Mapping[str, str], option: str) -> TensorName:
    """A tensor by its name, its node's, or a signature's for it."""
    tensor = TensorName.parse(aliases.get(name, name)) if isinstance(name, str) else None
    if tensor is None or tensor.node not in graph.nodes or dtype_of(graph, tensor) is None:
        candidates = list(aliases) or (_likely_outputs(graph, ()) if option == "fetches" else _inputs_in(graph))
        hint = f". It has {some(list(map(str, candidates)), _MOST_LISTED)}" if candidates else ""
        raise BridgeError(f"{graph.checkpoint.path} has no tensor {name!r} for {option}={hint}")
    return tensor


def dtype_of(graph: StoredGraph, tensor: TensorName) -> Any:
    """None if its node has no such output."""
    dtypes = _output_dtypes(graph, graph.nodes[tensor.node])
    return tf.as_dtype(dtypes[tensor.position]).base_dtype if 0 <= tensor.position < len(dtypes) else None


def declared_shape(graph: StoredGraph, node: Any) -> Any:
    """Of a placeholder or a variable. For any other node, an unknown one."""
    shape = tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None)
    is_old = graph.graph_def.versions.producer < _FIRST_WITH_UNKNOWN_SHAPES
    return tf.TensorShape(None) if is_old and shape.rank == 0 else shape


def default_outputs(
    graph: StoredGraph, signature: GraphSignature | None, fixed: Collection[TensorName]
) -> dict[str, TensorName]:
    """By their labels."""
    if signature is not None:
        return {key: named(graph, name, {}, "fetches") for key, name in signature.outputs.items()}
    candidates = _likely_outputs(graph, fixed)
    if len(candidates) == 1:
        return {"": candidates[0]}
    listed = f": {some(list(map(str, candidates)), _MOST_LISTED)}" if candidates else ""
    raise BridgeError(f"{graph.checkpoint.path} does not say what its outputs are. Name them in fetches={listed}")


def default_inputs(
    graph: StoredGraph,
    labels: Sequence[str],
    aliases: Mapping[str, str],
    fetches: Iterable[TensorName],
    fixed: Collection[TensorName],
) -> list[TensorName]:
    """A tensor for each array: by its key in a dict, or the only one that the outputs need."""
    nodes, wanted = needed(graph, fetches, fixed)
    optional = [TensorName(node.name) for node in nodes if node.op == "PlaceholderWithDefault"]
    keys = [label.partition("/")[2] for label in labels]
    by_key = [TensorName.parse(aliases.get(key, key)) for key in keys]
    if set(by_key) <= {*wanted, *optional, *map(TensorName.parse, aliases.values())}:
        return by_key
    candidates = wanted or optional
    if len(candidates) == len(labels) == 1:
        return candidates
    raise unclear_inputs(graph, candidates, aliases)


def unclear_inputs(graph: StoredGraph, candidates: Sequence[TensorName], aliases: Mapping[str, str]) -> BridgeError:
    keys = {TensorName.parse(name): key for key, name in aliases.items()}
    listed = [f"{keys.get(tensor, tensor)} ({dtype_of(graph, tensor).name})" for tensor in candidates]
    return BridgeError(
        f"the outputs of {graph.checkpoint.path} need {some(listed, _MOST_LISTED) or 'no input'}. "
        "Name each input in feeds=, in the order of the arrays, and give each setting its value in fixed="
    )


def needed(
    graph: StoredGraph, fetches: Iterable[TensorName], given: Collection[TensorName]
) -> tuple[list[Any], list[TensorName]]:
    """The nodes that the outputs need, in the graph's order, and the inputs that they need and are not given."""
    reached: set[str] = set()
    wanted: set[TensorName] = set()
    pending = list(fetches)
    while pending:
        tensor = pending.pop()
        if tensor in given or tensor.node in reached:
            continue
        if tensor.node not in graph.nodes:
            raise BridgeError(f"the graph of {graph.checkpoint.path} refers to {tensor.node!r}, which it does not have")
        node = graph.nodes[tensor.node]
        is_given = TensorName(node.name) in given
        if tensor.position == CONTROL and (is_given or _is_input(node)):
            continue
        if is_given or _is_input(node):
            wanted.add(tensor)
        else:
            reached.add(node.name)
            pending += map(TensorName.parse, node.input)
    return [node for name, node in graph.nodes.items() if name in reached], sorted(wanted)


def _is_input(node: Any) -> bool:
    return bool(node.op == "Placeholder" or node.op.startswith(_PIPELINES))


def _inputs_in(graph: StoredGraph) -> list[TensorName]:
    """All but the flags, rates and file names, which are single values."""
    found = []
    for node in graph.nodes.values():
        if _is_input(node) and declared_shape(graph, node).rank != 0:
            dtypes = _output_dtypes(graph, node)
            found += [TensorName(node.name, at) for at, dtype in enumerate(dtypes) if dtype != tf.bool.as_datatype_enum]
    return found


def _likely_outputs(graph: StoredGraph, fixed: Collection[TensorName]) -> list[TensorName]:
    """The last tensors of the forward pass, and those that then meet another input, as predictions meet labels."""
    readers = defaultdict(list)
    for node in graph.nodes.values():
        is_forward = not any(scope.startswith("gradients") for scope in node.name.split("/")[:-1])
        if is_forward and not node.op.startswith(_NO_RESULTS) and not node.op.endswith("Summary"):
            for tensor in map(TensorName.parse, node.input):
                if tensor.position != CONTROL and _output_dtypes(graph, node):
                    readers[tensor.node].append((tensor, node.name))
    inputs_of: dict[str, set[TensorName]] = defaultdict(set)
    for source in _inputs_in(graph):
        if source not in fixed:
            first = [name for tensor, name in readers[source.node] if tensor == source]
            for name in _downstream(first, readers):
                inputs_of[name].add(source)
    layers = [name for name in inputs_of if graph.nodes[name].op.startswith((*_LAYERS, "Partitioned", "Stateful"))]
    after_a_layer = _downstream(layers, readers)
    found = []
    for name, node in graph.nodes.items():
        goes_on = any(inputs_of[reader] == inputs_of[name] for _, reader in readers[name])
        if name in after_a_layer and not goes_on and node.op not in _INSIDE_CONTROL_FLOW:
            found.append(TensorName(name))
    return found


def _downstream(names: Iterable[str], readers: Mapping[str, Sequence[tuple[TensorName, str]]]) -> set[str]:
    pending = list(names)
    reached = set(pending)
    while pending:
        for _, reader in readers.get(pending.pop(), ()):
            if reader not in reached:
                reached.add(reader)
                pending.append(reader)
    return reached


def _output_dtypes(graph: StoredGraph, node: Any) -> list[int]:
    definition = graph.functions[node.op].signature if node.op in graph.functions else _private.op_definition(node.op)
    if definition is None:
        return [tf.float32.as_datatype_enum]  # a custom operation, which the model can be fed after
    attributes = {declared.name: declared.default_value for declared in definition.attr} | dict(node.attr)
    dtypes = []
    for output in definition.output_arg:
        if output.type_list_attr:
            dtypes += attributes[output.type_list_attr].list.type
        else:
            count = attributes[output.number_attr].i if output.number_attr else 1
            dtypes += [attributes[output.type_attr].type if output.type_attr else output.type] * count
    return dtypes
