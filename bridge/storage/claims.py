"""The file which says that a folder is between two states, and which of the files in it belong to that change."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from bridge.core.errors import DamagedError
from bridge.storage.location import Location, stays_inside
from bridge.storage.staging import UNFINISHED, is_scratch

# A claim is named after the marker whose arrival ends it. One with this name alone holds until it is removed.
CLAIM = f"{UNFINISHED}-claim"


class Claim(NamedTuple):
    """The files that writers have begun to put in a folder or to remove, and the staging folders of those writers."""

    files: frozenset[str] = frozenset()
    writers: frozenset[str] = frozenset()

    def joined(self, files: Iterable[str], writers: Iterable[str] = ()) -> Claim:
        return Claim(self.files.union(files), self.writers.union(writers))

    def dumps(self) -> bytes:
        return json.dumps({"files": sorted(self.files), "writers": sorted(self.writers)}).encode()


def read(file: Location) -> Claim:
    """Empty if it has gone meanwhile, or is not one of ours."""
    with suppress(DamagedError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        found = json.loads(file.read())
        writers = [name for name in found["writers"] if is_scratch(name) and "/" not in name]
        return Claim(frozenset(filter(stays_inside, found["files"])), frozenset(writers))
    return Claim()


def in_force(entries: Collection[str]) -> list[str]:
    """The claims among a folder's entries whose markers have not come. With any, the folder is no checkpoint."""
    return [name for name in entries if name.endswith(CLAIM) and name.removesuffix(CLAIM) not in entries]
