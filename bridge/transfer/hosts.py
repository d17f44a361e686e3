"""One write by many processes. Each runs its share of the tasks, and the leader commits once all have."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, parsing
from bridge.formats.orbax import store_reader
from bridge.formats.orbax.store_writer import StoreWriter
from bridge.formats.writing import Draft, Share, Writer
from bridge.storage import staging
from bridge.storage.location import Location
from bridge.storage.paths import locate
from bridge.transfer import identity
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
        agree(group, identity.tree_of(checkpoint))
        write(group, StoreWriter(checkpoint, runner.order(store, overwrite=False)), runner, hosts=1)
        group.broadcast()
        with parsing(store):
            whole = store_reader.read(store)
        yield whole


def agree(group: Group, facts: Sequence[str]) -> None:
    """Raises unless every process has the same facts."""
    identity.require_same_facts(group.gather(facts))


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
