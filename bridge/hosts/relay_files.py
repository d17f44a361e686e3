"""The temporary files in which shards travel between processes: plain bytes, with a checksum for each block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bridge.core import dtypes, regions
from bridge.core.byte_codecs import crc32c, masked
from bridge.core.cancellation import Tick
from bridge.core.errors import damaged
from bridge.core.lazy import np
from bridge.core.regions import Region
from bridge.core.sources import Source, packed, raw_bytes
from bridge.core.tensor import reading
from bridge.formats.ranges import FileRange, Packed
from bridge.formats.writer_protocol import FileTask, Stored, Written
from bridge.reads import planned_scans
from bridge.storage.location import Location, Sink

_BLOCK_BYTES = 1 << 20


class Receipt(NamedTuple):
    """Where one shard was written, and the checksums of its blocks. It is plain data."""

    file: str
    offset: int
    nbytes: int
    crcs: list[int]


class ShardToRelay(Stored):
    """A shard that is read in the blocks that its checksums cover."""

    def blocks(self, block_bytes: int) -> list[Region]:
        return self.source.blocks(_BLOCK_BYTES)


@dataclass(frozen=True)
class WriteShards(FileTask):
    """Writes shards back to back in one file, and returns a `Receipt` under the key of each."""

    file: Location
    shards: Sequence[ShardToRelay]
    block_bytes: int = _BLOCK_BYTES

    @property
    def items(self) -> Sequence[ShardToRelay]:
        return self.shards

    def __call__(self, tick: Tick) -> Written:
        receipts = {}
        offset = 0
        with self.file.sink(0, min(self.block_bytes, self.nbytes)) as sink:
            for shard in self.shards:
                with reading(shard.name):
                    crcs = self._write(shard, sink, tick)
                receipts[shard.key] = Receipt(self.file.name, offset, shard.nbytes, crcs)
                offset += shard.nbytes
        return receipts

    def _write(self, shard: ShardToRelay, sink: Sink, tick: Tick) -> list[int]:
        if shard.source.dtype in dtypes.OPAQUE:
            data, crc = packed(shard.source)
            sink.write(data)
            tick(len(data))
            return [crc]
        crcs = []
        for block in planned_scans.scan(shard.source, shard.blocks(self.block_bytes)):
            raw = raw_bytes(block)
            crcs.append(crc32c(raw))
            sink.write(raw)
            tick(raw.size)
        return crcs


class RelayedShard(Source):
    """A shard of numbers in such a file. Each block that a read touches is read whole, and checked."""

    checksummed = True

    def __init__(self, stored: FileRange, crcs: Sequence[int]) -> None:
        self.stored = stored
        self.shape = stored.shape
        self.dtype = stored.dtype
        self.is_remote = stored.is_remote
        self.crcs = dict(zip(self.blocks(_BLOCK_BYTES), crcs, strict=True))
        self.grain = regions.block_shape(self.shape, _BLOCK_BYTES // dtypes.ITEMSIZE[self.dtype])

    def read_into(self, region: Region, out: np.ndarray) -> None:
        for block, crc in self.crcs.items():
            common = regions.intersect(block, region)
            if common is None:
                continue
            values = self.stored.read(block)
            if crc32c(raw_bytes(values)) != crc:
                raise damaged(self.stored.file, "the CRC-32C checksum does not match")
            out[regions.index(common, region)] = values[regions.index(common, block)]


def source_of(receipt: Receipt, folder: Location, like: Source) -> Source:
    """What `WriteShards` wrote from a source of that shape and dtype."""
    file = folder / receipt.file
    if like.dtype in dtypes.OPAQUE:
        raw = FileRange(file, receipt.offset, (receipt.nbytes,), "uint8")
        return Packed(raw, like.shape, like.dtype, file, masked(receipt.crcs[0]))
    return RelayedShard(FileRange(file, receipt.offset, like.shape, like.dtype), receipt.crcs)
