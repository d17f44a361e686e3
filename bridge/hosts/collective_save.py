"""One save by many processes. Each runs its share of the tasks, and the leader commits once all have."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError
from bridge.core.report import Report
from bridge.formats.protocol import SplitFormat
from bridge.formats.writer_protocol import Draft, Share, Writer, Written
from bridge.hosts import rendezvous, save_identity, shard_owners
from bridge.hosts.channel import HostGroup, Runtime
from bridge.hosts.shard_relay import Relay
from bridge.hosts.write_shares import Division
from bridge.reads.shard_regions import Spread
from bridge.transfer import live_save
from bridge.transfer.live_save import Saver, Write
from bridge.transfer.ordered_commit import OrderedCommit
from bridge.transfer.pending_saves import PendingSave
from bridge.transfer.save_request import SaveRequest
from bridge.transfer.task_runner import Runner, merged


@dataclass
class CollectiveSaver(Saver):
    """Saves together with every other process of the runtime."""

    runtime: Runtime
    timeout: float

    def prepare(self, checkpoint: CheckpointRecord, request: SaveRequest, turn: PendingSave) -> Write:
        """Even a background save meets here. A call that waited while training went on could meet the next step's."""
        try:
            call = save_identity.identity_of(request, checkpoint)
        except Exception as error:
            self.tell_of_failure(request, error)
            raise
        return partial(write_together, rendezvous.meet(self.runtime, self.timeout, call), checkpoint, request, turn)

    def tell_of_failure(self, request: SaveRequest | None, error: Exception) -> None:
        with suppress(BridgeError):
            rendezvous.meet(self.runtime, self.timeout, save_identity.identity_of_failure(request, error))


def write_together(group: HostGroup, checkpoint: CheckpointRecord, request: SaveRequest, turn: PendingSave) -> Report:
    """All the rounds after the rendezvous. The save has committed wherever this returns."""
    with group:
        request.runner.progress = group.watching(request.runner.progress)
        with ExitStack() as scratch:
            report = _write(group, Division(Relay(group, request, scratch)), checkpoint, request, turn)
        group.broadcast("committed")
    return report


def _write(
    group: HostGroup, division: Division, checkpoint: CheckpointRecord, request: SaveRequest, turn: PendingSave
) -> Report:
    spreads = shard_owners.spread_out(
        group, checkpoint, live_save.selected(checkpoint, request), division.share_with_all
    )
    _compare_replicas(group, spreads)
    output, order = request.output(checkpoint)
    _agree(group, "output", [order.destination.url, output.format.name, *save_identity.tree_of(output.checkpoint)])
    # All must cut the same tasks, whatever their budgets.
    task_bytes = group.broadcast("task size", min(group.gather("task size", order.task_bytes), default=0))
    if isinstance(output.format, SplitFormat):
        output = replace(output, checkpoint=division.divided(output.checkpoint, output.format))
        _agree(group, "shares", [f"shares of {division.loads} bytes"])
        share = Share(group.runtime.rank, hosts=1)  # what is left whole falls to process 0
    else:
        division.share_with_all(tensor.source for tensor in output.checkpoint.tensors)
        share = Share(group.runtime.rank, hosts=group.runtime.size)
    with closing(output.writer(replace(order, scattered=True, task_bytes=task_bytes))) as writer:
        run_tasks = partial(_run_tasks, group, writer, request.runner, share)
        if group.is_leader:
            return OrderedCommit(turn, request, output, order).write(writer, run_tasks)
        run_tasks(None)
        return output.report("wrote", order.destination)


def _compare_replicas(group: HostGroup, spreads: Sequence[Spread]) -> None:
    """A replicated array is written part from each of its holders, so they must all have the same one."""
    checksums = save_identity.checksums_of_large_replicas(spreads, group.runtime.rank, group.note_progress)
    save_identity.require_same_values(group.gather("replicas", checksums))
    group.broadcast("replicas")


def _run_tasks(group: HostGroup, writer: Writer, runner: Runner, share: Share, leaders: Draft | None) -> Written:
    """The results of every process's tasks, in the leader."""
    draft = Draft(*group.broadcast("draft", leaders))
    return merged(group.gather("written", runner.run(writer.tasks(draft, share))))


def _agree(group: HostGroup, round: str, facts: Sequence[str]) -> None:
    """Raises unless every process has the same facts."""
    save_identity.require_same_facts(group.gather(round, facts))
