"""The numbers that live layers were given, as their files would have them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from bridge.keras_model import given_numbers, live_config, live_statics
from bridge.keras_model.live_layers import is_a, is_layer, is_stock, is_wired
from bridge.keras_model.model_numbers import Number, Sight, Standing


def of_layers(objects: Sequence[Any], is_target: bool, has_other_code: bool) -> tuple[list[Number], Sight | None]:
    """A model must come before the layers that it holds."""
    layers = list(filter(is_layer, objects))
    found: list[Number] = []
    sight = None
    described: set[int] = set()
    for layer in layers:
        if id(layer) not in described and is_wired(layer) and (config := live_config.of(layer)) is not None:
            described.update(map(id, live_statics.layers_of(layer)))
            is_all = layer is layers[0] and described.issuperset(map(id, layers)) and not has_other_code
            found += given_numbers.of_model(config, Standing.GIVEN if is_all else Standing.HELD)
            sight = Sight.LAYERS if is_all and given_numbers.shows_all(config) else None
        found += _held(layer, is_target)
    return found, sight


def _held(layer: Any, is_target: bool) -> Iterator[Number]:
    for kind in given_numbers.KINDS:
        if is_a(layer, kind):
            options = vars(layer) | {"mean": getattr(layer, "input_mean", None)}
            yield from given_numbers.of_stock_layer(layer.name, Standing.HELD, kind, options)
    if not is_stock(type(layer)):
        options = given_numbers.of_attributes(layer, is_target)
        yield from given_numbers.of_options(layer.name, Standing.OPTION, options, type(layer).__name__)
