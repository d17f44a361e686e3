"""The numbers that a Lambda's code spells out. Keras marshals it, and `marshal` is not safe on a file's bytes."""

from __future__ import annotations

import base64
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bridge.core.byte_codecs import Cursor
from bridge.core.errors import Malformed

_SIZES_END_AT = (21, 25)  # a code object starts with five or six of them, by Python's version
_LIKELY_SIZE = 100
_LENGTH_BYTES = {"s": 4, "u": 4, "t": 4, "a": 4, "A": 4, "z": 1, "Z": 1}  # of each kind of string


def of(encoded: str) -> Iterator[float | list[float]]:
    """Its floats, and those integers that are too large for an axis, up to any function that it defines."""
    with suppress(ValueError, Malformed):
        content = base64.b64decode(encoded)
        cursor = Cursor(content, next((at for at in _SIZES_END_AT if content[at : at + 1] in (b"s", b"\xf3")), 0))
        _constant(cursor)  # its instructions
        for _ in range(cursor.take(2)[1]):
            if (value := _constant(cursor)) is not None:
                yield value


def _constant(cursor: Cursor, is_inner: bool = False) -> Any:
    """None unless it is such a number, or a tuple of them."""
    kind = chr(cursor.take(1)[0] & 0x7F)
    if kind == "g":
        return struct.unpack("<d", cursor.take(8))[0]
    if kind in "ir":  # an integer, or a reference to an earlier object
        (value,) = struct.unpack("<i", cursor.take(4))
        return value if kind == "i" and abs(value) > _LIKELY_SIZE else None
    if kind == ")" and not is_inner:
        items = [_constant(cursor, is_inner=True) for _ in range(cursor.take(1)[0])]
        return items if None not in items and float in map(type, items) else None
    if kind in _LENGTH_BYTES:
        cursor.take(int.from_bytes(cursor.take(_LENGTH_BYTES[kind]), "little"))
    elif kind not in "NTF.":
        raise Malformed("not a plain constant")
    return None
