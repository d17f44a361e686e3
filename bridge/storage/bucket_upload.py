"""An object of any size on its way to a bucket, in parts that travel together."""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from bridge.storage import overlap
from bridge.storage.bucket_client import BucketClient, Part, Refusal
from bridge.storage.versions import Version

PART_BYTES = 8 << 20
_PARTS_OF_ONE_SIZE, _PARTS_A_DOUBLING = 4000, 600  # so S3's 10,000 parts reach 5 TB
_INLINE_BYTES = 64 << 10
_ABORT_SECONDS = 0.5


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
        self.unsent = bytearray()
        self._allowance = overlap.upload_allowance()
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
                self._allowance.give_back(len(data))

        self._allowance.take(len(data))
        self.unsent = bytearray()
        self._parts.append(overlap.start(send))

    def finish(self) -> None:
        """Sends what is left. A small object travels in the receipt instead."""
        described: dict[str, Any] = {"write_id": self.write_id}
        if self.is_in_parts or len(self.unsent) > _INLINE_BYTES:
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
