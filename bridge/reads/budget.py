"""One memory budget for many threads. Work that must hold much waits until there is room for it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bridge.core.cancellation import stopped_by
from bridge.reads.planned_scans import Scan, Scans


class Budget:
    """A number of bytes, of which threads hold parts."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = self._free = nbytes
        self._freed = threading.Condition()

    def __reduce__(self) -> tuple[Any, ...]:
        """A task in another process has the whole of it."""
        return Budget, (self.nbytes,)

    @contextmanager
    def reading(
        self, steps: Sequence[Sequence[Scan]], buffer_bytes: int, tick: Callable[[int], None], folder: str | None = None
    ) -> Iterator[None]:
        """Plans the scans, and holds room for that and for the caller's own buffers while they are made."""
        scans = Scans(steps, max(self.nbytes - buffer_bytes, self.nbytes // 4), folder)
        scans.plan.tick = lambda _: tick(0)
        with self.holding(buffer_bytes + scans.plan.held_bytes), scans.current(), stopped_by(tick):
            yield

    @contextmanager
    def holding(self, nbytes: int) -> Iterator[None]:
        """More than the whole budget is held with nothing else beside it."""
        claim = min(self.nbytes, nbytes)
        with self._freed:
            self._freed.wait_for(lambda: self._free >= claim)
            self._free -= claim
        try:
            yield
        finally:
            with self._freed:
                self._free += claim
                self._freed.notify_all()
