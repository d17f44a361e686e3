"""Checks that cover many tensors, and so wait until an operation has read all that it will.

Checking at the first read would read everything twice. Outside such an operation they are made at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Checks = set[Callable[[], None]]
_deferred: ContextVar[Checks | None] = ContextVar("deferred", default=None)


@contextmanager
def collected_in(checks: Checks) -> Iterator[None]:
    """The caller must make these checks before anyone can use what was read."""
    token = _deferred.set(checks)
    try:
        yield
    finally:
        _deferred.reset(token)


def now_or_at_the_end(check: Callable[[], None]) -> None:
    checks = _deferred.get()
    if checks is None:
        check()
    else:
        checks.add(check)
