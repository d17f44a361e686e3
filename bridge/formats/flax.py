"""Flax's msgpack files, and T5X's, as the table of formats sees them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.formats.protocol import Format, StoredAs
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.zarr.arrays import Arrays

_MAP16, _MAP32, _STR8 = 0xDE, 0xDF, 0xD9
_FIXMAP, _FIXSTR = range(0x80, 0x90), range(0xA0, 0xC0)


class Flax(Format):
    name, title = "flax", "Flax, T5X"
    stored_as = StoredAs.FILE

    def sniff_file(self, file: Location, head: bytes) -> bool:
        return is_msgpack_tree(head)

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats import msgpack_tree

        def arrays_beside() -> Arrays:
            from bridge.formats.zarr.arrays import Arrays

            return Arrays(at.parent, is_ocdbt=False, all_written=False)

        return msgpack_tree.read(at, arrays_beside)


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
