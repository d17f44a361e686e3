"""The configuration that `to_json()` wrote beside a file of weights alone."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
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
from bridge.keras_model import (
    given_numbers,
    model_config,
    model_numbers,
    renumbered_layers,
    static_digests,
    static_options,
)
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.model_numbers import NumberUse
from bridge.keras_model.variables import KerasModel, KerasVariable, keras_model_of
from bridge.storage.location import Location
from bridge.storage.paths import locate

_SUFFIX_OF_WEIGHTS = re.compile(r"([._-]?weights)?(\.(h5|hdf5|ckpt))?$")
_MOST_FILES = 50  # of JSON in one folder, since each is looked into
_OF_A_MODEL = re.compile("model|config|arch|net", re.IGNORECASE)  # these names come first
_MODEL_CLASS = re.compile(rb'"class_name"\s*:\s*"(Sequential|Functional|Model)"')
Candidates = dict[str, KerasModel | None]  # by the names of their files. A damaged one has no model


def model_of(checkpoint: CheckpointRecord) -> KerasModel | None:
    models = list(_candidates(checkpoint).values())
    return models[0] if len(models) == 1 else None


def remember(checkpoint: CheckpointRecord) -> None:
    """Adds the statistics and vocabularies that its weights go by. They are not in the file, so it lists none."""
    with suppress(BridgeError):  # a folder that may not be listed
        states = {name: _state(model) for name, model in _candidates(checkpoint).items()}
        distinct = set(states.values())
        if len(distinct) == 1 and (state := distinct.pop()):
            checkpoint.numbers = state[0]
            checkpoint.set_aside += static_digests.as_tensors(state[1])
        elif states:
            unusable = next((name for name, state in states.items() if not state), min(states))
            checkpoint.numbers = (model_numbers.mark(unusable, NumberUse.UNREAD).line,)


def _state(model: KerasModel | None) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """Its lines of numbers and of digests."""
    with suppress(BridgeError, Malformed):
        if model is not None:
            static = (static_digests.line(*group) for group in static_options.groups(model.config, {}, {}))
            return given_numbers.lines(model.config, model.version, model.holders()), tuple(static)
    return None


def configured(document: Any) -> tuple[LayerConfig | None, str]:
    """What `to_json()` wrote, and the version of Keras. Keras 3 does not say its own."""
    if not isinstance(document, dict):
        return None, ""
    config = model_config.parsed(document.get("model_config", document))
    if config is None or not config.is_model:
        return None, ""
    return config, str(document.get("keras_version", "3" if "module" in document else ""))


def _candidates(checkpoint: CheckpointRecord) -> Candidates:
    own = keras_model_of(checkpoint)
    if isinstance(own, KerasFile) and own.config is None and not own.members:
        return _beside(locate(checkpoint.path), partial(_with_config, own))
    if own is None and checkpoint.format == "tf" and checkpoint.convention == "keras":
        return _beside(locate(checkpoint.path), partial(_by_variable_names, checkpoint))
    return {}


def _beside(file: Location, fitted: Callable[[LayerConfig, str, bool], KerasModel | None]) -> Candidates:
    """The JSON that has the name of the weights' file, or else all those in its folder that may have their layers."""
    own = f"{_stem(file.name)}.json"
    listed = file.parent.names()
    names = [name for name in listed if name.endswith(".json")]
    of_others = {f"{_stem(name.removesuffix('.index'))}.json" for name in listed} - {own}
    found: Candidates = {}
    for name in sorted(names, key=lambda name: (name != own, not _OF_A_MODEL.search(name), name))[:_MOST_FILES]:
        beside = file.parent / name
        head = beside.head() if 0 < (beside.size() or 0) <= limits.METADATA_BYTES else b""
        if not re.search(rb'"(class_name|config)"', head):
            continue
        try:
            config, version = configured(load_json(beside.read(), object, beside))
            if config is not None and (model := fitted(config, version, name == own)):
                doubt = f"{name} is named after other weights. If it is their JSON too, copy it to {own}"
                found[name] = replace(model, doubt=doubt) if name in of_others else model
        except Malformed:
            if name == own or _MODEL_CLASS.search(head):
                found[name] = None
        if own in found:
            break
    return found


def _stem(name: str) -> str:
    return _SUFFIX_OF_WEIGHTS.sub("", name, count=1)


def _with_config(weights: KerasFile, config: LayerConfig, version: str, is_own: bool) -> KerasModel | None:
    """None if some weight is in no layer of the configuration."""
    model = replace(weights, config=config, version=weights.version or version)
    if weights.is_by_position:  # the configuration says which layer is at each position
        named = weights_h5.model(hdf5.contents(weights.weights), config, None, version)
        sources = {entry.key: entry.source for entry in weights.entries}
        entries = [replace(entry, source=sources[entry.key]) for entry in named.entries if entry.key in sources]
        return replace(model, entries=entries) if _are_in(entries, config.layers) else None
    entries = renumbered_layers.as_configured(weights.entries, config.layers)
    if not _are_in(entries if is_own else weights.entries, config.layers):
        return None
    nested = next(renumbered_layers.listed_otherwise(entries, config), None)
    return replace(model, entries=entries, doubt=f"its JSON lists the layers of {nested} otherwise" if nested else "")


def _by_variable_names(
    checkpoint: CheckpointRecord, config: LayerConfig, version: str, is_own: bool
) -> KerasModel | None:
    """Of a TF checkpoint. None if some weight is named after no layer of the configuration."""
    weights = [(tensor, tensor.identity) for tensor in checkpoint.tensors if tensor.identity and not tensor.role]
    stored = [
        KerasVariable(tensor.key, tensor.source, identity.variable, tuple(identity.variable.split("/")))
        for tensor, identity in sorted(weights, key=lambda weight: weight[1].layers)
    ]
    entries = renumbered_layers.as_configured(stored, renumbered_layers.without_nesting(config))
    fits = _are_in(entries if is_own else stored, config.walk())
    return KerasModel(entries, config=config, version=version) if fits else None


def _are_in(entries: Iterable[KerasVariable], layers: Iterable[LayerConfig]) -> bool:
    outermost = {entry.trail[0] for entry in entries if entry.role is None and entry.trail}
    return bool(outermost) and outermost <= {layer.name for layer in layers}
