"""One stored file of a zarr array, inline in an index or a range of a file: read whole, or decoded as a stream."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import zstandard

from bridge.core import limits
from bridge.core.byte_codecs import crc32c
from bridge.core.cancellation import stop_if_asked
from bridge.core.errors import Malformed, parsing
from bridge.core.lazy import np
from bridge.core.sources import BLOCK_BYTES
from bridge.storage.location import Location

Value = bytes | tuple[Location, int, int]  # inline, or a file, an offset and a length
READ_AHEAD = 1 << 20


def size_of(value: Value) -> int:
    return len(value) if isinstance(value, bytes) else value[2]


def read(value: Value) -> bytes:
    return value if isinstance(value, bytes) else value[0].read_range(value[1], value[2])


def read_at(value: Value, offset: int, flat: np.ndarray) -> None:
    stop_if_asked()
    raw = flat.view(np.uint8)
    if isinstance(value, bytes):
        raw[...] = np.frombuffer(value, np.uint8, raw.size, offset)
    else:
        value[0].read_into(value[1] + offset, raw)


def part_of(value: Value, offset: int, length: int) -> Value:
    if offset < 0 or offset + length > size_of(value):
        raise Malformed("a shard is shorter than its index says")
    return value[offset : offset + length] if isinstance(value, bytes) else (value[0], value[1] + offset, length)


def checked(data: Any) -> Any:
    """The bytes before a trailing CRC-32C."""
    body = data[:-4]
    if len(data) < 4 or crc32c(body) != int.from_bytes(data[-4:], "little"):
        raise Malformed("a chunk's CRC-32C checksum does not match")
    return body


def from_one_frame(data: Any, size: int) -> bytes:
    """Of zstd, which is quicker than a stream for a small chunk."""
    try:
        if zstandard.frame_content_size(data) not in (size, -1):
            raise Malformed("a chunk has another size than its shape")
        return zstandard.ZstdDecompressor().decompress(data, size, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise Malformed(f"a chunk does not decompress ({error})") from error


class _ValueFile(io.RawIOBase):
    def __init__(self, value: Value) -> None:
        self.value, self.at = value, 0
        self.buffer = np.empty(min(READ_AHEAD, size_of(value)), np.uint8)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        """For zstd, which is done with one piece before it asks for the next."""
        return self.buffer[: self.readinto(self.buffer[:size])].data

    def readinto(self, buffer: Any) -> int:
        if size := min(len(buffer), size_of(self.value) - self.at):
            read_at(self.value, self.at, np.frombuffer(buffer, np.uint8, size))
            self.at += size
        return size


class DecodedStream:
    """A compressed chunk of `size` bytes, decoded as it is read. Errors name `where`."""

    def __init__(self, value: Value, size: int, compression: str, has_crc: bool, where: object) -> None:
        self.value, self.size, self.where, self.at = value, size, where, 0
        with self._decoding():
            if size > size_of(value) * limits.EXPANSION:
                raise Malformed(f"a chunk is truncated: {size_of(value):,} bytes cannot hold {size:,}")
            raw: Any = _ValueFile(checked(read(value)) if has_crc else value)
            self.decoder: Any
            if compression == "zstd":
                self.decoder = zstandard.ZstdDecompressor().stream_reader(raw, READ_AHEAD, True)
            else:
                import gzip

                self.decoder = gzip.GzipFile(fileobj=io.BufferedReader(raw, READ_AHEAD))

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        with parsing(self.where):
            try:
                yield
            except (zstandard.ZstdError, zlib.error, OSError, EOFError) as error:
                raise Malformed(f"a chunk does not decompress ({error})") from error

    def read_at(self, element: int, flat: np.ndarray) -> None:
        self._skip_to(element * flat.itemsize)
        self._fill(flat.view(np.uint8).data)

    def drain(self) -> None:
        """A checksum comes last, so checking it means decoding the rest."""
        self._skip_to(self.size)
        with self._decoding():
            if self.decoder.read(1):
                raise Malformed("a chunk holds more than its shape allows")

    def _skip_to(self, offset: int) -> None:
        while self.at < offset:
            stop_if_asked()
            self._fill(memoryview(bytearray(min(offset - self.at, READ_AHEAD))))

    def _fill(self, view: memoryview) -> None:
        self.at += len(view)
        with self._decoding():
            while view:
                if not (got := self.decoder.readinto(view[:BLOCK_BYTES])):
                    raise Malformed("a chunk is truncated")
                view = view[got:]
