"""Sources over plain bytes in a file."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from bridge.core import byte_codecs, dtypes, regions
from bridge.core.cancellation import stop_if_asked
from bridge.core.errors import Malformed, damaged, parsing
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import WORTH_A_REQUEST, ByteRange, Decoded, ReadRange, Source, flat_ranges, objects, read_flat
from bridge.storage.location import Location

_LONGEST_READ = 32 << 20  # Ctrl-C waits for one


class FileRange(Source):
    """A little-endian, C-order array at an offset."""

    def __init__(self, file: Location, offset: int, shape: Shape, dtype: str) -> None:
        self.file, self.offset, self.shape, self.dtype = file, offset, shape, dtype

    @property
    def is_remote(self) -> bool:  # type: ignore[override]
        return self.file.remote

    def check_size(self) -> None:
        self.file.require(self.offset + self.nbytes)

    def stream_shape(self, elements: int) -> Shape:
        """Only a checksum ties its parts together."""
        return super().stream_shape(elements) if self.checksummed else regions.block_shape(self.shape, elements)

    def stored_ranges(self, region: Region) -> Iterable[ByteRange]:
        self.check_size()
        return flat_ranges(self.file, self.offset, self.shape, self.dtype, region)

    def read_into(self, region: Region, out: np.ndarray) -> None:
        read_flat(self.read_at, self.shape, region, out, WORTH_A_REQUEST if self.file.remote else 32 << 10)

    def small_bytes(self, read: ReadRange) -> memoryview:
        return read(self.file, self.offset, self.nbytes)

    def read_at(self, element: int, flat: np.ndarray) -> None:
        start = self.offset + element * flat.itemsize
        raw = flat.view(np.uint8)
        for at in range(0, max(raw.size, 1), _LONGEST_READ):
            stop_if_asked()
            self.file.read_into(start + at, raw[at : at + _LONGEST_READ])


class Packed(Decoded):
    """A string or variant tensor, from a source of the bytes that `byte_codecs.pack` makes."""

    checksummed = True

    def __init__(self, raw: Source, shape: Shape, dtype: str, where: object, crc: int | None = None) -> None:
        if dtype not in dtypes.OPAQUE or prod(shape) > raw.nbytes:
            raise Malformed(f"{raw.nbytes:,} bytes cannot hold {dtypes.describe(dtype, shape)}")
        self.raw, self.shape, self.dtype, self.where, self.crc = raw, shape, dtype, where, crc
        self.is_remote = raw.is_remote

    @property
    def nbytes(self) -> int:
        return self.raw.nbytes

    def check_size(self) -> None:
        self.raw.check_size()

    def stored_ranges(self, region: Region) -> Iterable[ByteRange]:
        return self.raw.stored_ranges(regions.whole(self.raw.shape))

    def decode(self) -> np.ndarray:
        return objects(self.items(), self.shape)

    def items(self) -> list[bytes]:
        raw = self.raw  # read without NumPy where possible: listing a checkpoint needs its graph, which is a string
        data = raw.file.read_range(raw.offset, raw.nbytes) if isinstance(raw, FileRange) else raw.read().tobytes()
        with parsing(self.where):
            items, crc = byte_codecs.unpack(self.dtype, data, prod(self.shape))
        if self.crc is not None and byte_codecs.masked(crc) != self.crc:
            raise damaged(self.where, "the CRC-32C checksum does not match")
        return items
