"""One write by many processes. Each runs its share of the tasks, and the leader commits once all have."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.report import Report
from bridge.formats.protocol import SplitFormat
from bridge.formats.writer_protocol import Draft, Share, Writer
from bridge.hosts import save_identity, shard_owners
from bridge.hosts.channel import HostGroup
from bridge.hosts.shard_relay import Relay
from bridge.hosts.write_shares import Division
from bridge.transfer.save_request import SaveRequest
from bridge.transfer.task_runner import Runner, merged


def write(group: HostGroup, checkpoint: CheckpointRecord, request: SaveRequest) -> Report:
    """Committed, in the leader, when this returns there. The others must wait to be told."""
    with ExitStack() as stack:
        division = Division(Relay(group, request, stack))
        shard_owners.spread_out(group, checkpoint, save_identity.chosen(request, checkpoint), division.share_with_all)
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
        _run(group, output.writer(replace(order, scattered=True, task_bytes=task_bytes)), request.runner, share)
        return request.finish(output, order) if group.is_leader else output.report("wrote", order.destination)


def _run(group: HostGroup, writer: Writer, runner: Runner, share: Share) -> None:
    with ExitStack() as stack:
        staged = stack.enter_context(writer.staged()) if group.is_leader else None
        draft = Draft(*group.broadcast("draft", staged))
        results = group.gather("written", runner.run(writer.tasks(draft, share)))
        if group.is_leader:
            writer.commit(draft, merged(results))


def _agree(group: HostGroup, round: str, facts: Sequence[str]) -> None:
    """Raises unless every process has the same facts."""
    save_identity.require_same_facts(group.gather(round, facts))
