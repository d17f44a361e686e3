"""Fetches the ranges that a thread is about to read: neighbours in one request, and many requests at a time.

Only speed depends on the ranges being right. What was not expected is fetched when it is asked for.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Protocol

from bridge.core.cancellation import stop_if_asked
from bridge.core.errors import DamagedError
from bridge.core.sources import ByteRange
from bridge.storage import overlap, system
from bridge.storage.allowance import Allowance, in_flight
from bridge.storage.bucket_client import CONNECTIONS
from bridge.storage.versions import Versions

_SMALLEST_REQUEST, _LARGEST_REQUEST = 1 << 20, 8 << 20
_REQUESTS_WANTED = 20  # in flight, where the allowance has room for so many
_GAP_BYTES = 32 << 10  # costs less to fetch and drop than another request does
_SECONDS_BETWEEN_TRIES = 0.02
_REQUESTS_APART = 4  # bytes that are wanted further apart than this would hold their request's memory for too long


class RemoteFile(Protocol):
    """An object in a bucket."""

    @property
    def url(self) -> str: ...

    @property
    def versions(self) -> Versions | None: ...

    def fetch_range(self, start: int, stop: int, room: memoryview | None) -> bytes | memoryview: ...

    def fetch_into(self, offset: int, view: memoryview) -> None: ...


@dataclass(slots=True, eq=False)
class _Fetch:
    """One request."""

    file: RemoteFile
    start: int
    stop: int
    turn: int  # how many expected bytes are read before the first of these
    unread: int
    answer: Future[bytes | memoryview] | None = None
    room: memoryview | None = None


class ReadAhead:
    """The requests of one thread. Beyond the allowance it holds one at most, so that it can always go on."""

    def __init__(self, ranges: Iterable[ByteRange], allowance: Allowance) -> None:
        self._allowance = allowance
        self._room_bytes = request_bytes(allowance) + _GAP_BYTES
        self._by_file = _fetches_by_file(ranges, request_bytes(allowance))
        every = [fetch for fetches in self._by_file.values() for fetch in fetches]
        self._due = deque(sorted(every, key=attrgetter("turn")))
        self._allowed: set[_Fetch] = set()
        self._extra: _Fetch | None = None

    def read_into(self, file: RemoteFile, offset: int, view: memoryview) -> None:
        fetches = self._by_file.get(_identity(file), [])
        while view:
            number = bisect_right(fetches, offset, key=attrgetter("stop"))
            fetch = fetches[number] if number < len(fetches) else None
            if fetch is not None and fetch.start <= offset:
                count = min(len(view), fetch.stop - offset)
                self._copy(fetch, offset, view[:count])
            else:
                count = len(view) if fetch is None else min(len(view), fetch.start - offset)
                file.fetch_into(offset, view[:count])
            offset += count
            view = view[count:]

    def close(self) -> None:
        for fetch in list(self._allowed):
            self._drop(fetch)

    def _copy(self, fetch: _Fetch, offset: int, view: memoryview) -> None:
        self.start_more()
        if fetch.answer is None and fetch.unread > 0 and self._extra is None:
            self._extra = fetch
            self._start(fetch)
        data = self._wait_for(fetch)
        if data is None:
            fetch.file.fetch_into(offset, view)
        else:
            view[:] = memoryview(data)[offset - fetch.start : offset - fetch.start + len(view)]
        fetch.unread -= len(view)
        if fetch.unread <= 0:
            self._drop(fetch)
            self.start_more()

    def _wait_for(self, fetch: _Fetch) -> bytes | memoryview | None:
        if fetch.answer is None:
            return None
        while self._due and not fetch.answer.done():  # other threads may leave room meanwhile
            stop_if_asked()
            wait([fetch.answer], _SECONDS_BETWEEN_TRIES)
            self.start_more()
        try:
            return overlap.result(fetch.answer)
        except DamagedError:  # such as a truncated file, which need not touch the tensor that is being read
            return None

    def start_more(self) -> None:
        while self._due:
            fetch = self._due[0]
            if fetch.answer is None and fetch.unread > 0:
                if not self._allowance.try_take(self._cost(fetch)):
                    return
                self._allowed.add(fetch)
                self._start(fetch)
            self._due.popleft()

    def _cost(self, fetch: _Fetch) -> int:
        """A small request still takes a connection, so it counts for a connection's share."""
        if self._needs_room(fetch):
            return self._room_bytes
        return max(fetch.stop - fetch.start, self._allowance.nbytes // CONNECTIONS)

    def _needs_room(self, fetch: _Fetch) -> bool:
        return 2 * (fetch.stop - fetch.start) > self._room_bytes

    def _start(self, fetch: _Fetch) -> None:
        if self._needs_room(fetch):
            fetch.room = self._allowance.spare() or memoryview(system.ordinary_pages(self._room_bytes))
        fetch.answer = overlap.start(partial(fetch.file.fetch_range, fetch.start, fetch.stop, fetch.room))

    def _drop(self, fetch: _Fetch) -> None:
        is_at_rest = fetch.answer is not None and fetch.answer.done()
        fetch.answer = None
        if fetch is self._extra:
            self._extra = None
        elif fetch in self._allowed:
            self._allowed.remove(fetch)
            self._allowance.give_back(self._cost(fetch))
        if fetch.room is not None and is_at_rest:
            self._allowance.keep_spare(fetch.room)
        fetch.room = None


_current: ContextVar[ReadAhead | None] = ContextVar("read_ahead", default=None)


def current() -> ReadAhead | None:
    return _current.get()


@contextmanager
def expecting(ranges: Iterable[ByteRange]) -> Iterator[None]:
    """Within this, the thread will read these ranges, in about this order. Local files need no telling."""
    ahead = ReadAhead([found for found in ranges if found[0].remote], in_flight().downloads)
    token = _current.set(ahead)
    try:
        ahead.start_more()
        yield
    finally:
        _current.reset(token)
        ahead.close()


def request_bytes(allowance: Allowance) -> int:
    return max(_SMALLEST_REQUEST, min(allowance.nbytes // _REQUESTS_WANTED, _LARGEST_REQUEST))


def _identity(file: RemoteFile) -> tuple[str, int]:
    """One path may be open twice, at two versions."""
    return file.url, id(file.versions)


def _fetches_by_file(ranges: Iterable[ByteRange], most: int) -> dict[tuple[str, int], list[_Fetch]]:
    wanted = defaultdict(list)
    turn = 0
    for file, start, stop in ranges:
        wanted[_identity(file)].append(_Fetch(file, start, stop, turn, stop - start))
        turn += stop - start
    return {identity: _merged(own, most) for identity, own in wanted.items()}


def _merged(wanted: Sequence[_Fetch], most: int) -> list[_Fetch]:
    """Requests of up to about `most` bytes that cover the ranges of one file, each byte once, by their offsets."""
    merged: list[_Fetch] = []
    done = 0
    for one in sorted(wanted, key=attrgetter("start", "turn")):
        start = max(one.start, done)
        while start < one.stop:
            turn = one.turn + start - one.start
            if not merged or not _can_join(merged[-1], range(start, one.stop), turn, most):
                merged.append(_Fetch(one.file, start, start, turn, 0))
            last = merged[-1]
            # A short end goes along, and is no request of its own.
            last.stop = one.stop if one.stop <= last.start + most + _GAP_BYTES else last.start + most
            last.turn = min(last.turn, turn)
            last.unread += last.stop - start
            start = done = last.stop
    return merged


def _can_join(last: _Fetch, wanted: range, turn: int, most: int) -> bool:
    is_near = wanted.start - last.stop <= _GAP_BYTES and abs(turn - last.turn) <= _REQUESTS_APART * most
    return is_near and (wanted.start < last.start + most or wanted.stop <= last.start + most + _GAP_BYTES)
