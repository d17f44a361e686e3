"""A SavedModel's files other than its variables: copying them around new values, and what they say of Keras layers."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bridge.core.checkpoint import Checkpoint
from bridge.core.errors import DamagedError, parsing
from bridge.core.sources import BLOCK_BYTES
from bridge.formats import writing
from bridge.formats.search import SAVED_MODELS
from bridge.formats.tensorflow import messages, writer
from bridge.formats.writing import Job
from bridge.storage.location import Location, locate

_FINGERPRINT, _KERAS_METADATA, _VARIABLES = "fingerprint.pb", "keras_metadata.pb", "variables"
_PARTS = (
    _VARIABLES,
    "assets",
    "assets.extra",
    "debug",
    _KERAS_METADATA,
    _FINGERPRINT,
    "saved_model.cpb",
    *SAVED_MODELS,
)
_MOST_DEPTH = 32


def strangers(folder: Location) -> list[str]:
    names = folder.names()
    return [name for name in names if name not in _PARTS or not any(graph in names for graph in SAVED_MODELS)]


def check(destination: Location, overwrite: bool) -> None:
    if destination.remote and destination.names():
        if not overwrite or any(name in SAVED_MODELS or name not in _PARTS for name in destination.names()):
            raise writing.not_in_a_bucket(destination)
    else:
        writing.check_folder(destination, overwrite, strangers)


def write(checkpoint: Checkpoint, template: Location, destination: Location, job: Job) -> None:
    """The graph comes last: in a bucket, it is what makes the folder a SavedModel."""
    with writing.new_folder(destination, lambda: check(destination, job.overwrite)) as folder:
        prefix = folder / f"{_VARIABLES}/{_VARIABLES}"
        writer.write(checkpoint, prefix, job)
        for name in sorted(set(template.names()) - {_VARIABLES, ".git"}, key=lambda name: name in SAVED_MODELS):
            if name == _FINGERPRINT:
                (folder / name).write(_fingerprint(template / name, prefix.suffixed(".index")))
            else:
                _copy(template / name, folder / name, 0)


def _fingerprint(old: Location, index: Location) -> bytes:
    """TF loads a stale one without a word, and tools then take the new model for the old."""
    import farmhash

    with parsing(old):
        fingerprint = messages.parse(messages.Fingerprint, old.read())
    fingerprint.checkpoint_hash = farmhash.fingerprint64(index.read())
    fingerprint.uuid = str(int.from_bytes(os.urandom(8)))
    return bytes(fingerprint.SerializeToString())


def _copy(source: Location, destination: Location, depth: int) -> None:
    size = source.size()
    if size is not None:
        source.refuse_pointer(source.head())
        with destination.sink() as sink:
            for offset in range(0, size, BLOCK_BYTES):
                sink.write(source.read_range(offset, min(BLOCK_BYTES, size - offset)))
    elif depth > _MOST_DEPTH or not source.is_dir():
        raise DamagedError(f"{source} is a broken or circular link. Mend the template")
    else:
        destination.make_dir()
        for name in source.names():
            _copy(source / name, destination / name, depth + 1)


def keras_settings(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """Each layer's class and configuration by its name, where tf-keras recorded them. They are only hints."""
    texts: list[Any] = [t.read().item() for t in checkpoint._tensors if t.key.endswith("/OBJECT_CONFIG_JSON")]
    if checkpoint.format == "saved_model" and (file := locate(checkpoint.path) / _KERAS_METADATA).is_file():
        with suppress(ValueError):
            texts += [node.config for node in messages.parse(messages.KerasMetadata, file.read()).nodes]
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
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _layers_in(child)
