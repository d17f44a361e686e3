"""The saves that this process has under way. Later saves wait for them, and so do reads of what they write."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from bridge.storage import system
from bridge.storage.location import Location

_POLL_SECONDS = 0.002  # a signal handler could deadlock on the lock inside an Event


@dataclass(eq=False)
class Pending:
    path: Location | None = None  # none until the options have been read
    thread: threading.Thread = field(default_factory=threading.current_thread)
    is_handed_over: bool = False

    def end(self) -> None:
        with suppress(ValueError):  # a forked child has forgotten it
            _saves.remove(self)


_saves: list[Pending] = []
_calling = threading.RLock()  # re-entrant, since a signal handler may save in the middle of a save


def wait_for(path: Location) -> None:
    """Returns once this process is no longer saving to `path`, to anything in it, or to a run that holds it."""
    _wait([save for save in list(_saves) if save.path is not None and _overlap(save.path, path)])


def wait_for_all() -> None:
    _wait(list(_saves))


def is_interrupting() -> bool:
    """Whether this thread is in the middle of a save, as it can be under a signal handler."""
    return any(save.thread is threading.current_thread() for save in list(_saves))


@contextmanager
def turn() -> Iterator[Pending]:
    """One save at a time: they finish in order, and at most one snapshot is held.

    The turn ends with the block, unless it was handed over to a thread that will end it.
    """
    with _calling:
        while _saves and not is_interrupting():  # again, if a signal handler has started one meanwhile
            wait_for_all()
        save = Pending()
        try:
            _saves.append(save)
            yield save
        finally:
            if not save.is_handed_over:
                save.end()


def _wait(saves: Iterable[Pending]) -> None:
    for save in saves:
        while save in _saves and save.thread is not threading.current_thread():
            time.sleep(_POLL_SECONDS)


def _overlap(saved: Location, read: Location) -> bool:
    is_file_of_prefix = read.resolved().url.startswith(f"{saved.resolved()}.")
    return saved.contains(read) or read.contains(saved) or is_file_of_prefix


def _forget_the_parents() -> None:
    global _calling
    _calling = threading.RLock()
    _saves.clear()


system.in_forked_children(_forget_the_parents)
