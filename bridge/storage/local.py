"""Local files. Reads go straight into the caller's buffer."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

from bridge.core.errors import StorageError
from bridge.storage import permissions, system
from bridge.storage.location import MACOS_FOLDER, Location, Sink, is_litter
from bridge.storage.sinks import BulkSink, PlainSink
from bridge.storage.versions import ANY, Version, changed

_CLOCK_TICK_SECONDS = 2  # the coarsest of any file system


@contextmanager
def attempting(action: str, where: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _refused(action, where, error) from error


def _refused(action: str, where: object, error: OSError) -> StorageError:
    return StorageError(f"cannot {action} {where}: {error.strerror or error}. Mend that and run again")


def _version(found: os.stat_result) -> Version:
    return b"[%d %d %d]%d." % (found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def _is_recent(found: os.stat_result) -> bool:
    """Only the inode tells two files of one clock tick apart. But mounts of a bucket give one file several inodes."""
    return time.time() - found.st_mtime < _CLOCK_TICK_SECONDS


def _version_to_keep(found: os.stat_result) -> Version:
    version = _version(found)
    return version if _is_recent(found) else version[: version.index(b"]") + 1]


class LocalPath(Location):
    """A file or a folder on a file system."""

    remote = False

    @property
    def parent(self) -> Self:
        return type(self)(system.with_slashes(os.path.dirname(self.url)), self.versions)

    def resolved(self) -> Self:
        return type(self)(system.with_slashes(os.path.realpath(self.url)))

    def _stat(self) -> os.stat_result | None:
        try:
            return os.stat(self.url)
        except (FileNotFoundError, NotADirectoryError, UnicodeError):
            return None
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:  # as a long name is with the suffix of some format
                return None
            raise _refused("look at", self, error) from error

    def size(self) -> int | None:
        found = self._stat()
        if found is None or not stat.S_ISREG(found.st_mode):
            if self.versions is not None:
                self.versions.check(self.url, None)
            return None
        if self.versions is not None:
            is_new = self.url not in self.versions.seen
            self.versions.check(self.url, _version(found), _version_to_keep(found) if is_new else None)
        return found.st_size

    def stamp(self, to_keep: bool) -> str:
        """What tells a file from one that replaces it, whatever is done to its mode; empty if it is no file.

        A later stamp starts with the one that was kept.
        """
        found = self._stat()
        if found is None or not stat.S_ISREG(found.st_mode):
            return ""
        stamp = f"{found.st_size} {found.st_mtime_ns} "
        return stamp if to_keep and not _is_recent(found) else f"{stamp}{found.st_ino} "

    def modified(self) -> float:
        times = [found.st_mtime for name in self.files() if (found := (self / name)._stat())]
        return max(times, default=found.st_mtime if (found := self._stat()) else 0)

    def files(self, prefix: str = "") -> dict[str, Version | None]:
        """A link to a folder is listed, and not followed."""
        listed: dict[str, Version | None] = {}
        pending = self.names(prefix)
        while pending:
            name = pending.pop()
            child = LocalPath(f"{self.url}/{name}")
            found = child._stat()
            if found and stat.S_ISDIR(found.st_mode) and not os.path.islink(child.url):
                pending += [f"{name}/{inner}" for inner in child.names()]
            else:
                listed[name] = _version_to_keep(found) if found and stat.S_ISREG(found.st_mode) else None
        return listed

    def is_dir(self) -> bool:
        found = self._stat()
        return found is not None and stat.S_ISDIR(found.st_mode)

    def names(self, prefix: str = "") -> list[str]:
        with attempting("list", self), suppress(FileNotFoundError, NotADirectoryError):
            return sorted(name for name in os.listdir(self.url) if name.startswith(prefix) and self._counts(name))
        return []

    def _counts(self, name: str) -> bool:
        """macOS makes only one folder of its own, so any other is the user's, whatever it is called."""
        return not is_litter(name) or (name != MACOS_FOLDER and os.path.isdir(f"{self.url}/{name}"))

    def read_into(self, offset: int, buffer: Any) -> None:
        if self.versions is not None and self.url not in self.versions.seen:
            self.look()
        view = memoryview(buffer)
        end = offset + len(view)
        try:
            got = system.read_at(self.url, view, offset)
        except (OSError, OverflowError, UnicodeError) as error:
            self.require(end)
            raise StorageError(f"cannot read {self}: {error}. Mend that and run again") from error
        if self.versions is not None:
            self.look()  # afterwards, since a file that is unchanged now was unchanged during the read
        if got < len(view):
            self.require(end)
            raise changed(self)

    @contextmanager
    def sink(self, offset: int = 0, buffer_bytes: int = 0) -> Iterator[Sink]:
        with attempting("write", self), ExitStack() as cleanup:
            place = (self.url, offset, cleanup)
            sink = BulkSink(*place, buffer_bytes) if buffer_bytes else PlainSink(*place)
            yield sink
            sink.finish()

    def version(self) -> Version | None:
        return self.stamp(to_keep=True).encode() or None

    def publish(self, data: bytes, expected: Version | None = ANY) -> bool:
        """The caller holds the lock on the folder."""
        now = self.stamp(to_keep=False).encode()
        if expected != ANY and not (now.startswith(expected) if expected else not now):
            return False
        file = self.resolved()
        draft = file.parent / f".{file.name}.bridge-draft"
        draft.remove()
        with draft.sink() as sink:
            permissions.copy([file], [draft])
            sink.write(data)
        draft.rename(file)
        file.parent.sync()
        return True

    def make_dir(self) -> None:
        if not self.is_dir():
            if self.parent != self:  # as it is for a drive that is not there
                self.parent.make_dir()
            with attempting("create the folder", self):
                os.makedirs(self.url, exist_ok=True)
            self.parent.sync()

    def link(self, to: LocalPath) -> None:
        """A second name for a file, or for each file in a folder. Where there are no hard links, a copy."""
        import shutil

        if self.is_dir():
            to.make_dir()
            permissions.copy([self], [to])
            for name in self.names():
                (self / name).link(to / name)
            to.sync()
            return
        try:
            os.link(self.url, to.url)
        except OSError:
            with attempting("copy", self), open(self.url, "rb") as source, to.sink() as sink:
                permissions.copy([self], [to])
                shutil.copyfileobj(source, sink)

    def rename(self, to: Location) -> None:
        with attempting("move into place", to):
            system.replace(self.url, to.url)

    def sync(self) -> None:
        """Makes a folder's entries durable."""
        with attempting("sync", self):
            system.sync_folder(self.url)

    def remove(self) -> None:
        import shutil

        with attempting("remove", self), suppress(FileNotFoundError):
            if os.path.isdir(self.url) and not os.path.islink(self.url):
                shutil.rmtree(self.url)
            else:
                os.unlink(self.url)
