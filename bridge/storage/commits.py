"""Puts a staged file or folder in place, so that whatever happens the destination is the old one or the new."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from bridge.core.errors import BridgeError
from bridge.storage import staging, system
from bridge.storage.local import LocalPath, attempting
from bridge.storage.location import Location
from bridge.storage.locks import locked

# Inside a folder that is being filled in place, the whole new checkpoint. While it is there, it is what opens.
ARRIVING = f"whole{staging.UNFINISHED}-arriving"
# Release 0.1.0 set the old checkpoint aside under this suffix, where it could not swap two folders.
PREVIOUS = f"{staging.UNFINISHED}-previous"


def standing_for(folder: Location) -> Location:
    """Where a folder's checkpoint is: elsewhere, if a commit is under way or was killed."""
    if folder.remote:
        return folder
    if (folder / ARRIVING).is_dir():
        return folder / ARRIVING
    if not folder.is_dir() and folder.suffixed(PREVIOUS).is_dir():
        return folder.suffixed(PREVIOUS)
    return folder


def contents(folder: Location) -> list[str]:
    """A folder's entries, without our staging folders and what a new file system is born with."""
    return [name for name in folder.names() if not staging.is_scratch(name) and name != "lost+found"]


@contextmanager
def new_file(destination: Location, check: Callable[[], None]) -> Iterator[Location]:
    """A file to fill, which becomes the destination if the block ends well. `check` raises if that must not be.

    In a bucket it is the destination. It must be written at one go, and then appears whole or not at all.
    """
    check()
    if destination.remote:
        yield destination
        return
    with staging.staging(destination) as folder:
        yield folder / "file"
        with locked(destination.parent):
            staging.check_intact(folder)
            check()  # another writer may have finished first
            (folder / "file").rename(destination)
            LocalPath(destination.parent.url).sync()


@contextmanager
def new_folder(
    destination: Location, check: Callable[[], None], merge: Callable[[LocalPath], bool] = lambda folder: False
) -> Iterator[Location]:
    """The same for a folder. In a bucket it is the destination, and the format's own marker commits it.

    `merge` may put the finished folder's contents in place by itself, and then says so.
    """
    if destination.remote:
        check()
        yield destination
        return
    place = LocalPath(destination.resolved().url)
    if (place / ARRIVING).is_dir():
        with locked(place):
            _settle(place)
    check()
    is_inside = _must_stay(place)
    if is_inside:
        with suppress(BridgeError), locked(place.parent):  # the parent need not be ours to change
            staging.clear_abandoned(place)
    with staging.staging(place / "next" if is_inside else place) as folder, ExitStack() as turn:
        yield folder
        if not is_inside:
            turn.enter_context(locked(place.parent))
        if place.is_dir():
            turn.enter_context(locked(place))
            _settle(place)
        staging.check_intact(folder)
        check()
        for inner, _, _ in os.walk(folder.url):
            LocalPath(inner).sync()
        if merge(folder):
            place.sync()
        elif is_inside or not _moved(folder, place):
            folder.rename(place / ARRIVING)
            place.sync()
            _settle(place)


def _must_stay(folder: LocalPath) -> bool:
    """Whether a folder is filled in place. Somebody made an empty one for the purpose, and may have it open."""
    if not folder.is_dir():
        return False
    is_in_use = os.path.ismount(folder.url) or any(map(staging.is_scratch, folder.names()))
    with suppress(FileNotFoundError):
        is_in_use = is_in_use or os.path.samefile(folder.url, os.curdir)
    return is_in_use or not contents(folder) or not system.can_move(folder.url)


def _moved(new: LocalPath, place: LocalPath) -> bool:
    """False where the file system cannot swap two folders in one step."""
    if place.is_dir():
        with attempting("replace", place):
            shutil.copymode(place.url, new.url)
        if not _exchange(new, place):
            return False
    else:
        new.rename(place)
    place.parent.sync()
    place.suffixed(PREVIOUS).remove()
    return True


def _exchange(a: Location, b: Location) -> bool:
    with attempting("replace", b):
        return system.exchange(a.url, b.url)


def _settle(place: LocalPath) -> None:
    """Makes an arriving checkpoint the folder's own contents. It is safe to repeat. The caller holds the lock.

    Files go first and come last, because they are what makes other readers take a folder for a checkpoint.
    """
    whole = place / ARRIVING
    if not whole.is_dir():
        return
    for name in sorted(contents(place), key=lambda name: (place / name).is_dir()):
        if name != ARRIVING:
            (place / name).remove()
    for name in sorted(whole.names(), key=lambda name: (whole / name).is_file()):
        (whole / name).link(place / name)
    place.sync()
    spent = staging.scratch_beside(place / "next")
    whole.rename(spent)
    spent.remove()
