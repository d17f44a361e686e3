"""Bytes of memory that threads share, and the part of them that requests in flight may hold."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_UNBUDGETED_BYTES = 64 << 20  # for a read or a write that was given no budget


class Allowance:
    """A number of bytes, of which threads take parts. What is taken from it is taken from `within` too."""

    def __init__(self, nbytes: int, within: Allowance | None = None) -> None:
        self.nbytes = nbytes
        self._within = within
        self._free = nbytes
        self._freed = threading.Condition()
        self._spares: list[memoryview] = []  # they stand in the free part

    def try_take(self, nbytes: int) -> bool:
        with self._freed:
            if nbytes > self._free or (self._within is not None and not self._within.try_take(nbytes)):
                return False
            self._free -= nbytes
            while self._spares and len(self._spares) * len(self._spares[0]) > self._free:
                self._spares.pop()
            return True

    def spare(self) -> memoryview | None:
        """A buffer that was used before. All are of one size."""
        if self._within is not None:
            return self._within.spare()
        with self._freed:
            return self._spares.pop() if self._spares else None

    def keep_spare(self, buffer: memoryview) -> None:
        """Until its memory is wanted for something else. Fresh memory costs more than filling it does."""
        if self._within is not None:
            self._within.keep_spare(buffer)
            return
        with self._freed:
            if (len(self._spares) + 1) * len(buffer) <= self._free:
                self._spares.append(buffer)

    def give_back(self, nbytes: int) -> None:
        with self._freed:
            self._free += nbytes
            if self._within is not None:
                self._within.give_back(nbytes)
            self._freed.notify_all()

    @contextmanager
    def holding(self, nbytes: int) -> Iterator[None]:
        """Waits for room. More than the whole is held with nothing else beside it."""
        claim = min(self.nbytes, nbytes)
        with self._freed:
            self._freed.wait_for(lambda: self.try_take(claim))
        try:
            yield
        finally:
            self.give_back(claim)


class InFlight(NamedTuple):
    """The memory for requests, in each direction."""

    downloads: Allowance
    uploads: Allowance

    @contextmanager
    def current(self) -> Iterator[None]:
        token = _in_flight.set(self)
        try:
            yield
        finally:
            _in_flight.reset(token)


_in_flight: ContextVar[InFlight | None] = ContextVar("in_flight", default=None)


def in_flight() -> InFlight:
    return _in_flight.get() or InFlight(Allowance(_UNBUDGETED_BYTES), Allowance(_UNBUDGETED_BYTES))
