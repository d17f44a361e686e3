"""Flax's msgpack files, and T5X's, as the table of formats sees them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.formats import shard_index
from bridge.formats.protocol import StoredAs, WrittenFormat
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.writer_protocol import Order, Writer
    from bridge.formats.zarr.arrays import Arrays

_SUFFIX = ".msgpack"
_MAP16, _MAP32, _STR8 = 0xDE, 0xDF, 0xD9
_FIXMAP, _FIXSTR = range(0x80, 0x90), range(0xA0, 0xC0)
_ROOTS = {*range(0x81, 0xA0), *range(0xDC, 0xE0), 0xC7, 0xC8, 0xC9, 0xD8}  # a map, a list or an array


class Flax(WrittenFormat):
    name, title = "flax", "Flax, T5X"
    holds_string_arrays = False
    stored_as = StoredAs.FILE
    suffixes = (_SUFFIX,)

    def sniff_file(self, file: Location, head: bytes) -> bool:
        return _is_tree(file, head) or _is_index(file, head)

    def is_shard(self, name: str, siblings: Sequence[str]) -> bool:
        return shard_index.has_index(name, siblings, _SUFFIX)

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.msgpack import msgpack_tree

        def arrays_beside() -> Arrays:
            from bridge.formats.zarr.arrays import Arrays

            return Arrays(at.parent, is_ocdbt=False, all_written=False, of_checkpoint=True)

        read = msgpack_tree.read_sharded if _is_index(at, at.head()) else msgpack_tree.read
        return read(at, arrays_beside)

    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        from bridge.formats.msgpack import msgpack_writer
        from bridge.formats.one_file import OneFileWriter

        return OneFileWriter(b"", msgpack_writer.pieces(checkpoint), order, lambda file: _is_tree(file, file.head()))


def _is_index(file: Location, head: bytes) -> bool:
    return shard_index.is_index(file, head) and shard_index.suffix_of_shards(file, head) == _SUFFIX


def _is_tree(file: Location, head: bytes) -> bool:
    if is_msgpack_tree(head):
        return True
    if not head or head[0] not in _ROOTS:
        return False
    from bridge.formats.msgpack import msgpack_scanner

    return msgpack_scanner.parses(file)  # PNG, HDF5 and .npy files start as a list or an integer key does


def is_msgpack_tree(head: bytes) -> bool:
    """A map whose first key is text, or an empty map and nothing else."""
    if len(head) < 2:
        return head == b"\x80"
    if head[0] in _FIXMAP[1:]:
        first_key = head[1:2]
    elif head[0] == _MAP16:
        first_key = head[3:4]
    elif head[0] == _MAP32:
        first_key = head[5:6]
    else:
        return False
    return any(code in _FIXSTR or code == _STR8 for code in first_key)
