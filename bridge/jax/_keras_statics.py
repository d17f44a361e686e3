"""The vocabularies and fixed statistics of the Keras models in a tree, which a load cannot change."""

from __future__ import annotations

from typing import Any

from bridge.core import static_state
from bridge.core.checkpoint import CheckpointRecord
from bridge.jax._live_trees import holds_keras
from bridge.keras_model import live_statics


def layers_in(tree: Any) -> list[Any]:
    """Each comes before those that it holds."""
    if not holds_keras(tree):
        return []
    from bridge.jax._keras_models import keras_objects_in

    found = []
    for model in filter(live_statics.is_layer, keras_objects_in(tree).values()):
        found += live_statics.layers_of(model)
    return found


def with_static_state(checkpoint: CheckpointRecord, tree: Any) -> CheckpointRecord:
    return static_state.added(checkpoint, live_statics.of_layers(layers_in(tree)))


def with_digests(checkpoint: CheckpointRecord, tree: Any) -> CheckpointRecord:
    return live_statics.remembering(checkpoint, live_statics.of_layers(layers_in(tree), as_digests=True))
