"""The tables of a FlatBuffer, read where they lie. Unlike the library's reader, it checks every offset."""

from __future__ import annotations

import struct
from typing import Any, BinaryIO

from bridge.core.errors import Malformed

_REUSE = 4  # offsets can point at one thing many times, and so claim more than the file holds


class _CheckedBytes:
    """The bytes, and how many more may be read out of its vectors."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self.stream = stream
        self.size = size
        self.unspent = _REUSE * size

    def read(self, at: int, size: int) -> bytes:
        self.require(at, size)
        self.stream.seek(at)
        return self.stream.read(size)

    def require(self, at: int, size: int) -> None:
        if not 0 <= at <= self.size - size:
            raise Malformed("it points outside itself")

    def number(self, at: int, code: str) -> int:
        return int(struct.unpack(f"<{code}", self.read(at, struct.calcsize(f"<{code}")))[0])

    def follow(self, at: int) -> int:
        return at + self.number(at, "I")

    def vector(self, at: int, width: int) -> bytes:
        size = self.number(at, "I") * width
        self.unspent -= size
        if self.unspent < 0:
            raise Malformed("it is larger than the bytes that hold it")
        return self.read(at + 4, size)


class Table:
    """A field is asked for by its position in the schema. One that is absent is zero, or empty."""

    def __init__(self, buffer: _CheckedBytes, at: int) -> None:
        self._buffer = buffer
        self._at = at

    def _field(self, field: int) -> int | None:
        layout = self._at - self._buffer.number(self._at, "i")
        slot = 4 + 2 * field
        offset = self._buffer.number(layout + slot, "H") if slot < self._buffer.number(layout, "H") else 0
        return self._at + offset if offset else None

    def _target(self, field: int) -> int | None:
        at = self._field(field)
        return None if at is None else self._buffer.follow(at)

    def number(self, field: int, code: str) -> int:
        """`code` is the type, as `struct` spells it."""
        at = self._field(field)
        return 0 if at is None else self._buffer.number(at, code)

    def table(self, field: int) -> Table | None:
        at = self._target(field)
        return None if at is None else Table(self._buffer, at)

    def content(self, field: int, width: int = 1) -> bytes:
        at = self._target(field)
        return b"" if at is None else self._buffer.vector(at, width)

    def numbers(self, field: int, code: str) -> list[Any]:
        return [value for (value,) in struct.iter_unpack(f"<{code}", self.content(field, struct.calcsize(f"<{code}")))]

    def span(self, field: int, width: int = 1) -> tuple[int, int]:
        """Where a vector's items start, and how many there are. They are not read."""
        at = self._target(field)
        if at is None:
            return 0, 0
        count = self._buffer.number(at, "I")
        self._buffer.require(at + 4, count * width)
        return at + 4, count

    def tables(self, field: int) -> list[Table]:
        return [Table(self._buffer, at) for at in self._items(field)]

    def texts(self, field: int) -> list[str]:
        return [self._buffer.vector(at, 1).decode() for at in self._items(field)]

    def _items(self, field: int) -> list[int]:
        start, _ = self.span(field, 4)
        return [start + 4 * position + offset for position, offset in enumerate(self.numbers(field, "I"))]


def root(stream: BinaryIO, size: int) -> Table:
    buffer = _CheckedBytes(stream, size)
    return Table(buffer, buffer.follow(0))
