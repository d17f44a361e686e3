"""The task that writes entries of a bundle into a data file."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from typing import Any

from bridge.core import dtypes
from bridge.core.byte_codecs import crc32c
from bridge.core.cancellation import Tick
from bridge.core.sources import packed, raw_bytes
from bridge.core.tensor import reading
from bridge.formats.tensorflow.tile_checksums import Scratch, TileSummer, Tiling
from bridge.formats.writer_protocol import AppendTensors, Stored
from bridge.reads import planned_scans
from bridge.storage.location import Sink


@dataclass(frozen=True)
class WriteEntries(AppendTensors):
    """A task that writes entries. It returns, by key, each entry's CRC-32C, and those of its tiles in Base64."""

    def __call__(self, tick: Tick) -> dict[str, Any]:
        written: dict[str, Any] = {}
        scratch = Scratch()
        with self.file.sink(written, self.offset, min(self.block_bytes, self.nbytes)) as sink:
            for stored in self.tensors:
                with reading(stored.name):
                    crc, tile_crcs = self._write(stored, sink, tick, scratch)
                written[stored.key] = (crc, base64.b64encode(tile_crcs).decode())
        return written

    def _write(self, stored: Stored, sink: Sink, tick: Tick, scratch: Scratch) -> tuple[int, bytes]:
        source = stored.source
        if source.dtype in dtypes.OPAQUE:
            data, crc = packed(source)
            sink.write(data)
            tick(len(data))
            return crc, b""
        tiling = Tiling.of(source.shape, source.dtype)
        if tiling is None and (small := planned_scans.small_bytes(source, stored.nbytes)):
            sink.write(small)
            tick(len(small))
            return crc32c(small), b""
        crc, summer = 0, None if tiling is None else TileSummer(tiling, scratch)
        for block in planned_scans.scan(source, source.slabs(self.block_bytes)):
            raw = raw_bytes(block)
            crc = crc32c(raw, crc)
            if summer is not None:
                summer.add(raw)
            sink.write(raw)
            tick(raw.size)
        return crc, b"" if summer is None else summer.finish()
