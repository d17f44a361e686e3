"""The members of a zip archive, stored or deflated, as extents that are checked against their CRC-32."""

from __future__ import annotations

import threading
import zlib
from bisect import bisect_right
from typing import Any, NamedTuple

from fastcrc import crc32

from bridge.core.cancellation import stop_if_asked
from bridge.core.errors import damaged
from bridge.core.sources import SCRATCH_BYTES
from bridge.storage import read_ahead
from bridge.storage.crc32_pieces import Crc32Pieces
from bridge.storage.extents import Extent
from bridge.storage.location import Location

_INFLATED_AT_A_TIME = 256 << 10
_REQUESTED_AT_A_TIME = 1 << 20
_MOST_BOOKMARKS = 256  # each holds some 100 KiB


class ZipEntry(NamedTuple):
    """What an archive says of one member."""

    name: str
    start: int
    stored_size: int
    size: int
    crc: int


class Member(Extent):
    """One member. `found_crc` is that of its bytes, once all have been seen."""

    checksummed = True

    def __init__(self, file: Location, entry: ZipEntry, found_crc: int | None = None) -> None:
        super().__init__(file, entry.start, entry.size)
        self.entry = entry
        self.found_crc = found_crc
        self._checking = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.file, self.entry, self.found_crc)

    @property
    def stored_size(self) -> int:
        return self.entry.stored_size

    def check(self) -> None:
        with self._checking:
            if self.found_crc is None:
                self.found_crc = self._read_the_rest()
        if self.found_crc != self.entry.crc:
            raise damaged(self.file, f"the CRC-32 of its member {self.entry.name!r} does not match")

    def remember(self, offset: int, data: Any) -> None:
        """Takes note of bytes that were read in another way, so that `check` need not fetch them."""

    def _read_the_rest(self) -> int:
        """Returns the CRC of the whole."""
        raise NotImplementedError


class StoredMember(Member):
    """A member that is not compressed. Each byte is checked from whichever read fetched it."""

    def __init__(self, file: Location, entry: ZipEntry, found_crc: int | None = None) -> None:
        super().__init__(file, entry, found_crc)
        self._pieces = Crc32Pieces()

    def read_into(self, offset: int, buffer: Any) -> None:
        super().read_into(offset, buffer)
        self.remember(offset, buffer)

    def remember(self, offset: int, data: Any) -> None:
        if self.found_crc is None:
            self._pieces.add(offset, data)

    def _read_the_rest(self) -> int:
        return self._pieces.total(self.size, self._crcs_of)

    def _crcs_of(self, gaps: list[range]) -> dict[range, int]:
        crcs = {}
        with read_ahead.expecting((self.file, self.start + gap.start, self.start + gap.stop) for gap in gaps):
            for gap in gaps:
                crc = 0
                for offset in gap[::SCRATCH_BYTES]:
                    stop_if_asked()
                    data = self.file.read_range(self.start + offset, min(SCRATCH_BYTES, gap.stop - offset))
                    crc = crc32.iso_hdlc(data, crc)
                crcs[gap] = crc
        return crcs


class _Bookmark(NamedTuple):
    """A place from which inflating can go on."""

    made: int = 0
    taken: int = 0
    crc: int = 0
    inflater: Any = None


class DeflatedMember(Member):
    """A member that can only be inflated from its start. A read goes on from where the last one ended, if it can."""

    is_seekable = False

    def __init__(self, file: Location, entry: ZipEntry, found_crc: int | None = None) -> None:
        super().__init__(file, entry, found_crc)
        self._latest = _Bookmark()
        self._bookmarks = [self._latest]
        self._is_read_out_of_order = False  # only then are bookmarks worth their memory

    def read_into(self, offset: int, buffer: Any) -> None:
        view = memoryview(buffer)
        at = self._bookmark_before(offset)
        while at.made < offset:
            at = self._inflate(at, offset - at.made)[0]
        while view:
            at, data = self._inflate(at, len(view))
            view[: len(data)] = data
            view = view[len(data) :]
        self._latest = at if at.made < self.size else at._replace(inflater=None)
        if at.made == self.size:
            self.found_crc = at.crc

    def _read_the_rest(self) -> int:
        at = self._bookmark_before(self.size)
        while at.made < self.size:
            at = self._inflate(at, self.size - at.made)[0]
        return at.crc

    def _bookmark_before(self, offset: int) -> _Bookmark:
        """The nearest one, with an inflater of the caller's own."""
        latest, bookmarks = self._latest, self._bookmarks
        nearest = bookmarks[bisect_right(bookmarks, offset, key=lambda bookmark: bookmark.made) - 1]
        if offset < latest.made:
            self._is_read_out_of_order = True
        elif latest.made > nearest.made:
            nearest = latest
        inflater = nearest.inflater.copy() if nearest.inflater else zlib.decompressobj(-zlib.MAX_WBITS)
        return nearest._replace(inflater=inflater)

    def _inflate(self, at: _Bookmark, most: int) -> tuple[_Bookmark, bytes]:
        """Some more bytes, and the place after them."""
        stop_if_asked()
        given, taken = at.inflater.unconsumed_tail, at.taken
        if not given:
            step = _REQUESTED_AT_A_TIME if self.file.remote else _INFLATED_AT_A_TIME
            given = self.file.read_range(self.start + taken, min(step, self.entry.stored_size - taken))
            taken += len(given)
        data = inflate(self.file, at.inflater, given, min(most, _INFLATED_AT_A_TIME))
        if not data and (at.inflater.eof or not given):
            raise damaged(self.file, f"the member {self.entry.name!r} is truncated")
        after = _Bookmark(at.made + len(data), taken, crc32.iso_hdlc(data, at.crc), at.inflater)
        bookmarks = self._bookmarks
        if self._is_read_out_of_order and after.made >= bookmarks[-1].made + max(1 << 20, self.size // _MOST_BOOKMARKS):
            # A new list, since other threads may be searching the old one.
            self._bookmarks = [*bookmarks, after._replace(inflater=at.inflater.copy())]
        return after, data


def inflate(file: Location, inflater: Any, data: bytes, most: int) -> bytes:
    try:
        return bytes(inflater.decompress(data, most))
    except zlib.error as error:
        raise damaged(file, f"a member does not decompress ({error})") from error
