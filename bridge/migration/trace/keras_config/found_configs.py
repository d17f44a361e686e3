"""A checkpoint's Keras configuration, wherever it lies: in its file, in a SavedModel's metadata, or in JSON."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, Malformed
from bridge.formats.keras import json_beside
from bridge.formats.schema import load_json
from bridge.formats.tensorflow import saved_keras_model
from bridge.keras_model import layer_settings
from bridge.keras_model.variables import KerasModel, KerasVariable, keras_model_of
from bridge.storage.paths import locate


def model_of(checkpoint: CheckpointRecord) -> KerasModel | None:
    own = keras_model_of(checkpoint)
    if own is not None and own.config is not None:
        return own
    found = None
    with suppress(BridgeError, Malformed):  # a configuration only adds evidence
        if checkpoint.format == "tfjs":
            found = _of_tfjs(checkpoint)
        elif own is None:
            found = saved_keras_model.model(checkpoint) or json_beside.model_of(checkpoint)
        else:
            found = json_beside.model_of(checkpoint)
    if found is None or found.config is None:
        return own
    settings = {layer.name: layer_settings.of_config(layer) for layer in found.config.walk()}
    return replace(found, settings=settings | dict(found.settings))


def _of_tfjs(checkpoint: CheckpointRecord) -> KerasModel:
    file = locate(checkpoint.path)
    document = load_json(file.read(), object, file)
    config, version = json_beside.configured(document.get("modelTopology") if isinstance(document, dict) else None)
    entries = [KerasVariable(t.key, t.source, t.key, tuple(t.key.split("/"))) for t in checkpoint.tensors]
    return KerasModel(entries, config=config, version=version)
