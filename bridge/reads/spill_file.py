"""Keeps values that were read before their turn: in memory while there is room, and then in a temporary file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Generic, TypeVar

from bridge.core.errors import StorageError
from bridge.core.lazy import np

K = TypeVar("K")


@dataclass(slots=True)
class SpillQueue(Generic[K]):
    """The pieces that wait for one reader. Those in the file lie together, so they are read back in one sweep."""

    nbytes: int  # of all the pieces that can come
    held: list[tuple[K, np.ndarray]] = field(default_factory=list)
    spilled: list[K] = field(default_factory=list)
    start: int = 0
    end: int = 0


class SpillFile:
    """The file has no name, so nothing is left behind. With no `folder`, it goes where temporary files do."""

    def __init__(self, room: int, folder: str | None) -> None:
        self.room, self.folder = room, folder
        self._file: IO[bytes] | None = None
        self._queues_in_file = self._file_end = 0

    def put(self, queue: SpillQueue[K], key: K, values: np.ndarray) -> None:
        if values.nbytes <= self.room:
            self.room -= values.nbytes
            queue.held.append((key, values.copy()))
            return
        if not queue.spilled:
            queue.start = queue.end = self._file_end if self._queues_in_file else 0
            self._queues_in_file, self._file_end = self._queues_in_file + 1, queue.start + queue.nbytes
        with self._file_at(queue.end) as file:
            file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
            file.flush()
        queue.end += values.nbytes
        queue.spilled.append(key)

    def take_held(self, queue: SpillQueue[K]) -> Iterator[tuple[K, np.ndarray]]:
        while queue.held:
            key, values = queue.held.pop()
            self.room += values.nbytes
            yield key, values

    def take_spilled(self, queue: SpillQueue[K], out: np.ndarray) -> None:
        """Fills a contiguous buffer with the next of the pieces that `queue.spilled` lists."""
        with self._file_at(queue.start) as file:
            file.readinto(out.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
        queue.start += out.nbytes
        if queue.start == queue.end:
            self._queues_in_file -= 1

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # it would try a failed write again
                self._file.close()

    @contextmanager
    def _file_at(self, offset: int) -> Iterator[IO[bytes]]:
        import tempfile

        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
            self._file.seek(offset)
            yield self._file
        except OSError as error:
            raise StorageError(
                f"rearranging it takes more than the memory budget, and a temporary file in "
                f"{self.folder or tempfile.gettempdir()} failed: {error.strerror}. Make room there, or raise memory="
            ) from error
