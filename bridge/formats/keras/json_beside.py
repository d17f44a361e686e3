"""The configuration that `to_json()` wrote beside a file of weights alone."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from bridge.core import limits
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, Malformed
from bridge.formats.keras import hdf5, weights_h5
from bridge.formats.keras.keras_file import KerasFile
from bridge.formats.schema import load_json
from bridge.keras_model import given_numbers, model_config, static_digests, static_options
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.variables import KerasModel, KerasVariable, keras_model_of
from bridge.storage.location import Location
from bridge.storage.paths import locate

_SUFFIX_OF_WEIGHTS = re.compile(r"([._-]?weights)?(\.(h5|hdf5|ckpt))?$")
_MOST_FILES = 50  # of JSON in one folder, since each is looked into


def model_of(checkpoint: CheckpointRecord) -> KerasModel | None:
    own = keras_model_of(checkpoint)
    if isinstance(own, KerasFile) and own.config is None and not own.members:
        return _beside(locate(checkpoint.path), partial(_with_config, own))
    if own is None and checkpoint.format == "tf" and checkpoint.convention == "keras":
        return _beside(locate(checkpoint.path), partial(_by_variable_names, checkpoint))
    return None


def remember(checkpoint: CheckpointRecord) -> None:
    """Adds the statistics and vocabularies that its weights go by. They are not in the file, so it lists none."""
    with suppress(BridgeError, Malformed):  # a configuration only adds evidence
        if model := model_of(checkpoint):
            static = [static_digests.line(*group) for group in static_options.groups(model.config, {}, {})]
            checkpoint.numbers = given_numbers.lines(model.config, model.holders())
            checkpoint.set_aside += static_digests.as_tensors(static)


def configured(document: Any) -> tuple[LayerConfig | None, str]:
    """What `to_json()` wrote, and the version of Keras. Keras 3 does not say its own."""
    if not isinstance(document, dict):
        return None, ""
    config = model_config.parsed(document.get("model_config", document))
    if config is None or not config.is_model:
        return None, ""
    return config, str(document.get("keras_version", "3" if "module" in document else ""))


def _beside(file: Location, fitted: Callable[[LayerConfig, str], KerasModel | None]) -> KerasModel | None:
    """The JSON that has the name of the weights' file, or else the only one in its folder that has their layers."""
    fitting = {}
    for name, document in _documents(file.parent):
        config, version = configured(document)
        if config is not None and (model := fitted(config, version)):
            fitting[name] = model
    if len(fitting) == 1:
        return next(iter(fitting.values()))
    return fitting.get(_SUFFIX_OF_WEIGHTS.sub("", file.name, count=1) + ".json")


def _documents(folder: Location) -> Iterator[tuple[str, Any]]:
    names = [name for name in folder.names() if name.endswith(".json")]
    if len(names) > _MOST_FILES:
        return
    for name in names:
        file = folder / name
        if 0 < (file.size() or 0) <= limits.METADATA_BYTES and re.search(rb'"(class_name|config)"', file.head()):
            with suppress(Malformed):
                yield name, load_json(file.read(), object, file)


def _with_config(weights: KerasFile, config: LayerConfig, version: str) -> KerasModel | None:
    """None if some weight is in no layer of the configuration."""
    model = replace(weights, config=config, version=weights.version or version)
    if weights.is_by_position:  # the configuration says which layer is at each position
        named = weights_h5.model(hdf5.contents(weights.weights), config, None, version)
        sources = {entry.key: entry.source for entry in weights.entries}
        entries = [replace(entry, source=sources[entry.key]) for entry in named.entries if entry.key in sources]
        model = replace(model, entries=entries)
    layers = {layer.name for layer in config.layers}
    outermost = {entry.trail[0] for entry in model.entries if entry.role is None and entry.trail}
    return model if outermost and outermost <= layers else None


def _by_variable_names(checkpoint: CheckpointRecord, config: LayerConfig, version: str) -> KerasModel | None:
    """Of a TF checkpoint. None if some weight is named after no layer of the configuration."""
    entries = []
    for tensor in checkpoint.tensors:
        if tensor.role is None and tensor.identity is not None:
            name = tensor.identity.variable
            entries.append(KerasVariable(tensor.key, tensor.source, name, tuple(name.split("/"))))
    layers = {layer.name for layer in config.walk()}
    fits = entries and all(entry.trail[0] in layers for entry in entries)
    return KerasModel(entries, config=config, version=version) if fits else None
