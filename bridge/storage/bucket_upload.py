"""An object of any size on its way to a bucket, in parts that travel together."""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from bridge.core.cancellation import stop_if_asked
from bridge.storage import overlap
from bridge.storage.allowance import in_flight
from bridge.storage.bucket_client import BucketClient, Part, Refusal
from bridge.storage.versions import Version

PART_BYTES = 5 << 20  # the least that S3 takes; the same memory in more parts uses more connections
_PARTS_OF_ONE_SIZE, _PARTS_A_DOUBLING = 4000, 550  # so S3's 10,000 parts reach 5 TB
_INLINE_BYTES = 64 << 10
_ABORT_SECONDS = 0.5
_SECONDS_BETWEEN_TRIES = 0.01


class Upload:
    """A sink whose object appears only when `receipt` is given to `complete`, which another process may do.

    `scratch` is a prefix of its own, for a service that keeps parts as objects.
    """

    def __init__(self, client: Callable[[], BucketClient], key: str, scratch: str) -> None:
        self.client = client  # asked for each request, since keys may be rotated during a long upload
        self.key = key
        self.scratch = scratch
        self.write_id = new_write_id()
        self.receipt = ""
        self.is_revocable = False  # it goes up in parts however small it is, so that a rival can abort it
        self.unsent = bytearray()
        self._allowance = in_flight().uploads
        self._extra: Future[Part] | None = None  # the one part that may travel beyond the allowance
        self._begun: Future[str] | None = None
        self._parts: list[Future[Part]] = []
        self._failures: list[BaseException] = []

    @property
    def is_in_parts(self) -> bool:
        return self._begun is not None

    def write(self, data: Any) -> None:
        left = memoryview(data)
        while left.nbytes:
            doublings = max(0, len(self._parts) - _PARTS_OF_ONE_SIZE) // _PARTS_A_DOUBLING
            room = (PART_BYTES << doublings) - len(self.unsent)
            if room:
                self.unsent += left[:room]
                left = left[room:]
            else:
                self._send_part()

    def _send_part(self) -> None:
        if self._failures:
            raise self._failures[0]
        if self._begun is None:
            self._begun = overlap.start(lambda: self.client().begin_upload(self.key, self.write_id, self.scratch))
        begun = self._begun
        data = self.unsent
        number = len(self._parts) + 1

        def send() -> Part:
            try:
                return self.client().put_part(self.key, begun.result(), number, data)
            except BaseException as error:
                self._failures.append(error)
                raise
            finally:
                if is_allowed:
                    self._allowance.give_back(len(data))

        is_allowed = self._wait_for_room(len(data))
        self.unsent = bytearray()
        self._parts.append(overlap.start(send))
        if not is_allowed:
            self._extra = self._parts[-1]

    def _wait_for_room(self, nbytes: int) -> bool:
        """Whether the room is taken from the allowance."""
        while self._extra is not None and not self._extra.done():
            if self._allowance.try_take(nbytes):
                return True
            stop_if_asked()
            wait([self._extra], _SECONDS_BETWEEN_TRIES)
        return False

    def finish(self) -> None:
        """Sends what is left. A small object travels in the receipt instead."""
        described: dict[str, Any] = {"write_id": self.write_id}
        if self.is_in_parts or self.is_revocable or len(self.unsent) > _INLINE_BYTES:
            self._send_part()
            assert self._begun is not None
            described["parts"] = [overlap.result(part) for part in self._parts]
            described["upload"] = self._begun.result()
        else:
            described["data"] = base64.b64encode(self.unsent).decode()
        self.receipt = json.dumps(described)

    def abort(self) -> None:
        """Waits only briefly: the server may be gone, or the user may have pressed Ctrl-C."""
        if self._begun is not None:
            wait([overlap.start(self._abort)], _ABORT_SECONDS)

    def _abort(self) -> None:
        assert self._begun is not None
        under_way = [part for part in self._parts if not part.done()]
        with suppress(Refusal):
            self.client().abort_upload(self.key, self._begun.result())
        if under_way:
            wait(under_way)
            self.client().abort_upload(self.key, self._begun.result())


def new_write_id() -> str:
    return os.urandom(12).hex()


def receipt_of(upload: str) -> str:
    """One that serves only to discard it."""
    return json.dumps({"upload": upload})


def write_id_of(receipt: str) -> str:
    return str(json.loads(receipt)["write_id"])


def complete(client: BucketClient, key: str, receipt: str, expected: Version | None) -> None:
    described = json.loads(receipt)
    if "data" in described:
        client.put(key, base64.b64decode(described["data"]), expected, described["write_id"])
    else:
        client.complete_upload(key, described["upload"], described["parts"], expected, described["write_id"])


def discard(client: BucketClient, key: str, receipt: str) -> None:
    if upload := json.loads(receipt).get("upload"):
        client.abort_upload(key, upload)
