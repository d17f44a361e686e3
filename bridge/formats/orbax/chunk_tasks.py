"""The shape of a store array's chunks, and the tasks that write them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

from bridge.core import dtypes, regions
from bridge.core.byte_codecs import crc32c
from bridge.core.cancellation import Tick
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import InMemory, Source, packed, raw_bytes
from bridge.core.tensor import reading
from bridge.formats.writer_protocol import TensorTask
from bridge.reads import planned_scans
from bridge.storage.commits import DATA_FOLDER
from bridge.storage.location import Location

CHUNK_BYTES = 1 << 20
BAND_BYTES = 8 << 20
_SMALLEST_CUT_BYTES = 128 << 10  # a request for less costs more than fetching what is not needed
_LONG_AXIS = 256


@lru_cache(1024)
def chunk_shape(shape: Shape, shard: Shape, itemsize: int) -> Shape:
    """Near-square tiles, so that a shard of any later layout reads little that it does not need.

    A band of them across the array is kept small, since a flat file is read and written a band at a time. Along a
    sharded axis the chunk divides the shard, so that each chunk has one writer.
    """
    chunk = [max(size, 1) for size in shard]

    def shrink(axis: int) -> bool:
        size = chunk[axis]
        if shard[axis] == shape[axis]:
            chunk[axis] = -(-size // 2)
        else:
            chunk[axis] //= next((n for n in range(2, min(size, 1024) + 1) if size % n == 0), 1)
        return chunk[axis] < size

    if prod(chunk) * itemsize > CHUNK_BYTES:
        for axis in range(len(shape)):
            while chunk[axis] * prod(shape[axis + 1 :]) * itemsize > BAND_BYTES and shrink(axis):
                pass
    free = list(range(len(shape)))
    while free:
        # An axis that hosts might split four ways is cut so before another is cut finer, in a small array too.
        coarse = [axis for axis in free if shape[axis] >= _LONG_AXIS and chunk[axis] > -(-shape[axis] // 4)]
        nbytes = prod(chunk) * itemsize
        if nbytes <= CHUNK_BYTES and (not coarse or len(shape) < 2 or nbytes < 2 * _SMALLEST_CUT_BYTES):
            break
        axis = max(coarse or free, key=chunk.__getitem__)
        if not shrink(axis):
            free.remove(axis)
    return tuple(chunk)


@dataclass(slots=True)
class Piece:
    """Some boxes of one array, on chunk boundaries: all of it, or the shards that one process owns."""

    name: str
    array: str
    source: Source
    chunk: Shape
    boxes: Sequence[Region]
    nbytes: int

    def blocks(self, block_bytes: int) -> list[Region]:
        """Chunks can be written in any order, so they are taken as the source gives them."""
        if self.source.shape == self.chunk:
            return list(self.boxes)
        self.source.check_size()
        elements, order = block_bytes // dtypes.ITEMSIZE[self.source.dtype], self.source.stored_order
        return [block for box in self.boxes for block in regions.blocks_in_order(box, elements, self.chunk, order)]

    def chunks(self, block_bytes: int) -> Iterator[tuple[tuple[int, ...], memoryview]]:
        """The position of each, and its bytes."""
        source, chunk = self.source, self.chunk
        if source.dtype in dtypes.OPAQUE:
            raw = InMemory(np.frombuffer(packed(source)[0], np.uint8))
            yield from replace(self, source=raw).chunks(block_bytes)
            return
        if source.shape == chunk and self.boxes:
            data = planned_scans.small_bytes(source, self.nbytes)
            yield (0,) * len(chunk), data or raw_bytes(next(planned_scans.scan(source, self.boxes))).data
            return
        tile, blocks = np.empty(chunk, dtypes.carrier(source.dtype)), self.blocks(block_bytes)
        for block, values in zip(blocks, planned_scans.scan(source, blocks), strict=True):
            for position in regions.cells(block, chunk):
                cell = regions.cell_region(position, chunk)
                common = regions.intersect(cell, block) or ()
                part = values[regions.index(common, block)]
                if common != cell:
                    tile[...] = 0  # zarr pads a chunk that overhangs the array
                elif part.flags.c_contiguous:
                    yield position, raw_bytes(part).data
                    continue
                tile[regions.index(common, cell)] = part
                yield position, raw_bytes(tile).data


@dataclass(frozen=True)
class WriteChunks(TensorTask):
    """A task that writes chunks, each followed by its CRC-32C, into a data file. It returns where each chunk went.

    Each execution has a file of its own in `root`, named by the draft's `token`, a random part, and `label`.
    """

    root: Location
    token: str
    label: str
    pieces: Sequence[Piece]
    block_bytes: int

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)

    @property
    def items(self) -> Sequence[Piece]:
        return self.pieces

    @property
    def folder(self) -> Location:
        return self.root

    def __call__(self, tick: Tick) -> dict[str, tuple[str, int, int]]:
        placed: dict[str, tuple[str, int, int]] = {}
        file = f"{self.token}{os.urandom(4).hex()}-{self.label}-0"
        path = f"{DATA_FOLDER}/{file}"
        offset = 0
        with (self.root / file).sink(0, min(self.block_bytes, self.nbytes)) as sink:
            for piece in self.pieces:
                with reading(piece.name):
                    for position, raw in piece.chunks(self.block_bytes):
                        sink.write(raw)
                        sink.write(crc32c(raw).to_bytes(4, "little"))
                        key = "/".join([piece.array, "c", *map(str, position)])
                        placed[key] = (path, offset, len(raw) + 4)
                        offset += len(raw) + 4
                        tick(len(raw))
        return placed
