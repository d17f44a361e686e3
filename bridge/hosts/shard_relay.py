"""Takes shards from the processes that hold them to those that need them, through temporary files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from bridge.core.errors import BridgeError
from bridge.core.sources import Source
from bridge.formats.tensorflow.entry_task import WriteEntries, entry_at
from bridge.formats.writer_protocol import Stored
from bridge.hosts.channel import HostGroup
from bridge.reads import families
from bridge.reads.shard_regions import HeldPart
from bridge.storage import staging
from bridge.storage.location import Location
from bridge.storage.paths import locate
from bridge.transfer.task_runner import Runner, merged


class Parcel(NamedTuple):
    name: str  # of its tensor, for errors
    part: HeldPart
    sender: int


class Relay:
    """The files are in a folder named after `beside()`, which is made only if needed, and removed with `stack`."""

    def __init__(self, group: HostGroup, runner: Runner, beside: Callable[[], Location], stack: ExitStack) -> None:
        self.group, self.runner, self.beside, self.stack = group, runner, beside, stack
        self.folder: Location | None = None
        self.rounds = 0

    def deliver(self, parcels: Sequence[Parcel]) -> list[Source]:
        """Sources that every process can read. All must call this with the same parcels."""
        if not parcels:
            return []
        group, folder = self.group, self._folder()
        self.rounds += 1
        order, rank = self.runner.order(folder, overwrite=False), group.runtime.rank
        own = [
            Stored(str(number), name, part.source, part.source.nbytes)
            for number, (name, part, sender) in enumerate(parcels)
            if sender == rank
        ]
        tasks = [
            WriteEntries(folder / f"{self.rounds}-{rank}-{number}", 0, batch, order.block_bytes)
            for number, batch in enumerate(families.batches(own, lambda stored: stored.nbytes, order.task_bytes))
        ]
        checksums = self.runner.run(tasks)
        places: dict[str, Any] = {}
        for task in tasks:
            offset = 0
            for stored in task.tensors:
                places[stored.key] = (task.file.name, offset, stored.nbytes, checksums[stored.key])
                offset += stored.nbytes
        everyones = group.broadcast(merged(group.gather(places)))
        sources = []
        for number, parcel in enumerate(parcels):
            file, offset, size, (crc, tile_crcs) = everyones[str(number)]
            sources.append(entry_at(folder / file, offset, size, parcel.part.source, crc, tile_crcs))
        return sources

    def _folder(self) -> Location:
        if self.folder is None:
            url = self.stack.enter_context(_scratch(self.beside())).url if self.group.is_leader else None
            self.folder = locate(self.group.broadcast(url))
        return self.folder


@contextmanager
def _scratch(beside: Location) -> Iterator[Location]:
    if not beside.remote:
        with staging.staging(beside) as local:
            yield local
        return
    folder = locate(staging.scratch_beside(beside).url)
    try:
        yield folder
    finally:
        with suppress(BridgeError):
            folder.remove()
    with suppress(BridgeError):  # what saves that were killed have left, now that this one has taken their place
        for name in filter(staging.is_scratch, beside.parent.names(beside.name + staging.UNFINISHED)):
            (beside.parent / name).remove()
