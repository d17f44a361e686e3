"""The numbers that a Keras model's layers and operations were given, from its configuration."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from bridge.core import limits
from bridge.core.lazy import np
from bridge.keras_model import (
    custom_options,
    encoder_settings,
    feature_order,
    inbound_nodes,
    lambda_code,
    layer_kinds,
    model_numbers,
    model_wiring,
    named_options,
    wired_architecture,
    wired_routes,
    wired_slices,
)
from bridge.keras_model.given_arrays import numeric, unwrapped
from bridge.keras_model.layer_kinds import STANDARDIZED, is_known_wiring, is_stock, only_rescales, operator_of
from bridge.keras_model.model_config import LayerConfig, snake_case
from bridge.keras_model.model_numbers import LEAST_EPSILON, Number, NumberUse, Sight, Standing, mark

_OF_LAYERS = {
    "Rescaling": {"scale": "*", "offset": "+"},
    "Normalization": {"mean": "-"},
    "Masking": {"mask_value": "?"},
    "MelSpectrogram": {"sampling_rate": "?", "min_freq": "?", "max_freq": "?"},
    "Clip": {"x_min": "?", "x_max": "?"},
}
_IN_FORMULAS = {
    **{f"{kind}Normalization": {"epsilon": "+"} for kind in ("Batch", "Layer", "Group")},
    "LeakyReLU": {"negative_slope": "?", "alpha": "?"},
}
_WITHOUT_CODE = (*_OF_LAYERS, *encoder_settings.KINDS, "ReLU")  # users write norms of their own under Keras's names
# Operations that may be given a table, boundaries or a value to fill in.
_WITH_VALUES = ("take", "gather", "digitize", "search_sorted", "nan_to_num", "full_like", "fill", "pad", "threshold")
KINDS = (*_WITHOUT_CODE, *_IN_FORMULAS)


def lines(model: LayerConfig | None, version: str, with_weights: Container[str]) -> tuple[str, ...]:
    if model is None:
        return ()
    given = list(of_model(model))
    found = (*given, *by_name(model, Standing.OPTION), *lambda_code.in_a_file(model))
    return model_numbers.lines((*found, *of_wiring(model, version, with_weights, given)), marks_of(model))


def of_wiring(model: LayerConfig, version: str, with_weights: Container[str], given: Iterable[Number]) -> list[Number]:
    """Of an outermost model."""
    return [
        *layer_kinds.listing(model, with_weights),
        *wired_routes.numbers(model, with_weights, given),
        *feature_order.of_lookups(model),
        *wired_architecture.numbers(model, version),
    ]


def by_name(model: LayerConfig, standing: Standing) -> Iterator[Number]:
    """The options of those of its layers that may have code of their own."""
    layers = list(filter(_may_have_code, model.walk()))
    outer = set(model_wiring.outside_the_weights(model)) if layers and model.is_model else set()
    for layer in layers:
        yield from named_options.numbers(layer, standing, layer in outer and not model_wiring.has_weights(layer))


def _may_have_code(layer: LayerConfig) -> bool:
    """In an .h5, a layer that leaves Keras's own options out looks like an operation."""
    is_known = layer.kind in (*_WITHOUT_CODE, "TFOpLambda", "__lambda__")
    return not (is_stock(layer) or is_known_wiring(layer) or is_known)


def marks_of(model: LayerConfig) -> list[str]:
    layers = list(model.walk())
    marks: list[str] = []
    if model.is_plain_model and all(is_stock(layer) or is_known_wiring(layer) for layer in layers):
        marks.append(Sight.LAYERS)
    if all(model_wiring.as_run(layer) is not None for layer in layers):
        marks.append(model_numbers.AS_RUN)
    return marks


def of_model(model: LayerConfig, standing: Standing = Standing.GIVEN_OUTER) -> Iterator[Number]:
    if operator := operator_of(model):
        for call in model.calls:
            for position, values in _operands(call):
                is_table = np.squeeze(values).ndim > 1  # as of positions, which depends on the inputs' length
                use = operator if position else model_numbers.ON_THE_LEFT[operator]
                yield model_numbers.of_values(model.name, Standing.INNER if is_table else standing, use, values)
        yield from of_stock_layer(model.name, standing, model.kind, model.options)
        yield from _masks(model)
    elif model.function and model.kind not in wired_slices.KINDS:
        yield from _values_of(model)
    elif is_stock(model) or (model.kind == "TextVectorization" and not model.is_custom):
        yield from of_stock_layer(model.name, standing, model.kind, model.options)
    elif model.kind == "__lambda__":  # such as an activation
        options = _held_by_lambda(model.options)
        yield from custom_options.numbers("lambda", options, model.kind, Standing.HELD)
    elif model.kind not in wired_slices.KINDS:
        function = model.options.get("function") if model.kind == "Lambda" else None
        options = {**model.options, **_held_by_lambda(function)}
        if not model.is_custom:
            yield from of_stock_layer(model.name, Standing.HELD, model.kind, model.options)
        for call in model.calls:
            options |= inbound_nodes.arguments(call).keywords
        if model.name:
            yield from custom_options.numbers(model.name, options, model.kind)
            yield from wired_slices.in_options(model)
        else:  # its `get_config` leaves out what Keras would add
            yield from custom_options.numbers(snake_case(model.kind), options, model.kind, Standing.HELD)
    yield from feature_order.of_config(model)
    yield from wired_slices.positions(model)
    if model.is_functional and all(is_known_wiring(layer) for layer in model.walk() if layer.function):
        yield mark(model.name, NumberUse.WIRING)
    if not is_stock(model) or model.kind == "TimeDistributed":  # which a graph may have once for each step
        standing = Standing.HELD
    children = model_wiring.as_run(model) or model.layers
    if not all(map(only_rescales, children)):
        yield from (mark(child.name, NumberUse.ON_OUTPUTS) for child in takewhile(only_rescales, reversed(children)))
    for child in (*children, *model.inner.values()):
        if not only_rescales(child) and not child.layers:
            standing = min(standing, Standing.GIVEN)
        if child.kind in wired_slices.KINDS:
            yield from wired_slices.numbers(child, wired_slices.owner_of(child, model), standing)
        for _ in range(1 if operator_of(child) else len(child.calls) or 1):
            yield from of_model(child, standing)
        if not only_rescales(child):
            standing = min(standing, Standing.GIVEN)


def _values_of(operation: LayerConfig) -> Iterator[Number]:
    """Other integers are axes and widths."""
    given = [values for call in operation.calls for _, values in _operands(call)]
    given += [values for values in map(numeric, operation.options.values()) if values is not None]
    if operation.function not in _WITH_VALUES:  # a default of 1 is in no graph, nor is a rate of dropout
        floats = (values for values in given if values.dtype.kind == "f" and "drop" not in operation.function)
        given = [values for values in floats if LEAST_EPSILON < abs(values).max() != 1]
    for values in given:
        if values.dtype.kind == "f" or (operation.function in ("full_like", "nan_to_num") and not values.ndim):
            yield model_numbers.of_values(operation.name, Standing.HELD, NumberUse.UNKNOWN, values)
        elif operation.function != "pad" and 1 < values.size <= limits.RANK:
            yield model_numbers.of_tokens(operation.name, Standing.HELD, values.reshape(-1).tolist())


def _masks(operation: LayerConfig) -> Iterator[Number]:
    for _, flags in (argument for call in operation.calls for argument in _arguments(call)):
        if isinstance(flags := unwrapped(flags), list) and set(map(type, flags)) == {bool}:
            yield model_numbers.of_tokens(operation.name, Standing.HELD, flags)


def _held_by_lambda(function: Any) -> dict[str, Any]:
    """Its defaults and its closure, which Keras records as plain values beside its code."""
    parts = lambda_code.parts_of(function)[1:]
    values = [value for part in map(unwrapped, parts) if isinstance(part, list) for value in part]
    return {f"offset_{position}": value for position, value in enumerate(values)}  # any may be a statistic


def of_stock_layer(name: str, standing: Standing, kind: str, options: Mapping[str, Any]) -> Iterator[Number]:
    for option, operator in _OF_LAYERS.get(kind, {}).items():
        if (values := numeric(options.get(option))) is not None:
            yield model_numbers.of_values(name, standing, "+" if options.get("invert") else operator, values)
    for option, operator in _IN_FORMULAS.get(kind, {}).items():
        if (values := numeric(options.get(option))) is not None:
            yield model_numbers.of_values(name, Standing.INNER, operator, values)
    if kind == "Normalization" and (values := numeric(options.get("variance"))) is not None:
        yield model_numbers.of_values(name, Standing.HELD, "?", values)
    if kind == "ReLU" and (values := numeric(options.get("max_value"))) is not None:
        yield model_numbers.of_values(name, Standing.OPTION, NumberUse.OPTION, values)
    if kind == "ReLU" and (values := numeric(options.get("threshold"))) is not None and values.any():
        yield model_numbers.of_values(name, Standing.HELD, "?", values)
    if kind == "Embedding" and options.get("mask_zero"):  # another model may compare its ids with 0 itself
        yield model_numbers.of_values("", Standing.HELD, NumberUse.UNKNOWN, np.zeros(()))
    if kind == "TextVectorization":
        for step in STANDARDIZED.get(str(options.get("standardize")), ()):
            yield Number(name, standing, NumberUse.TEXT, step)
    yield from encoder_settings.of_options(name, kind, options)
    if kind == "Hashing" and isinstance(bins := options.get("num_bins"), int):
        salt = unwrapped(options.get("salt"))
        salt = [part for part in (salt if isinstance(salt, list | tuple) else [salt] * 2) if isinstance(part, int)]
        has_a_bin_for_the_mask = options.get("mask_value") is not None and bins > 1
        yield model_numbers.of_hash(name, standing, bins - has_a_bin_for_the_mask, salt)


def _operands(call: Any) -> Iterator[tuple[int, np.ndarray]]:
    return ((position, values) for position, given in _arguments(call) if (values := numeric(given)) is not None)


def _arguments(call: Any) -> Iterator[tuple[int, Any]]:
    """Keras 3 records arguments and keywords. Keras 2 has the first as `[layer, node, tensor or value, keywords]`."""
    if isinstance(call, dict):
        first, keywords = unwrapped(call.get("args")), call.get("kwargs")
    elif isinstance(call, list) and len(call) == 4:
        first, keywords = [call[2] if call[1] == -1 else None], call[3]
    else:
        return
    if isinstance(first, list) and isinstance(keywords, dict):
        yield from enumerate((*first, *keywords.values()))
