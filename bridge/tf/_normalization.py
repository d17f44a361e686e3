"""Some of Keras's preprocessing layers compute with copies of their variables, which a restore must refresh."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from bridge.keras_model.live_statics import has_copies


def among(objects: Iterable[Any]) -> list[Any]:
    return list(filter(has_copies, objects))


def refresh(layers: Iterable[Any]) -> None:
    for layer in layers:
        if hasattr(layer, "idf_weights_const"):
            layer.idf_weights_const = layer.idf_weights.value()
        else:
            layer.finalize_state()
