"""The pages of a bucket's objects that parsers have looked at while a checkpoint is opened."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable

PAGE_BYTES = 64 << 10
LARGEST_READ = 1 << 20
_LONGEST_STRIDE = 4 << 20
_NEAR_BYTES = 256 << 10  # a link carries more than this while a request waits for its answer
_MOST_PAGES = 1024
Fetch = Callable[[int, int], bytes | memoryview]


class Pages:
    """Where headers lie between small tensors, each request is twice as long as the last, so requests follow bytes."""

    def __init__(self) -> None:
        self._pages: dict[tuple[object, int], bytes] = {}
        self._last_fetch: dict[object, range] = {}
        self._lock = threading.Lock()

    def read(self, version: object, size: int, fetch: Fetch, start: int, stop: int) -> bytes:
        """A range of an object of `size` bytes, which `version` tells from any other."""
        first = start - start % PAGE_BYTES
        found = []
        at = first
        while at < stop:
            data: bytes | memoryview | None = self._pages.get((version, at))
            if data is None:
                end = max(stop + -stop % PAGE_BYTES, at + self._stride(version, at))
                data = fetch(at, min(end, size))
                self.add(version, at, data)
            found.append(data)
            at += len(data)
        return b"".join(found)[start - first : stop - first]

    def missing(self, version: object, size: int, spans: Iterable[range]) -> list[range]:
        """The requests that would bring the pages under these spans, as many as there is room for."""
        wanted: set[int] = set()
        for span in spans:
            first = max(0, span.start - span.start % PAGE_BYTES)
            wanted.update(range(first, min(span.stop, size), PAGE_BYTES))
        runs: list[range] = []
        for at in sorted(at for at in wanted if (version, at) not in self._pages)[: 3 * _MOST_PAGES // 4]:
            stop = min(at + PAGE_BYTES, size)
            if runs and runs[-1].stop == at and len(runs[-1]) < LARGEST_READ:
                runs[-1] = range(runs[-1].start, stop)
            else:
                runs.append(range(at, stop))
        return runs

    def add(self, version: object, start: int, data: bytes | memoryview) -> None:
        with self._lock:
            self._last_fetch[version] = range(start, start + len(data))
            for at in range(0, len(data), PAGE_BYTES):
                self._pages[version, start + at] = bytes(data[at : at + PAGE_BYTES])
            while len(self._pages) > _MOST_PAGES:
                del self._pages[next(iter(self._pages))]

    def _stride(self, version: object, at: int) -> int:
        last = self._last_fetch.get(version)
        if last is None or not last.stop <= at <= last.stop + _NEAR_BYTES:
            return PAGE_BYTES
        return min(2 * len(last), _LONGEST_STRIDE)
