"""Messages between the processes of one save, through the key-value store of their framework's own runtime."""

from __future__ import annotations

import base64
import json
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from bridge.core import errors
from bridge.core.errors import BridgeError

_HEARTBEAT = "-"


@dataclass(frozen=True)
class Runtime:
    """`get` waits some milliseconds for a key, and raises if it does not come. `delete` takes a folder of keys."""

    rank: int
    size: int
    put: Callable[[str, str], None]
    get: Callable[[str, int], str | bytes]
    delete: Callable[[str], None]


class Group:
    """Each process writes one numbered stream. The leader, process 0, reads all of them; the others read only its.

    Heartbeats go in the same stream, so `timeout` bounds how long a process may be silent, not how long it may work.
    """

    def __init__(self, runtime: Runtime, number: int, timeout: float) -> None:
        self.runtime, self.number, self.timeout = runtime, number, timeout
        self.is_leader = runtime.rank == 0
        self._sent, self._received = 0, [0] * runtime.size
        self._sending = threading.Lock()

    @contextmanager
    def taking_part(self) -> Iterator[None]:
        """An error here becomes this process's next message, and the leader passes it on to everyone."""
        ended = threading.Event()

        def beat() -> None:
            with suppress(BridgeError):
                while not ended.wait(self.timeout / 4):
                    self._put(_HEARTBEAT)

        heart = threading.Thread(target=beat, name="bridge-heartbeat", daemon=True)
        heart.start()
        try:
            yield
        except BaseException as error:
            with suppress(BridgeError):
                cause = str(error) if isinstance(error, BridgeError) else repr(error)
                self._send({"error": cause, "type": type(error).__name__})
            raise
        finally:
            ended.set()
            heart.join()

    def gather(self, value: Any) -> list[Any]:
        """Everyone's value, in the leader."""
        if not self.is_leader:
            self._send({"value": value})
            return []
        return [value, *map(self._receive, range(1, self.runtime.size))]

    def broadcast(self, value: Any = None) -> Any:
        """The leader's value, in everyone."""
        if not self.is_leader:
            return self._receive(0)
        self._send({"value": value})
        return value

    def forget_earlier(self) -> None:
        """Safe once everyone has been heard from in this save."""
        with suppress(Exception):
            self.runtime.delete(f"checkpoint-bridge/{self.number - 1}/")

    def _put(self, text: str) -> None:
        with self._sending:
            try:
                self.runtime.put(f"checkpoint-bridge/{self.number}/{self.runtime.rank}/{self._sent}", text)
            except Exception as error:
                raise BridgeError(f"the other processes cannot be reached, so the save failed: {error}") from error
            self._sent += 1

    def _send(self, message: dict[str, Any]) -> None:
        self._put(base64.b64encode(zlib.compress(json.dumps(message).encode(), 1)).decode())

    def _receive(self, rank: int) -> Any:
        text: str | bytes = _HEARTBEAT
        while text in (_HEARTBEAT, _HEARTBEAT.encode()):
            try:
                key = f"checkpoint-bridge/{self.number}/{rank}/{self._received[rank]}"
                text = self.runtime.get(key, max(1, int(1000 * self.timeout)))
            except Exception as error:
                raise BridgeError(
                    f"process {rank} was not heard from within {self.timeout:g} s, so the save failed. It has died, "
                    "or has not called save: every process must. If it is only late, raise timeout="
                ) from error
            self._received[rank] += 1
        message = json.loads(zlib.decompress(base64.b64decode(text)))
        if "error" in message:
            is_ours = message["type"] in ("DestinationError", "StorageError", "MismatchError", "RuleError")
            raise getattr(errors, message["type"] if is_ours else "BridgeError")(f"process {rank}: {message['error']}")
        return message["value"]
