"""One write by many processes. Each runs its share of the tasks, and the leader commits once all have."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, parsing
from bridge.core.packing import crc32c
from bridge.core.sources import Shards, packed, raw_bytes
from bridge.core.tensor import TensorRecord
from bridge.formats.orbax import store_reader
from bridge.formats.orbax.store_writer import StoreWriter
from bridge.formats.writing import Draft, Share, Writer
from bridge.storage import staging
from bridge.storage.location import Location
from bridge.storage.paths import locate
from bridge.transfer.messaging import Group
from bridge.transfer.running import Runner, merged


def write(group: Group, writer: Writer, runner: Runner, hosts: int) -> None:
    """Committed, in the leader, when this returns there. The others must wait to be told.

    Whole tensors are divided among the first `hosts` processes.
    """
    with ExitStack() as stack:
        draft = Draft(*group.broadcast(stack.enter_context(writer.staged()) if group.is_leader else None))
        results = group.gather(runner.run(writer.tasks(draft, Share(group.runtime.rank, hosts))))
        if group.is_leader:
            writer.commit(draft, merged(results))


@contextmanager
def pooled(group: Group, checkpoint: CheckpointRecord, beside: Location, runner: Runner) -> Iterator[CheckpointRecord]:
    """For output that needs whole tensors: all write their shards to a temporary store, which each can then read."""
    with ExitStack() as stack:
        folder = group.broadcast(stack.enter_context(_scratch(beside)).url if group.is_leader else None)
        store = locate(folder) / "store"
        agree(group, [store.url], checkpoint)
        write(group, StoreWriter(checkpoint, runner.order(store, overwrite=False)), runner, hosts=1)
        group.broadcast()
        with parsing(store):
            whole = store_reader.read(store)
        yield whole


def agree(group: Group, facts: Sequence[str], checkpoint: CheckpointRecord, values: bool = True) -> None:
    """Raises unless every process has the same facts and tensors. With `values`, what is not sharded is compared."""
    summaries = group.gather([*facts, *(_summary(tensor, values) for tensor in checkpoint.tensors)])
    for rank, theirs in enumerate(summaries):
        for ours, other in zip([*summaries[0], "nothing more"], [*theirs, "nothing more"], strict=False):
            if ours != other:
                raise BridgeError(
                    f"the processes disagree on what to save: process 0 has {ours}, and process {rank} has {other}. "
                    "Give each the same path, options and tree, and shard any value that differs between them"
                )
    if group.is_leader:
        group.forget_earlier()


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


def _summary(tensor: TensorRecord, values: bool) -> str:
    """Of a value that each process has in full only the leader's is saved, so they had better be the same."""
    source, described = tensor.source, f"{tensor.name}, {tensor.signature}"
    if not values:
        return f"{described} from {tensor.origin or tensor.name}"
    if source.dtype in dtypes.OPAQUE:
        return f"{described} with CRC {packed(source)[1]:08x}"
    if tensor.layout is not None or (isinstance(source, Shards) and source.owned is not None):
        return f"{described} {tensor.layout or 'in shards'}"
    crc = 0
    for block in source.scan(source.blocks()):
        crc = crc32c(raw_bytes(block), crc)
    return f"{described} with CRC {crc:08x}"
