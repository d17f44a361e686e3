"""A quantized or adapted source, as rules for a plain target are drafted from it."""

from __future__ import annotations

from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord
from bridge.keras_model.variables import keras_model_of
from bridge.rules import composite_weights


def for_drafting(source: CheckpointRecord, target: CheckpointRecord) -> CheckpointRecord:
    """A Keras file's configuration then computes with the same plain weights."""
    plain = composite_weights.as_target_takes_them(source, target)
    model = keras_model_of(plain)
    if plain is source or model is None:
        return plain
    sources = {tensor.key: tensor.source for tensor in plain.tensors}
    entries = [replace(entry, source=sources[entry.key]) for entry in model.entries if entry.key in sources]
    return replace(plain, native=replace(model, entries=entries))
