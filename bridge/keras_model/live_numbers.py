"""The numbers that live layers were given, as their files would have them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from bridge.keras_model import (
    custom_options,
    encoder_settings,
    given_numbers,
    lambda_code,
    layer_kinds,
    listed_traits,
    live_config,
    live_statics,
    model_numbers,
    named_options,
    other_methods,
    own_code,
    reached_numbers,
    trial_calls,
)
from bridge.keras_model.live_layers import is_a, is_layer, is_stock, is_wired, weights_of
from bridge.keras_model.model_numbers import Number, NumberUse, Sight, Standing
from bridge.keras_model.reached_values import ReachedValues

# A model's numbers by a trial call. Those of its stock layers have no owner, and it has none if it cannot be traced.
Trial = Callable[[Any, ReachedValues], list[Number]]


def of_layers(
    objects: Sequence[Any],
    places: Mapping[int, str],
    is_target: bool,
    trial: Trial,
    has_other_code: bool = False,
    traced: Container[int] = (),
) -> tuple[list[Number], list[str]]:
    """With their marks. `places` has each model's by its id, and `traced` the ids of any that other code shows."""
    found: list[Number] = []
    marks: list[str] = []
    models = _outermost(objects)
    is_all = len(models) == 1 and not has_other_code
    for model in models:
        listed, marks = _listed(model, is_target, is_all)
        of_code = [] if id(model) in traced else _of_own_code(model, is_target, trial)
        if id(model) in traced or any(number.use is NumberUse.TRAIT for number in of_code):
            listed = listed_traits.with_options_alone(listed)
        if is_all and any(number.use is NumberUse.LAYER for number in of_code):
            marks.append(Sight.TRACE)
            listed = _as_called(listed, of_code) if not is_wired(model) else listed
        else:  # nothing shows that it is the first or the last to be called
            of_code = [number.at_most(Standing.OUTER) for number in of_code]
        layers = filter(is_layer, live_statics.layers_of(model))
        own = [
            *listed,
            layer_kinds.held_steps(listed),
            *of_code,
            *chain.from_iterable(map(other_methods.numbers, layers)),
        ]
        found += own if is_all else model_numbers.of_place(places.get(id(model), ""), own)
    return found, marks


def _outermost(objects: Sequence[Any]) -> list[Any]:
    """The layers that no other holds."""
    layers = list(filter(is_layer, objects))
    held: set[int] = set()
    for layer in layers:
        if id(layer) not in held:
            inside = live_statics.layers_of(layer)
            held |= {id(inner) for inner in inside if inner is not layer}
            held |= {id(getattr(inner, "_functional", None)) for inner in inside}  # Keras 3's Sequential omits it
    return [layer for layer in layers if id(layer) not in held]


def _listed(model: Any, is_target: bool, is_all: bool) -> tuple[list[Number], list[str]]:
    """What its configuration and its layers' attributes show."""
    found: list[Number] = []
    marks: list[str] = []
    described: set[int] = set()
    layers = list(filter(is_layer, live_statics.layers_of(model)))
    for layer in layers:
        if id(layer) not in described and is_wired(layer) and (config := live_config.of(layer)) is not None:
            described |= set(map(id, live_statics.layers_of(layer)))
            is_whole = is_all and layer is model
            found += given_numbers.of_model(config, Standing.GIVEN_OUTER if is_whole else Standing.HELD)
            found += given_numbers.by_name(config, Standing.INNER)
            if layer is model:
                holders = {inner.name for inner in layers if weights_of(inner)}
                found += given_numbers.of_wiring(config, live_config.version_of(model), holders, found)
            marks += given_numbers.marks_of(config) if is_whole else []
        elif layer is model and not is_stock(type(layer)) and (config := live_config.of(layer)) is not None:
            found += given_numbers.by_name(config, Standing.INNER)
        found += [n for n in _held(layer, is_target) if not (id(layer) in described and n.use is NumberUse.SETTING)]
        if is_a(layer, "TextVectorization"):
            described.add(id(layer._lookup_layer))
    return found, marks


def _of_own_code(model: Any, is_target: bool, trial: Trial) -> list[Number]:
    layers = own_code.layers_in(model)
    if not layers:
        return []
    reached = ReachedValues(model)
    find = partial(trial, model, reached)
    if model.built and (traced := find() if is_target else trial_calls.once(model, reached, find)):
        uncalled = other_methods.of_uncalled(layers, traced)
        return [*traced, *reached_numbers.beyond_a_trace(model.name, reached, traced), *uncalled]
    unseen = [model_numbers.mark(layer.name, NumberUse.UNSEEN) for layer in layers]
    return [*unseen, *reached_numbers.numbers(model.name, reached)]


def _as_called(listed: list[Number], traced: list[Number]) -> list[Number]:
    """A subclass may hold a layer that it never calls. Its trace tells."""
    used = Counter((number.use, number.value) for number in traced)
    found = []
    for number in listed:
        is_called = number.use in (NumberUse.SHIFT, NumberUse.SCALE) and used[number.use, number.value] > 0
        found.append(number._replace(standing=Standing.GIVEN) if is_called else number)
        used[number.use, number.value] -= 1
    return found


def _held(layer: Any, is_target: bool) -> Iterator[Number]:
    for kind in given_numbers.KINDS:
        if is_a(layer, kind):
            options = vars(layer) | {name: getattr(layer, f"input_{name}", None) for name in ("mean", "variance")}
            options |= encoder_settings.options_of(layer)
            yield from given_numbers.of_stock_layer(layer.name, Standing.HELD, kind, options)
    yield from lambda_code.in_a_layer(layer)
    if not is_stock(type(layer)):
        options = own_code.attributes(layer, is_target)
        yield from custom_options.numbers(layer.name, options, type(layer).__name__)
        for name, value in own_code.applied_settings(layer).items():
            yield from named_options.of_one(layer.name, name, value, Standing.OPTION)
