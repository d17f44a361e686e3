"""Locks that the kernel lets go of when their process dies."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from bridge.storage import system, turn_marks
from bridge.storage.local import attempting
from bridge.storage.location import Location

_descriptors: set[int] = set()
_folders: set[tuple[int, str]] = set()  # each with the thread that holds it


@contextmanager
def locked(folder: Location) -> Iterator[None]:
    """Takes turns with our other writers in a folder. A signal's handler gets in where its thread already is."""
    holder = (threading.get_ident(), folder.resolved().url)
    if folder.remote or holder in _folders:
        yield
        return
    with ExitStack() as held:
        _folders.add(holder)
        held.callback(_folders.discard, holder)
        with attempting("open", folder):
            descriptor = held.enter_context(system.opened_folder(folder.url))
            has_lock = held.enter_context(_holding(descriptor))
            if not (has_lock and system.is_on_own_disk(descriptor)):
                name = system.name_of_lock(descriptor) if has_lock else os.urandom(8).hex()
                held.enter_context(turn_marks.marked(folder.url, name))
        yield


@contextmanager
def claimed(file: Location) -> Iterator[None]:
    """Makes a file that `system.is_locked` for as long as the block runs."""
    with attempting("write in", file.parent):
        descriptor = system.open_for_writing(file.url)
    try:
        with _holding(descriptor):
            yield
    finally:
        os.close(descriptor)


@contextmanager
def _holding(descriptor: int) -> Iterator[bool]:
    _descriptors.add(descriptor)
    try:
        yield system.lock(descriptor)
    finally:
        _descriptors.discard(descriptor)


def _let_go() -> None:
    """A child's copies of the descriptors would hold its parent's locks for as long as the child lives."""
    with open(os.devnull, "rb") as nothing:
        for descriptor in _descriptors:
            with suppress(OSError):
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _descriptors.clear()
    _folders.clear()


system.in_forked_children(_let_go)
