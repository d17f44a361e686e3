"""The rendezvous of the calls of `save`, one in each process, that are one save. Nothing is written before it.

They are one save if all are under way at once, have one identity, and none can be a late partner of a failed call.
Calls are not paired by counting them, so one that fails or is left out does not shift the later ones.
"""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from bridge.core.errors import BridgeError, some
from bridge.hosts import channel, save_identity
from bridge.hosts.channel import Channel, HostGroup, Runtime
from bridge.hosts.save_identity import Identity
from bridge.transfer import pending_saves

_SHORTEST_GET = 0.05  # seconds; long enough to fetch a key that is there
_GATHER_TIMEOUT = 120  # seconds
_ARE_YOU_THERE = "are you there"
_HERE = "here"
_AGREED = "agreed"
_CALL_AGAIN = "call again"
_TOO_LATE = "the other processes have given up on this save, which came too late. Raise timeout="
_IN_DOUBT = (
    "an earlier save just like this one was not made by every process, so these calls may be of different steps, and "
    "nothing was saved. Pass step=, keep a counter named 'step' in the tree, or use a new path"
)
_LOOK_ALIKE = (
    "nothing tells this save from a later one that overwrites the same path, so the processes could mix the shards of "
    "two steps, and nothing was saved. Pass step=, or keep a counter named 'step' in the tree or in metadata="
)


class _FailedCall(NamedTuple):
    """Either field is empty if the call failed before it was known."""

    destination: str
    digest: str


@dataclass
class _History:
    """What a process remembers between saves. Only the leader keeps the calls that failed since all last agreed."""

    next_line: dict[int, int] = field(default_factory=lambda: defaultdict(int))  # by the rank that calls on it
    failed: dict[int, list[_FailedCall]] = field(default_factory=lambda: defaultdict(list))
    group: HostGroup | None = None

    def note_used(self, caller: int, number: int) -> None:
        """A signal handler's save may have gone further meanwhile."""
        self.next_line[caller] = max(self.next_line[caller], number + 1)

    def note_failed(self, rank: int, call: Identity) -> None:
        self.failed[rank].append(_FailedCall(call.destination, call.digest))

    def note_arrival(self, rank: int, call: Identity) -> None:
        """A call that failed before it had an identity is taken to have been like the next one."""
        for position, old in enumerate(self.failed[rank]):
            if not old.digest and old.destination in ("", call.destination):
                self.failed[rank][position] = old._replace(digest=call.digest)

    def late(self, calls: Mapping[int, Identity]) -> list[int]:
        """The processes that are at a save which another has given up, and gone on from."""
        late = []
        for rank, call in calls.items():
            gone_on = [other for other in calls if calls[other].digest != call.digest]
            own_failures = self._failures_like(rank, call)
            if call.digest and any(self._failures_like(other, call) > own_failures for other in gone_on):
                late.append(rank)
        return late

    def are_in_step(self, calls: Mapping[int, Identity]) -> bool:
        """Whether all have failed equally often, either at this destination or with this identity."""
        at_destination = {self._failures_at(rank, call.destination) for rank, call in calls.items()}
        with_identity = {self._failures_like(rank, call) for rank, call in calls.items()}
        return len(at_destination) == 1 or len(with_identity) == 1

    def _failures_like(self, rank: int, call: Identity) -> int:
        return sum(old.digest == call.digest for old in self.failed[rank])

    def _failures_at(self, rank: int, destination: str) -> int:
        return sum(old.destination in ("", destination) for old in self.failed[rank])


_histories: dict[str, _History] = {}  # by the name that this process has in each store


def meet(runtime: Runtime, timeout: float, call: Identity) -> HostGroup:
    """The group of this save, which the caller must leave. Raises in every process if there is no such save."""
    history = _history_of(runtime, timeout)
    if history.group is not None:  # still there only under a signal handler, which the others would wait for in vain
        history.group.leave(BridgeError("the save was given up for one that a signal handler made"))
    group = history.group = HostGroup(runtime, timeout)
    try:
        if group.is_leader:
            _lead(group, history, call)
        else:
            _follow(group, history, call)
    except BaseException as error:
        group.leave(error)
        raise
    return group


def meet_to_gather(runtime: Runtime | None, arrays: Sequence[Any]) -> None:
    """Raises unless every process has come to gather such arrays. A framework's collective would wait for ever."""
    if runtime is None:
        return
    pending_saves.wait_for_all()
    try:
        meet(runtime, _GATHER_TIMEOUT, Identity("gather", [str(array.shape) for array in arrays])).leave(None)
    except BridgeError as error:
        raise BridgeError(
            "this process holds only part of the model or its input, and the others did not come to gather it. Make "
            "the same calls of trace, suggest and check in every process, or load the model in one"
        ) from error


def _history_of(runtime: Runtime, timeout: float) -> _History:
    """A process may have the stores of two frameworks, or start one anew."""
    channel.refuse_forked_child()
    name = runtime.first_value(f"{channel.KEYS}/names/{runtime.rank}", os.urandom(8).hex(), timeout)
    return _histories.setdefault(name, _History())


def _folder(caller: int, number: int) -> str:
    """Of the line between the leader and one call from another process. No other call ever reads it."""
    return f"{channel.KEYS}/lines/{caller}/{number}/"


def _follow(group: HostGroup, history: _History, call: Identity) -> None:
    rank = group.runtime.rank
    answer = _CALL_AGAIN
    while answer == _CALL_AGAIN:
        number = history.next_line[rank]
        line = Channel(group.runtime, _folder(rank, number), peer=0)
        history.note_used(rank, number)
        try:
            line.send({"value": asdict(call)})
        finally:  # no heartbeat may come first, and no line may stay empty: the leader reads them in order
            group.lines[0] = line
        group.broadcast("roll call")
        group.send("roll call", 0, _HERE)
        answer = group.broadcast("agreement")


def _lead(group: HostGroup, history: _History, own: Identity) -> None:
    calls = {0: own}
    history.note_arrival(0, own)
    try:
        _wait_for_all(group, history, calls)
        everyone = [calls[rank] for rank in range(group.runtime.size)]
        for rank, call in enumerate(everyone):
            if call.failure is not None:
                channel.value_of(call.failure, rank)
        save_identity.require_same_facts([call.facts for call in everyone])
        save_identity.require_same_values([call.checksums for call in everyone])
        if any(call.hides_its_step for call in everyone):
            if own.overwrites:
                raise BridgeError(_LOOK_ALIKE)
            if not history.are_in_step(calls):
                raise BridgeError(_IN_DOUBT)
    except BaseException:
        for rank, call in calls.items():
            history.note_failed(rank, call)
        raise
    history.failed.clear()
    group.broadcast("agreement", _AGREED)


def _wait_for_all(group: HostGroup, history: _History, calls: dict[int, Identity]) -> None:
    """Listens for each process in turn, so that those which have come hear of one that has not."""
    deadline = time.monotonic() + group.timeout
    while absent := [rank for rank in range(group.runtime.size) if rank not in calls]:
        if time.monotonic() > deadline:
            raise group.silence_of(absent[0])
        group.log(f"round 'roll call': waiting for a call of save in process {some(absent)}")
        patience = max(_SHORTEST_GET, min(channel.LONGEST_GET, group.timeout / (4 * len(absent))))
        for rank in absent:
            if (call := _pick_up(group, history, rank, patience)) is not None:
                calls[rank] = call
        _dismiss_the_late(group, history, calls)


def _pick_up(group: HostGroup, history: _History, rank: int, patience: float) -> Identity | None:
    """The call that a process is in now. Those that it has given up are passed over."""
    while True:
        group.note_progress()
        number = history.next_line[rank]
        line = Channel(group.runtime, _folder(rank, number), peer=rank)
        if (first := line.poll(patience)) is None:
            return None
        history.note_used(rank, number)
        with suppress(Exception):  # a process that has spoken on this line is done with its previous one
            group.runtime.delete(_folder(rank, number - 1))
        if "error" in first:
            continue
        call = Identity(**first["value"])
        history.note_arrival(rank, call)
        group.lines[rank] = line
        group.send("roll call", rank, _ARE_YOU_THERE)
        if "error" not in group.receive("roll call", rank):
            return call
        del group.lines[rank]
        history.note_failed(rank, call)


def _dismiss_the_late(group: HostGroup, history: _History, calls: dict[int, Identity]) -> None:
    """Only they fail, so that they catch up. If all did, a process that is one save behind would stay so."""
    late = history.late(calls)
    for rank in late:
        if rank != 0:
            history.note_failed(rank, calls.pop(rank))
            group.lines.pop(rank).send(channel.message_of(BridgeError(_TOO_LATE)))
    if 0 in late:
        for rank in list(group.lines):
            del calls[rank]
            group.lines.pop(rank).send({"value": _CALL_AGAIN})
        raise BridgeError(_TOO_LATE)
