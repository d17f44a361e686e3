"""One memory budget for many threads. Work that must hold much waits until there is room for it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bridge.core.cancellation import Tick, stopped_by
from bridge.reads import stored_ranges
from bridge.reads.planned_scans import Scan, Scans
from bridge.reads.streams import Read
from bridge.storage import read_ahead
from bridge.storage.allowance import Allowance, InFlight

_MOST_IN_FLIGHT = 256 << 20


class Budget(Allowance):
    """All the memory of one operation. Requests in flight take what work leaves free, up to half in each direction."""

    def __init__(self, nbytes: int) -> None:
        super().__init__(nbytes)
        share = min(nbytes // 2, _MOST_IN_FLIGHT)
        self.in_flight = InFlight(Allowance(share, self), Allowance(share, self))

    def __reduce__(self) -> tuple[Any, ...]:
        """A task in another process has the whole of it."""
        return Budget, (self.nbytes,)

    @property
    def request_bytes(self) -> int:
        """What a thread that reads from a bucket must hold for a request of its own."""
        return read_ahead.request_bytes(self.in_flight.downloads)

    @contextmanager
    def reading(
        self, steps: Sequence[Sequence[Scan]], buffer_bytes: int, tick: Tick, folder: str | None = None
    ) -> Iterator[None]:
        """Plans the scans, and holds room for that and for the caller's own buffers while they are made."""
        room = self.nbytes
        is_remote = any(source.is_remote for step in steps for source, _ in step)
        if is_remote:
            room -= self.in_flight.downloads.nbytes
            buffer_bytes += self.request_bytes
        scans = Scans(steps, max(room - buffer_bytes, self.nbytes // 4), folder)
        scans.plan.tick = lambda _: tick(0)
        with (
            self.holding(buffer_bytes + scans.plan.held_bytes),
            scans.current(),
            stopped_by(tick),
            self.fetching(scans.reads() if is_remote else ()),
        ):
            yield

    @contextmanager
    def fetching(self, reads: Iterable[Read]) -> Iterator[None]:
        """Within this, requests use this budget, and what these reads need from a bucket is fetched ahead."""
        with self.in_flight.current(), stored_ranges.fetched_ahead(reads):
            yield
