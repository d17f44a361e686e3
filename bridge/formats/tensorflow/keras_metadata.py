"""What tf-keras records of its layers in a checkpoint or a SavedModel."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import Malformed
from bridge.formats.tensorflow import saved_keras_model
from bridge.keras_model import layer_settings, model_config


def keras_settings(checkpoint: CheckpointRecord) -> dict[str, dict[str, Any]]:
    """Each layer's class and settings by its name, where tf-keras recorded them. They are only hints."""
    settings: dict[str, dict[str, Any]] = {}
    for described in saved_keras_model.metadata(checkpoint).values():
        with suppress(Malformed):
            config = model_config.parsed(described)
            if config is not None:
                settings |= {layer.name: layer_settings.of_config(layer) for layer in config.walk()}
    return settings
