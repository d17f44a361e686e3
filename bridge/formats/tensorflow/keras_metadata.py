"""What tf-keras records of its layers in a checkpoint or a SavedModel."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.formats.tensorflow import protobufs
from bridge.formats.tensorflow.tf_files import KERAS_METADATA
from bridge.keras_model import layer_settings, model_config
from bridge.storage.paths import locate


def keras_settings(checkpoint: CheckpointRecord) -> dict[str, dict[str, Any]]:
    """Each layer's class and settings by its name, where tf-keras recorded them. They are only hints."""
    texts: list[Any] = [t.read().item() for t in checkpoint.tensors if t.key.endswith("/OBJECT_CONFIG_JSON")]
    if checkpoint.format == "saved_model" and (file := locate(checkpoint.path) / KERAS_METADATA).is_file():
        with suppress(ValueError):
            texts += [node.config for node in protobufs.parse(protobufs.KerasMetadata, file.read()).nodes]
    settings: dict[str, dict[str, Any]] = {}
    for text in texts:
        with suppress(ValueError, TypeError, RecursionError):
            config = model_config.parsed(json.loads(text))
            if config is not None:
                settings |= {layer.name: layer_settings.of_config(layer) for layer in config.walk()}
    return settings
