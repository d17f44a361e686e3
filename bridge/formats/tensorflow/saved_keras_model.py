"""The configurations that tf-keras records for its objects in a SavedModel, and the variables of each layer."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import Malformed
from bridge.formats.tensorflow import graph_file, protobufs, tf_files
from bridge.formats.tensorflow.object_graph import ObjectNode
from bridge.formats.tensorflow.tf_keys import objects_of
from bridge.keras_model import model_config, model_numbers
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.model_numbers import APPLIED_USES
from bridge.keras_model.variables import KerasModel, KerasVariable
from bridge.storage.paths import locate

_CONFIG = "OBJECT_CONFIG_JSON"
_WITHOUT_NUMBERS = re.compile(  # a class and its activation. TF's gelu has a scope of its own
    r"(Dense|Activation|(Depthwise|Separable)?Conv[123]D) (linear|relu|tanh|sigmoid|softmax|swish|silu|gelu|elu|selu)"
)
_NO_SUBLAYERS = ("keras_api", "optimizer")


def metadata(checkpoint: CheckpointRecord) -> dict[int, dict[str, Any]]:
    """By the object's number. TF 2.0 kept it in the checkpoint, 2.1 to 2.4 in the graph, and later ones in a file."""
    texts: dict[int, Any] = {}
    with suppress(Malformed):
        texts |= _in_checkpoint(checkpoint)
        if checkpoint.format == "saved_model":
            texts |= _in_saved_model(checkpoint)
    found = {}
    for number, text in texts.items():
        with suppress(ValueError, TypeError, RecursionError):
            if isinstance(content := json.loads(text), dict):
                found[number] = content
    return found


def _in_checkpoint(checkpoint: CheckpointRecord) -> dict[int, Any]:
    stored = {tensor.key: tensor for tensor in checkpoint.tensors if tensor.key.endswith(_CONFIG) and not tensor.shape}
    texts = {}
    for number, node in enumerate(objects_of(checkpoint) if stored else ()):
        for _, _, key in node.attributes:
            if key in stored:
                texts[number] = stored[key].read().item()
    return texts


def _in_saved_model(checkpoint: CheckpointRecord) -> dict[int, Any]:
    folder = locate(checkpoint.path)
    if (file := folder / tf_files.KERAS_METADATA).is_file():
        return {node.number: node.config for node in protobufs.parse(protobufs.KerasMetadata, file.read()).nodes}
    texts: dict[int, Any] = {}
    if (file := folder / tf_files.GRAPHS[0]).is_file():
        for meta in graph_file.read(file, graph_file.SavedModelDef).message.meta_graphs:
            texts |= {number: saved.user_object.metadata for number, saved in enumerate(meta.object_graph_def.nodes)}
    return texts


def model(checkpoint: CheckpointRecord) -> KerasModel | None:
    """None unless a Functional or Sequential model is what was saved."""
    described = metadata(checkpoint)
    config = model_config.parsed(described.get(0))
    objects = objects_of(checkpoint) if config is not None and config.is_model else []
    if config is None or not objects:
        return None
    sources = {tensor.key: tensor.source for tensor in checkpoint.tensors}
    entries = []
    for key, trail in _variables(objects, described):
        if key in sources:
            entries.append(KerasVariable(key, sources[key], "/".join(trail[-2:]), trail))
    doubt = ""
    if layer := _with_numbers_of_its_own(config, checkpoint.numbers):
        doubt = f"the graph of {layer} has numbers that Keras's layer lacks, so a class or a function is not Keras's"
    return KerasModel(entries, config=config, version=str(described[0].get("keras_version", "2")), doubt=doubt)


def _with_numbers_of_its_own(config: LayerConfig, recorded: Sequence[str]) -> str:
    """The metadata has only the name of a class or an activation, which a user's may share with one of Keras's."""
    is_plain: dict[str, bool] = {}
    for layer in config.walk():
        has_none = _WITHOUT_NUMBERS.fullmatch(f"{layer.kind} {layer.activation}") and not layer.is_custom
        family = model_numbers.family_of(layer.name)
        is_plain[family] = is_plain.get(family, True) and bool(has_none)
    numbers = (number for number in model_numbers.parsed(recorded) if number.use in APPLIED_USES)
    return next((n.owner for n in numbers if n.owner and is_plain.get(n.family) and not n.is_neutral), "")


def _variables(
    objects: Sequence[ObjectNode], described: Mapping[int, Mapping[str, Any]]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each one's key, and the names of the layers that it is in, followed by its attribute."""
    pending: list[tuple[int, tuple[str, ...]]] = [(0, ())]
    seen = {0}
    for number, trail in pending:
        for edge, child in objects[number].edges.items():
            if child in seen or edge in _NO_SUBLAYERS or edge.startswith("adapt_"):
                continue
            if key := objects[child].value_key:
                seen.add(child)
                yield key, (*trail, edge)
            elif child in described:
                seen.add(child)
                pending.append((child, (*trail, str(described[child].get("name", edge)))))
            elif edge == "cells":  # the list in a stack of cells
                seen.add(child)
                pending.append((child, trail))
