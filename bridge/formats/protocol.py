"""What a format must provide. `table.py` lists the ones that exist."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import BridgeError
from bridge.core.regions import Region, Shape
from bridge.core.tensor import TensorRecord
from bridge.storage.local import LocalPath
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.writer_protocol import Order, Writer


class StoredAs(StrEnum):
    """What the path of a checkpoint names."""

    FILE = "file"
    FOLDER = "folder"
    PREFIX = "prefix"  # of several files' names


class Format(ABC):
    """A kind of checkpoint on disk: how it is recognised and read.

    Every command imports every format, so each imports its parsers and its writer only when they are used.
    """

    name: str
    title: str  # what users call it
    stored_as: StoredAs
    members: frozenset[str] = frozenset()  # files in a folder of this format, any of which a user may point at
    suffixes: tuple[str, ...] = ()  # a destination that ends in one of these asks for this format
    is_export = False  # made for inference, so in a folder it counts only where there is no checkpoint

    def sniff_file(self, file: Location, head: bytes) -> bool:
        """Whether a file, which starts with `head`, is a checkpoint of this format."""
        return False

    def sniff_folder(self, folder: Location, entries: Sequence[str]) -> bool:
        """Whether a folder is itself one checkpoint of this format."""
        return False

    def sniff_prefix(self, prefix: Location) -> bool:
        return False

    def is_shard(self, name: str, siblings: Sequence[str]) -> bool:
        """Whether a file is only a part of the checkpoint that one of its siblings lists."""
        return False

    def is_shadowed(self, file: Location, siblings: Sequence[str]) -> bool:
        """Whether a file of this format gives way to another form of the same checkpoint beside it."""
        return False

    @abstractmethod
    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        """Reads metadata alone. A format whose names are stored with it can leave `naming` to the caller."""

    def as_template(self) -> WrittenFormat | None:
        """The format that is written when a checkpoint of this one is given as `like=`."""
        return None


class WrittenFormat(Format):
    """A format that is written too. It declares what it can do, so that no caller need know it by name."""

    needs_template = False
    keeps_metadata = False
    holds_string_arrays = True
    holds_items = False  # a step has named parts, which can be saved one by one
    wraps = ""  # the format in which it keeps its tensors, if that has a name of its own

    @abstractmethod
    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        """Touches no file. Raises if the format cannot hold the checkpoint."""

    def as_template(self) -> WrittenFormat:
        return self

    def check_template(self, checkpoint: CheckpointRecord, template: Location) -> None:
        """Raises if a copy of the template, with these values in it, would not compute with them."""

    def can_be_named_as(self, other: Format) -> bool:
        """Whether a destination in this format may have the suffix of another."""
        return not set(other.suffixes).isdisjoint(self.suffixes)

    def is_variant_of(self, template: CheckpointRecord, written: WrittenFormat) -> bool:
        """Whether `to=` may name this format, where the template has the output written as `written`."""
        return self.name == written.name

    def can_name_item(self, item: str) -> bool:
        """False for a name that the format uses for a file of its own."""
        return True

    def replaces(self, destination: Location, file: Location) -> bool:
        """Whether a write to `destination` could change or remove a file other than the destination itself."""
        return self.stored_as is StoredAs.FOLDER and destination.contains(file)

    def in_shards(self, shard_bytes: int) -> WrittenFormat:
        """This format, written as files of at most that size under an index."""
        raise BridgeError(f"max_shard_size= is for safetensors, and the output is {self.name}. Pass to='safetensors'")


class SplitFormat(WrittenFormat):
    """A format in which several processes can each write a part of one tensor.

    In a save by many hosts, each of its tensors of numbers has a `Divided` source, which says who writes which part.
    """

    def can_split(self, tensor: TensorRecord) -> bool:
        """False for a tensor that one process must write whole."""
        return True

    def chunk_for(self, tensor: TensorRecord, parts: Sequence[Region], most_bytes: int | None) -> Shape | None:
        """The unit of storage, which only one process can write. None if no unit fits the edges of these parts."""
        return (1,) * len(tensor.shape)


class SteppedFormat(WrittenFormat):
    """A format that has a convention for the steps of a run."""

    step_prefix = ""
    continues: frozenset[str] = frozenset()  # the formats of the runs whose naming a new step follows
    markers: frozenset[str] = frozenset()  # the files by which its own library takes a folder for a finished step

    @abstractmethod
    def is_ours(self, step: Location, template: Location | None) -> bool:
        """Whether we wrote the step, and nothing is in it but that and copies of the template's files."""

    def withdraw(self, step: Location) -> None:
        """The start of a removal, which other libraries do not notice."""
        if step.remote and self.stored_as is StoredAs.FOLDER:
            from bridge.storage import bucket_folders

            bucket_folders.claim_for_removal(step)

    def remove(self, step: Location) -> None:
        """After `withdraw`. Half of one is never taken for the whole, and what a kill leaves can be known for ours."""
        if isinstance(step, LocalPath):
            from bridge.storage import folder_moves

            folder_moves.retire(step)
        else:
            from bridge.storage import bucket_folders

            bucket_folders.remove_claimed(step, self.markers)

    def items_of(self, step: Location) -> set[str]:
        """The parts of a step that can be saved one by one."""
        return set()

    def add_item(self, step: Location, item: str, metadata: Mapping[str, Any]) -> None:
        """Records an item that has been committed inside a step."""

    def complete_after_kill(self, step: Location) -> None:
        """Adds to a finished step what its writer was killed before adding, and that other readers need."""

    def is_remnant(self, step: Location, template: Location | None) -> bool:
        """Whether an unfinished step in a bucket is what a killed save or removal of ours left."""
        return self.is_ours(step, template)

    def clear_after_kill(self, destination: Location) -> None:
        """Removes what a local write or removal, whose staging folder lies abandoned, left outside that folder."""

    def announce(self, step: Location, pruned: Sequence[Location], is_newer: Callable[[str], bool]) -> None:
        """Tells the format's own managers of a new step, and of those that are about to go.

        A step whose name `is_newer` has overtaken this one, and stays the latest.
        """


def stepped(format: WrittenFormat) -> SteppedFormat:
    if not isinstance(format, SteppedFormat):
        raise BridgeError(f"step= lays out a run as a framework's manager does, and none does so for {format.title}")
    return format
