"""Checks the types in decoded JSON or msgpack before it is used, so that a bad file is told from a bug of ours."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from bridge.core import limits
from bridge.core.errors import Malformed

# A schema is a type, a tuple of types, `object` for anything, [item], MapOf(value), or {"key": ..., "optional?": ...}.
Schema = Any


class MapOf(NamedTuple):
    value: Schema


def load_json(data: bytes, schema: Schema, where: object) -> Any:
    # Parsed, an empty list takes twenty times the room of its text.
    limits.check(data.count(b"[") + data.count(b"{"), 12 * limits.TENSORS, "the number of JSON values", where)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"it is not JSON ({error})") from error
    return conforming(value, schema)


def conforming(value: Any, schema: Schema, what: str = "its content") -> Any:
    _check([value], schema, what)
    return value


def _check(values: Sequence[Any], schema: Schema, what: str) -> None:
    """Takes all the values of one field at once, which is quick for the tables of a large checkpoint."""
    if schema is object:
        return
    if isinstance(schema, MapOf):
        _check(values, dict, what)
        _check([item for value in values for item in value.values()], schema.value, what)
    elif isinstance(schema, Mapping):
        _check(values, dict, what)
        for field, inner in schema.items():
            key = field.removesuffix("?")
            column = [value[key] for value in values if key in value]
            if key == field and len(column) < len(values):
                raise Malformed(f"{what} has no {key!r}")
            _check(column, inner, f"the field {key!r}")
    elif isinstance(schema, list):
        _check(values, (list, tuple), what)
        _check(list(chain.from_iterable(values)), schema[0], what)
    elif wrong := set(map(type, values)).difference(schema if isinstance(schema, tuple) else [schema]):
        raise Malformed(f"{what} has a value of the wrong type, {wrong.pop().__name__}")
