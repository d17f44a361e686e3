"""A layer's class, and its settings that no weight carries, from a configuration or from the live layer."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from bridge.keras_model.model_config import LayerConfig

# Drafting computes with these, and a file may hold anything, so their types are checked.
_TYPES: dict[str, Any] = {
    "activation": str, "recurrent_activation": str, "data_format": str, "equation": str, "epsilon": float,
    "reset_after": bool, "trainable": bool, "lora_alpha": int | float,
}  # fmt: skip
_EQUATION = re.compile(r"[a-zA-Z.]+,[a-zA-Z]+->[a-zA-Z.]+")


def of_config(config: LayerConfig) -> dict[str, Any]:
    return _checked(config.kind, config.options)


def of_layer(layer: Any) -> dict[str, Any]:
    """A live layer, of any version and backend. Its activations are functions, where a configuration has names."""
    options = {}
    for name in _TYPES:
        value = getattr(layer, name, None)
        options[name] = getattr(value, "__name__", value)
    return _checked(type(layer).__name__, options)


def _checked(kind: str, options: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: options[name] for name, wanted in _TYPES.items() if isinstance(options.get(name), wanted)}
    if not _EQUATION.fullmatch(settings.get("equation", "")):
        settings.pop("equation", None)
    return settings | {"class": kind}
