"""The task that writes entries of a bundle into a data file, and the sources that read them back."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from typing import Any

from bridge.core import dtypes
from bridge.core.byte_codecs import crc32c, masked
from bridge.core.cancellation import Tick
from bridge.core.sources import Source, packed, raw_bytes
from bridge.core.tensor import reading
from bridge.formats.ranges import FileRange, Packed
from bridge.formats.tensorflow.bundle import BundleEntry
from bridge.formats.tensorflow.tile_checksums import Scratch, TileSummer, Tiling
from bridge.formats.writer_protocol import AppendTensors
from bridge.reads import planned_scans
from bridge.storage.location import Location, Sink


@dataclass(frozen=True)
class WriteEntries(AppendTensors):
    """Returns, by key, each entry's CRC-32C, and those of its tiles in Base64."""

    def __call__(self, tick: Tick) -> dict[str, Any]:
        written, scratch = {}, Scratch()
        with self.file.sink(self.offset, min(self.block_bytes, self.nbytes)) as sink:
            for stored in self.tensors:
                with reading(stored.name):
                    crc, tile_crcs = self._write(stored.source, sink, tick, scratch)
                written[stored.key] = (crc, base64.b64encode(tile_crcs).decode())
        return written

    def _write(self, source: Source, sink: Sink, tick: Tick, scratch: Scratch) -> tuple[int, bytes]:
        if source.dtype in dtypes.OPAQUE:
            data, crc = packed(source)
            sink.write(data)
            tick(len(data))
            return crc, b""
        tiling = Tiling.of(source.shape, source.dtype)
        crc, summer = 0, None if tiling is None else TileSummer(tiling, scratch)
        for block in planned_scans.scan(source, source.slabs(self.block_bytes)):
            raw = raw_bytes(block)
            crc = crc32c(raw, crc)
            if summer is not None:
                summer.add(raw)
            sink.write(raw)
            tick(raw.size)
        return crc, b"" if summer is None else summer.finish()


def entry_at(file: Location, offset: int, size: int, like: Source, crc: int, tile_crcs: str) -> Source:
    """What `WriteEntries` wrote from `like`, given the checksums that it returned."""
    if like.dtype in dtypes.OPAQUE:
        return Packed(FileRange(file, offset, (size,), "uint8"), like.shape, like.dtype, file, masked(crc))
    entry = BundleEntry(file, offset, like.shape, like.dtype)
    entry.crc, entry.tiling, entry.tile_crcs = (
        masked(crc),
        Tiling.of(like.shape, like.dtype),
        base64.b64decode(tile_crcs),
    )
    return entry
