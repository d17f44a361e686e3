"""A live model's configuration. `get_config()` would fail for the whole model if one custom layer has none."""

from __future__ import annotations

import json
import sys
import warnings
from contextlib import suppress
from typing import Any

from bridge.keras_model import encoder_settings, model_config, model_wiring, own_code
from bridge.keras_model.live_layers import is_a, is_keras_2, is_stock, is_wired
from bridge.keras_model.model_config import LayerConfig


def of(model: Any) -> LayerConfig | None:
    """Only that of a Functional or a Sequential one has the layers inside it."""
    with warnings.catch_warnings(action="ignore"):  # of what would be unsafe to load, such as a lambda
        entry = _entry(model)
    return model_config.parsed(json.loads(json.dumps(entry, default=_as_json, skipkeys=True)))


def version_of(model: Any) -> str:
    return "2" if is_keras_2(model) else str(sys.modules["keras"].__version__)


def _as_json(value: Any) -> Any:
    if value is Ellipsis:
        return {"class_name": "__ellipsis__"}
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _entry(layer: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if is_wired(layer):
        options = {"layers": [_entry(inner) for inner in layer.layers]} if is_a(layer, "Sequential") else _graph(layer)
    elif is_a(layer, "TextVectorization", "StringLookup", "IntegerLookup"):
        options = encoder_settings.options_of(layer)
    elif is_a(layer, "Embedding") and is_stock(type(layer)):
        options = {name: getattr(layer, name) for name in ("mask_zero", "input_dim", "output_dim")}
    elif not _has_bulky_options(layer):
        with suppress(Exception):  # the user's own code, which Keras too may be unable to call
            options = own_code.without_idle(layer, layer.get_config())
    kind = type(layer)
    entry = {"class_name": kind.__name__, "module": kind.__module__, "name": layer.name, "config": options}
    return entry | {"supports_masking": bool(getattr(layer, "supports_masking", False))}


def _has_bulky_options(layer: Any) -> bool:
    """Its configuration would spell out a vocabulary, or the array that a weight starts from."""
    initializers = [value for name, value in vars(layer).items() if name.endswith("_initializer")]
    starts_from_an_array = any(getattr(getattr(initializer, "value", None), "ndim", 0) for initializer in initializers)
    return starts_from_an_array or type(layer).__name__ in model_wiring.TABLES


def _graph(model: Any) -> dict[str, Any]:
    own_nodes = {id(node) for nodes in model._nodes_by_depth.values() for node in nodes}
    layers = []
    operations = model.layers if is_keras_2(model) else model.operations
    for layer in operations:
        calls = [node for node in layer._inbound_nodes if id(node) in own_nodes and not node.is_input]
        layers.append(_entry(layer) | {"inbound_nodes": [_call(node) for node in calls]})
    return {"layers": layers, "input_layers": _makers(model.inputs), "output_layers": _makers(model.outputs)}


def _call(node: Any) -> Any:
    with suppress(Exception):  # an argument that Keras cannot save
        if hasattr(node, "serialize"):
            return node.serialize(lambda _, call: call, {call: call for call in _calls_behind(node)})
        serialize = sys.modules["keras"].saving.serialize_keras_object
        return {"args": serialize(list(node.arguments.args)), "kwargs": serialize(node.arguments.kwargs)}
    return _makers(node.keras_inputs if hasattr(node, "serialize") else node.input_tensors)


def _calls_behind(node: Any) -> list[int]:
    return [call for _, call, _ in _makers(node.keras_inputs)]


def _makers(tensors: Any) -> list[list[Any]]:
    return [[layer.name, call, output] for layer, call, output in (tensor._keras_history for tensor in tensors)]
