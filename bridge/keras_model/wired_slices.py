"""The columns that a Functional model's wiring takes, as in `x[:, 1:4]`, spelled as its graph has them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from bridge.keras_model import model_numbers
from bridge.keras_model.given_arrays import unwrapped
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.model_numbers import Number, Standing

KINDS = ("GetItem", "SlicingOpLambda")


def numbers(layer: LayerConfig, owner: str, standing: Standing) -> Iterator[Number]:
    for call in layer.calls:
        slices = [_as_a_slice(item) for item in _key(call)]
        starts = [found.get("start") or 0 for found in slices]
        stops = [found.get("stop") or 0 for found in slices]
        strides = [found.get("step") or 1 for found in slices]
        yield from model_numbers.of_slice(owner, standing, starts, stops, strides)


def _key(call: Any) -> list[Any]:
    """Keras 3 has it as the second argument, and Keras 2 as a keyword."""
    key = None
    if isinstance(call, dict) and isinstance(arguments := unwrapped(call.get("args")), list):
        key = arguments[-1] if len(arguments) == 2 else None
    elif isinstance(call, list) and len(call) == 4 and isinstance(call[3], dict):
        key = call[3].get("slice_spec")
    items = unwrapped(key) or key
    return items if isinstance(items, list) else [] if key is None else [key]


def _as_a_slice(item: Any) -> dict[str, Any]:
    if not isinstance(item, dict):
        return {"start": item, "stop": item + 1 if type(item) is int else item}
    if item.get("class_name") == "__keras_tensor__":
        return dict.fromkeys(("start", "stop"), "not known")
    return config if isinstance(config := item.get("config"), dict) else item
