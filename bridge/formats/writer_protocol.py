"""The shape of every writer: a plan, tasks that move the bytes, and a commit."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from bridge.core import dtypes
from bridge.core.cancellation import Tick
from bridge.core.regions import Region
from bridge.core.sources import Source, packed, raw_bytes
from bridge.core.tensor import reading
from bridge.reads import planned_scans
from bridge.storage.location import Location
from bridge.storage.paths import locate
from bridge.storage.task_files import TaskFile
from bridge.storage.transaction import Transaction

T = TypeVar("T")
Written = Mapping[str, Any]  # what a commit needs to know of the bytes, such as places and checksums, as JSON can hold


class Task(Protocol):
    """Plain data that writes some tensors when called, and is safe to repeat."""

    @property
    def nbytes(self) -> int: ...

    def __call__(self, tick: Tick) -> Written: ...


class Item(Protocol):
    """A tensor, as a task has it."""

    @property
    def name(self) -> str: ...

    @property
    def source(self) -> Source: ...

    @property
    def nbytes(self) -> int: ...

    def blocks(self, block_bytes: int) -> list[Region]:
        """What the task will ask of `planned_scans.scan`."""


class TensorTask(ABC):
    """A task that says what it will read, so that its reads can be planned with those of others."""

    block_bytes: int

    @property
    @abstractmethod
    def items(self) -> Sequence[Item]: ...

    @property
    @abstractmethod
    def folder(self) -> Location:
        """That it writes in."""


@dataclass(frozen=True)
class Order:
    """Where a checkpoint is to be written, and in what portions."""

    destination: Location
    overwrite: bool
    block_bytes: int  # read at a time
    task_bytes: int  # written by a task, unless one tensor is larger
    scattered: bool  # tasks may run on other machines, late or more than once, so no two may share a file
    template: Location | None = None
    item: str = ""  # where the format has steps that hold items, the one that the checkpoint is to be
    is_step: bool = False  # of a run, which `keep=` may remove later


class Draft(NamedTuple):
    """A write in progress. It is text, so that the process that commits can tell the others."""

    root: str  # the staging folder
    token: str = ""  # whatever else the format's tasks need to name their files


class Share(NamedTuple):
    """One process's part in a write. Whole tensors are divided among the first `hosts` processes."""

    rank: int = 0
    hosts: int = 1

    def of(self, items: Sequence[T], size_of: Callable[[T], int]) -> list[T]:
        if self.hosts == 1:
            return list(items) if self.rank == 0 else []
        loads, mine = [0] * self.hosts, []
        for item in items:
            rank = loads.index(min(loads))
            loads[rank] += size_of(item)
            if rank == self.rank:
                mine.append(item)
        return mine


class Writer(ABC):
    """A plan for one write. Every process that has the same checkpoint and order makes the same plan.

    Any process may run `tasks`. One alone, the driver, holds `staged`, and calls `commit` inside it once all tasks are
    done. `storage/transaction.py` has the rules that keep writers, and executions of one task, apart.
    """

    order: Order
    transaction: Transaction

    @abstractmethod
    def check(self) -> None:
        """Raises if the destination must not be written."""

    @contextmanager
    def staged(self) -> Iterator[Draft]:
        """Checks, and makes room. Nothing of the checkpoint counts unless `commit` is called within."""
        with self.transaction.begun():
            yield Draft(self.transaction.scratch.url, self.token())

    def token(self) -> str:
        """The draft's. It is asked of the driver alone, once the transaction has begun."""
        return self.transaction.token

    def task_file(self, draft: Draft, target: Location) -> TaskFile:
        return self.transaction.task_file(target, locate(draft.root), self.order.scattered)

    @abstractmethod
    def tasks(self, draft: Draft, share: Share) -> Sequence[Task]: ...

    @abstractmethod
    def commit(self, draft: Draft, written: Written) -> None:
        """Makes the metadata from the merged results of all tasks, and commits the transaction."""

    def close(self) -> None:
        """Lets go of the tensors. It and its transaction refer to each other, and would hold them until collected."""
        vars(self).clear()


class Stored(NamedTuple):
    """A whole tensor, to be written as it is."""

    key: str
    name: str  # for errors
    source: Source
    nbytes: int

    def blocks(self, block_bytes: int) -> list[Region]:
        return self.source.slabs(block_bytes)


class FileTask(TensorTask):
    """A task that writes in one file."""

    file: TaskFile | Location

    @property
    def folder(self) -> Location:
        return self.file.parent

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for item in self.items)


@dataclass(frozen=True)
class AppendTensors(FileTask):
    """Writes `header`, then whole tensors back to back, from an offset."""

    file: TaskFile
    offset: int
    tensors: Sequence[Stored]
    block_bytes: int
    header: bytes = b""

    @property
    def items(self) -> Sequence[Stored]:
        return self.tensors

    def __call__(self, tick: Tick) -> Written:
        written: dict[str, Any] = {}
        with self.file.sink(written, self.offset, min(self.block_bytes, self.nbytes)) as sink:
            sink.write(self.header)
            for _, name, source, _ in self.tensors:
                with reading(name):
                    if source.dtype in dtypes.OPAQUE:
                        data, _crc = packed(source)
                        sink.write(data)
                        tick(len(data))
                    else:
                        for block in planned_scans.scan(source, source.slabs(self.block_bytes)):
                            raw = raw_bytes(block)
                            sink.write(raw)
                            tick(raw.size)
        return written


def back_to_back(
    file: TaskFile, groups: Sequence[Sequence[Stored]], order: Order, header: bytes = b""
) -> list[AppendTensors]:
    """Tasks that together fill one file."""
    tasks, offset = [], 0
    for group in groups:
        tasks.append(AppendTensors(file, offset, group, order.block_bytes, header))
        offset += len(header) + tasks[-1].nbytes
        header = b""
    return tasks
