"""The state among what a layer was given: the arrays in its calls, and the options of a custom one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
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
    if (values := _floats(arguments)) is not None:
        if values.size > 1 and values.min() < values.max():
            yield owner, {CONSTANT: InMemory(values)}
    elif isinstance(arguments, dict | list | tuple) and depth < limits.NESTING:
        inner = arguments.values() if isinstance(arguments, dict) else arguments
        for argument in inner:
            yield from in_calls(owner, argument, depth + 1)


def is_array(value: Any) -> bool:
    """One that has values, in NumPy, TF or JAX."""
    return type(value).__name__ in ("ndarray", "EagerTensor", "ArrayImpl")


def _floats(value: Any) -> np.ndarray | None:
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, float) or is_array(value):
        with suppress(ValueError, TypeError):  # lists of several lengths, or with a symbolic tensor
            if (values := np.asarray(value)).dtype.kind == "f":
                return values.astype(np.float32)
    return None


def in_options(layer: str, options: Mapping[str, Any], outer: tuple[str, ...] = ()) -> Iterator[Group]:
    """Keras saves no file for a vocabulary that a layer was given. It is only in the options of the layer around it.

    A short list is a setting, such as the widths of some layers, unless its name says otherwise.
    """
    for key, value in options.items():
        option = ".".join((*outer, key))
        items = unwrapped(value)
        if not isinstance(items, list):
            if isinstance(value, dict) and "class_name" not in value and len(outer) < _DEEPEST_OPTION:
                yield from in_options(layer, value, (*outer, key))
            continue
        kinds = set(map(type, items))
        may_be_tokens = _OF_TOKENS.search(option) or len(items) > limits.RANK
        if kinds <= {int, float} and len(items) > 1 and OF_STATISTICS.search(option):
            with suppress(OverflowError):
                yield f"{layer}.{option}", {CONSTANT: InMemory(np.array(items, np.float32))}
        elif kinds in ({str}, {int}) and len(set(items)) == len(items) and may_be_tokens:
            tokens = dropwhile(USUAL_RESERVED.__contains__, map(str, items))
            words = [token.encode("utf-8", "surrogatepass") for token in tokens]
            yield f"{layer}.{option}", {KEYS: InMemory(objects(words, (len(words),)))}
