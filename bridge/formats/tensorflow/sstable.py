"""The sorted key-value table (LevelDB's format) of a bundle's index and of a V1 checkpoint."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

from bridge.core import limits
from bridge.core.byte_codecs import Cursor, crc32c, masked, varints
from bridge.core.errors import Malformed
from bridge.storage.location import Location

MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_BLOCK_BYTES = 256 << 10
_SNAPPY_EXPANSION = 32
Handle = tuple[int, int]


def is_table(file: Location) -> bool:
    size = file.size() or 0
    return size >= _FOOTER_BYTES and file.read_range(size - len(MAGIC), len(MAGIC)) == MAGIC


def block_handles(file: Location) -> list[tuple[bytes, Handle]]:
    """Each block's offset and size, after a key that none of its keys exceeds."""
    if not is_table(file):
        file.require(0)
        file.refuse_pointer(file.head())
        raise Malformed("it does not end as a TF table does, so it is truncated or something else")
    footer = Cursor(file.read_range((file.size() or 0) - _FOOTER_BYTES, _FOOTER_BYTES))
    _, _, offset, size = footer.varints(4)
    handles, end = [], 0
    for key, value in read_block(file, (offset, size)):
        offset, size = Cursor(value).varints(2)
        if offset < end:
            raise Malformed("its blocks overlap")
        end = offset + size + 5
        handles.append((key, (offset, size)))
    return handles


def first_value(file: Location) -> bytes:
    """The value of the empty key, which every TF table starts with."""
    for _, handle in block_handles(file)[:1]:
        for key, value in read_block(file, handle):
            if key == b"":
                return value
            break
    raise Malformed("it has no header")


def read_all(file: Location) -> dict[bytes, bytes]:
    limits.check(file.size() or 0, limits.METADATA_BYTES, "the size of the index", file)
    entries: dict[bytes, bytes] = {}
    total = 0
    for _, handle in block_handles(file):
        for key, value in read_block(file, handle):
            if key in entries:
                raise Malformed(f"the key {key!r} appears twice")
            entries[key] = value
            total += len(key) + len(value)
            if total > limits.METADATA_BYTES or len(entries) > limits.TENSORS:
                limits.check(len(entries), limits.TENSORS, "the number of tensors", file)
                limits.check(total, limits.METADATA_BYTES, "the decoded size of the index", file)
    return entries


def read_block(file: Location, handle: Handle) -> Iterator[tuple[bytes, bytes]]:
    offset, size = handle
    stored = file.read_range(offset, size + 5)
    if masked(crc32c(memoryview(stored)[:-4])) != int.from_bytes(stored[-4:], "little"):
        raise Malformed("a block fails its CRC-32C checksum")
    data = _decompressed(stored[size], stored[:size])
    end = len(data) - 4 * (1 + int.from_bytes(data[-4:], "little"))
    if end < 0:
        raise Malformed("a block is shorter than its own trailer")
    cursor = Cursor(data)
    key = b""
    while cursor.at < end:
        shared, fresh, length = cursor.varints(3)
        key = key[:shared] + cursor.take(fresh)
        if len(key) > limits.NAME_LENGTH:
            limits.check(len(key), limits.NAME_LENGTH, "the length of a name", file)
        yield key, cursor.take(length)


def _decompressed(method: int, data: bytes) -> bytes:
    if method == 0:
        return data
    if method != 1 or Cursor(data).varint() > _SNAPPY_EXPANSION * len(data):
        raise Malformed("a block is not compressed in a way that TF writes")
    import cramjam

    try:
        return bytes(cramjam.snappy.decompress_raw(data))
    except cramjam.DecompressionError as error:
        raise Malformed(str(error)) from error


def build(entries: Sequence[tuple[bytes, bytes]]) -> bytes:
    """A table of entries that are sorted by key."""
    out = bytearray()

    def append(block: Sequence[tuple[bytes, bytes]]) -> bytes:
        start = len(out)
        restarts = []
        for key, value in block:
            restarts.append(len(out) - start)  # no key shares a prefix, so a search may start at any
            out.extend(varints((0, len(key), len(value))) + key + value)
        restarts = restarts or [0]
        out.extend(struct.pack(f"<{len(restarts) + 1}IB", *restarts, len(restarts), 0))
        handle = varints((start, len(out) - start - 1))
        out.extend(struct.pack("<I", masked(crc32c(out[start:]))))
        return handle

    index = []
    first = size = 0
    for position, (key, value) in enumerate(entries, 1):
        size += len(key) + len(value)
        if size >= _BLOCK_BYTES or position == len(entries):
            index.append((key, append(entries[first:position])))
            first, size = position, 0
    footer = append([]) + append(index)
    return bytes(out) + footer.ljust(_FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC
