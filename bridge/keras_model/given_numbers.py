"""The numbers that a Keras model's layers and operations were given, from its configuration."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from bridge.core import limits
from bridge.core.lazy import np
from bridge.keras_model import given_arrays, model_numbers
from bridge.keras_model.given_arrays import numeric, unwrapped
from bridge.keras_model.model_config import LayerConfig, snake_case
from bridge.keras_model.model_numbers import AFTER_AN_EPSILON, Number, Sight, Standing

_OPERATORS = {
    "add": "+", "bias_add": "+", "subtract": "-", "multiply": "*", "divide": "/", "truediv": "/", "true_divide": "/",
}  # fmt: skip
_OF_LAYERS = {"Rescaling": {"scale": "*", "offset": "+"}, "Normalization": {"mean": "-"}}
KINDS = (*_OF_LAYERS, "Hashing")
# An .h5 does not say which classes are Keras's own.
_STOCK = re.compile(
    r"\w+[123]D(Transpose)?|(Batch|Layer|Group|Unit)?Normalization|(MultiHead|Additive)?Attention|(Einsum)?Dense"
    r"|(Simple)?RNN|(SimpleRNN|LSTM|GRU)(Cell)?|(Alpha|Gaussian)?Dropout|GaussianNoise|(String|Integer)Lookup"
    r"|(Leaky|P)?ReLU|ELU|Random(Flip|Rotation|Zoom|Crop|Translation|Contrast|Brightness)|InputLayer|Functional|Model"
    r"|Sequential|Activation|Softmax|Embedding|Flatten|Reshape|Permute|RepeatVector|Masking|Identity|Add|Subtract"
    r"|Multiply|Average|Maximum|Minimum|Concatenate|Dot|Bidirectional|TimeDistributed|Rescaling|Resizing|CenterCrop"
    r"|Hashing|Discretization|CategoryEncoding|TextVectorization"
)
_OF_SPREAD = frozenset({"std", "stds", "stddev", "sigma", "variance", "variances", "var"})
_MAY_BE_WHOLE = _OF_SPREAD | {"mean", "means", "mu", "median", "shift", "offset"}
_OF_DATA = _MAY_BE_WHOLE | {"center", "centre", "scale", "min", "max", "low", "high", "threshold", "temperature"}
_OF_SIZES_OR_TRAINING = re.compile("shape|size|dims|noise|init|drop|random|augment|loss|reward|grad|rate|lr|delta|last")
_OF_AUGMENTATION = re.compile("Random|Noise|Augment")


def lines(model: LayerConfig | None) -> tuple[str, ...]:
    if model is None:
        return ()
    return model_numbers.lines(of_model(model), Sight.LAYERS if shows_all(model) else None)


def shows_all(model: LayerConfig) -> bool:
    return model.is_plain_model and all(_is_stock(layer) or _operator(layer) for layer in model.walk())


def _is_stock(layer: LayerConfig) -> bool:
    return not layer.is_custom and bool(_STOCK.fullmatch(layer.kind))


def _operator(layer: LayerConfig) -> str | None:
    if layer.kind == "TFOpLambda":
        return _OPERATORS.get(str(layer.options.get("function")).rpartition(".")[2])
    return _OPERATORS.get(snake_case(layer.kind)) if layer.is_operation else None


def of_model(model: LayerConfig, standing: Standing = Standing.GIVEN) -> Iterator[Number]:
    if operator := _operator(model):
        for call in model.calls:
            yield from _of_call(model.name, standing, operator, call)
    elif _is_stock(model):
        yield from of_stock_layer(model.name, standing, model.kind, model.options)
    else:
        yield from of_options(model.name, Standing.OPTION, model.options, model.kind)
    for child in (*model.layers, *model.inner.values()):
        yield from of_model(child, standing if _is_stock(model) else Standing.HELD)


def of_stock_layer(name: str, standing: Standing, kind: str, options: Mapping[str, Any]) -> Iterator[Number]:
    for option, operator in _OF_LAYERS.get(kind, {}).items():
        if (values := numeric(options.get(option))) is not None:
            yield model_numbers.of_values(name, standing, operator, values)
    if kind == "Hashing" and isinstance(bins := options.get("num_bins"), int):
        salt = unwrapped(options.get("salt"))
        salt = [part for part in (salt if isinstance(salt, list | tuple) else [salt] * 2) if isinstance(part, int)]
        has_a_bin_for_the_mask = options.get("mask_value") is not None and bins > 1
        yield model_numbers.of_hash(name, standing, bins - has_a_bin_for_the_mask, salt)


def _of_call(name: str, standing: Standing, operator: str, call: Any) -> Iterator[Number]:
    """Keras 3 records arguments and keywords. Keras 2 has the first as `[layer, node, tensor or value, keywords]`."""
    if isinstance(call, dict):
        first, keywords = unwrapped(call.get("args")), call.get("kwargs")
    elif isinstance(call, list) and len(call) == 4:
        first, keywords = [call[2] if call[1] == -1 else None], call[3]
    else:
        return
    if isinstance(first, list) and isinstance(keywords, dict):
        for position, values in enumerate(map(numeric, (*first, *keywords.values()))):
            if values is not None:
                is_table = np.squeeze(values).ndim > 1  # as of positions, which depends on the inputs' length
                use = operator if position else model_numbers.ON_THE_LEFT[operator]
                yield model_numbers.of_values(name, Standing.INNER if is_table else standing, use, values)


def of_options(owner: str, standing: Standing, options: Mapping[str, Any], kind: str) -> Iterator[Number]:
    """Any short list, and the numbers whose names suggest data."""
    for option, items in () if _OF_AUGMENTATION.search(kind) else given_arrays.flattened(options):
        words = set(re.split("[_.]", option.lower()))
        if _OF_SIZES_OR_TRAINING.search(option):
            continue
        if (values := numeric(items)) is None:
            if isinstance(items, list) and 0 < len(items) <= limits.RANK and set(map(type, items)) == {str}:
                yield model_numbers.of_tokens(owner, standing, given_arrays.without_reserved(items))
        elif words & _OF_SPREAD:
            for power in (1, -1, 0.5, -0.5) if values.size > 1 else (1,):  # which a single value shows by itself
                yield model_numbers.of_values(owner, standing, "?", _raised(values, power), AFTER_AN_EPSILON)
        elif words & _MAY_BE_WHOLE or (values.dtype.kind == "f" and (values.ndim or words & _OF_DATA)):
            yield model_numbers.of_values(owner, standing, "?", values)
        elif values.ndim and values.size <= limits.RANK:  # which may be the widths of some layers
            yield model_numbers.of_tokens(owner, Standing.INNER, values.reshape(-1).tolist())


def _raised(values: np.ndarray, power: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        return values.astype(np.float64) ** power


def of_attributes(obj: Any, with_lists: bool) -> dict[str, Any]:
    """Those that may stand for options. A list may be left from the last call, so a save remembers none by chance."""
    found = {}
    for key, value in vars(obj).items():
        is_array = given_arrays.is_array(value)
        is_list = isinstance(value, list | tuple) or (is_array and "int" in value.dtype.name)
        is_option = with_lists and is_list and not key.startswith("_") and not key.endswith("put_names")
        if (is_option or _OF_DATA.intersection(key.split("_"))) and not (is_array and len(value.shape) > 1):
            found[key] = list(value) if isinstance(value, tuple) else value
    return found
