"""The headers of an HDF5 file in a bucket. They lie apart, between the values, and the library asks for each in turn.

So the groups' own tables are followed here first, all of one depth at a time. Only speed depends on getting them right.
"""

from __future__ import annotations

import struct
from contextlib import suppress

from bridge.storage.extents import Extent
from bridge.storage.pages import PAGE_BYTES

HEADERS_BYTES = 8 << 10  # of a layer: its groups and its first dataset
_FETCHED_WHOLE = 16 << 20  # in one round trip, where following its pointers would take many
_MOST_BLOCKS = 20_000
_MOST_PAGES = 512  # more would not stay in memory until they are read
_BLOCK_BYTES = 544  # of the largest kind, a node of a tree
_SUPERBLOCK = b"\x89HDF\r\n\x1a\n\0"  # of version 0, which h5py writes
_ENTRY = struct.Struct("<8xQI4xQQ")  # an object's header, whether it is a group, and then its tree and its heap
_ADDRESS = struct.Struct("<Q")


def fetch(extent: Extent) -> None:
    if not (extent.file.remote and extent.is_seekable):
        return
    if extent.size <= _FETCHED_WHOLE:
        extent.prefetch([range(extent.size)])
        return
    seen: set[int] = set()
    pages: set[int] = set()
    due = {0}
    while due:
        seen |= due
        pages.update(address // PAGE_BYTES for address in due)
        if len(seen) > _MOST_BLOCKS or len(pages) > _MOST_PAGES:
            return
        extent.prefetch(range(address, address + HEADERS_BYTES) for address in due)
        found: set[int] = set()
        for address in sorted(due):
            block = extent.file.read_range(extent.start + address, min(_BLOCK_BYTES, extent.size - address))
            with suppress(struct.error):
                found.update(_addresses_in(block))
        due = {address for address in found - seen if address < extent.size}


def _addresses_in(block: bytes) -> list[int]:
    count = int.from_bytes(block[6:8], "little")
    if block.startswith(_SUPERBLOCK):
        return _of_entry(block, 56)
    if block.startswith(b"HEAP"):  # of a group's names
        return list(_ADDRESS.unpack_from(block, 24))
    addresses: list[int] = []
    if block.startswith(b"TREE\0"):
        for number in range(count):
            addresses += _ADDRESS.unpack_from(block, 32 + 16 * number)
    elif block.startswith(b"SNOD"):  # a leaf of a tree
        for number in range(count):
            addresses += _of_entry(block, 8 + _ENTRY.size * number)
    return addresses


def _of_entry(block: bytes, offset: int) -> list[int]:
    header, kind, tree, heap = _ENTRY.unpack_from(block, offset)
    return [header, tree, heap] if kind == 1 else [header]
