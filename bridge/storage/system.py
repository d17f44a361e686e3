"""Every call that differs between operating systems. docs/install.md says what each system can promise."""

from __future__ import annotations

import errno
import io
import mmap
import os
import platform
import re
import sys
import time
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any


def _module(name: str) -> Any:
    with suppress(ImportError):
        return import_module(name)
    return None


_fcntl, _msvcrt = _module("fcntl"), _module("msvcrt")

_BINARY = getattr(os, "O_BINARY", 0)  # without it Windows rewrites line ends, and stops reading at a Ctrl-Z
_NO_WAITING = getattr(os, "O_NONBLOCK", 0)  # a FIFO must not hang us
_MOST_BYTES_A_CALL = 1 << 30  # macOS refuses 2 GiB
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_CANNOT_MOVE_A_FOLDER = (*_UNSUPPORTED, errno.EMFILE, errno.EXDEV)
_OWN_DISKS = (b"ext2", b"ext3", b"ext4", b"xfs", b"btrfs", b"zfs", b"f2fs", b"tmpfs", b"overlay")
_ACCESS_LIST = "system.posix_acl_access"
_AT_CWD, _RENAME_EXCHANGE, _RENAME_SWAP = -100, 2, 2
_PAUSE_SECONDS, _MOST_PAUSES = 0.01, 200
_MISREAD_BY_WINDOWS = re.compile(
    r"""
      \\                # a separator
    | :                 # a drive, or a hidden stream of another file
    | [. ](/|\Z)        # dropped, so that the name is another's
    | (^|/) (con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) [ ]* (\.|/|\Z)  # a device, in any folder
    """,
    re.IGNORECASE | re.VERBOSE,
)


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


def ordinary_pages(nbytes: int, at_once: bool = False) -> mmap.mmap:
    """NumPy would ask for huge pages. In a virtual machine that returns idle memory, they are often far slower.

    Pages that will all be used cost half as much if they are taken `at_once`.
    """
    try:
        if not hasattr(mmap, "MAP_PRIVATE"):
            return mmap.mmap(-1, nbytes)
        return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | (getattr(mmap, "MAP_POPULATE", 0) if at_once else 0))
    except OSError as error:
        raise MemoryError from error


def _is_windows() -> bool:
    return os.path.sep == "\\"


def with_slashes(path: str) -> str:
    """Windows takes either separator, and the rest of this package knows only one."""
    return path.replace(os.path.sep, "/")


def comparable(path: str) -> str:
    """The same text for paths that this system's usual file system takes for one."""
    return unicodedata.normalize("NFC", path).casefold() if _is_windows() or sys.platform == "darwin" else path


def is_plain(relative: str) -> bool:
    """Whether this system takes each name between the slashes for that of an ordinary file in its folder."""
    return not (_is_windows() and _MISREAD_BY_WINDOWS.search(relative))


def open_for_reading(path: str) -> int:
    return os.open(path, os.O_RDONLY | _NO_WAITING | _BINARY)


def read_at(path: str, view: memoryview, offset: int) -> int:
    """Fills `view`, unless the file ends first. Returns how many bytes were read."""
    descriptor = open_for_reading(path)
    try:
        return fill(descriptor, view, offset)
    finally:
        os.close(descriptor)


def fill(descriptor: int, view: memoryview, offset: int) -> int:
    """`read_at` for an open file. Threads must not share a descriptor, since some systems have to seek."""
    done = 0
    while done < len(view) and (got := _read_some(descriptor, view[done : done + _MOST_BYTES_A_CALL], offset + done)):
        done += got
    return done


def _read_some(descriptor: int, view: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [view], offset)
    os.lseek(descriptor, offset, os.SEEK_SET)
    return io.FileIO(descriptor, closefd=False).readinto(view) or 0


def open_for_writing(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | _BINARY, 0o666)


def open_past_the_cache(path: str) -> int | None:
    """None where the system or the file system has no direct writes."""
    with suppress(OSError, AttributeError):
        return os.open(path, os.O_WRONLY | os.O_DIRECT)
    return None


def write_at(descriptor: int, view: memoryview, offset: int) -> None:
    """Threads must not share a descriptor, since some systems have to seek."""
    done = 0
    while done < len(view):
        done += _write_some(descriptor, view[done : done + _MOST_BYTES_A_CALL], offset + done)


def _write_some(descriptor: int, view: memoryview, offset: int) -> int:
    if hasattr(os, "pwritev"):
        return os.pwritev(descriptor, [view], offset)
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, view)


def sync_folder(path: str) -> None:
    """Does nothing where folders cannot be synced: on Windows, and on some network and FUSE file systems."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
        if hasattr(_fcntl, "F_FULLFSYNC"):  # macOS's fsync leaves the data, of files too, in the drive's own cache
            _fcntl.fcntl(descriptor, _fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EBADF, errno.EACCES, errno.ENOTTY):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def opened_folder(path: str) -> Iterator[int]:
    """A descriptor to lock. Windows cannot open a folder, so there an empty file stands in for it."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:
        descriptor = open_for_writing(_stand_in(path))
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _stand_in(folder: str) -> str:
    """Among the user's temporary files, since one in the folder would become part of a checkpoint."""
    import hashlib
    import tempfile

    digest = hashlib.sha256(os.fsencode(os.path.normcase(os.path.realpath(folder)))).hexdigest()
    return os.path.join(tempfile.gettempdir(), f"checkpoint-bridge-{digest[:32]}.lock")


def lock(descriptor: int) -> bool:
    """Waits for the lock, which lasts until the descriptor is closed or the process dies. False if there are none."""
    with suppress(OSError):  # some network file systems cannot lock
        if _fcntl:
            _fcntl.flock(descriptor, _fcntl.LOCK_EX)
        elif _msvcrt:
            while not _lock_if_free(descriptor):  # Windows's own wait gives up after ten seconds
                time.sleep(_PAUSE_SECONDS)
        return bool(_fcntl or _msvcrt)
    return False


def is_on_own_disk(descriptor: int) -> bool:
    """Whether Linux says that no other host can reach the file. NFS keeps the lock on a folder to one host."""
    device = os.fstat(descriptor).st_dev
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        number = b"%d:%d" % (os.major(device), os.minor(device))
        for line in mounts:
            if line.split()[2] == number:
                return line.partition(b" - ")[2].split()[0] in _OWN_DISKS
    return False


def name_of_lock(descriptor: int) -> str:
    """The same in every process that a lock on this file keeps out, and in no other."""
    boot = ""  # hosts may have the same name
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        boot = file.read()
    found = os.fstat(descriptor)
    return f"{zlib.crc32(os.fsencode(f'{platform.node()} {boot} {found.st_dev} {found.st_ino}')):08x}"


def _lock_if_free(descriptor: int) -> bool:
    try:
        if _fcntl:
            _fcntl.flock(descriptor, _fcntl.LOCK_EX | _fcntl.LOCK_NB)
        elif _msvcrt:
            _msvcrt.locking(descriptor, _msvcrt.LK_NBLCK, 1)
        else:
            return False
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_locked(path: str) -> bool:
    """True, too, where that cannot be told."""
    try:
        descriptor = os.open(path, os.O_WRONLY | _BINARY)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    try:
        return not _lock_if_free(descriptor)
    except OSError:
        return True
    finally:
        os.close(descriptor)


def replace(source: str, destination: str) -> None:
    """Moves a file over a file, or a folder over an empty folder, if there is one."""
    if _is_windows():
        if os.path.isdir(source) and os.path.isdir(destination):
            os.rmdir(destination)
        for _ in range(_MOST_PAUSES):
            with suppress(PermissionError):  # while a reader or a virus scanner has a file open
                return os.replace(source, destination)
            time.sleep(_PAUSE_SECONDS)
    os.replace(source, destination)


def rename_folder(source: str, destination: str) -> bool:
    """False where that cannot be done: gcsfuse answers EMFILE for a folder that holds anything, and overlayfs EXDEV."""
    try:
        replace(source, destination)
    except OSError as error:
        if error.errno not in _CANNOT_MOVE_A_FOLDER:
            raise
        return False
    return True


def give_to(path: str, user: int, group: int) -> bool:
    """Sets a file's owner and group, as far as this user may. Returns whether it has that group."""
    if not hasattr(os, "chown"):
        return True
    for owner in (user, -1):
        with suppress(OSError):
            os.chown(path, owner, group)
            return True
    return False


def copy_access_list(source: str, destination: str) -> None:
    """Linux's. With one, the group bits of a mode are only a limit on the entries in the list."""
    if hasattr(os, "getxattr"):
        with suppress(OSError):
            os.removexattr(destination, _ACCESS_LIST)
        with suppress(OSError):
            os.setxattr(destination, _ACCESS_LIST, os.getxattr(source, _ACCESS_LIST))


def exchange(a: str, b: str) -> bool:
    """Swaps two folders atomically. False where the system or the file system cannot."""
    if _is_windows():
        return False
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
    if failed and code not in _CANNOT_MOVE_A_FOLDER:
        raise OSError(code, os.strerror(code))
    return not failed
