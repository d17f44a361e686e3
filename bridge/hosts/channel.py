"""Messages between the processes of one save, through the key-value store of their framework's own runtime."""

from __future__ import annotations

import base64
import json
import os
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bridge.core import errors, log
from bridge.core.errors import BridgeError
from bridge.reads.scheduler import Progress

KEYS = "checkpoint-bridge"
LONGEST_GET = 1.0  # seconds; no signal handler runs during one
Message = dict[str, Any]  # a "value" and its "round", or an "error" and its "type"

_HEARTBEAT = "-"
_STALLED_AFTER = 10  # timeouts without progress
_PASSED_ON = ("DestinationError", "StorageError", "MismatchError", "RuleError")
_members: set[int] = set()  # the id of the process that has spoken through a runtime, which a child inherits


@dataclass(frozen=True)
class Runtime:
    """A process's place among the others, and the key-value store that they share.

    `put` sets a key only once. `get` waits some milliseconds for one, and raises if it does not come. `delete` takes a
    folder of keys.
    """

    rank: int
    size: int
    put: Callable[[str, str], None]
    get: Callable[[str, int], str | bytes]
    delete: Callable[[str], None]
    is_mirrored: bool = False  # every process holds the whole state

    def first_value(self, key: str, value: str, timeout: float) -> str:
        """Sets a key unless it has been set, and returns what it holds."""
        with suppress(Exception):  # each framework has its own
            self.put(key, value)
        try:
            first = self.get(key, max(1, int(1000 * timeout)))
        except Exception as error:
            raise unreachable(error) from error
        return first if isinstance(first, str) else first.decode()


class Channel:
    """A numbered stream each way between this process and a peer, under a folder of keys that serves one save."""

    def __init__(self, runtime: Runtime, folder: str, peer: int) -> None:
        self.runtime = runtime
        self.folder = folder
        self.peer = peer
        self.heard_at = time.monotonic()
        self._sent = self._received = 0
        self._sending = threading.RLock()

    def send(self, message: Message) -> None:
        self._put(base64.b64encode(zlib.compress(json.dumps(message).encode(), 1)).decode())

    def beat(self) -> None:
        self._put(_HEARTBEAT)

    def poll(self, seconds: float) -> Message | None:
        """The next message, unless a heartbeat or nothing comes."""
        key = f"{self.folder}{self.peer}/{self._received}"
        end = time.monotonic() + seconds
        try:
            text = self.runtime.get(key, max(1, int(1000 * seconds)))
        except Exception:  # each framework has its own
            time.sleep(max(0, end - time.monotonic()))  # a store that is gone fails at once
            return None
        self._received += 1
        self.heard_at = time.monotonic()
        if text in (_HEARTBEAT, _HEARTBEAT.encode()):
            return None
        message: Message = json.loads(zlib.decompress(base64.b64decode(text)))
        return message

    def _put(self, text: str) -> None:
        with self._sending:
            try:
                self.runtime.put(f"{self.folder}{self.runtime.rank}/{self._sent}", text)
            except Exception as error:
                raise unreachable(error) from error
            self._sent += 1


class HostGroup:
    """The lines of one save: the leader, process 0, has one to each of the others, and they have only that.

    Heartbeats let a process work for longer than `timeout`, but they stop when it has long made no progress.
    """

    def __init__(self, runtime: Runtime, timeout: float) -> None:
        self.runtime = runtime
        self.timeout = timeout
        self.is_leader = runtime.rank == 0
        self.lines: dict[int, Channel] = {}
        self._has_left = False
        self._progressed_at = time.monotonic()
        threading.Thread(target=self._beat, name="bridge-heartbeat", daemon=True).start()

    def __enter__(self) -> HostGroup:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.leave(error)

    def leave(self, error: BaseException | None) -> None:
        """An error becomes this process's last message, and the leader passes it on to everyone."""
        had_left = self._has_left
        self._has_left = True
        if error is not None and not had_left:
            self.log(f"gives up the save: {error!r}")
            for line in list(self.lines.values()):
                with suppress(BridgeError):
                    line.send(message_of(error))

    def note_progress(self) -> None:
        if self._has_left:
            raise BridgeError("this save was given up for one that a signal handler made")
        self._progressed_at = time.monotonic()

    def watching(self, callers: Progress | None) -> Progress:
        """A `progress` function that also keeps the heartbeats going."""

        def progress(done: int, total: int) -> None:
            self.note_progress()
            if callers is not None:
                callers(done, total)

        return progress

    def log(self, text: str) -> None:
        log.debug(f"process {self.runtime.rank} of {self.runtime.size}: {text}")

    def gather(self, round: str, value: Any) -> list[Any]:
        """Everyone's value, in the leader."""
        if not self.is_leader:
            self.send(round, 0, value)
            return []
        values = [value]
        for rank in range(1, self.runtime.size):
            values.append(value_of(self.receive(round, rank), rank))
        return values

    def broadcast(self, round: str, value: Any = None) -> Any:
        """The leader's value, in everyone."""
        if not self.is_leader:
            return value_of(self.receive(round, 0), 0)
        for rank in self.lines:
            self.send(round, rank, value)
        return value

    def send(self, round: str, rank: int, value: Any) -> None:
        self.note_progress()
        self.lines[rank].send({"round": round, "value": value})
        self.log(f"round {round!r}: sent to process {rank}")

    def receive(self, round: str, rank: int) -> Message:
        self.log(f"round {round!r}: waiting for process {rank}")
        message = self._next_message(rank)
        self.log(f"round {round!r}: heard from process {rank}")
        if message.get("round", round) != round:
            raise BridgeError(
                f"the processes disagree on what to save: process {rank} has come to the round {message['round']!r}, "
                f"and process {self.runtime.rank} to {round!r}. Give each the same template and rules"
            )
        return message

    def _next_message(self, rank: int) -> Message:
        line = self.lines[rank]
        since = time.monotonic()
        while time.monotonic() < max(since, line.heard_at) + self.timeout:
            self.note_progress()
            if (message := line.poll(min(LONGEST_GET, self.timeout / 4))) is not None:
                return message
        raise self.silence_of(rank)

    def silence_of(self, rank: int) -> BridgeError:
        return BridgeError(
            f"process {rank} was not heard from within {self.timeout:g} s, so the save failed. It has died, is stuck, "
            "or has not called save: every process must, unless collective=False. If it is only late, raise timeout="
        )

    def _beat(self) -> None:
        while True:
            time.sleep(min(LONGEST_GET * 5, self.timeout / 4))
            for line in list(self.lines.values()):
                if not self._has_left and time.monotonic() < self._progressed_at + _STALLED_AFTER * self.timeout:
                    with suppress(BridgeError):
                        line.beat()
            if self._has_left:
                return


def refuse_forked_child() -> None:
    if _members - {os.getpid()}:
        raise BridgeError("a forked child cannot take its parent's part in a save by many hosts. Pass collective=False")
    _members.add(os.getpid())


def message_of(error: BaseException) -> Message:
    return {"error": str(error) if isinstance(error, BridgeError) else repr(error), "type": type(error).__name__}


def value_of(message: Message, sender: int) -> Any:
    if "error" in message:
        kind = getattr(errors, message["type"]) if message["type"] in _PASSED_ON else BridgeError
        raise errors.restated(kind, f"process {sender}: {message['error']}")
    return message["value"]


def unreachable(error: Exception) -> BridgeError:
    return BridgeError(f"the other processes cannot be reached, so the save failed: {error}")
