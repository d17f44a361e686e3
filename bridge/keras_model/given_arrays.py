"""The state among what a layer was given: the arrays in its calls, and the options of a custom one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import dropwhile
from typing import Any

from bridge.core import limits
from bridge.core.lazy import np
from bridge.core.sources import InMemory, objects
from bridge.core.static_state import CONSTANT, KEYS, Group

OF_STATISTICS = re.compile("mean|variance|std")
USUAL_RESERVED = ("", "[UNK]", "-1")
_OF_TOKENS = re.compile("vocab|words|categories")
_DEEPEST_OPTION = 2


def unwrapped(value: Any) -> Any:
    """Keras writes an array, a tensor or a tuple as an object that holds a list."""
    if not isinstance(value, dict):
        return value
    inner = value.get("config")
    return inner.get("value") if isinstance(inner, dict) else value.get("items")


def in_calls(owner: str, arguments: Any, depth: int = 0) -> Iterator[Group]:
    """As in `x - mean`, from a configuration or from a live call. A graph has them as constants."""
    if (values := numeric(arguments)) is not None:
        if values.dtype.kind == "f" and values.min() < values.max():
            yield owner, {CONSTANT: InMemory(values.astype(np.float32))}
    elif isinstance(arguments, dict | list | tuple) and depth < limits.NESTING:
        inner = arguments.values() if isinstance(arguments, dict) else arguments
        for argument in inner:
            yield from in_calls(owner, argument, depth + 1)


def is_array(value: Any) -> bool:
    """One that has values, in NumPy, TF or JAX."""
    return type(value).__name__ in ("ndarray", "EagerTensor", "ArrayImpl")


def numeric(value: Any) -> np.ndarray | None:
    """A number, or an array of some, in any of the ways in which a configuration or a live object has it."""
    first = value = unwrapped(value)
    while isinstance(first, list | tuple) and first:
        first = first[0]
    is_of_pandas = type(value).__name__ in ("Series", "DataFrame")
    if isinstance(first, int | float) or is_array(value) or is_of_pandas or type(first).__module__ == "numpy":
        with suppress(ValueError, TypeError):  # lists of several lengths, or with a symbolic tensor
            if (values := np.asarray(value)).dtype.kind in "iuf" and values.size:
                return values
    return None


def flattened(options: Mapping[str, Any], outer: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each option and its value, with those in a dict under names such as `vocabularies.words`."""
    for key, value in options.items():
        if isinstance(value, dict) and "class_name" not in value and len(outer) < _DEEPEST_OPTION:
            yield from flattened(value, (*outer, str(key)))
        else:
            yield ".".join((*outer, str(key))), unwrapped(value)


def without_reserved(tokens: Iterable[Any]) -> list[str]:
    return list(dropwhile(USUAL_RESERVED.__contains__, map(str, tokens)))


def in_options(layer: str, options: Mapping[str, Any]) -> Iterator[Group]:
    """Keras saves no file for a vocabulary that a layer was given. It is only in the options of the layer around it.

    A short list is no tensor, unless its name says what it is.
    """
    for option, items in flattened(options):
        if not isinstance(items, list):
            continue
        kinds = set(map(type, items))
        may_be_tokens = _OF_TOKENS.search(option) or len(items) > limits.RANK
        if kinds <= {int, float} and len(items) > 1 and OF_STATISTICS.search(option):
            with suppress(OverflowError):
                yield f"{layer}.{option}", {CONSTANT: InMemory(np.array(items, np.float32))}
        elif kinds in ({str}, {int}) and len(set(items)) == len(items) and may_be_tokens:
            words = [token.encode("utf-8", "surrogatepass") for token in without_reserved(items)]
            yield f"{layer}.{option}", {KEYS: InMemory(objects(words, (len(words),)))}
