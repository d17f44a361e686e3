"""Local files. Reads go straight into the caller's buffer."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

from bridge.core.errors import StorageError, damaged
from bridge.storage import system
from bridge.storage.location import Location, Sink
from bridge.storage.sinks import BulkSink, PlainSink


@contextmanager
def attempting(action: str, where: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _refused(action, where, error) from error


def _refused(action: str, where: object, error: OSError) -> StorageError:
    return StorageError(f"cannot {action} {where}: {error.strerror or error}. Mend that and run again")


class LocalPath(Location):
    remote = False

    def resolved(self) -> Self:
        return type(self)(os.path.realpath(self.url))

    def _stat(self) -> os.stat_result | None:
        try:
            return os.stat(self.url)
        except (FileNotFoundError, NotADirectoryError, UnicodeError):
            return None
        except OSError as error:
            raise _refused("look at", self, error) from error

    def size(self) -> int | None:
        found = self._stat()
        return found.st_size if found and stat.S_ISREG(found.st_mode) else None

    def stamp(self) -> object:
        found = self._stat()
        return found and (found.st_size, found.st_mtime_ns)

    def is_dir(self) -> bool:
        found = self._stat()
        return found is not None and stat.S_ISDIR(found.st_mode)

    def names(self, prefix: str = "") -> list[str]:
        with attempting("list", self), suppress(FileNotFoundError, NotADirectoryError):
            return sorted(name for name in os.listdir(self.url) if name.startswith(prefix))
        return []

    def read_into(self, offset: int, buffer: Any) -> None:
        view = memoryview(buffer)
        end = offset + len(view)
        try:
            got = system.read_at(self.url, view, offset)
        except (OSError, OverflowError, UnicodeError) as error:
            self.require(end)
            raise StorageError(f"cannot read {self}: {error}. Mend that and run again") from error
        if got < len(view):
            self.require(end)
            raise damaged(self, "it changed while it was being read")

    @contextmanager
    def sink(self, offset: int = 0, buffer_bytes: int = 0) -> Iterator[Sink]:
        with attempting("write", self), ExitStack() as cleanup:
            place = (self.url, offset, cleanup)
            sink = BulkSink(*place, buffer_bytes) if buffer_bytes else PlainSink(*place)
            yield sink
            sink.finish()

    def publish(self, data: bytes, replace: bool = True) -> bool:
        """The caller holds the lock on the folder."""
        if not replace and self.is_file():
            return False
        draft = self.parent / f".{self.name}.bridge-draft"
        draft.remove()
        draft.write(data)
        draft.rename(self)
        self.parent.sync()
        return True

    def kvstore_spec(self) -> dict[str, Any]:
        return {"driver": "file", "path": self.url + "/"}

    def make_dir(self) -> None:
        if not self.is_dir():
            self.parent.make_dir()
            with attempting("create the folder", self):
                os.makedirs(self.url, exist_ok=True)
            self.parent.sync()

    def rename(self, to: Location) -> None:
        with attempting("move into place", to):
            os.rename(self.url, to.url)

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
