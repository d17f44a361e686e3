"""The columns that a Functional model's wiring takes, as in `x[:, 1:4]`, spelled as its graph has them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from bridge.keras_model import given_arrays, inbound_nodes, listed_steps, model_wiring, step_lists, taken_positions
from bridge.keras_model.given_arrays import unwrapped
from bridge.keras_model.listed_steps import ListedStep
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.model_numbers import SAMPLED, Number, Standing
from bridge.keras_model.step_lists import AMONG, FIRST, LAST, PlacedStep
from bridge.keras_model.taken_positions import Taken, WrittenSlice

KINDS = ("GetItem", "SlicingOpLambda")
_OF_MOVES = ("shift", "pad_width", "paddings", "padding", "begin", "indices", "1")  # or the second argument
_OF_POSITIONS = re.compile("col|ind(ex|ices)|idx|position|keep|select|order|perm|lag")


def numbers(layer: LayerConfig, owner: str, standing: Standing) -> Iterator[Number]:
    for written in _slices(layer):
        yield from written.numbers(owner, standing)


def positions(model: LayerConfig) -> Iterator[Number]:
    """Of the slices in its own wiring, and the lists of its steps there."""
    layers = {layer.name: layer for layer in model.layers}
    found = {layer: step for layer in model.layers if (step := _as_a_step(layer)) or _cuts(layer)}
    if not found:
        return
    first, last = (set(model_wiring.outside_the_weights(model, end, not end)) for end in (True, False))
    steps = {}
    for layer, step in found.items():
        place = FIRST if layer in first else LAST if layer in last else AMONG
        yield from taken_positions.bounds(owner_of(layer, model), _axes(layer) or _cuts(layer), place != AMONG)
        if step:
            steps[layer.name] = PlacedStep(step, model.name, place)

    def feeds_of(name: str) -> list[str]:
        return [feed for _, feed in model_wiring.feeds_of(layers[name])] if name in layers else []

    outputs = [end.layer for end in inbound_nodes.references(model.options.get("output_layers"))]
    yield from step_lists.in_order(outputs, feeds_of, steps)


def _cuts(layer: LayerConfig) -> list[Taken]:
    """Those of a split at some positions, or of a crop."""
    given = given_arrays.numeric(layer.options.get("indices_or_sections" if layer.function == "split" else "cropping"))
    if given is None or given.dtype.kind != "i" or layer.is_custom or not 0 < given.ndim <= 2:
        return []
    if layer.function == "split":
        return taken_positions.parts(given.reshape(-1).tolist())
    crops = given.reshape(-1, 2).tolist() if given.shape[-1] == 2 else []
    return [Taken(first, -last) for first, last in crops if first or last]


def _axes(layer: LayerConfig) -> list[Taken]:
    return [axis for written in _slices(layer) for axis in written.axes()] if layer.kind in KINDS else []


def _as_a_step(layer: LayerConfig) -> ListedStep | None:
    operation = layer.function or ("" if layer.is_custom else layer.kind)
    if not (listed_steps.operator_of(layer.function) or listed_steps.is_a_move(operation)):
        return listed_steps.of_a_curve(layer.function) or listed_steps.of_slice(_axes(layer))
    given = [item for call in layer.calls for item in inbound_nodes.arguments(call).keywords.items()]
    if listed_steps.is_a_move(operation):
        named = (given_arrays.numeric(value) for name, value in (*layer.options.items(), *given) if name in _OF_MOVES)
        amounts = [amount for values in named if values is not None for amount in values.reshape(-1).tolist()]
        return listed_steps.of_a_move(operation, amounts)
    arrays = (given_arrays.numeric(value) for _, value in given)
    numbers = [values.item() for values in arrays if values is not None and not values.ndim]
    return listed_steps.of_operation(operation, numbers[0]) if len(numbers) == 1 else None


def in_options(layer: LayerConfig) -> Iterator[Number]:
    """A custom layer's lists of integers. One may be of columns if its inputs have as many, or else by its name."""
    shapes = [given.shape for call in layer.calls for given in inbound_nodes.arguments(call).inputs]
    sizes = [size for shape in map(unwrapped, shapes) if isinstance(shape, list) for size in shape if type(size) is int]
    for name, items in given_arrays.flattened(layer.options):
        values = given_arrays.numeric(items)
        if values is not None and values.ndim == 1 and values.dtype.kind != "f" and len(values) <= SAMPLED:
            may_be_columns = values.max() < max(sizes) if sizes else _OF_POSITIONS.search(name)
            yield from step_lists.of_an_option(layer.name, values.tolist(), bool(may_be_columns))


def reverses(layer: LayerConfig) -> bool:
    return layer.kind in KINDS and any(-1 in written.strides for written in _slices(layer))


def one_position(layer: LayerConfig) -> int | None:
    """That it takes along its second axis, as `x[:, 0]` does."""
    key = _key(layer.calls[0]) if layer.calls and layer.kind in KINDS else []
    return key[1] if [type(item) is int for item in key[:2]] == [False, True] else None


def owner_of(layer: LayerConfig, model: LayerConfig) -> str:
    """A graph has Keras 3's operations in their model's scope."""
    return model.name if layer.is_operation else layer.name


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
