"""Reads of many small ranges of local files. Opening a file and checking its version cost more than such a read."""

from __future__ import annotations

from bridge.storage.location import Location

_GAP_BYTES = 4 << 10
_LONGEST_READ = 512 << 10


class SmallReads:
    """One thread's. While ranges follow each other, each read of the file is twice as long as the last."""

    def __init__(self) -> None:
        self._file: Location | None = None
        self._start = 0
        self._held = memoryview(b"")

    def read(self, file: Location, offset: int, size: int) -> memoryview:
        at = offset - self._start
        last = self._file
        is_same_file = last is not None and file.url == last.url and file.versions is last.versions
        if is_same_file and 0 <= at <= len(self._held) - size:
            return self._held[at : at + size]
        length = size
        if is_same_file and 0 <= at <= len(self._held) + _GAP_BYTES:
            length = max(size, min(2 * len(self._held), _LONGEST_READ, (file.size() or 0) - offset))
        held = memoryview(bytearray(length))
        file.read_into(offset, held)
        self._file = file
        self._start = offset
        self._held = held
        return held[:size]
