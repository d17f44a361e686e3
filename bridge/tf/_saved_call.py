"""The `__call__` of a TF2 SavedModel that has no signature, as TF-Hub's models often do not."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from bridge.core.errors import BridgeError
from bridge.tf import _private
from bridge.tf._call_inputs import label_of

_CALL = "__call__"
_OPERATIONS = {"variable": "VarHandleOp", "resource": "HashTableV2"}


def add_as_signature(meta: Any, path: str) -> dict[str, int]:
    """Adds the nodes that call it in inference mode, if there is one. Returns the object that each stands for."""
    name = _for_inference(meta.object_graph_def, path)
    function = next((f for f in meta.graph_def.library.function if f.signature.name == name), None)
    if function is None:
        return {}
    saved = meta.object_graph_def.concrete_functions[name]
    signature = meta.signature_def[_CALL]
    call = meta.graph_def.node.add(name=_CALL, op=name)
    for place, spec in _specs(saved.canonicalized_input_signature):
        key = place[-1] if isinstance(place[-1], str) else f"input_{len(call.input)}"
        node = meta.graph_def.node.add(name=f"{_CALL}/input_{len(call.input)}", op="Placeholder")
        node.attr["dtype"].type = spec.dtype.as_datatype_enum
        node.attr["shape"].shape.CopyFrom(spec.shape.as_proto())
        signature.inputs[key].name = node.name
        call.input.append(node.name)
    for position, (place, _) in enumerate(_specs(saved.output_signature)):
        signature.outputs[label_of(place)].name = f"{_CALL}:{position}"
    objects = {}
    for number in saved.bound_inputs:
        captured = meta.object_graph_def.nodes[number]
        if captured.HasField("constant"):
            call.input.append(captured.constant.operation)
            continue
        op = _OPERATIONS.get(captured.WhichOneof("kind"), "saved asset")  # the last is refused
        node = meta.graph_def.node.add(name=f"{_CALL}/{captured.variable.name or 'object'}_{number}", op=op)
        call.input.append(node.name)
        objects[node.name] = number
    if len(call.input) != len(function.signature.input_arg):
        raise BridgeError(f"{path} is called on more than plain tensors. Load it with TF, and trace that")
    return objects


def _for_inference(objects: Any, path: str) -> str | None:
    """The name of the one trace of the function in which no flag is on."""
    if not objects.nodes:
        return None
    by_arguments = {}
    for edge in objects.nodes[0].children:
        if edge.local_name != _CALL:
            continue
        for name in objects.nodes[edge.node_id].function.concrete_functions:
            arguments = tf.nest.flatten(
                _private.decoded(objects.concrete_functions[name].canonicalized_input_signature)
            )
            if not any(argument is True for argument in arguments):
                described = [(a.shape, a.dtype) if isinstance(a, tf.TensorSpec) else a or None for a in arguments]
                by_arguments[str(described)] = name
    if len(by_arguments) > 1:
        raise BridgeError(
            f"{path} has no signature, and can be called in several ways. Load it with TF, and trace that"
        )
    return next(iter(by_arguments.values()), None)


def _specs(structure: Any) -> list[tuple[tuple[Any, ...], Any]]:
    leaves = _private.leaves_with_paths(_private.decoded(structure))
    return [(path, leaf) for path, leaf in leaves if isinstance(leaf, tf.TensorSpec)]
