"""Folders in which a write is prepared, and the clearing of those whose writer has died."""

from __future__ import annotations

import os
import platform
import re
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from bridge.core.errors import BridgeError, StorageError
from bridge.storage import permissions, system
from bridge.storage.local import LocalPath
from bridge.storage.location import Location
from bridge.storage.locks import claimed, locked

UNFINISHED = ".orbax-checkpoint-tmp"  # Orbax skips folders with this in their name
PARTS = ".bridge-parts"  # the folder of the parts of an upload, where a service keeps those as objects
_STAGING = re.compile(
    rf"(?P<destination>.*){re.escape(UNFINISHED)}-bridge-[0-9a-f]{{12}}(-(?P<host>[0-9a-f]{{8}}))?", re.S
)
_OWNER = "owner"  # locked for as long as the writer lives
_PATIENCE_SECONDS = 3600


def _this_host() -> str:
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"


def scratch_beside(destination: Location) -> LocalPath:
    """An unused name, which `abandoned` will list unless a writer claims it."""
    return LocalPath(f"{destination}{UNFINISHED}-bridge-{os.urandom(6).hex()}-{_this_host()}")


def is_scratch(name: str) -> bool:
    return _STAGING.fullmatch(name) is not None


@contextmanager
def staging(destination: Location, replaced: Sequence[Location] = ()) -> Iterator[LocalPath]:
    """An empty folder beside the destination, gone afterwards. It is as private as what is there, and as `replaced`."""
    root = scratch_beside(destination)
    root.parent.make_dir()
    claim = ExitStack()
    try:
        with locked(root.parent):
            clear_abandoned(destination)
            root.make_dir()
            claim.enter_context(claimed(root / _OWNER))
        namesakes = [root.parent / name for name in root.parent.names(f"{destination.name}.") if not is_scratch(name)]
        permissions.close_like([destination, *namesakes, *replaced], root)
        (root / "new").make_dir()
        yield root / "new"
    finally:
        with claim, suppress(BridgeError), locked(root.parent):  # what cannot be removed now, the next run will
            claim.close()
            with suppress(BridgeError):
                root.remove()
            root.remove()  # again, if a late task made a file in it meanwhile


def clear_abandoned(destination: Location) -> None:
    """Removes what dead writers left beside a destination. The caller holds the lock on its parent."""
    for folder, name in abandoned(destination.parent).items():
        if name == destination.name:
            folder.remove()


def check_intact(staged: Location) -> None:
    """Called before a commit. Writing into a folder that is gone would make it anew, without its earlier files."""
    if not (staged.parent / _OWNER).is_file():
        raise StorageError(f"{staged.parent} was removed while it was being written, so nothing is saved. Run again")


def abandoned(parent: Location) -> dict[Location, str]:
    """Staging folders whose writer died, each with its destination's name. The caller holds the lock on `parent`."""
    found = [(parent / name, parts) for name in parent.names() if (parts := _STAGING.fullmatch(name))]
    return {folder: parts["destination"] for folder, parts in found if _is_abandoned(folder, parts["host"])}


def _is_abandoned(folder: Location, host: str | None) -> bool:
    """Some shared file systems keep locks to one host, so another host's folder must also have lain idle."""
    if system.is_locked((folder / _OWNER).url):
        return False
    return host in (None, _this_host()) or time.time() - folder.modified() > _PATIENCE_SECONDS
