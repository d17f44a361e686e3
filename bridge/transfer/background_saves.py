"""Saves with `wait=False`. The interpreter waits for them, and does not exit cleanly over a failure that nobody saw."""

from __future__ import annotations

import atexit
import gc
import io
import logging
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache

from bridge.core.report import Report
from bridge.core.user_warnings import for_the_caller
from bridge.storage import system
from bridge.transfer import pending_saves
from bridge.transfer.pending_saves import PendingSave

_unseen: dict[object, str] = {}  # only the text, since an error's traceback holds the copy of the state


class _Handle(Future[Report]):
    """The future of a background save. It knows whether anybody has asked how the save ended."""

    def __init__(self) -> None:
        super().__init__()
        self.token = object()
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Report:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unseen.pop(self.token, None)
        return error


def start(save: PendingSave, write: Callable[[], Report]) -> Future[Report]:
    """Runs `write` on a thread, or here under a signal handler, or if the interpreter is past waiting for threads."""
    _watch_if_multiprocessing_child(os.getpid())
    handle = _Handle()
    writes = [write]

    def work() -> None:
        save.thread = threading.current_thread()
        try:
            report = writes.pop()()  # so that the copy of the state is gone before the next is made
        except BaseException as error:
            failure = _unseen[handle.token] = f"the background save to {save.path} failed: {error}"
            save.end()
            logging.getLogger("bridge").error("%s", failure)
            handle.set_exception(error)
        else:
            save.end()
            handle.set_result(report)

    if save.overtakes or not threading.main_thread().is_alive():
        work()
    else:
        # Left to itself, a thread is a daemon if the one that starts it is.
        thread = threading.Thread(target=for_the_caller(work), name="bridge-save", daemon=False)
        thread.start()
        save.thread = thread
        save.is_handed_over = True
    return handle


class _AtExit:
    """The check at exit. `atexit` lets go of it once every handler has run, any of which may save or ask a future."""

    def __call__(self) -> None:
        pending_saves.wait_for_all()  # those that daemon threads are in

    def __del__(self) -> None:
        _exit_if_any_unseen()


@cache
def _watch_if_multiprocessing_child(process_id: int) -> None:
    """Unless it was spawned, such a child ends without `atexit`. Of its own finalizers, ours is then the last."""
    if multiprocessing.parent_process() is not None and multiprocessing.get_start_method() != "spawn":
        multiprocessing.util.Finalize(None, _end_child, exitpriority=-sys.maxsize)


def _end_child() -> None:
    pending_saves.wait_for_all()
    _exit_if_any_unseen()


def _exit_if_any_unseen() -> None:
    if _unseen:
        try:
            print(*(f"bridge: {failure}" for failure in list(_unseen.values())), sep="\n", file=sys.stderr)
            _flush_open_files()
        finally:
            os._exit(1)  # by now nothing else can change the status


def _flush_open_files() -> None:
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                file.flush()


atexit.register(_AtExit())
system.in_forked_children(_unseen.clear)
