"""What we need of a bucket service. Each has one implementation, on the service's own client library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bridge.storage.versions import Version

CONNECTIONS = 64
TIMEOUT_SECONDS = 60  # of silence
WRITE_ID = "bridge-write-id"  # in an object's metadata; it tells our own write from a rival's when an answer was lost
Part = dict[str, Any]  # what a service says of an uploaded part, as JSON can hold


class ObjectInfo(NamedTuple):
    """What a listing or a HEAD says of an object. Only a HEAD gives `write_id`."""

    size: int
    modified: float
    version: Version
    write_id: str | None = None


class Download(NamedTuple):
    """The bytes of a range, cut short where the object ends. `size` is the object's, if the service said."""

    data: bytes | memoryview
    version: Version
    size: int | None = None


@dataclass
class Listing:
    """Objects and folders, by their whole keys. A folder's ends with a slash."""

    objects: dict[str, ObjectInfo] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)


class Refusal(Exception):
    """A request that failed after its retries. `status` is HTTP's, if there was an answer."""

    def __init__(self, cause: object, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class BucketClient(ABC):
    """One bucket. Every method may raise `Refusal`.

    A change is made only if the object is at the version `expected`, which may be `ANY`, or None for no object.
    """

    @abstractmethod
    def head(self, key: str) -> ObjectInfo: ...

    @abstractmethod
    def get(self, key: str, start: int, stop: int, expected: Version, room: memoryview | None = None) -> Download:
        """The bytes may be put in `room`, which is large enough, to spare the cost of fresh memory."""

    @abstractmethod
    def list(self, prefix: str, deep: bool, most: int | None = None) -> Listing:
        """The keys that start with `prefix`. Unless `deep`, those in a further folder are given as that folder.

        It may stop once it has `most` objects.
        """

    @abstractmethod
    def put(self, key: str, data: bytes | bytearray, expected: Version | None, write_id: str) -> None: ...

    @abstractmethod
    def delete(self, key: str, expected: Version) -> None: ...

    @abstractmethod
    def copy(self, key: str, to: str) -> None: ...

    @abstractmethod
    def begin_upload(self, key: str, write_id: str, scratch: str) -> str:
        """Starts an upload in parts, and gives its id. Parts that must be objects go under the prefix `scratch`."""

    @abstractmethod
    def put_part(self, key: str, upload: str, number: int, data: bytearray) -> Part: ...

    @abstractmethod
    def complete_upload(
        self, key: str, upload: str, parts: Sequence[Part], expected: Version | None, write_id: str
    ) -> None: ...

    @abstractmethod
    def abort_upload(self, key: str, upload: str) -> None: ...

    def unfinished_uploads(self, prefix: str) -> Sequence[tuple[str, str]]:
        """Keys and ids, where the service keeps parts out of sight."""
        return []
