"""Every call that differs between operating systems."""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_AT_CWD, _RENAME_EXCHANGE, _RENAME_SWAP = -100, 2, 2


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def can_move(folder: str) -> bool:
    """Not if its parent is read-only, or it is mounted, as a container's volume may be from the same disk."""
    if not os.access(os.path.dirname(folder), os.R_OK | os.W_OK):
        return False
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        escaped = os.fsencode(folder).replace(b"\\", b"\\134").replace(b" ", b"\\040")
        return all(line.split(b" ")[4] != escaped for line in mounts)
    return True


def in_forked_children(call: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=call)


def ordinary_pages(nbytes: int) -> mmap.mmap:
    """NumPy would ask for huge pages. In a virtual machine that returns idle memory, they are often far slower."""
    try:
        return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error


def read_at(path: str, view: memoryview, offset: int) -> int:
    """Fills `view`, unless the file ends first. Returns how many bytes were read."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not hang us
    try:
        done = 0
        while done < len(view) and (got := os.preadv(descriptor, [view[done:]], offset + done)):
            done += got
        return done
    finally:
        os.close(descriptor)


def open_for_writing(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)


def open_past_the_cache(path: str) -> int | None:
    """None where the system or the file system has no direct writes."""
    with suppress(OSError, AttributeError):
        return os.open(path, os.O_WRONLY | os.O_DIRECT)
    return None


def write_at(descriptor: int, view: memoryview, offset: int) -> None:
    done = 0
    while done < len(view):
        done += os.pwritev(descriptor, [view[done:]], offset + done)


def sync_folder(path: str) -> None:
    with opened_folder(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def opened_folder(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def lock(descriptor: int) -> None:
    """Waits for the lock, which lasts until the descriptor is closed or the process dies."""
    with suppress(OSError):  # some network file systems cannot lock
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def is_locked(path: str) -> bool:
    """True, too, where that cannot be told."""
    try:
        descriptor = os.open(path, os.O_WRONLY)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    finally:
        os.close(descriptor)
    return False


def exchange(a: str, b: str) -> bool:
    """Swaps two folders atomically. False where the system or the file system cannot."""
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    first, second = os.fsencode(a), os.fsencode(b)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_CWD, first, _AT_CWD, second, _RENAME_EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(first, second, _RENAME_SWAP)
    else:
        return False
    code = ctypes.get_errno()
    if failed and code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV):  # the last from overlayfs
        raise OSError(code, os.strerror(code))
    return not failed
