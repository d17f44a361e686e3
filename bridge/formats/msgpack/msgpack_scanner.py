"""Unpacks Flax's msgpack encoding into plain values, with a lazy source in place of each array."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgpack

from bridge.core import dtypes, limits
from bridge.core.errors import FormatError, Malformed
from bridge.core.regions import Shape
from bridge.core.sources import Source
from bridge.formats import unreadable
from bridge.formats.msgpack import msgpack_census
from bridge.formats.msgpack.header_guesses import HeaderGuesses
from bridge.formats.ranges import FileRange
from bridge.formats.schema import conforming
from bridge.storage.location import Location

ARRAY, COMPLEX, _NUMPY_SCALAR, _TUPLE = 1, 2, 3, 4
_MAPS, _LISTS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}
_SIZED_EXTENSIONS, _FIXED_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4}, {0xD4 + n: 1 << n for n in range(5)}
_BINARIES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_VALUES_WORTH_A_CENSUS = 20_000  # an ordinary file has fewer, and is parsed only once
CHUNKED = "__msgpack_chunked_array__"


@dataclass(frozen=True)
class Unsupported:
    """A leaf that Flax can hold and we cannot."""

    cause: str
    shape: Shape = ()


def scan(file: Location) -> tuple[Any, bytes]:
    """The tree, and any bytes in it that a repeated key hides."""
    scanner = _Scanner(file)
    root = scanner.value()
    if scanner.at != scanner.size:
        raise Malformed("it goes on after the end of its tree")
    return root, scanner.hidden


def parses(file: Location) -> bool:
    try:
        scan(file)
    except (Malformed, UnicodeError, FormatError):
        return False
    return True


class _Scanner:
    """Unpacks the tree but steps over array data, noting only where it lies."""

    def __init__(self, file: Location) -> None:
        self.file = file
        self.stream = file.open()
        self.size = self.stream.seek(0, io.SEEK_END)
        self.values = 0
        self.hidden = b""
        self.guesses = HeaderGuesses(file)
        self._seek(0)

    def _seek(self, at: int) -> None:
        if at > self.size:
            raise Malformed("it is truncated")
        self.start = self.fed = at
        self.unpacker = msgpack.Unpacker(self, read_size=256, max_buffer_size=limits.METADATA_BYTES)

    @property
    def at(self) -> int:
        return self.start + int(self.unpacker.tell())

    def _peek(self, at: int, size: int) -> bytes:
        self.stream.seek(at)
        return self.stream.read(size)

    def read(self, size: int) -> bytes:
        data = self._peek(self.fed, size)
        self.fed += len(data)
        return data

    def value(self, depth: int = 0) -> Any:
        self.values += 1
        limits.check(depth, limits.NESTING, "the nesting of the tree", self.file)
        if self.values == _VALUES_WORTH_A_CENSUS:
            msgpack_census.check_limits(self.file)
        limits.check(self.values, msgpack_census.MOST_VALUES, "the number of values", self.file)
        head = self._peek(self.at, 6)
        if not head:
            raise Malformed("it is truncated")
        if head[0] in _MAPS:
            return self._map(depth)
        if head[0] in _LISTS:
            return [self.value(depth + 1) for _ in range(self._next(self.unpacker.read_array_header))]
        if head[0] not in _SIZED_EXTENSIONS and head[0] not in _FIXED_EXTENSIONS:
            return self._next(self.unpacker.unpack)
        width = _SIZED_EXTENSIONS.get(head[0], 0)
        size = int.from_bytes(head[1 : 1 + width], "big") or _FIXED_EXTENSIONS.get(head[0], 0)
        self._seek(self.at + width + 2)
        end = self.at + size
        found = self._extension(head[1 + width], end, depth)
        if self.at != end:
            raise Malformed("an array does not fill its record")
        return found

    @staticmethod
    def _next(unpack: Callable[[], Any]) -> Any:
        try:
            return unpack()
        except (msgpack.UnpackException, ValueError) as error:
            raise Malformed(f"it is truncated, or not msgpack ({type(error).__name__})") from error

    def _map(self, depth: int) -> dict[str | int, Any]:
        items: dict[str | int, Any] = {}
        for _ in range(self._next(self.unpacker.read_map_header)):
            key = self._key(depth)
            if isinstance(items.get(key), bytes):
                self.hidden = items[key]
            items[key] = self.value(depth + 1)
        return items

    def _key(self, depth: int) -> str | int:
        key = self.value(depth + 1)
        if isinstance(key, bool | float | bytes) or key is None:
            raise FormatError(f"{self.file} has the key {key!r:.60}. Save it again with text or integers for keys")
        if not isinstance(key, str | int):
            raise Malformed("a key is a container or an array")
        return key

    def _extension(self, code: int, end: int, depth: int) -> Any:
        if code == COMPLEX:
            parts = conforming(self.value(depth + 1), [(int, float)], "a complex number")
            if len(parts) != 2:
                raise Malformed("a complex number does not have two parts")
            return complex(*parts)
        if code == _TUPLE:
            return tuple(conforming(self.value(depth + 1), list, "a tuple"))
        if code not in (ARRAY, _NUMPY_SCALAR):
            self._seek(end)
            return Unsupported(f"is a msgpack extension of type {code}, which Flax does not write")
        return self._array(depth)

    def _array(self, depth: int) -> Source | Unsupported:
        if self._next(self.unpacker.read_array_header) != 3:
            raise Malformed("an array is not a shape, a dtype and bytes")
        shape = limits.checked_shape(conforming(self.value(depth + 1), [int], "a shape"))
        dtype = conforming(self.value(depth + 1), (str, bytes), "a dtype")
        dtype = dtype.decode() if isinstance(dtype, bytes) else dtype
        head = self._peek(self.at, 5)
        if not head or head[0] not in _BINARIES:
            raise Malformed("an array has no bytes")
        width = _BINARIES[head[0]]
        offset = self.at + 1 + width
        size = int.from_bytes(head[1 : 1 + width], "big")
        self._seek(offset + size)
        self.guesses.after_array(size, offset + size)
        if not dtypes.is_numeric(dtype):
            return Unsupported(f"has the dtype {dtype!r:.80}, which cannot be read", shape)
        source = FileRange(self.file, offset, shape, dtype)
        if source.nbytes != size:
            cause = f"an array of {dtypes.describe(dtype, shape)} has {size:,} bytes"
            return unreadable.broken(self.file, cause, shape, dtype)
        return source
