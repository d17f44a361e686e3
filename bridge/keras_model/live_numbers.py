"""The numbers that live layers were given, as their files would have them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from bridge.keras_model import custom_options, given_numbers, live_config, live_statics
from bridge.keras_model.live_layers import is_a, is_layer, is_stock, is_wired
from bridge.keras_model.model_numbers import Number, Standing


def of_layers(objects: Sequence[Any], is_target: bool, has_other_code: bool) -> tuple[list[Number], list[str]]:
    """A model must come before the layers that it holds."""
    layers = list(filter(is_layer, objects))
    found: list[Number] = []
    marks: list[str] = []
    described: set[int] = set()
    for layer in layers:
        if id(layer) not in described and is_wired(layer) and (config := live_config.of(layer)) is not None:
            for inner in live_statics.layers_of(layer):  # Keras 3's Sequential calls a Functional that it does not list
                described |= {id(inner), id(getattr(inner, "_functional", None))}
            is_all = layer is layers[0] and described.issuperset(map(id, layers)) and not has_other_code
            found += given_numbers.of_model(config, Standing.GIVEN if is_all else Standing.HELD)
            marks = given_numbers.marks_of(config) if is_all else []
        found += _held(layer, is_target)
    return found, marks


def _held(layer: Any, is_target: bool) -> Iterator[Number]:
    for kind in given_numbers.KINDS:
        if is_a(layer, kind):
            options = vars(layer) | {name: getattr(layer, f"input_{name}", None) for name in ("mean", "variance")}
            yield from given_numbers.of_stock_layer(layer.name, Standing.HELD, kind, options)
    if not is_stock(type(layer)):
        options = custom_options.of_attributes(layer, is_target)
        yield from custom_options.numbers(layer.name, options, type(layer).__name__)
