"""The arrays of floats in a call that JAX compiled, which is StableHLO in MLIR's bytecode."""

from __future__ import annotations

from contextlib import suppress
from math import prod

from bridge.core import dtypes, limits
from bridge.core.byte_codecs import Cursor
from bridge.core.errors import Malformed
from bridge.core.lazy import np
from bridge.core.sources import InMemory, Source

_MAGIC = b"ML\xefR"
_ENTRIES, _ENTRY_SIZES = 2, 3  # sections, for all the attributes and then all the types
# VHLO's codes, which it promises never to change.
_TENSOR_ATTRIBUTE, _RANKED_TENSOR_TYPE = 15, 20
_FLOATS = {2: "bfloat16", 3: "float16", 4: "float32", 5: "float64"}


def arrays(module: bytes) -> list[Source]:
    """One that repeats a value is stored as that, and is given as that."""
    if not module.startswith(_MAGIC):
        return []
    sections = _sections(module)
    attributes, types = _entries(sections.get(_ENTRY_SIZES, b""), sections.get(_ENTRIES, b""))
    found = []
    for attribute in attributes:
        with suppress(Malformed):  # another dialect has other uses for the codes
            if (array := _array(Cursor(attribute), types)) is not None:
                found.append(array)
    return found


def _array(cursor: Cursor, types: list[bytes]) -> Source | None:
    if _number(cursor) != _TENSOR_ATTRIBUTE:
        return None
    described = _type(cursor, types)
    if _number(described) != _RANKED_TENSOR_TYPE:
        return None
    shape = tuple(_number(described) // 2 for _ in range(_number(described)))  # the lowest bit is a sign
    dtype = _FLOATS.get(_number(_type(described, types)))
    values = cursor.take(_number(cursor))
    if dtype is None or len(shape) > limits.RANK or not values:
        return None
    if len(values) == dtypes.ITEMSIZE[dtype]:
        shape = ()
    if len(values) != prod(shape) * dtypes.ITEMSIZE[dtype]:
        return None
    return InMemory(np.frombuffer(values, dtypes.carrier(dtype)).reshape(shape), dtype)


def _sections(module: bytes) -> dict[int, bytes]:
    cursor = Cursor(module)
    cursor.take(module.find(b"\0") + 1)  # the version, and the name of what wrote it
    sections = {}
    while cursor.at < len(module):
        is_aligned, number = divmod(cursor.take(1)[0], 128)
        size = _number(cursor)
        if is_aligned:
            alignment = max(1, _number(cursor))
            cursor.take(-cursor.at % alignment)
        sections[number] = cursor.take(size)
    return sections


def _entries(sizes: bytes, content: bytes) -> tuple[list[bytes], list[bytes]]:
    """The attributes and the types. One that is stored as text is given as empty."""
    cursor = Cursor(sizes)
    data = Cursor(content)
    attribute_count = _number(cursor)
    _number(cursor)  # of types
    entries = []
    while cursor.at < len(sizes):
        _number(cursor)  # the dialect of a run of entries
        for _ in range(_number(cursor)):
            size, is_binary = divmod(_number(cursor), 2)
            entry = data.take(size)
            entries.append(entry if is_binary else b"")
    return entries[:attribute_count], entries[attribute_count:]


def _type(cursor: Cursor, types: list[bytes]) -> Cursor:
    number = _number(cursor)
    return Cursor(types[number] if number < len(types) else b"")


def _number(cursor: Cursor) -> int:
    """The zeros at the low end of its first byte count the bytes that follow."""
    first = cursor.take(1)
    if not first[0]:
        return int.from_bytes(cursor.take(8), "little")
    length = (first[0] & -first[0]).bit_length()
    return int.from_bytes(first + cursor.take(length - 1), "little") >> length
