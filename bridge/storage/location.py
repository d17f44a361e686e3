"""The few operations that formats need from a file system or a bucket."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self, TypeVar

from bridge.core import limits
from bridge.core.errors import DamagedError, FormatError, damaged
from bridge.storage import system
from bridge.storage.versions import ANY, Version, Versions

T = TypeVar("T")
R = TypeVar("R")
LFS_POINTER = b"version https://git-lfs"
READ_AHEAD_BYTES = 64 << 10
MACOS_FOLDER = "__MACOSX"
TURN_MARK = ".bridge-turn-"


class Sink(Protocol):
    def write(self, data: Any) -> None:
        """Appends a flat buffer of bytes, which the caller may reuse afterwards."""


@dataclass(frozen=True, order=True)
class Location(ABC):
    """With `versions`, which all that is derived from it shares, a file that has changed raises."""

    url: str
    versions: Versions | None = field(default=None, compare=False, repr=False)
    remote: ClassVar[bool]

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return type(self)(self.url.rpartition("/")[0] or "/", self.versions)

    def __truediv__(self, relative: str) -> Self:
        """The only way from a name inside a checkpoint to a file, so no such name can lead outside."""
        if not stays_inside(relative):
            raise DamagedError(f"{self} refers to {relative!r}, which is outside it. Such references are not followed")
        if not (self.remote or system.is_plain(relative)):
            raise DamagedError(f"{self} refers to {relative!r}, which Windows would take for another file. Use WSL")
        return type(self)(f"{self.url.rstrip('/')}/{relative}", self.versions)

    def suffixed(self, suffix: str) -> Self:
        return type(self)(self.url + suffix, self.versions)

    def contains(self, other: Location) -> bool:
        inner, outer = f"{other.resolved()}/", self.resolved().url.rstrip("/") + "/"
        if self.remote:
            return inner.startswith(outer)
        return system.comparable(inner).startswith(system.comparable(outer))

    def resolved(self) -> Self:
        return self

    def unchanging(self, anew: bool = True) -> AbstractContextManager[None]:
        """Within this, answers may be remembered. Unless `anew`, it shares those of a block around it."""
        return nullcontext()

    def names_now(self) -> list[str]:
        """As `names`, but not from memory. If they have changed, all that was remembered is forgotten."""
        return self.names()

    def pinned(self) -> Self:
        """From here on, each file must stay as it is when first looked at."""
        return type(self)(self.url, self.versions or Versions())

    def pinned_with(self, inside: str) -> Self:
        """Apart from any earlier pins, the folder `inside` must stay as it is now: a new file is a change too."""
        folder = self / inside
        found = folder.files()
        seen = {f"{folder}/{name}": version for name, version in found.items() if version}
        return type(self)(self.url, Versions(seen, folder.url if len(seen) == len(found) else None))

    def pin(self, prefix: str) -> None:
        """Pins now, without reading them, the files in this folder whose names start with `prefix`."""
        if self.versions is not None:
            for name, version in self.files(prefix).items():
                if version:
                    self.versions.seen.setdefault((self / name).url, version)

    def check_pins(self) -> None:
        for url in list(self.versions.seen if self.versions else ()):
            type(self)(url, self.versions).look()

    def look(self) -> None:
        """Checks a pinned file's version."""
        self.size()

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """The function's result for each item. In a bucket, where each would wait for answers, they run together."""
        return [function(item) for item in items]

    def is_file(self) -> bool:
        return self.size() is not None

    def head(self, size: int = 512) -> bytes:
        return self.read_range(0, min(size, self.size() or 0))

    def read(self) -> bytes:
        """A whole metadata file."""
        size = self.size()
        if size is None:
            raise self.missing()
        limits.check(size, limits.METADATA_BYTES, "the size of the metadata", self)
        data = self.read_range(0, size)
        self.refuse_pointer(data)
        return data

    def open(self) -> io.BufferedReader[io.RawIOBase]:
        """A seekable view that reads only the ranges asked of it, for parsers and libraries that want a file."""
        size = self.size()
        if size is None:
            raise self.missing()
        return io.BufferedReader(_Seekable(self, size), READ_AHEAD_BYTES)

    def read_range(self, offset: int, size: int) -> bytes:
        if size > 1 << 20:
            self.require(offset + size)
        buffer = bytearray(size)
        if size:
            self.read_into(offset, buffer)
        return bytes(buffer)

    def prefetch(self, spans: Iterable[range]) -> None:
        """Tells of small parts of a pinned file that a parser will read within `unchanging`."""
        return None

    def prefetch_starts(self, names: Iterable[str]) -> None:
        """Tells of files in this folder that will be read, or looked for, within `unchanging`."""
        return None

    def require(self, end: int) -> None:
        size = self.size()
        if size is None:
            raise self.missing()
        if size < end:
            self.refuse_pointer(self.head())
            raise damaged(self, f"it is truncated to {size:,} bytes, and {end:,} are needed")

    def missing(self) -> DamagedError:
        return DamagedError(
            f"the file {self} is missing. Copy the whole checkpoint again, with all its data files. "
            "If it was replaced or pruned after the checkpoint was opened, open that again"
        )

    def refuse_pointer(self, head: bytes) -> None:
        if head.startswith(LFS_POINTER):
            raise FormatError(f"{self} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository")

    @abstractmethod
    def size(self) -> int | None:
        """None unless this is a file."""

    @abstractmethod
    def modified(self) -> float:
        """When a file was last written, or the newest file in a folder, in seconds; 0 if there is none."""

    @abstractmethod
    def files(self, prefix: str = "") -> dict[str, Version | None]:
        """All below this folder but folders, by relative paths that start with `prefix`. Only a file has a version."""

    @abstractmethod
    def is_dir(self) -> bool: ...

    @abstractmethod
    def names(self, prefix: str = "") -> list[str]:
        """The sorted entries of a folder that start with `prefix`; none if this is not a folder."""

    @abstractmethod
    def read_into(self, offset: int, buffer: Any) -> None:
        """Fills a flat buffer of bytes, or raises."""

    @abstractmethod
    def sink(self, offset: int = 0, buffer_bytes: int = 0) -> AbstractContextManager[Sink]:
        """Writes that are durable once the block ends. Nothing is truncated, so repeating them is harmless."""

    @abstractmethod
    def version(self) -> Version | None:
        """Of the file as it is now, for `publish` to expect. None if there is none."""

    @abstractmethod
    def publish(self, data: bytes, expected: Version | None = ANY) -> bool:
        """Makes a whole file appear at once, in place of the version `expected`. False if that is not what is there."""

    @abstractmethod
    def make_dir(self) -> None: ...

    @abstractmethod
    def remove(self) -> None:
        """Removes a file or a folder, if it is there."""

    def write(self, data: bytes) -> None:
        with self.sink() as sink:
            sink.write(data)


def is_litter(name: str) -> bool:
    """Whether an entry of this name is no part of any checkpoint, because macOS or a writer's turn left it."""
    return name.startswith(("._", TURN_MARK)) or name in (".DS_Store", MACOS_FOLDER)


def stays_inside(relative: str) -> bool:
    return "\0" not in relative and not {"", ".", ".."}.intersection(relative.split("/"))


class _Seekable(io.RawIOBase):
    def __init__(self, file: Location, size: int) -> None:
        self.file = file
        self.size = size
        self.at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self.at, io.SEEK_END: self.size}[whence]
        if at < 0:
            raise OSError(f"cannot seek to before the start of {self.file}")
        self.at = at
        return at

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self.size - self.at))
        if count:
            self.file.read_into(self.at, memoryview(buffer)[:count])
        self.at += count
        return count
