"""Writing a local file from an offset onwards."""

from __future__ import annotations

import errno
import os
from contextlib import ExitStack
from typing import Any

from bridge.core.lazy import np
from bridge.storage import system

_PAGE = 64 << 10  # the largest in use, so that no page is written both directly and through the cache
_WORTH_GOING_DIRECT = 1 << 20


class PlainSink:
    """A local file that is written through the page cache."""

    def __init__(self, path: str, offset: int, cleanup: ExitStack) -> None:
        self.descriptor = system.open_for_writing(path)
        self.offset = offset
        cleanup.callback(os.close, self.descriptor)

    def write(self, data: Any) -> None:
        view = memoryview(data)
        system.write_at(self.descriptor, view, self.offset)
        self.offset += len(view)

    def finish(self) -> None:
        os.fsync(self.descriptor)


class BulkSink(PlainSink):
    """A local file whose writes gather in an aligned buffer. Whole pages go straight to the disk where they can.

    Going through the page cache would cost a second copy, and push the source and everything else out of memory.
    """

    def __init__(self, path: str, offset: int, cleanup: ExitStack, buffer_bytes: int) -> None:
        super().__init__(path, offset - offset % _PAGE, cleanup)
        self.direct = self.descriptor
        if (direct := system.open_past_the_cache(path)) is not None:
            self.direct = direct
            cleanup.callback(os.close, direct)
        size = buffer_bytes + -buffer_bytes % _PAGE
        room = np.empty(size + _PAGE, np.uint8)
        self.buffer = room[-room.ctypes.data % _PAGE :][:size]
        self.view = self.buffer.data
        self.start = self.end = offset % _PAGE  # the buffer stands for the file from `self.offset` on

    def write(self, data: Any) -> None:
        view = memoryview(data)
        if len(view) < _PAGE and self.end + len(view) < len(self.view):
            self.view[self.end : self.end + len(view)] = view
            self.end += len(view)
            return
        left = np.frombuffer(view, np.uint8)  # NumPy copies without holding the GIL
        while left.size:
            count = min(left.size, self.buffer.size - self.end)
            self.buffer[self.end : self.end + count] = left[:count]
            left = left[count:]
            self.end += count
            if self.end == self.buffer.size:
                self._flush()

    def _flush(self) -> None:
        """A page that is only partly ours may be shared with another task, and goes through the cache."""
        first, last = self.start + -self.start % _PAGE, self.end - self.end % _PAGE
        if last - first < _WORTH_GOING_DIRECT:
            first = last = self.end
        system.write_at(self.descriptor, self.view[self.start : first], self.offset + self.start)
        try:
            system.write_at(self.direct, self.view[first:last], self.offset + first)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self.direct = self.descriptor  # this file system wants another alignment
            system.write_at(self.descriptor, self.view[first:last], self.offset + first)
        system.write_at(self.descriptor, self.view[last : self.end], self.offset + last)
        self.offset += self.buffer.size
        self.start = self.end = 0

    def finish(self) -> None:
        self._flush()
        super().finish()
