"""Lets a read that skips or checks much, and so yields nothing for long, be stopped on a worker's thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Tick = Callable[[int], None]  # is told of the bytes just done, and raises once the work should stop
_tick: ContextVar[Tick | None] = ContextVar("tick", default=None)


@contextmanager
def stopped_by(tick: Tick) -> Iterator[None]:
    """Within this, `stop_if_asked` asks `tick`."""
    token = _tick.set(tick)
    try:
        yield
    finally:
        _tick.reset(token)


def stop_if_asked() -> None:
    if (tick := _tick.get()) is not None:
        tick(0)
