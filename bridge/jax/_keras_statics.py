"""The vocabularies and fixed statistics of the Keras models in a tree, which a load cannot change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bridge.core import static_state
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.lazy import np
from bridge.core.sources import InMemory, Source
from bridge.core.tensor import TensorRecord
from bridge.jax._live_trees import holds_keras
from bridge.keras_model import live_identities, live_numbers, live_statics, model_numbers, untracked_variables
from bridge.keras_model.live_layers import is_layer


def layers_in(tree: Any) -> list[Any]:
    """Each comes before those that it holds."""
    if not holds_keras(tree):
        return []
    from bridge.jax._keras_models import keras_objects_in

    found = []
    for model in filter(is_layer, keras_objects_in(tree).values()):
        found += live_statics.layers_of(model)
    return found


def with_static_state(checkpoint: CheckpointRecord, tree: Any) -> CheckpointRecord:
    layers = layers_in(tree)
    groups = live_statics.of_layers(layers, _homes(checkpoint, tree, layers))
    return static_state.added(_with_numbers(checkpoint, tree, layers, True), groups)


def with_digests(checkpoint: CheckpointRecord, tree: Any) -> CheckpointRecord:
    layers = layers_in(tree)
    groups = live_statics.of_layers(layers, _homes(checkpoint, tree, layers), as_digests=True)
    return live_statics.remembering(_with_numbers(checkpoint, tree, layers, False), groups)


def _homes(checkpoint: CheckpointRecord, tree: Any, layers: list[Any]) -> dict[int, str]:
    if sum(bool(live_statics.kind_of(layer)) for layer in layers) < 2:
        return {}
    from bridge.jax._keras_models import KerasTree

    return live_statics.homes_of(KerasTree(tree).layer_places(), checkpoint)


def _with_numbers(checkpoint: CheckpointRecord, tree: Any, layers: list[Any], is_target: bool) -> CheckpointRecord:
    if not layers:
        return checkpoint
    from bridge.jax import _trial_jaxprs
    from bridge.jax._keras_models import keras_objects_in

    objects = keras_objects_in(tree)
    places = {id(model): place for place, model in objects.items()}
    numbers, marks = live_numbers.of_layers(layers, places, is_target, _trial_jaxprs.numbers)
    tracked = {id(v) for obj in objects.values() for v in getattr(obj, "variables", [obj])}

    def read(variable: Any) -> Source | None:
        is_untracked = id(variable) not in tracked and not untracked_variables.is_a_table(variable)
        return InMemory(np.asarray(variable.numpy())) if is_untracked else None

    if numbers:
        untracked_variables.record_order(numbers, _by_variables(checkpoint, objects))
    found = untracked_variables.with_values(numbers, read)
    return replace(checkpoint, numbers=model_numbers.lines(found, [*marks, model_numbers.OF_JAX] if numbers else marks))


def _by_variables(checkpoint: CheckpointRecord, objects: Mapping[str, Any]) -> dict[int, TensorRecord]:
    """Each model's weights, by their variables' ids. Two may have one name, but not one path."""
    by_path = {leaf.identity.path: leaf for leaf in checkpoint.tensors if leaf.identity and leaf.identity.path}
    models = {place: model for place, model in objects.items() if is_layer(model)}
    paths = (live_identities.paths(model, place if len(models) > 1 else "") for place, model in models.items())
    return {held: by_path[path] for found in paths for held, path in found.items() if path in by_path}
