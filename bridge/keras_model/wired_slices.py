"""The columns that a Functional model's wiring takes, as in `x[:, 1:4]`, spelled as its graph has them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from bridge.keras_model import given_arrays, inbound_nodes, model_wiring, taken_positions
from bridge.keras_model.given_arrays import unwrapped
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.model_numbers import Number, Standing
from bridge.keras_model.taken_positions import WrittenSlice

KINDS = ("GetItem", "SlicingOpLambda")
_MATCHES = ("equal", "eq")
_OF_POSITIONS = re.compile("col|ind(ex|ices)|idx|position|keep|select|order|perm")


def numbers(layer: LayerConfig, owner: str, standing: Standing) -> Iterator[Number]:
    for written in _slices(layer):
        yield from written.numbers(owner, standing)


def positions(model: LayerConfig) -> Iterator[Number]:
    """Of the slices in its own wiring, and of the ids that it finds."""
    layers = {layer.name: layer for layer in model.layers}
    choosing = [layer for layer in model.layers if layer.kind in KINDS or layer.function in _MATCHES]
    if not choosing:
        return
    first, last = (set(model_wiring.outside_the_weights(model, end, not end)) for end in (True, False))
    choices = {}
    for layer in choosing:
        axes = [axis for written in _slices(layer) for axis in written.axes()] if layer.kind in KINDS else []
        yield from taken_positions.bounds(owner_of(layer, model), axes, layer in first or layer in last)
        starts = [axis.start for axis in axes] if layer.kind in KINDS else _ids(layer)
        if starts and layer in first:
            choices[layer.name] = taken_positions.choice_of(model.name, starts)

    def feeds_of(name: str) -> list[str]:
        return [feed for _, feed in model_wiring.feeds_of(layers[name])] if name in layers else []

    outputs = [end.layer for end in inbound_nodes.references(model.options.get("output_layers"))]
    yield from taken_positions.in_order(outputs, feeds_of, choices)


def in_options(layer: LayerConfig) -> Iterator[Number]:
    """A custom layer's lists that may be of its inputs' columns, by their names or because those have as many."""
    shapes = [given.shape for call in layer.calls for given in inbound_nodes.arguments(call).inputs]
    sizes = [size for shape in map(unwrapped, shapes) if isinstance(shape, list) for size in shape if type(size) is int]
    for name, items in given_arrays.flattened(layer.options):
        values = given_arrays.numeric(items)
        if values is None or values.ndim != 1 or values.dtype.kind == "f":
            continue
        may_be_positions = values.max() < max(sizes) if sizes else _OF_POSITIONS.search(name)
        if may_be_positions and len(set(values.tolist())) == len(values):
            yield from taken_positions.listed(layer.name, Standing.INNER, values.tolist())


def owner_of(layer: LayerConfig, model: LayerConfig) -> str:
    """A graph has Keras 3's operations in their model's scope."""
    return model.name if layer.is_operation else layer.name


def _ids(layer: LayerConfig) -> list[int]:
    given = (inbound_nodes.arguments(call).keywords.values() for call in layer.calls)
    return [value for values in given for value in values if type(value) is int]


def _slices(layer: LayerConfig) -> Iterator[WrittenSlice]:
    for call in layer.calls:
        slices = [_as_a_slice(item) for item in _key(call)]
        starts = [found.get("start") or 0 for found in slices]
        stops = [found.get("stop") or 0 for found in slices]
        yield WrittenSlice(starts, stops, [found.get("step") or 1 for found in slices])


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
