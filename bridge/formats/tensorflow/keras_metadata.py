"""What tf-keras records of its layers in a checkpoint or a SavedModel."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.formats.tensorflow import protobufs
from bridge.formats.tensorflow.tf_files import KERAS_METADATA
from bridge.storage.paths import locate


def keras_settings(checkpoint: CheckpointRecord) -> dict[str, dict[str, Any]]:
    """Each layer's class and configuration by its name, where tf-keras recorded them. They are only hints."""
    texts: list[Any] = [t.read().item() for t in checkpoint.tensors if t.key.endswith("/OBJECT_CONFIG_JSON")]
    if checkpoint.format == "saved_model" and (file := locate(checkpoint.path) / KERAS_METADATA).is_file():
        with suppress(ValueError):
            texts += [node.config for node in protobufs.parse(protobufs.KerasMetadata, file.read()).nodes]
    settings: dict[str, dict[str, Any]] = {}
    for text in texts:
        with suppress(ValueError, TypeError, RecursionError):
            settings.update(_layers_in(json.loads(text)))
    return settings


def _layers_in(node: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(node, dict):
        config = node.get("config")
        if isinstance(config, dict) and isinstance(node.get("class_name"), str) and "name" in config:
            yield config["name"], config | {"class": node["class_name"]}
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _layers_in(child)
