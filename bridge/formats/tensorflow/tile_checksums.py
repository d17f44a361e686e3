"""Checksums of the tiles of an entry, by which a part of it is checked without reading the rest.

TF's own checksum covers a whole entry. Ours are in a field of the entry's record that TF skips, so the data files are
what TF would write. They see a tensor as a matrix, cut into bands of rows and strips of columns.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

from bridge.core import dtypes, regions
from bridge.core.byte_codecs import crc32c_of_each
from bridge.core.errors import damaged
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.formats.ranges import FileRange
from bridge.storage import system
from bridge.storage.local import attempting
from bridge.storage.versions import changed

_SMALLEST_TILE = 4 << 10  # so checksums take a thousandth of the data at most
_SMALLEST_ENTRY = 4 * _SMALLEST_TILE
_LARGEST_BAND = 1 << 20
_CACHED_BYTES = 512 << 10
_NARROWEST_STRIP = 128
_NARROWEST_ROW = 8 * _NARROWEST_STRIP
_BANDS, _STRIPS = 64, 32  # where the tensor is large enough
_WORTH_SKIPPING = 512  # bytes between the wanted parts of two rows
_MOST_HEADS, _LARGEST_HEAD = 128, 512


@dataclass(frozen=True)
class Tiling:
    """The axes before `axis` count the matrix's rows. A tile has `height` rows, and `width` bytes of each."""

    axis: int
    height: int
    width: int
    rows: int
    row_bytes: int

    @classmethod
    @lru_cache(1024)
    def of(cls, shape: Shape, dtype: str) -> Tiling | None:
        """Sizes are powers of two, as the edges of shards mostly are. None for an entry that is best read whole."""
        nbytes = prod(shape) * dtypes.ITEMSIZE[dtype]
        if nbytes < _SMALLEST_ENTRY or dtype in dtypes.OPAQUE:
            return None
        row_sizes = {axis: nbytes // prod(shape[:axis]) for axis in range(1, len(shape) + 1)}
        fitting = [axis for axis, size in row_sizes.items() if size <= _LARGEST_BAND]
        axis = max((axis for axis in fitting if row_sizes[axis] >= _NARROWEST_ROW), default=fitting[0])
        if _ends_in_heads(shape) and axis == len(shape) - 1 and axis - 1 in fitting:
            axis -= 1
        row_bytes = row_sizes[axis]
        width = max(_NARROWEST_STRIP, _power_within(row_bytes // _STRIPS)) if row_bytes >= _NARROWEST_ROW else row_bytes
        height = _power_within(max(_SMALLEST_TILE // width, min(shape[axis - 1] // _BANDS, _LARGEST_BAND // row_bytes)))
        return cls(axis, height, width, nbytes // row_bytes, row_bytes)

    @classmethod
    def recorded(cls, tiles: Any, shape: Shape, dtype: str) -> Tiling | None:
        """None unless the record fits the entry. TF's checksum then serves alone."""
        if not 0 < tiles.axis <= len(shape):
            return None
        row_bytes = prod(shape[tiles.axis :]) * dtypes.ITEMSIZE[dtype]
        if tiles.height < 1 or not 0 < tiles.width <= row_bytes or tiles.height * row_bytes > _LARGEST_BAND:
            return None
        tiling = cls(tiles.axis, tiles.height, tiles.width, prod(shape[: tiles.axis]), row_bytes)
        return tiling if len(tiles.crcs) == 4 * tiling.bands * tiling.strips else None

    @property
    def bands(self) -> int:
        return -(-self.rows // self.height)

    @property
    def strips(self) -> int:
        return -(-self.row_bytes // self.width)

    def touches(self, band: int, shape: Shape, region: Region) -> bool:
        top = band * self.height
        boxes = regions.span_regions(shape[: self.axis], top, min(top + self.height, self.rows))
        return any(regions.intersect(box, region[: self.axis]) is not None for box in boxes)

    def spans_of_bands(self, shape: Shape, region: Region) -> Iterator[tuple[int, int]]:
        """The start and stop, in the entry's bytes, of the bands that hold a region."""
        first, last = regions.flat_span(shape[: self.axis], region[: self.axis])
        bands = range(first // self.height, -(-last // self.height))
        if last - first == regions.volume(region[: self.axis]):
            runs = [bands]
        else:
            runs = [range(band, band + 1) for band in bands if self.touches(band, shape, region)]
        for run in runs:
            yield run.start * self.height * self.row_bytes, min(run.stop * self.height, self.rows) * self.row_bytes

    def crcs_of(self, matrix: np.ndarray, scratch: Scratch) -> np.ndarray:
        """By band and strip, for bytes that start at the corner of a tile."""
        rows, columns = matrix.shape
        crcs = np.empty((-(-rows // self.height), -(-columns // self.width)), "<u4")
        at_a_time = self.height * max(1, _CACHED_BYTES // (self.height * columns))
        for top, bottom, height in _even_runs(rows, self.height, at_a_time):
            for left, right, width in _even_runs(columns, self.width, columns):
                tiles = matrix[top:bottom, left:right].view(f"V{width}").reshape(-1, height, (right - left) // width)
                tiles = tiles.transpose(0, 2, 1)
                place = crcs[top // self.height :, left // self.width :]
                place[: tiles.shape[0], : tiles.shape[1]] = scratch.crcs_of(tiles)
        return crcs


def _ends_in_heads(shape: Shape) -> bool:
    """As an attention kernel of (model, heads, size) does. It is sharded by heads, and not inside them."""
    return len(shape) > 2 and shape[-2] < shape[-3] and shape[-2] <= _MOST_HEADS and shape[-1] <= _LARGEST_HEAD


class Scratch:
    """Room for a band, cut into tiles. Fresh memory and cuts for each band would take longer than all the rest."""

    def __init__(self) -> None:
        self._room = np.empty(_LARGEST_BAND, np.uint8)
        self._cuts: dict[tuple[int, int], list[memoryview]] = {}

    def crcs_of(self, tiles: np.ndarray) -> np.ndarray:
        """Its axes are bands, strips and rows, and each element is one row of a tile."""
        if tiles.flags.c_contiguous:
            return crc32c_of_each(tiles.view(np.uint8).reshape(-1, tiles[0, 0].nbytes)).reshape(tiles.shape[:2])
        nbytes, size = tiles.nbytes, tiles.shape[2] * tiles.itemsize
        np.copyto(self._room[:nbytes].view(tiles.dtype).reshape(tiles.shape), tiles)
        if (nbytes, size) not in self._cuts:
            self._cuts[nbytes, size] = [tile.data for tile in self._room[:nbytes].reshape(-1, size)]
        return crc32c_of_each(self._cuts[nbytes, size]).reshape(tiles.shape[:2])


def _even_runs(length: int, size: int, most: int) -> list[tuple[int, int, int]]:
    """Starts and stops of runs of tiles along an axis, each with the size of its tiles. The last tile may be short."""
    even = length - length % size
    runs = [(start, min(start + most, even), size) for start in range(0, even, most)]
    return runs if even == length else [*runs, (even, length, length - even)]


def _power_within(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


class TileSummer:
    """Takes an entry's bytes in order, cut anywhere."""

    def __init__(self, tiling: Tiling, scratch: Scratch) -> None:
        self.tiling, self.scratch = tiling, scratch
        self.crcs, self.unfinished = bytearray(), bytearray()

    def add(self, raw: np.ndarray) -> None:
        band_bytes = self.tiling.height * self.tiling.row_bytes
        if self.unfinished:
            missing = band_bytes - len(self.unfinished)
            self.unfinished += raw[:missing].data
            raw = raw[missing:]
            if len(self.unfinished) < band_bytes:
                return
            self._sum(self.unfinished)
        end = raw.size - raw.size % band_bytes
        self._sum(raw[:end])
        self.unfinished = bytearray(raw[end:].data)

    def finish(self) -> bytes:
        self._sum(self.unfinished)
        return bytes(self.crcs)

    def _sum(self, bands: Any) -> None:
        if len(bands):
            matrix = np.frombuffer(bands, np.uint8).reshape(-1, self.tiling.row_bytes)
            self.crcs += self.tiling.crcs_of(matrix, self.scratch).tobytes()


class TileReader:
    """Reads blocks of an entry from the tiles that they touch. It keeps the last bands, which the next may need."""

    def __init__(self, entry: FileRange, tiling: Tiling, crcs: bytes, blocks: Sequence[Region]) -> None:
        self.entry, self.tiling = entry, tiling
        self.crcs = np.frombuffer(crcs, "<u4").reshape(tiling.bands, tiling.strips)
        self.outer = entry.shape[: tiling.axis]
        self.inner = entry.shape[tiling.axis :]
        self.itemsize = dtypes.ITEMSIZE[entry.dtype]
        first, last = regions.flat_span(self.inner, regions.hull(blocks)[tiling.axis :])
        self.strips = slice(first * self.itemsize // tiling.width, -(-last * self.itemsize // tiling.width))
        self.left = self.strips.start * tiling.width
        self.right = min(self.strips.stop * tiling.width, tiling.row_bytes)
        # In a bucket, a request for each row would cost far more than the bytes that it saves.
        self.is_skipping = not entry.file.remote and tiling.row_bytes - (self.right - self.left) >= _WORTH_SKIPPING
        self.first_byte, self.pitch = (self.left, self.right - self.left) if self.is_skipping else (0, tiling.row_bytes)
        self.held_bands = range(0)
        self.held = np.empty((0, 0), np.uint8)
        self.room = np.empty(0, np.uint8)
        self.scratch = Scratch()

    def read_into(self, region: Region, out: np.ndarray) -> None:
        axis = self.tiling.axis
        height = self.tiling.height
        for bands in self._runs(region[:axis]):
            if bands.start not in self.held_bands:
                self.held_bands = range(0)  # their room is about to be used again
                self.held = self._checked(bands)
                self.held_bands = bands
            top = self.held_bands.start * height
            for box in regions.span_regions(self.outer, top, top + len(self.held)):
                if (rows := regions.intersect(box, region[:axis])) is not None:
                    part = (*rows, *region[axis:])
                    out[regions.index(part, region)] = self._view(part, top, out.dtype)

    def _runs(self, rows: Region) -> Iterator[range]:
        """The bands that hold these rows, as many together as are worth one read."""
        height = self.tiling.height
        most = _LARGEST_BAND // (height * self.tiling.row_bytes)
        first, last = regions.flat_span(self.outer, rows)
        band = first // height
        end = -(-last // height)
        has_gaps = last - first > regions.volume(rows)
        while band < end:
            stop = self.held_bands.stop if band in self.held_bands else min(end, band + most)
            if has_gaps and band not in self.held_bands:
                untouched = (other for other in range(band, stop) if not self.tiling.touches(other, self.outer, rows))
                stop = next(untouched, stop)
            if stop > band:
                yield range(band, stop)
            band = max(stop, band + 1)

    def _view(self, part: Region, top: int, dtype: np.dtype[Any]) -> np.ndarray:
        axis, pitch = self.tiling.axis, self.pitch
        row = regions.flat_span(self.outer, part[:axis])[0]
        column = regions.flat_span(self.inner, part[axis:])[0]
        strides = [prod(self.outer[n + 1 :]) * pitch for n in range(len(self.outer))]
        strides += [prod(self.inner[n + 1 :]) * self.itemsize for n in range(len(self.inner))]
        start = (row - top) * pitch + column * self.itemsize - self.first_byte
        return np.ndarray(regions.extent(part), dtype, self.held, start, strides)

    def _checked(self, bands: range) -> np.ndarray:
        tiling, file = self.tiling, self.entry.file
        top = bands.start * tiling.height
        bottom = min(bands.stop * tiling.height, tiling.rows)
        offset = self.entry.offset + top * tiling.row_bytes
        size = (bottom - top) * self.pitch
        if self.room.size < size:
            self.room = np.empty(size, np.uint8)
        matrix = self.room[:size].reshape(-1, self.pitch)
        if self.is_skipping:
            self._read_row_by_row(offset + self.left, matrix)
        else:
            file.read_into(offset, self.room[:size])
        crcs = tiling.crcs_of(matrix[:, self.left - self.first_byte : self.right - self.first_byte], self.scratch)
        if not np.array_equal(crcs, self.crcs[bands.start : bands.stop, self.strips]):
            file.refuse_pointer(file.head())
            raise damaged(file, "the CRC-32C checksum does not match")
        return matrix

    def _read_row_by_row(self, offset: int, matrix: np.ndarray) -> None:
        """Opens the file once, which would otherwise take longer than a short row does."""
        file, pitch = self.entry.file, self.tiling.row_bytes
        end = offset + (len(matrix) - 1) * pitch + matrix.shape[1]
        file.require(end)
        with attempting("read", file):
            descriptor = system.open_for_reading(file.url)
            try:
                got = sum([system.fill(descriptor, row.data, offset + n * pitch) for n, row in enumerate(matrix)])
            finally:
                os.close(descriptor)
        file.require(end)  # which also checks that it is the same version
        if got < matrix.size:
            raise changed(file)
