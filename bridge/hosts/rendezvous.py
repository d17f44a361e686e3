"""Finds the calls of `save`, one in each process, that are one save. Nothing is written before they have met.

They are one save if all are under way at once, have one identity, and none can be a late partner of a failed call.
Calls are not paired by counting them, so one that fails or is left out does not shift the later ones.
"""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from bridge.core.errors import BridgeError, some
from bridge.hosts import channel, save_identity
from bridge.hosts.channel import Channel, HostGroup, Runtime
from bridge.hosts.save_identity import Identity

_SHORTEST_GET = 0.05  # seconds; long enough to fetch a key that is there
_ARE_YOU_THERE, _HERE, _AGREED, _CALL_AGAIN = "are you there", "here", "agreed", "call again"
_TOO_LATE = "the other processes have given up on this save, which came too late. Raise timeout="
_IN_DOUBT = (
    "an earlier save just like this one was not made by every process, so these calls may be of different steps, and "
    "nothing was saved. Tell saves apart: pass step=, or keep a step counter in the tree"
)


class _Failed(NamedTuple):
    destination: str
    digest: str
    site: str


@dataclass
class _Ledger:
    """What a process remembers between saves. Only the leader keeps the calls that failed since all last agreed."""

    next_line: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    failed: dict[int, list[_Failed]] = field(default_factory=lambda: defaultdict(list))
    group: HostGroup | None = None

    def note_used(self, line: Channel) -> None:
        """A signal handler's save may have gone further meanwhile."""
        self.next_line[line.caller] = max(self.next_line[line.caller], line.number + 1)

    def note_failed(self, rank: int, call: Identity) -> None:
        self.failed[rank].append(_Failed(call.destination, call.digest, call.site))

    def note_arrival(self, rank: int, call: Identity) -> None:
        """A call that failed before it had an identity is taken to have been like the next one."""
        self.failed[rank] = [
            old._replace(digest=call.digest) if not old.digest and old.destination in ("", call.destination) else old
            for old in self.failed[rank]
        ]

    def late(self, calls: Mapping[int, Identity]) -> list[int]:
        """The processes that are at a save which another has given up, and gone on from."""

        def times(rank: int, digest: str) -> int:
            return sum(old.digest == digest for old in self.failed[rank])

        most = {
            digest: max((times(rank, digest) for rank, call in calls.items() if call.digest != digest), default=0)
            for digest in {call.digest for call in calls.values()}
        }
        return [rank for rank, call in calls.items() if call.digest and times(rank, call.digest) < most[call.digest]]

    def are_in_step(self, calls: Mapping[int, Identity]) -> bool:
        """Whether all have failed equally often: at this destination, with this identity, or with it at this line."""

        def equally_often(is_alike: Callable[[_Failed, Identity], bool]) -> bool:
            return len({sum(is_alike(old, call) for old in self.failed[rank]) for rank, call in calls.items()}) == 1

        is_one_site = len({call.site for call in calls.values()}) == 1
        return (
            equally_often(lambda old, call: old.destination in ("", call.destination))
            or equally_often(lambda old, call: old.digest == call.digest)
            or (is_one_site and equally_often(lambda old, call: (old.digest, old.site) == (call.digest, call.site)))
        )


_ledgers: dict[tuple[int, str], _Ledger] = {}  # by this process's id, and the name that it has in each store


def meet(runtime: Runtime, timeout: float, call: Identity) -> HostGroup:
    """The group of this save, which the caller must leave. Raises in every process if there is no such save."""
    ledger = _ledger_of(runtime, timeout)
    if ledger.group is not None:  # still there only under a signal handler, which the others would wait for in vain
        ledger.group.leave(BridgeError("the save was given up for one that a signal handler made"))
    group = ledger.group = HostGroup(runtime, timeout)
    try:
        if group.is_leader:
            _lead(group, ledger, call)
        else:
            _follow(group, ledger, call)
    except BaseException as error:
        group.leave(error)
        raise
    return group


def _ledger_of(runtime: Runtime, timeout: float) -> _Ledger:
    """A process may have the stores of two frameworks, or start one anew."""
    if any(process != os.getpid() for process, _ in _ledgers):
        raise BridgeError("a forked child cannot take its parent's part in a save by many hosts. Pass collective=False")
    key = f"{channel.KEYS}/names/{runtime.rank}"
    with suppress(Exception):  # a key is set only once
        runtime.put(key, os.urandom(8).hex())
    try:
        name = runtime.get(key, max(1, int(1000 * timeout)))
    except Exception as error:
        raise channel.unreachable(error) from error
    return _ledgers.setdefault((os.getpid(), str(name)), _Ledger())


def _follow(group: HostGroup, ledger: _Ledger, call: Identity) -> None:
    rank, answer = group.runtime.rank, _CALL_AGAIN
    while answer == _CALL_AGAIN:
        line = Channel(group.runtime, rank, ledger.next_line[rank])
        ledger.note_used(line)
        try:
            line.send({"value": asdict(call)})
        finally:  # no heartbeat may come first, and no line may stay empty: the leader reads them in order
            group.lines[0] = line
        group.broadcast("roll call")
        group.send("roll call", 0, _HERE)
        answer = group.broadcast("agreement")


def _lead(group: HostGroup, ledger: _Ledger, own: Identity) -> None:
    calls = {0: own}
    ledger.note_arrival(0, own)
    try:
        _wait_for_all(group, ledger, calls)
        everyone = [calls[rank] for rank in range(group.runtime.size)]
        for rank, call in enumerate(everyone):
            if call.failure is not None:
                channel.value_of(call.failure, rank)
        save_identity.require_same_facts([call.facts for call in everyone])
        save_identity.require_same_values([call.checksums for call in everyone])
        if any(call.is_repeatable for call in everyone) and not ledger.are_in_step(calls):
            raise BridgeError(_IN_DOUBT)
    except BaseException:
        for rank, call in calls.items():
            ledger.note_failed(rank, call)
        raise
    ledger.failed.clear()
    group.broadcast("agreement", _AGREED)


def _wait_for_all(group: HostGroup, ledger: _Ledger, calls: dict[int, Identity]) -> None:
    """Listens for each process in turn, so that those which have come hear of one that has not."""
    deadline = time.monotonic() + group.timeout
    while absent := [rank for rank in range(group.runtime.size) if rank not in calls]:
        if time.monotonic() > deadline:
            raise group.silence_of(absent[0])
        group.log(f"round 'roll call': waiting for a call of save in process {some(absent)}")
        patience = max(_SHORTEST_GET, min(channel.LONGEST_GET, group.timeout / (4 * len(absent))))
        for rank in absent:
            if (call := _pick_up(group, ledger, rank, patience)) is not None:
                calls[rank] = call
        _dismiss_the_late(group, ledger, calls)


def _pick_up(group: HostGroup, ledger: _Ledger, rank: int, patience: float) -> Identity | None:
    """The call that a process is in now. Those that it has given up are passed over."""
    while True:
        group.note_progress()
        line = Channel(group.runtime, rank, ledger.next_line[rank])
        if (first := line.poll(patience)) is None:
            return None
        ledger.note_used(line)
        line.forget_previous()
        if "error" in first:
            continue
        call = Identity(**first["value"])
        ledger.note_arrival(rank, call)
        group.lines[rank] = line
        group.send("roll call", rank, _ARE_YOU_THERE)
        if "error" not in group.receive("roll call", rank):
            return call
        del group.lines[rank]
        ledger.note_failed(rank, call)


def _dismiss_the_late(group: HostGroup, ledger: _Ledger, calls: dict[int, Identity]) -> None:
    """Only they fail, so that they catch up. If all did, a process that is one save behind would stay so."""
    late = ledger.late(calls)
    for rank in late:
        if rank != 0:
            ledger.note_failed(rank, calls.pop(rank))
            group.lines.pop(rank).send(channel.message_of(BridgeError(_TOO_LATE)))
    if 0 in late:
        for rank in list(group.lines):
            del calls[rank]
            group.lines.pop(rank).send({"value": _CALL_AGAIN})
        raise BridgeError(_TOO_LATE)
