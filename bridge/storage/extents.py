"""Extents: runs of bytes that are a file of their own, or a member of an archive, and the arrays in them."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from bridge.core import deferred_checks, regions
from bridge.core.errors import damaged
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import BLOCK_BYTES, WORTH_A_REQUEST, ByteRange, Source, flat_ranges, read_flat
from bridge.storage.location import Location

_PAGE_BYTES = 16 << 10


@dataclass(eq=False)
class Extent:
    """A run of a file's bytes. What `read_into` gives can be trusted once `check` has passed."""

    file: Location
    start: int
    size: int
    checksummed = False
    is_seekable = True  # so that its parts can be read in any order at no cost

    @property
    def stored_size(self) -> int:
        return self.size

    def read_into(self, offset: int, buffer: Any) -> None:
        self.file.read_into(self.start + offset, buffer)

    def prefetch(self, spans: Iterable[range]) -> None:
        """Tells of parts that `Paged` will read."""
        if self.is_seekable:
            a_page_before = self.start - _PAGE_BYTES
            self.file.prefetch(
                range(a_page_before + span.start, self.start + span.stop + _PAGE_BYTES) for span in spans
            )

    def check(self) -> None:
        """Raises if it fails its checksum. That takes reading whatever has not been read."""

    def check_in_time(self) -> None:
        """As `check`, but an operation that will read more of it may put that off to its end."""
        if self.checksummed:
            deferred_checks.now_or_at_the_end(self.check)

    def read(self, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        if size:
            self.read_into(offset, buffer)
        return bytes(buffer)

    def blocks(self, start: int, stop: int) -> Iterator[bytes]:
        """The bytes from `start` to `stop`, to be copied elsewhere. They are checked."""
        for offset in range(start, stop, BLOCK_BYTES):
            yield self.read(offset, min(BLOCK_BYTES, stop - offset))
        self.check_in_time()


def whole(file: Location) -> Extent:
    """All of a file."""
    size = file.size()
    if size is None:
        raise file.missing()
    file.refuse_pointer(file.head())
    return Extent(file, 0, size)


class ExtentRange(Source):
    """A little-endian, C-order array at an offset of an extent. With `is_alone`, the extent holds no other."""

    def __init__(self, extent: Extent, offset: int, shape: Shape, dtype: str, is_alone: bool = False) -> None:
        self.extent, self.offset, self.shape, self.dtype = extent, offset, shape, dtype
        self.is_alone = is_alone
        self.is_remote = extent.file.remote
        self.checksummed = extent.checksummed

    def stream_shape(self, elements: int) -> Shape:
        if self.is_alone or not self.extent.is_seekable:
            return self.shape
        return regions.block_shape(self.shape, elements)

    def check_size(self) -> None:
        if self.offset + self.nbytes > self.extent.size:
            raise damaged(self.extent.file, "a tensor runs past the end of the file")

    def check_shared_checksum(self) -> None:
        if not self.is_alone:
            self.extent.check()

    def stored_ranges(self, region: Region) -> Iterable[ByteRange]:
        self.check_size()
        extent = self.extent
        if extent.is_seekable:
            return flat_ranges(extent.file, extent.start + self.offset, self.shape, self.dtype, region)
        return [(extent.file, extent.start, extent.start + extent.stored_size)] if self.is_alone else []

    def read_into(self, region: Region, out: np.ndarray) -> None:
        self._read_unchecked(region, out)
        self._check()

    def scan(self, blocks: Sequence[Region]) -> Iterator[np.ndarray]:
        for number, values in enumerate(self.scan_with(self._read_unchecked, blocks), 1):
            if number == len(blocks):
                self._check()
            yield values

    def _check(self) -> None:
        if self.is_alone:
            self.extent.check()  # now, so that the error names the tensor
        else:
            self.extent.check_in_time()

    def _read_unchecked(self, region: Region, out: np.ndarray) -> None:
        self.check_size()
        read_flat(self._read_at, self.shape, region, out, WORTH_A_REQUEST if self.is_remote else 32 << 10)

    def _read_at(self, element: int, flat: np.ndarray) -> None:
        self.extent.read_into(self.offset + element * flat.itemsize, flat.view(np.uint8))


class Paged(io.RawIOBase):
    """A seekable view for HDF5, which makes many small reads and comes back to the same places."""

    def __init__(self, extent: Extent) -> None:
        self.extent, self.at = extent, 0
        self._page = lru_cache(512)(lambda start: extent.read(start, min(_PAGE_BYTES, extent.size - start)))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self.at, io.SEEK_END: self.extent.size}[whence]
        return self.at

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        count = len(view)
        if not 0 <= self.at <= self.extent.size:
            raise damaged(self.extent.file, "an address in it is past its end")
        count = min(count, self.extent.size - self.at)
        if count > _PAGE_BYTES:
            self.extent.read_into(self.at, view[:count])
        elif count:
            skipped = self.at % _PAGE_BYTES
            pages = b"".join(map(self._page, range(self.at - skipped, self.at + count, _PAGE_BYTES)))
            view[:count] = pages[skipped : skipped + count]
        self.at += count
        return count
