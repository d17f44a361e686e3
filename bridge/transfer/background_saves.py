"""Saves with `wait=False`. The interpreter waits for them, and does not exit cleanly over a failure that nobody saw."""

from __future__ import annotations

import atexit
import gc
import io
import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from bridge.core.report import Report
from bridge.core.user_warnings import for_the_caller
from bridge.storage import system
from bridge.transfer import pending_saves
from bridge.transfer.pending_saves import Pending

_unseen: dict[object, str] = {}  # only the text, since an error's traceback holds the copy of the state


class _Handle(Future[Report]):
    """Knows whether anybody has asked how the save ended."""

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


def start(save: Pending, write: Callable[[], Report], at_once: bool) -> Future[Report]:
    """Runs `write` on a thread, or here if `at_once` or if the interpreter is past waiting for threads."""
    handle, writes = _Handle(), [write]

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

    if at_once or not threading.main_thread().is_alive():
        work()
    else:
        # Left to itself, a thread is a daemon if the one that starts it is.
        thread = threading.Thread(target=for_the_caller(work), name="bridge-save", daemon=False)
        thread.start()
        save.thread, save.is_handed_over = thread, True
    return handle


class _AtExit:
    """`atexit` lets go of this once every handler has run, any of which may still save, or ask a future."""

    def __call__(self) -> None:
        pending_saves.wait_for_all()  # those that daemon threads are in

    def __del__(self) -> None:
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
