"""The one protocol by which every format commits, locally and in a bucket.

1. The driver notes what is at the destination.
2. Each execution of a task writes where nothing else does, and returns a receipt.
3. The driver puts the files of those receipts in place, and then makes one change that commits them all. That change
   is refused if another writer has committed since step 1.
4. It removes the checkpoint that it replaced, and the files of writers that can now no longer commit.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

from bridge.core.errors import DamagedError, DestinationError, StorageError
from bridge.storage.location import Location
from bridge.storage.task_files import Isolation, TaskFile

Content = bytes | str  # a file's bytes, or the receipt of a task that wrote it


class Superseded(DestinationError):
    """Another writer got to the destination while this one was writing."""


def superseded(destination: Location) -> Superseded:
    return Superseded(
        f"another writer finished {destination} first, or took it over, so this checkpoint is not saved. "
        "Use a path or a step for each writer"
    )


class Transaction(ABC):
    """One write, from the first look at its destination to its commit. `check` raises if that must not be written."""

    scratch: Location  # the staging folder, once the transaction has begun

    def __init__(self, destination: Location, check: Callable[[], None]) -> None:
        self.destination = destination
        self.check = check
        self.check_name: Callable[[], None] = lambda: None  # raises if another kind of checkpoint has taken the name
        self.look_ahead: Callable[[], None] = lambda: None  # asks a bucket what `check` will, outside the destination
        self.token = os.urandom(4).hex()  # for names that no other writer has

    @abstractmethod
    def begun(self) -> AbstractContextManager[None]:
        """Checks and notes the destination, and makes room. What has not been committed goes when the block ends."""

    def task_file(self, target: Location, scratch: Location, is_scattered: bool) -> TaskFile:
        """Any process may ask, with the `scratch` of the one that began the transaction."""
        return TaskFile(target, scratch, Isolation.OWN_NAME if is_scattered else Isolation.NONE)

    @contextmanager
    def _blaming_a_rival(self, has_lost: Callable[[], bool]) -> Iterator[None]:
        """A winner removes files and uploads that the losers are still using. They are told why those have gone."""
        try:
            yield
        except (StorageError, DamagedError) as error:
            with suppress(StorageError, DamagedError):
                if has_lost():
                    raise self.superseded() from error
            raise

    def superseded(self) -> Superseded:
        return superseded(self.destination)


class OtherForm(NamedTuple):
    """A second file by which the same checkpoint can open, such as an index of shards. A commit removes it."""

    file: Location
    is_preferred: bool  # by readers, so that the commit counts only once it has gone


class FileTransaction(Transaction):
    """A write that commits by replacing one file, `destination`, which may refer to data files beside it.

    `data_files` lists those that are there, or of them those that a commit may remove. `is_data_file` knows their
    names, by which a bucket's unfinished uploads are found.
    """

    def __init__(
        self,
        destination: Location,
        check: Callable[[], None],
        data_files: Callable[[], Sequence[Location]] = tuple,
        other: OtherForm | None = None,
        is_data_file: Callable[[str], bool] = lambda name: False,
    ) -> None:
        super().__init__(destination, check)
        self.data_files = data_files
        self.other = other
        self.is_data_file = is_data_file

    def leftovers(self) -> Collection[str]:
        """The names of the data files that a killed commit with an `other` form was placing or removing."""
        return ()

    @abstractmethod
    def commit(self, content: Content, data: Mapping[Location, Content], reserved: Collection[Location] = ()) -> None:
        """The old checkpoint must not use the names in `data`. `reserved` are data files that are in place already."""


class FolderTransaction(Transaction):
    """A write of a whole folder, whose files are named by their paths inside it."""

    @abstractmethod
    def file(self, path: str) -> Location:
        """Where the driver is to write one."""

    @abstractmethod
    def make_dir(self, path: str) -> None:
        """A folder that is to be there even if it stays empty."""

    @abstractmethod
    def add(self, path: str, receipt: str) -> None:
        """Takes one that a task wrote."""

    @abstractmethod
    def commit(self, marker: str, is_of_format: Callable[[str], bool] = lambda path: False) -> None:
        """`marker` makes the folder a checkpoint in a bucket, where other files `is_of_format` are then removed."""

    def write(self, files: Mapping[str, bytes]) -> None:
        for path, data in files.items():
            self.file(path).write(data)
