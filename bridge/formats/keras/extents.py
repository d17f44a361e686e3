"""The bytes of one HDF5 file, wherever they lie: in a file of their own, or stored or deflated in an archive."""

from __future__ import annotations

import io
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from bridge.core import regions
from bridge.core.errors import damaged
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import BLOCK_BYTES, Source, read_flat
from bridge.formats.keras.member_checksum import MemberChecksum
from bridge.storage.location import Location

_PAGE_BYTES = 16 << 10
_INFLATED_AT_A_TIME = 256 << 10
_MOST_BOOKMARKS = 256  # each holds some 100 KiB


@dataclass(eq=False)
class Extent:
    file: Location
    start: int
    size: int
    checksum: MemberChecksum | None = None

    def read_into(self, offset: int, buffer: Any) -> None:
        self.file.read_into(self.start + offset, buffer)

    def read(self, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        if size:
            self.read_into(offset, buffer)
        return bytes(buffer)

    def blocks(self, start: int, stop: int) -> Iterator[bytes]:
        for offset in range(start, stop, BLOCK_BYTES):
            yield self.read(offset, min(BLOCK_BYTES, stop - offset))


def whole(file: Location) -> Extent:
    size = file.size()
    if size is None:
        raise file.missing()
    file.refuse_pointer(file.head())
    return Extent(file, 0, size)


class _Bookmark(NamedTuple):
    made: int
    taken: int
    inflater: Any


class Deflated(Extent):
    """A stream can only be inflated from its start, so copies of the inflater are kept along the way."""

    def __init__(self, file: Location, start: int, size: int, checksum: MemberChecksum, stored_size: int) -> None:
        super().__init__(file, start, size, checksum)
        self.stored_size = stored_size
        self._bookmarks = [_Bookmark(0, 0, zlib.decompressobj(-zlib.MAX_WBITS))]
        self._latest = self._bookmarks[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Deflated, (self.file, self.start, self.size, self.checksum, self.stored_size)

    def read_into(self, offset: int, buffer: Any) -> None:
        view, bookmarks, latest = memoryview(buffer), self._bookmarks, self._latest
        nearest = bookmarks[bisect_right(bookmarks, offset, key=lambda bookmark: bookmark.made) - 1]
        made, taken, inflater = latest if nearest.made <= latest.made <= offset else nearest
        inflater, spacing = inflater.copy(), max(1 << 20, self.size // _MOST_BOOKMARKS)
        while made < offset + len(view):
            given = inflater.unconsumed_tail
            if not given:
                given = self.file.read_range(self.start + taken, min(_INFLATED_AT_A_TIME, self.stored_size - taken))
                taken += len(given)
            wanted = offset - made if made < offset else offset + len(view) - made
            try:
                data = inflater.decompress(given, min(wanted, _INFLATED_AT_A_TIME))
            except zlib.error as error:
                raise damaged(self.file, f"a member does not inflate ({error})") from error
            if not data and (inflater.eof or not given):
                raise damaged(self.file, "a member is shorter than the archive says")
            if made >= offset:
                view[made - offset : made - offset + len(data)] = data
            made += len(data)
            if made >= bookmarks[-1].made + spacing:
                # A new list, since other threads may be searching the old one.
                self._bookmarks = bookmarks = [*bookmarks, _Bookmark(made, taken, inflater.copy())]
        self._latest = _Bookmark(made, taken, inflater)


class ExtentRange(Source):
    """A little-endian, C-order array at an offset of an extent."""

    def __init__(self, extent: Extent, offset: int, shape: Shape, dtype: str) -> None:
        self.extent, self.offset, self.shape, self.dtype = extent, offset, shape, dtype
        self.is_remote = extent.file.remote

    def stream_shape(self, elements: int) -> Shape:
        return self.shape if isinstance(self.extent, Deflated) else regions.block_shape(self.shape, elements)

    def check_size(self) -> None:
        if self.offset + self.nbytes > self.extent.size:
            raise damaged(self.extent.file, "a tensor runs past the end of the file")

    def read_into(self, region: Region, out: np.ndarray) -> None:
        self.check_size()
        read_flat(self._read_at, self.shape, region, out, 8 << 20 if self.extent.file.remote else 32 << 10)

    def _read_at(self, element: int, flat: np.ndarray) -> None:
        extent, offset, raw = self.extent, self.offset + element * flat.itemsize, flat.view(np.uint8)
        extent.read_into(offset, raw)
        if extent.checksum is not None and not extent.checksum.agrees(offset, raw, extent.blocks):
            raise damaged(extent.file, "the CRC-32 of its weights does not match, so this tensor or another is wrong")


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
