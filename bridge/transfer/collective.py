"""One save by many processes. Each writes the shards that it owns, and the leader commits once all have."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from bridge.core import dtypes
from bridge.core.checkpoint import Checkpoint
from bridge.core.errors import BridgeError
from bridge.core.packing import crc32c
from bridge.core.regions import Region
from bridge.core.sources import Shards, packed, raw_bytes
from bridge.core.tensor import Tensor
from bridge.formats.orbax import store
from bridge.formats.orbax.writer import Plan
from bridge.formats.writing import Job
from bridge.storage import staging
from bridge.storage.location import Location, locate
from bridge.transfer.group import Group


def write_store(group: Group, checkpoint: Checkpoint, destination: Location, job: Job, as_step: bool) -> None:
    """The destination is committed, in the leader, when this returns there. The others must wait to be told."""
    plan = Plan(checkpoint)
    _check_agreement(group.gather([destination.url, *map(_summary, checkpoint._tensors)]))

    def owned(tensor: Tensor) -> Sequence[Region] | None:
        shards = _owned_shards(tensor)
        return shards if shards is not None or group.is_leader else []

    with ExitStack() as stack:
        draft = None
        if group.is_leader:
            group.forget_earlier()
            draft = stack.enter_context(plan.committing(destination, job.overwrite, as_step))
        root, run = group.broadcast(draft and [draft.root.url, draft.run])
        results = job.run(plan.tasks(locate(root), f"{run}-{group.runtime.rank}", job, owned))
        everyones = group.gather({key.decode(): value for placed in results for key, value in placed.items()})
        if draft is not None:
            draft.placed = [{key.encode(): tuple(value) for key, value in placed.items()} for placed in everyones]


def write_through_store(
    group: Group, checkpoint: Checkpoint, beside: Location, job: Job, finish: Callable[[Checkpoint], None]
) -> None:
    """For output that needs whole tensors: all write a temporary store, and the leader streams that to `finish`."""
    with _scratch(beside) if group.is_leader else ExitStack() as folder:
        temporary = locate(group.broadcast(str(folder) if group.is_leader else None)) / "store"
        write_store(group, checkpoint, temporary, job, as_step=False)
        if group.is_leader:
            finish(store.read(temporary))


@contextmanager
def _scratch(beside: Location) -> Iterator[Location]:
    if not beside.remote:
        with staging.staging(beside) as local:
            yield local
        return
    folder = beside.suffixed(f"{staging.UNFINISHED}-{os.urandom(6).hex()}")
    try:
        yield folder
    finally:
        with suppress(BridgeError):
            folder.remove()


def _owned_shards(tensor: Tensor) -> list[Region] | None:
    return tensor._source.owned if isinstance(tensor._source, Shards) else None


def _summary(tensor: Tensor) -> str:
    """Of a value that each process has in full only the leader's is saved, so they had better be the same."""
    source, crc = tensor._source, 0
    if source.dtype in dtypes.OPAQUE:
        crc = packed(source)[1]
    elif _owned_shards(tensor) is None and tensor.layout is None:
        for block in source.scan(source.blocks()):
            crc = crc32c(raw_bytes(block), crc)
    return f"{tensor.name}, {tensor._signature} {tensor.layout or f'with CRC {crc:08x}'}"


def _check_agreement(summaries: Sequence[Sequence[str]]) -> None:
    for rank, theirs in enumerate(summaries):
        for ours, other in zip([*summaries[0], "nothing more"], [*theirs, "nothing more"], strict=False):
            if ours != other:
                raise BridgeError(
                    f"the processes disagree on what to save: process 0 has {ours}, and process {rank} has {other}. "
                    "Give each the same path and tree, and shard any value that differs between them"
                )
