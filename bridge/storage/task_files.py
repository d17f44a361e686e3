"""The files that tasks write. None is part of a checkpoint until the driver hands its receipt to a transaction."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, cast

from bridge.storage.location import Location, Sink

if TYPE_CHECKING:
    from bridge.storage.bucket import BucketPath


class Isolation(Enum):
    """How the executions of a task are kept apart."""

    NONE = auto()  # the driver's own threads run each task once, and several may fill one file
    OWN_NAME = auto()
    OWN_UPLOAD = auto()  # to the final name in a bucket, where nothing shows until the driver completes it


@dataclass(frozen=True)
class TaskFile:
    """A file that is to become `target`, and is written in the staging folder `parent`."""

    target: Location
    parent: Location
    isolation: Isolation
    is_revocable: bool = False  # as an upload, by a rival that has committed

    @property
    def remote(self) -> bool:
        return self.parent.remote

    @contextmanager
    def sink(self, results: dict[str, Any], offset: int, buffer_bytes: int) -> Iterator[Sink]:
        """Once the block has ended, the receipt is among the task's `results`."""
        name = self.target.name if self.isolation is Isolation.NONE else os.urandom(12).hex()
        if self.isolation is Isolation.OWN_UPLOAD:
            with cast("BucketPath", self.target).upload(self.parent / name, self.is_revocable) as upload:
                yield upload
            results[_key(self.target)] = upload.receipt
        else:
            with (self.parent / name).sink(offset, buffer_bytes) as sink:
                yield sink
            results[_key(self.target)] = name


def receipt_for(target: Location, results: Mapping[str, Any]) -> str:
    return str(results[_key(target)])


def _key(target: Location) -> str:
    return f"\0file {target.name}"  # no tensor's key starts with a zero byte and a letter
