"""The numbers and short lists that a custom layer or a module holds, and that its code may compute with."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from bridge.core import limits
from bridge.core.lazy import np
from bridge.keras_model import given_arrays, model_numbers
from bridge.keras_model.model_numbers import AFTER_AN_EPSILON, Number, NumberUse, Standing

# Each of these matches a word of an option's name.
_SPREAD = "std|stddev|stdev|sigma|var|variance"
_OF_SPREAD = re.compile(rf"\b({_SPREAD})s?\b")
_STATISTIC = re.compile(rf"\b({_SPREAD}|mean|mu|median|shift|offset)s?\b")
_OF_DATA = re.compile(rf"{_STATISTIC.pattern}|\b(center|centre|scale|min|max|low|high|threshold|temperature)s?\b")
_OF_SIZES_OR_TRAINING = re.compile(
    r"shape|size|dims|noise|\binit|drop|random|augment|loss|reward|\bgrad|regulari|smooth|decay|momentum|prob"
    r"|\b(rate|lr|l1|l2|alpha|beta|gamma|lambda|coef|weight|delta|last|best|margin)s?\b"
)
_OF_KERAS = ("input_names", "output_names", "call_signature_parameters")
_OF_AUGMENTATION = re.compile("Random|Noise|Augment")


def numbers(
    owner: str, options: Mapping[str, Any], kind: str, standing: Standing = Standing.OPTION
) -> Iterator[Number]:
    """`standing` is for those whose names suggest data. Any other may be a setting that two models need not share."""
    for option, items in () if _OF_AUGMENTATION.search(kind) else given_arrays.flattened(options):
        words = _words(option)
        if _OF_SIZES_OR_TRAINING.search(words):
            continue
        if (values := given_arrays.numeric(items)) is None:
            if isinstance(items, list) and 0 < len(items) <= limits.RANK and set(map(type, items)) == {str}:
                yield model_numbers.of_tokens(owner, Standing.OPTION, given_arrays.without_reserved(items))
        elif _OF_SPREAD.search(words):
            for power in (1, -1, 0.5, -0.5) if values.size > 1 else (1,):  # which a single value shows by itself
                yield _of_option(owner, standing, _raised(values, power), AFTER_AN_EPSILON)
        elif _STATISTIC.search(words) or values.dtype.kind == "f":
            yield _of_option(owner, standing if values.ndim or _OF_DATA.search(words) else Standing.INNER, values)
        elif values.ndim and values.size <= limits.RANK:  # which may be the widths of some layers
            yield model_numbers.of_tokens(owner, Standing.INNER, values.reshape(-1).tolist())
        if values is not None and (values.ndim or _OF_DATA.search(words)):
            yield from model_numbers.of_elements(values)


def _words(name: str) -> str:
    return name.lower().replace("_", " ")


def _of_option(owner: str, standing: Standing, values: np.ndarray, tolerance: float = model_numbers.ROUNDING) -> Number:
    return model_numbers.of_values(owner, standing, NumberUse.OPTION, values, tolerance)


def _raised(values: np.ndarray, power: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        return values.astype(np.float64) ** power


def of_attributes(obj: Any, is_target: bool) -> dict[str, Any]:
    """Those that may stand for options. Any may be left from the last call, so a save goes by their names."""
    found = {}
    for key, value in vars(obj).items():
        is_public = not key.startswith("_") and not key.endswith(_OF_KERAS)
        is_large = given_arrays.is_array(value) and len(value.shape) > 1
        if ((is_target and is_public) or _OF_DATA.search(_words(key))) and not is_large:
            found[key] = list(value) if isinstance(value, tuple) else value
    return found
