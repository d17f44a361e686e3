"""Local commits: write beside the destination, then move into place in one step."""

from __future__ import annotations

import errno
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bridge.core.errors import BridgeError
from bridge.storage.local import LocalPath, attempting
from bridge.storage.location import Location

UNFINISHED = ".orbax-checkpoint-tmp"  # Orbax skips folders with this in their name
PREVIOUS = f"{UNFINISHED}-previous"
_STAGING = f"{UNFINISHED}-bridge-"
_OWNER = "owner"  # locked for as long as the writer lives
_AT_CWD, _RENAME_EXCHANGE, _RENAME_SWAP = -100, 2, 2


@contextmanager
def locked(folder: Location) -> Iterator[None]:
    """Takes turns with our other writers in a folder. The kernel lets go of the lock if we are killed."""
    if folder.remote:
        yield
        return
    with attempting("open", folder):
        descriptor = os.open(folder.url, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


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
                descriptor = os.open((root / _OWNER).url, os.O_WRONLY | os.O_CREAT, 0o666)
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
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
    return [folder for folder in folders if not _is_held(folder / _OWNER)]


def discard(folder: LocalPath) -> None:
    """Takes a folder away in one step, under a name that `abandoned` lists. The caller holds the lock on the parent."""
    folder.rename(folder.suffixed(f"{_STAGING}{os.urandom(6).hex()}"))


def _is_held(file: Location) -> bool:
    try:
        descriptor = os.open(file.url, os.O_WRONLY)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    finally:
        os.close(descriptor)
    return False


def move_folder(new: LocalPath, destination: Location) -> None:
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
    """Swaps two folders atomically. False where the system or the file system cannot."""
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    first, second = os.fsencode(a.url), os.fsencode(b.url)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_CWD, first, _AT_CWD, second, _RENAME_EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(first, second, _RENAME_SWAP)
    else:
        return False
    code = ctypes.get_errno()
    if failed and code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        with attempting("replace", b):
            raise OSError(code, os.strerror(code))
    return not failed
