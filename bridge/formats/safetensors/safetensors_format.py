"""safetensors, as the table of formats sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.formats import shard_index
from bridge.formats.protocol import StoredAs, WrittenFormat
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.writer_protocol import Order, Writer

_SUFFIX = ".safetensors"
_INDEX = _SUFFIX + shard_index.SUFFIX
_DEFAULT_SHARD_BYTES = 4 << 30  # under the largest object that S3 takes at one go


class Safetensors(WrittenFormat):
    name = title = "safetensors"
    stored_as = StoredAs.FILE
    keeps_metadata = True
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
        return shard_index.has_index(name, siblings, _SUFFIX)

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.safetensors import header

        if self.sniff_prefix(at):
            return header.read_sharded(at.suffixed(shard_index.SUFFIX))
        return header.read(at) if _starts_with_header(at.head()) else header.read_sharded(at)

    def in_shards(self, shard_bytes: int) -> Safetensors:
        return Safetensors(shard_bytes)

    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        from bridge.formats.one_file import OneFileWriter
        from bridge.formats.safetensors import header, metadata_entries
        from bridge.formats.safetensors.shard_writer import ShardWriter

        if self.shard_bytes is not None or order.destination.name.endswith(_INDEX):
            return ShardWriter(checkpoint, order, self.shard_bytes or _DEFAULT_SHARD_BYTES, _is_safetensors)
        header.refuse_unwritable(checkpoint)
        metadata = metadata_entries.for_transformers(checkpoint) | metadata_entries.ours(checkpoint)
        start, tensors = header.laid_out(checkpoint.tensors, metadata)
        return OneFileWriter(start, tensors, order, _is_safetensors)


def _is_safetensors(file: Location) -> bool:
    return _starts_with_header(file.head())


def _starts_with_header(head: bytes) -> bool:
    return head[8:9] == b"{" and head[5:8] == bytes(3)
