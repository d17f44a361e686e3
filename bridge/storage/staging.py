"""Local commits: write beside the destination, then move into place in one step."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from bridge.core.errors import BridgeError
from bridge.storage import system
from bridge.storage.local import LocalPath, attempting
from bridge.storage.location import Location

UNFINISHED = ".orbax-checkpoint-tmp"  # Orbax skips folders with this in their name
PREVIOUS = f"{UNFINISHED}-previous"
_STAGING = f"{UNFINISHED}-bridge-"
_OWNER = "owner"  # locked for as long as the writer lives


@contextmanager
def locked(folder: Location) -> Iterator[None]:
    """Takes turns with our other writers in a folder. The kernel lets go of the lock if we are killed."""
    if folder.remote:
        yield
        return
    with ExitStack() as held:
        with attempting("open", folder):
            system.lock(held.enter_context(system.opened_folder(folder.url)))
        yield


@contextmanager
def staging(destination: Location) -> Iterator[LocalPath]:
    """An empty folder beside the destination, gone afterwards unless it was moved."""
    parent = LocalPath(destination.parent.url)
    parent.make_dir()
    root = parent / f"{destination.name}{_STAGING}{os.urandom(6).hex()}"
    descriptor = None
    try:
        with locked(parent):
            for folder in abandoned(destination):
                folder.remove()
            root.make_dir()
            with attempting("write in", parent):
                descriptor = system.open_for_writing((root / _OWNER).url)
            system.lock(descriptor)
        (root / "new").make_dir()
        yield root / "new"
    finally:
        with suppress(BridgeError), locked(parent):  # what cannot be removed now, the next run will
            root.remove()
        if descriptor is not None:
            os.close(descriptor)


def abandoned(destination: Location, any_step: bool = False) -> list[Location]:
    """Staging folders whose writer has died. The caller holds the lock on the parent."""
    stem = ".*" if any_step else re.escape(destination.name)
    ours = re.compile(stem + re.escape(_STAGING) + "[0-9a-f]{12}")
    folders = [destination.parent / name for name in destination.parent.names() if ours.fullmatch(name)]
    return [folder for folder in folders if not system.is_locked((folder / _OWNER).url)]


def discard(folder: Location, markers: Iterable[str]) -> None:
    """Takes a checkpoint's folder away so that no half of it opens. The caller holds the lock on the parent.

    A local one gets a name that `abandoned` lists. In a bucket, the `markers` that make it a checkpoint go first.
    """
    if isinstance(folder, LocalPath):
        folder.rename(folder.suffixed(f"{_STAGING}{os.urandom(6).hex()}"))
        return
    for marker in markers:
        (folder / marker).remove()
    folder.remove()


@contextmanager
def new_folder(destination: Location, check: Callable[[], None]) -> Iterator[Location]:
    """A folder to fill, which becomes the destination if the block ends well. In a bucket it is the destination.

    `check` raises if the destination must not be written.
    """
    check()
    if destination.remote:
        yield destination
        return
    destination = destination.resolved()
    with staging(destination) as folder:
        yield folder
        with locked(destination.parent):
            check()  # another writer may have finished first
            _move_folder(folder, destination)


@contextmanager
def new_file(destination: Location, check: Callable[[], None]) -> Iterator[Location]:
    """The same for one file. In a bucket it must be written at one go, and then appears whole or not at all."""
    check()
    if destination.remote:
        yield destination
        return
    with staging(destination) as folder:
        yield folder / "file"
        with locked(destination.parent):
            check()
            (folder / "file").rename(destination)
            LocalPath(destination.parent.url).sync()


def _move_folder(new: LocalPath, destination: Location) -> None:
    """Puts `new` in place. The caller holds the lock on the parent, and has checked that what is there may go."""
    previous = LocalPath(destination.url + PREVIOUS)
    for folder, _, _ in os.walk(new.url):
        LocalPath(folder).sync()
    if not destination.names():
        new.rename(destination)
    elif not _exchange(new, destination):
        # Between these two renames, opening the destination finds `previous` instead.
        previous.remove()
        LocalPath(destination.url).rename(previous)
        try:
            new.rename(destination)
        except BaseException:
            if not destination.is_dir():
                previous.rename(destination)
            raise
    previous.parent.sync()
    previous.remove()


def _exchange(a: Location, b: Location) -> bool:
    with attempting("replace", b):
        return system.exchange(a.url, b.url)
