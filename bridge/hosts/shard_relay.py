"""The relay, which takes shards from the processes that hold them to those that need them, through files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from bridge.core.errors import BridgeError
from bridge.core.sources import Source
from bridge.hosts import relay_files
from bridge.hosts.channel import HostGroup
from bridge.hosts.relay_files import Receipt, ShardToRelay, WriteShards
from bridge.reads import families
from bridge.reads.shard_regions import HeldPart
from bridge.storage import staging
from bridge.storage.location import Location
from bridge.storage.paths import locate
from bridge.transfer.save_request import SaveRequest
from bridge.transfer.task_runner import merged


class ShardTransfer(NamedTuple):
    """A shard to relay, and the rank that sends it."""

    name: str  # of its tensor, for errors
    part: HeldPart
    sender: int


class Relay:
    """The relay of one save. The folder of its files is made only if needed, and is removed with `stack`."""

    def __init__(self, group: HostGroup, request: SaveRequest, stack: ExitStack) -> None:
        self.group = group
        self.request = request
        self.stack = stack
        self.folder: Location | None = None
        self.rounds = 0

    def deliver(self, transfers: Sequence[ShardTransfer]) -> list[Source]:
        """Sources that every process can read. All must call this with the same transfers."""
        if not transfers:
            return []
        folder = self._folder()
        self.rounds += 1
        own_receipts = self.request.runner.run(self._tasks(transfers, folder))
        receipts = self.group.broadcast("relay", merged(self.group.gather("relay", own_receipts)))
        sources = []
        for number, transfer in enumerate(transfers):
            receipt = Receipt(*receipts[str(number)])
            sources.append(relay_files.source_of(receipt, folder, transfer.part.source))
        return sources

    def _tasks(self, transfers: Sequence[ShardTransfer], folder: Location) -> list[WriteShards]:
        rank = self.group.runtime.rank
        own = []
        for number, (name, part, sender) in enumerate(transfers):
            if sender == rank:
                own.append(ShardToRelay(str(number), name, part.source, part.source.nbytes))
        task_bytes = self.request.runner.order(folder, overwrite=False).task_bytes
        batches = families.batches(own, lambda shard: shard.nbytes, task_bytes)
        return [WriteShards(folder / f"{self.rounds}-{rank}-{number}", batch) for number, batch in enumerate(batches)]

    def _folder(self) -> Location:
        if self.folder is None:
            url = None
            if self.group.is_leader:
                url = self.stack.enter_context(_scratch(self.request.place_for_scratch())).url
            self.folder = locate(self.group.broadcast("relay folder", url))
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
