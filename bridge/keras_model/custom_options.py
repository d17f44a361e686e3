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
_OF_DATA = re.compile(rf"{_STATISTIC.pattern}|\b(center|centre|scale|min|max|low|high|threshold)s?\b")
_OF_IDS = re.compile(r"\b(ids|labels|classes|vocab|vocabulary)\b")
_OF_TRAINING = re.compile(
    r"(noise|loss)(?! (floor|mean|offset|threshold|schedule))|\binit|drop|random|augment|\bgrad|regulari|momentum"
    r"|explor|eps(ilon)? (min|max|start|end|final|decay)|(min|max) eps"
    r"|(learning|mask|masking) rate|weight decay|\b(lr|l1|l2)s?\b"
)
_OF_A_RUN = re.compile(r"reward|histor|smoothing|decay|prob|(^|\.)rate|\b(last|best|batch)\b")  # or of the data
_MEASURED = re.compile(rf"{_STATISTIC.pattern}|\b(center|centre|scale|threshold)s?\b")
_OF_COUNTS = re.compile(
    r"\b(n|num|top|axis|seed)\b|classes|labels|units|filters|channels|heads|groups"
    r"|dim|depth|layers|blocks|stride|pool|rank"
)
_OF_SIZES = re.compile(r"shape|size|dims|(?<!wave)len|seq|step|epoch|iter|token|position")
# Not `reconstruction_loss` or `predict_train_delay`, which may be what is served.
_TRAINING_FUNCTION = re.compile(
    r"^_?(compute_|get_|update_)?(loss|train|metrics?)(_fn|$)|(^|_)(train|eval|test)(ing)?_step"
    r"|^_?(augment|distill|random_jitter|(compute|apply)_gradients|(soft_)?update_(target|ema))"
)
_TRAINING_HELPER = re.compile(
    r"^(?!predict|forecast|score|detect|infer|serve).*"
    r"(loss|advantage|(compute|discounted)_returns|discount(ed)?_rewards|optimizer|callback|(^|_)(gae|td)($|_))"
)
_OF_KERAS = ("input_names", "output_names", "call_signature_parameters")
_IDLE_AT_INFERENCE = re.compile("Random|Noise|Augment|Drop|Stochastic")


def numbers(
    owner: str, options: Mapping[str, Any], kind: str, standing: Standing = Standing.OPTION
) -> Iterator[Number]:
    """`standing` is for those whose names say that they come from the data."""
    if is_idle_at_inference(kind):
        return
    for option, items in given_arrays.flattened(options):
        words = _words(option)
        if _is_for_training(words):
            continue
        values = given_arrays.numeric(items)
        if values is None:
            yield from _of_strings(owner, standing, words, items)
        elif values.dtype.kind == "f" or _STATISTIC.search(words):
            yield from _of_floats(owner, standing, words, values)
        else:
            yield from _of_integers(owner, standing, words, values)


def _is_for_training(words: str) -> bool:
    return bool(_OF_TRAINING.search(words) or (_OF_A_RUN.search(words) and not _MEASURED.search(words)))


def names_training(function: str) -> bool:
    return bool(_TRAINING_FUNCTION.search(function))


def names_a_helper_of_training(method: str) -> bool:
    """Such a method is seldom served."""
    return names_training(method) or bool(_TRAINING_HELPER.search(method))


def names_a_count(name: str) -> bool:
    """Of a layer's parts, or of its classes."""
    return bool(_OF_COUNTS.search(_words(name)))


def is_idle_at_inference(kind: str) -> bool:
    return bool(_IDLE_AT_INFERENCE.search(kind))


def is_a_setting(name: str, value: Any, is_applied: bool = False, divides: bool = False) -> bool:
    """Whether two runs of one model may well differ in it. Arithmetic at inference settles a doubtful name."""
    words = _words(name)
    if _OF_SIZES.search(words) and (values := given_arrays.numeric(value)) is not None and values.dtype.kind != "f":
        return not divides or "batch" in words
    return bool(_OF_TRAINING.search(words)) if is_applied else _is_for_training(words)


def names_a_statistic(name: str) -> bool:
    """`sigma` and `stddev` are as often those of some noise."""
    words = re.sub("sigma|stddev", "", _words(name))
    return bool(_STATISTIC.search(words) or re.search(r"\b(min|max)\b", words)) and not _is_for_training(words)


def _of_strings(owner: str, standing: Standing, words: str, items: Any) -> Iterator[Number]:
    is_list = isinstance(items, list) and set(map(type, items)) == {str}
    if _OF_IDS.search(words) and (is_list or (given_arrays.is_array(items) and len(items.shape) == 1)):
        yield model_numbers.of_tokens(owner, standing, given_arrays.without_reserved(items) if is_list else items)
    elif is_list and len(items) <= limits.RANK:
        yield model_numbers.of_tokens(owner, Standing.OPTION, given_arrays.without_reserved(items))


def _of_floats(owner: str, standing: Standing, words: str, values: np.ndarray) -> Iterator[Number]:
    if _OF_SPREAD.search(words):
        powers = (1, -1, 0.5, -0.5) if values.size > 1 else (1,)  # a single value's follow from the value
        for power in powers:
            yield _of_option(owner, standing, _raised(values, power), AFTER_AN_EPSILON)
    elif _STATISTIC.search(words):
        yield _of_option(owner, standing, values)
    else:  # it may be a setting that two different models need not share
        yield _of_option(owner, Standing.OPTION if values.ndim or _OF_DATA.search(words) else Standing.INNER, values)
    if values.ndim or _OF_DATA.search(words):
        yield from model_numbers.of_elements(values)


def _of_integers(owner: str, standing: Standing, words: str, values: np.ndarray) -> Iterator[Number]:
    if values.ndim and _OF_IDS.search(words):
        yield model_numbers.of_tokens(owner, standing, values.reshape(-1))
    elif _OF_SIZES.search(words):
        return
    elif values.ndim and values.size <= limits.RANK:  # which may be the widths of some layers
        yield model_numbers.of_tokens(owner, Standing.INNER, values.reshape(-1))
        yield from model_numbers.of_elements(values)
    elif not values.ndim and (_OF_DATA.search(words) or (values and "." not in words and not names_a_count(words))):
        yield _of_option(owner, Standing.INNER, values)


def _words(name: str) -> str:
    return name.lower().replace("_", " ")


def _of_option(owner: str, standing: Standing, values: np.ndarray, tolerance: float = model_numbers.ROUNDING) -> Number:
    return model_numbers.of_values(owner, standing, NumberUse.OPTION, values, tolerance)


def _raised(values: np.ndarray, power: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        return values.astype(np.float64) ** power


def among(values: Mapping[str, Any], any_name: bool) -> dict[str, Any]:
    """The small ones whose names tell of the data, or with `any_name` all that are public."""
    found = {}
    for key, value in values.items():
        is_public = not key.startswith("_") and not key.endswith(_OF_KERAS)
        is_large = given_arrays.is_array(value) and len(value.shape) > 1
        words = _words(key)
        is_named_so = (_OF_DATA.search(words) or _OF_IDS.search(words)) and not _OF_A_RUN.search(words)
        if (is_named_so or (any_name and is_public)) and not is_large:
            found[key] = list(value) if isinstance(value, tuple) else value
    return found
