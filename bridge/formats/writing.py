"""What all writers share: the job that runs their tasks, and the rules for a destination."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from bridge.core import dtypes, packing
from bridge.core.errors import DestinationError
from bridge.core.sources import Source, packed, raw_bytes
from bridge.core.tensor import reading
from bridge.storage import staging
from bridge.storage.location import Location

T = TypeVar("T")
Tick = Callable[[int], None]


class Task(Protocol):
    """Plain data that writes some tensors when called, and is safe to repeat."""

    @property
    def nbytes(self) -> int: ...

    @property
    def held_bytes(self) -> int:
        """The largest object that it must buffer whole."""

    def __call__(self, tick: Tick) -> Any: ...


@dataclass(frozen=True)
class Job:
    run: Callable[[Sequence[Task]], list[Any]]
    overwrite: bool
    block_bytes: int  # read at a time
    task_bytes: int  # written by a task, unless one tensor is larger
    scattered: bool  # tasks may run on other machines, so they should not share a file


def batches(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> list[list[T]]:
    groups: list[list[T]] = []
    room = -1
    for item in items:
        size = size_of(item)
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(item)
        room -= size
    return groups


@dataclass(frozen=True)
class AppendTensors:
    """Writes `header`, then whole tensors back to back, from an offset. Returns each tensor's CRC-32C."""

    file: Location
    offset: int
    tensors: Sequence[tuple[str, Source]]
    nbytes: int
    block_bytes: int
    header: bytes = b""

    @property
    def held_bytes(self) -> int:
        return self.nbytes if self.file.remote else 0

    def __call__(self, tick: Tick) -> list[int]:
        crcs = []
        with self.file.sink(self.offset, min(self.block_bytes, self.nbytes)) as sink:
            sink.write(self.header)
            for name, source in self.tensors:
                crc = 0
                with reading(name):
                    if source.dtype in dtypes.OPAQUE:
                        data, crc = packed(source)
                        sink.write(data)
                        tick(len(data))
                    else:
                        for block in source.scan(source.slabs(self.block_bytes)):
                            raw = raw_bytes(block)
                            crc = packing.crc32c(raw, crc)
                            sink.write(raw)
                            tick(raw.size)
                crcs.append(crc)
        return crcs


def taken(destination: Location) -> DestinationError:
    return DestinationError(f"{destination} exists. Pass --overwrite (overwrite=True) to replace it")


def not_a_checkpoint(destination: Location, stranger: str = "") -> DestinationError:
    cause = f"holds {stranger!r}, which is not part of a checkpoint" if stranger else "is not a checkpoint"
    return DestinationError(f"{destination} exists and {cause} of this format, so it is never replaced. Use a new path")


def not_in_a_bucket(destination: Location) -> DestinationError:
    return DestinationError(
        f"{destination} exists, and a bucket cannot overwrite a folder in one step. Use a new path or step"
    )


def check_folder(destination: Location, overwrite: bool, strangers: Callable[[Location], list[str]]) -> None:
    """`strangers` lists what in a folder is not part of a checkpoint: everything, if it holds none."""
    if destination.is_file():
        raise not_a_checkpoint(destination)
    if destination.names():
        if found := strangers(destination):
            raise not_a_checkpoint(destination, found[0])
        if not overwrite:
            raise taken(destination)


@contextmanager
def new_folder(destination: Location, check: Callable[[], None]) -> Iterator[Location]:
    """A folder to fill, which becomes the destination if the block ends well. In a bucket it is the destination."""
    check()
    if destination.remote:
        yield destination
        return
    destination = destination.resolved()
    with staging.staging(destination) as folder:
        yield folder
        with staging.locked(destination.parent):
            check()  # another writer may have finished first
            staging.move_folder(folder, destination)
