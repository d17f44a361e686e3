"""The saves that this process has under way. Later saves wait for them, and so do reads of what they write.

Only a signal handler's save cannot wait, since the save that it interrupts is below it on the stack. It goes ahead, and
the interrupted one is then told what it has saved. Waiting is by polling, as a handler could deadlock on a lock.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile
from typing import NamedTuple, TypeVar

from bridge.core.user_warnings import for_the_caller
from bridge.storage import system
from bridge.storage.location import Location

T = TypeVar("T")
_POLL_SECONDS = 0.002


class SavedPlace(NamedTuple):
    """Where a save goes, as plain data."""

    url: str  # of the checkpoint, or of the step that has it as an item
    item: str
    run: str  # the path that was given, which is the run's folder if there is a step
    step: int | None


@dataclass(eq=False)
class PendingSave:
    """One call of `save`, from its start until it has committed or failed."""

    path: Location | None = None  # none until its turn has come
    thread: threading.Thread = field(default_factory=threading.current_thread)
    is_nested: bool = False  # its thread may hold a lock that the save needs, so no other thread could do its work
    is_handed_over: bool = False
    busy_on: threading.Thread | None = None  # while it stages or commits
    overtakes: list[PendingSave] = field(default_factory=list)  # earlier saves that it goes ahead of
    saved_since: list[SavedPlace] = field(default_factory=list)  # by later saves that went ahead of it

    def note_saved(self, place: SavedPlace) -> None:
        for earlier in self.overtakes:
            earlier.saved_since.append(place)

    def uninterrupted(self, work: Callable[[], T]) -> T:
        """Runs `work` wholly before a signal handler's save, or wholly after it."""
        is_interruptible = self.thread is threading.main_thread() and self.thread.is_alive()
        if is_interruptible and not self.is_nested:
            return _on_another_thread(lambda: self._between_handlers(work))
        return self._between_handlers(work)

    def end(self) -> None:
        with suppress(ValueError):  # a forked child has forgotten it
            _saves.remove(self)

    def _between_handlers(self, work: Callable[[], T]) -> T:
        """This side sets `busy_on` and then looks for a handler, and a handler does the reverse. So one gives way."""
        try:
            while True:
                self.busy_on = threading.current_thread()
                if not any(self in save.overtakes for save in list(_saves)):
                    return work()
                self.busy_on = None
                time.sleep(_POLL_SECONDS)
        finally:
            self.busy_on = None


_saves: list[PendingSave] = []  # in the order of their calls


def wait_for(path: Location) -> None:
    """Returns once this process is no longer saving to `path`, to anything in it, or to a run that holds it."""
    _wait([save for save in list(_saves) if save.path is not None and _overlap(save.path, path)])


def wait_for_all() -> None:
    _wait([save for save in list(_saves) if save.path is not None])


@contextmanager
def turn() -> Iterator[PendingSave]:
    """One save at a time: they finish in order, and at most one snapshot is held.

    The turn ends with the block, unless it was handed over to a thread that will end it.
    """
    save = PendingSave(is_nested=_is_nested())
    try:
        _saves.append(save)
        earlier = list(takewhile(lambda other: other is not save, list(_saves)))
        save.overtakes = list(dropwhile(lambda other: other.thread is not save.thread, earlier))
        _wait(earlier)
        while any(other.busy_on not in (None, save.thread) for other in save.overtakes):
            time.sleep(_POLL_SECONDS)
        yield save
    finally:
        if not save.is_handed_over:
            save.end()


def _is_nested() -> bool:
    """Whether the caller has itself interrupted this package or `logging`, as a signal handler may."""
    import traceback

    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in traceback.walk_stack(None)]
    callers = dropwhile(lambda package: package in ("bridge", "contextlib"), packages)
    return not {"bridge", "logging"}.isdisjoint(callers)


def _wait(saves: Iterable[PendingSave]) -> None:
    for save in saves:
        while save in _saves and not _is_held_up_by_this_thread(save):
            time.sleep(_POLL_SECONDS)


def _is_held_up_by_this_thread(save: PendingSave) -> bool:
    own = [other for other in list(_saves) if other.thread is threading.current_thread()]
    return any(save is other or save in other.overtakes for other in own)


def _on_another_thread(work: Callable[[], T]) -> T:
    """Signal handlers run only on the main thread. If one raises, `work` either never starts or is waited for."""
    from concurrent.futures import Future

    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    try:
        threading.Thread(target=for_the_caller(run), name="bridge-commit").start()
        return outcome.result()
    finally:
        if not outcome.cancel():
            outcome.exception()


def _overlap(saved: Location, read: Location) -> bool:
    is_file_of_prefix = read.resolved().url.startswith(f"{saved.resolved()}.")
    return saved.contains(read) or read.contains(saved) or is_file_of_prefix


system.in_forked_children(_saves.clear)
