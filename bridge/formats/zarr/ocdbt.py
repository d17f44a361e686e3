"""The index of an OCDBT database: TensorStore's B-tree from keys to byte ranges of data files.

Going through TensorStore's driver would copy every value twice and follow any path that the index names. With
the index in hand, tasks write and read data files directly, and paths are checked first. The tests hold both
directions to TensorStore itself.
"""

from __future__ import annotations

import io
import os
import struct
import time
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

import zstandard

from bridge.core import limits
from bridge.core.byte_codecs import Cursor, crc32c, varints
from bridge.core.errors import FormatError, Malformed, parsing
from bridge.formats.zarr.file_names import MANIFEST
from bridge.formats.zarr.values import Value
from bridge.storage.location import Location

T = TypeVar("T")
NewValue = bytes | tuple[str, int, int]  # as a Value, with the file's path inside the database

_MANIFEST_MAGIC, _NODE_MAGIC = bytes.fromhex("0cdb3a2a"), bytes.fromhex("0cdb20de")
_NO_ROOT = (1 << 64) - 1
_LEAF_ENTRIES = 4096
_EMPTY_BYTES = 18  # of a header and a checksum
_MAX_INLINE_BYTES, _MAX_NODE_BYTES = 1024, 100_000_000  # as Orbax configures them


class Index:
    """`values` holds the newest version. `uuid` tells this database from any other."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self.values: dict[bytes, Value] = {}
        self._stored_bytes = self._decoded_bytes = self._keys = 0
        self._visited: set[tuple[str, int]] = set()
        manifest = root / MANIFEST
        with parsing(manifest):
            body = self._open(manifest.read(), _MANIFEST_MAGIC, manifest)
            self.uuid = body.take(16).hex()
            if body.varints(3)[0]:
                raise FormatError(f"{manifest} is a numbered manifest, which Orbax does not write. Save it with Orbax")
            body.take(1)
            body.take(4 if body.varint() else 0)
            files = self._files(body, "")
            count = body.varint()
            if not count:
                raise Malformed("it lists no version")
            body.varints(count)
            height = body.take(count)[-1]
            file, offset, length = (body.varints(count)[-1] for _ in range(3))
            top = None if offset == _NO_ROOT or not length else _listed(files, file)
        if top is not None:
            self._read_node(top, offset, length, height, b"")

    def _spend(self, nbytes: int) -> None:
        self._decoded_bytes += nbytes
        most = min(2 * limits.METADATA_BYTES, limits.FREE_INDEX_BYTES + limits.INDEX_EXPANSION * self._stored_bytes)
        limits.check(self._decoded_bytes, most, "the decoded size of the index", self.root)

    def _open(self, data: bytes, magic: bytes, file: Location) -> Cursor:
        if len(data) < _EMPTY_BYTES or data[:4] != magic or int.from_bytes(data[4:12], "little") != len(data):
            file.refuse_pointer(data)
            raise Malformed("it is truncated, or its header is not OCDBT's")
        if crc32c(memoryview(data)[:-4]) != int.from_bytes(data[-4:], "little"):
            raise Malformed("the CRC-32C checksum does not match")
        if data[12] or data[13] > 1:
            raise FormatError(f"{file} is in a newer version of OCDBT. Upgrade checkpoint-bridge")
        body = data[14:-4]
        self._stored_bytes += len(data)
        if data[13]:
            pieces, size = [], 0
            try:
                stream = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(body))
                while piece := stream.read(1 << 20):
                    pieces.append(piece)
                    size += len(piece)
                    limits.check(size, 2 * _MAX_NODE_BYTES, "the size of an index node", file)
            except zstandard.ZstdError as error:
                raise Malformed(str(error)) from error
            body = b"".join(pieces)
        self._spend(len(body) + 4096)
        return Cursor(body)

    def _strings(self, body: Cursor, extra_column: bool) -> tuple[list[bytes], list[int]]:
        """A run of strings, each stored as what it adds to a prefix of the one before."""
        count = body.varint()
        self._keys += count
        most = min(8 * limits.TENSORS, limits.FREE_KEYS + limits.KEYS_PER_STORED_BYTE * self._stored_bytes)
        limits.check(self._keys, most, f"the number of keys in {self._stored_bytes:,} bytes of index", self.root)
        if not count:
            return [], []
        shared = [0, *body.varints(count - 1)]
        fresh = body.varints(count)
        extra = body.varints(count) if extra_column else []
        self._spend(sum(shared) + 64 * count)
        text = body.take(sum(fresh))
        strings = []
        last = b""
        for keep, (start, stop) in zip(shared, pairwise(accumulate(fresh, initial=0)), strict=True):
            last = last[:keep] + text[start:stop]
            strings.append(last)
        return strings, extra

    def _files(self, body: Cursor, base: str) -> list[tuple[str, str]]:
        """Each data file's path, and the folder that the paths inside that file start from."""
        paths, base_lengths = self._strings(body, True)
        return [(base + p.decode(), base + p[:n].decode()) for p, n in zip(paths, base_lengths, strict=True)]

    def _read_node(self, place: tuple[str, str], offset: int, length: int, height: int, prefix: bytes) -> None:
        file = self.root / place[0]
        limits.check(length, 2 * _MAX_NODE_BYTES, "the size of an index node", file)
        with parsing(file):
            if (place[0], offset) in self._visited:
                raise Malformed("a node of the index has two parents")
            self._visited.add((place[0], offset))
            body = self._open(file.read_range(offset, length), _NODE_MAGIC, file)
            if body.take(1)[0] != height:
                raise Malformed("a node of the index is at the wrong height")
            files = self._files(body, place[1])
            keys, common = self._strings(body, height > 0)
            count = len(keys)
            self._spend(len(prefix) * count)
            if height:
                ids, offsets, lengths = (body.varints(count) for _ in range(3))
                for i, key in enumerate(keys):
                    self._read_node(
                        _listed(files, ids[i]), offsets[i], lengths[i], height - 1, prefix + key[: common[i]]
                    )
                return
            lengths, kinds = body.varints(count), body.take(count)
            indirect = count - kinds.count(0)
            locations = [self.root / path for path, _ in files]
            places = zip(body.varints(indirect), body.varints(indirect), strict=True)
            for key, size, kind in zip(keys, lengths, kinds, strict=True):
                if kind:
                    number, start = next(places)
                    self.values[prefix + key] = (_listed(locations, number), start, size)
                else:
                    self.values[prefix + key] = body.take(size)


def _listed(files: Sequence[T], number: int) -> T:
    if number >= len(files):
        raise Malformed("it refers to a data file that it does not list")
    return files[number]


def build(values: Mapping[bytes, NewValue], uuid: bytes, node_file: str) -> tuple[bytes, bytes]:
    """The manifest, and the contents of `node_file`, of a database that holds these values."""
    keys = sorted(values)
    nodes = bytearray()
    children: list[tuple[int, ...]] = []  # offset, length, keys, bytes of tree, bytes of values
    for start in range(0, len(keys), _LEAF_ENTRIES):
        batch = keys[start : start + _LEAF_ENTRIES]
        leaf, value_bytes = _leaf(batch, [values[key] for key in batch])
        children.append((len(nodes), len(leaf), len(batch), len(leaf), value_bytes))
        nodes += leaf
    height = 0
    top = children[0] if children else (_NO_ROOT, _NO_ROOT, 0, 0, 0)
    if len(children) > 1:
        columns = list(zip(*children, strict=True))
        tables = _pack_strings([node_file.encode()], True) + _pack_strings(keys[::_LEAF_ENTRIES], True)
        branch = _sealed(_NODE_MAGIC, [b"\x01", tables, bytes(len(children)), *map(varints, columns)])
        height = 1
        top = (len(nodes), len(branch), len(keys), len(nodes) + len(branch), sum(columns[4]))
        nodes += branch
    config = uuid + varints((0, _MAX_INLINE_BYTES, _MAX_NODE_BYTES, 4, 1)) + bytes(4)
    version = varints((1, 1, height, 0, *top)) + struct.pack("<Q", time.time_ns())
    files = _pack_strings([node_file.encode() if keys else b""], True)
    return _sealed(_MANIFEST_MAGIC, [config, files, version, b"\x00"]), bytes(nodes)


def new_uuid() -> bytes:
    return os.urandom(16)


def _leaf(keys: Sequence[bytes], values: Sequence[NewValue]) -> tuple[bytes, int]:
    indirect = [value for value in values if isinstance(value, tuple)]
    numbers = {file: number for number, file in enumerate(sorted({file for file, _, _ in indirect}))}
    parts = [
        b"\x00",
        _pack_strings([file.encode() for file in numbers], True),
        _pack_strings(keys, False),
        varints([value[2] if isinstance(value, tuple) else len(value) for value in values]),
        bytes([isinstance(value, tuple) for value in values]),
        varints([numbers[file] for file, _, _ in indirect]),
        varints([offset for _, offset, _ in indirect]),
        *[value for value in values if isinstance(value, bytes)],
    ]
    return _sealed(_NODE_MAGIC, parts), sum(length for _, _, length in indirect)


def _pack_strings(strings: Sequence[bytes], extra_column: bool) -> bytes:
    """Shares no prefixes, and leaves that to zstd."""
    count = len(strings)
    lengths = bytes(max(count - 1, 0)) + varints(map(len, strings))
    zeros = bytes(count) if extra_column else b""
    return varints([count]) + lengths + zeros + b"".join(strings)


def _sealed(magic: bytes, parts: Sequence[bytes]) -> bytes:
    body = zstandard.ZstdCompressor(level=1).compress(b"".join(parts))
    data = magic + struct.pack("<Q", len(body) + _EMPTY_BYTES) + b"\x00\x01" + body
    return data + struct.pack("<I", crc32c(data))
