"""safetensors, as the table of formats sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.formats import shard_index
from bridge.formats.protocol import StoredAs, WrittenFormat
from bridge.formats.safetensors import shard_files
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.writer_protocol import Order, Writer

_SUFFIX = shard_files.SUFFIX
_INDEX = _SUFFIX + shard_index.SUFFIX
_HEAD_BYTES = 64 << 10
_DEFAULT_SHARD_BYTES = 4 << 30


class Safetensors(WrittenFormat):
    """One safetensors file, or with `shard_bytes`, several under an index."""

    name = title = "safetensors"
    stored_as = StoredAs.FILE
    keeps_metadata = True
    holds_string_arrays = False
    suffixes = (_SUFFIX, _INDEX)

    def __init__(self, shard_bytes: int | None = None) -> None:
        self.shard_bytes = shard_bytes

    def sniff_file(self, file: Location, head: bytes) -> bool:
        if shard_index.is_index(file, head):
            return shard_index.suffix_of_shards(file, head) in ("", _SUFFIX)
        return _starts_with_header(head)

    def sniff_prefix(self, prefix: Location) -> bool:
        """Shards open by the name that they were written to."""
        return prefix.name.endswith(_SUFFIX) and not prefix.is_file() and prefix.suffixed(shard_index.SUFFIX).is_file()

    def is_shard(self, name: str, siblings: Sequence[str]) -> bool:
        is_beside_the_whole = name.endswith(_SUFFIX) and shard_files.whole_of(name) in siblings
        return is_beside_the_whole or shard_index.has_index(name, siblings, _SUFFIX)

    def is_shadowed(self, file: Location, siblings: Sequence[str]) -> bool:
        """While we replace one form by the other, both are there, and the whole file is the checkpoint."""
        whole = shard_files.whole_of(file.name)
        if whole not in siblings or not file.name.endswith(_INDEX):
            return False
        from bridge.formats.safetensors.metadata_entries import OURS

        sign = f'"{OURS}"'.encode()
        return sign in (file.parent / whole).head(_HEAD_BYTES) or sign in file.read()

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.safetensors import header

        if self.sniff_prefix(at):
            return header.read_sharded(at.suffixed(shard_index.SUFFIX))
        return header.read(at) if _starts_with_header(at.head()) else header.read_sharded(at)

    def in_shards(self, shard_bytes: int) -> Safetensors:
        return Safetensors(shard_bytes)

    def _is_sharded(self, destination: Location) -> bool:
        return self.shard_bytes is not None or destination.name.endswith(_INDEX)

    def replaces(self, destination: Location, file: Location) -> bool:
        if self._is_sharded(destination):
            return shard_files.behind(shard_files.as_typed(destination)).holds(file)
        files = shard_files.of_one_file(destination)
        return files.holds(file) and files.index.is_file()

    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        from bridge.formats.safetensors.shard_writer import ShardWriter, WholeFileWriter

        if self._is_sharded(order.destination):
            return ShardWriter(checkpoint, order, self.shard_bytes or _DEFAULT_SHARD_BYTES, _is_safetensors)
        return WholeFileWriter(checkpoint, order, _is_safetensors)


def _is_safetensors(file: Location) -> bool:
    return _starts_with_header(file.head())


def _starts_with_header(head: bytes) -> bool:
    return head[8:9] == b"{" and head[5:8] == bytes(3)
