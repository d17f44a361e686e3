"""The arrays and the names in a call that JAX compiled, which is StableHLO in MLIR's bytecode."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from math import prod

from bridge.core import dtypes, limits
from bridge.core.byte_codecs import Cursor
from bridge.core.errors import Malformed
from bridge.core.lazy import np
from bridge.core.sources import InMemory, Source
from bridge.formats.tensorflow.mlir_bytecode import MAGIC, Bytecode, item_at, number, numbers

# VHLO's codes, which it promises never to change.
_STRING_ATTRIBUTE, _TENSOR_ATTRIBUTE, _RANKED_TENSOR_TYPE = 14, 15, 20
_COMPARISON_DIRECTION, _EQUAL, _NOT_EQUAL = 3, 0, 1
_NAMED_LOCATION, _NAME = 14, 2  # MLIR's own
FLOATS = {2: "bfloat16", 3: "float16", 4: "float32", 5: "float64"}
INTEGERS = {13: "int32", 14: "int64"}
DISCRETE = INTEGERS | {0: "bool", 11: "int8", 12: "int16", 16: "uint8", 17: "uint16", 18: "uint32", 19: "uint64"}


def arrays(module: bytes, kinds: Mapping[int, str] = FLOATS) -> list[Source]:
    return list(by_attribute(Bytecode(module), kinds).values()) if module.startswith(MAGIC) else []


def by_attribute(code: Bytecode, kinds: Mapping[int, str]) -> dict[int, Source]:
    found = ((attribute, array(code, attribute, kinds)) for attribute in range(len(code.attributes)))
    return {attribute: source for attribute, source in found if source is not None}


def array(code: Bytecode, attribute: int, kinds: Mapping[int, str] = FLOATS) -> Source | None:
    """One that repeats a value is stored as that, and is given as that."""
    with suppress(Malformed):  # another dialect has other uses for the codes
        return _array(Cursor(item_at(code.attributes, attribute)), code.types, kinds)
    return None


def shape_of(code: Bytecode, described: int) -> tuple[int, ...]:
    """Of a type. A size that is only known when the call runs is 0."""
    return _shape(Cursor(item_at(code.types, described))) or ()


def is_equality(code: Bytecode, attribute: int) -> bool:
    cursor = Cursor(item_at(code.attributes, attribute))
    return bool(cursor.data) and number(cursor) == _COMPARISON_DIRECTION and number(cursor) in (_EQUAL, _NOT_EQUAL)


def text(code: Bytecode, attribute: int) -> str:
    cursor = Cursor(item_at(code.attributes, attribute))
    return item_at(code.strings, number(cursor)) if number(cursor) == _STRING_ATTRIBUTE else ""


def name_at(code: Bytecode, location: int) -> str:
    """What JAX calls an operation, with its scopes. It may put the primitive's name around that, as `add:`."""
    for _ in range(2):
        cursor = Cursor(item_at(code.attributes, location))
        if not cursor.data or number(cursor) != _NAMED_LOCATION:
            break
        spelled = Cursor(item_at(code.attributes, number(cursor)))
        name = item_at(code.strings, number(spelled)) if spelled.data and number(spelled) == _NAME else ""
        if not name.endswith(":"):
            return name
        location = number(cursor)
    return ""


def _array(cursor: Cursor, types: list[bytes], kinds: Mapping[int, str]) -> Source | None:
    if number(cursor) != _TENSOR_ATTRIBUTE:
        return None
    described = Cursor(item_at(types, number(cursor)))
    if (shape := _shape(described)) is None:
        return None
    dtype = kinds.get(number(Cursor(item_at(types, number(described)))))
    values = cursor.take(number(cursor))
    if dtype is None or len(shape) > limits.RANK or not values:
        return None
    if dtype == "bool" and len(values) == (prod(shape) + 7) // 8:  # eight to a byte
        values = np.unpackbits(np.frombuffer(values, np.uint8), count=prod(shape), bitorder="little").tobytes()
    if len(values) == dtypes.ITEMSIZE[dtype]:
        shape = ()
    if len(values) != prod(shape) * dtypes.ITEMSIZE[dtype]:
        return None
    return InMemory(np.frombuffer(values, dtypes.carrier(dtype)).reshape(shape), dtype)


def _shape(described: Cursor) -> tuple[int, ...] | None:
    if not described.data or number(described) != _RANKED_TENSOR_TYPE:
        return None
    return tuple(0 if size % 2 else size // 2 for size in numbers(described))  # the lowest bit is a sign
