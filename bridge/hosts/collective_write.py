"""One write by many processes. Each runs its share of the tasks, and the leader commits once all have."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.report import Report
from bridge.formats.writer_protocol import Draft, Share, Writer
from bridge.hosts import save_identity, write_shares
from bridge.hosts.channel import HostGroup
from bridge.hosts.shard_owners import Holdings
from bridge.hosts.shard_relay import Relay
from bridge.transfer.save_request import SaveRequest
from bridge.transfer.task_runner import Runner, merged


def write(group: HostGroup, checkpoint: CheckpointRecord, request: SaveRequest) -> Report:
    """Committed, in the leader, when this returns there. The others must wait to be told."""
    with ExitStack() as stack:
        holdings = Holdings(group, checkpoint, save_identity.chosen(request, checkpoint))
        division = write_shares.Division(Relay(group, request.runner, request.place_for_scratch, stack), holdings.names)
        output, order = holdings.with_values(lambda: request.output(checkpoint), division.pool)
        _agree(group, [order.destination.url, output.format.name, *save_identity.tree_of(output.checkpoint)])
        # All must cut the same tasks, whatever their budgets.
        task_bytes = group.broadcast(min(group.gather(order.task_bytes), default=0))
        if write_shares.takes_parts(output.format):
            output, hosts = replace(output, checkpoint=division.divided(output.checkpoint, output.format)), 1
            _agree(group, [f"shares of {division.loads} bytes"])
        else:
            division.pool_under(output.checkpoint.tensors)
            hosts = group.runtime.size
        _run(group, output.writer(replace(order, scattered=True, task_bytes=task_bytes)), request.runner, hosts)
        return request.finish(output, order) if group.is_leader else output.report("wrote", order.destination)


def _run(group: HostGroup, writer: Writer, runner: Runner, hosts: int) -> None:
    """Tensors that are not yet divided go whole to the first `hosts` processes."""
    with ExitStack() as stack:
        draft = Draft(*group.broadcast(stack.enter_context(writer.staged()) if group.is_leader else None))
        results = group.gather(runner.run(writer.tasks(draft, Share(group.runtime.rank, hosts))))
        if group.is_leader:
            writer.commit(draft, merged(results))


def _agree(group: HostGroup, facts: Sequence[str]) -> None:
    """Raises unless every process has the same facts."""
    save_identity.require_same_facts(group.gather(facts))
