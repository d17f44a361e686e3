"""`_CHECKPOINT_METADATA`: Orbax's record of one save, its items and the user's own metadata."""

from __future__ import annotations

import json
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from bridge.core import log
from bridge.core.errors import DamagedError, DeniedError
from bridge.formats.orbax import files
from bridge.storage import claims, locks, overlap
from bridge.storage.location import Location

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"


def read(folder: Location) -> dict[str, Any]:
    """Empty if there is none, or none that can be read: no value depends on it."""
    with suppress(ValueError, RecursionError, DeniedError, DamagedError):
        if (folder / files.STEP).is_file() and isinstance(record := json.loads((folder / files.STEP).read()), dict):
            return record
    return {}


def handlers(record: Mapping[str, Any]) -> dict[str, str]:
    """The class that wrote each item. A checkpoint that is itself one tree has no items."""
    found = record.get("item_handlers")
    return {item: str(handler) for item, handler in found.items()} if isinstance(found, dict) else {}


def custom_metadata(record: Mapping[str, Any]) -> dict[str, Any]:
    found = record.get("custom_metadata")
    return found if isinstance(found, dict) and found != files.STORE_MARK else {}


def is_uncommitted(folder: Location, entries: Collection[str]) -> bool:
    """Where a save is written in place, as in a bucket or Orbax's commit-file mode, a marker says that it ended."""
    if claims.in_force(entries):
        return True
    if files.MARKER in entries:
        return False
    if folder.remote and files.SIDECAR in entries:
        return True
    record = read(folder) if files.STEP in entries else {}
    if record.get("commit_timestamp_nsecs", 0) is None:
        # The versions that name no handlers wrote in place only in buckets, and could leave the time out elsewhere.
        return folder.remote or "item_handlers" in record
    signs = (files.MARKER, files.SIDECAR) if folder.remote else (files.MARKER,)
    return any((folder / item / sign).is_file() for item in handlers(record) if item in entries for sign in signs)


def dumps(item: str, metadata: Mapping[str, Any], started: int) -> bytes:
    """The record of a step that holds `item`, or without one, of a tree."""
    record: dict[str, Any] = {
        "item_handlers": {item: _HANDLER} if item else _HANDLER,
        "metrics": {},
        "performance_metrics": {},
        "init_timestamp_nsecs": started,
        "commit_timestamp_nsecs": time.time_ns(),
    }
    if metadata:
        record["custom_metadata"] = metadata
    return json.dumps(record).encode()


def add_item(step: Location, item: str, metadata: Mapping[str, Any]) -> None:
    """Records an item that has committed. Starts again if another writer changes the record meanwhile."""
    file = step / files.STEP
    with locks.locked(step):
        while True:
            with step.unchanging():
                if step.remote:  # the marker comes first, since a record without it is of an unfinished step
                    overlap.together(step, partial((step / files.MARKER).write, files.MARKER_TEXT), file.head)
                version = file.version()
                record = {} if version is None else read(step)
            if file.publish(_with_item(record, item, metadata), version):
                log.debug(f"recorded the item {item!r} in {step}")
                return


def _with_item(record: Mapping[str, Any], item: str, metadata: Mapping[str, Any]) -> bytes:
    was_abandoned = record.get("commit_timestamp_nsecs", 0) is None and "item_handlers" in record
    if not record or was_abandoned:
        return dumps(item, metadata, time.time_ns())
    changes = {
        "item_handlers": handlers(record) | {item: _HANDLER},
        "custom_metadata": custom_metadata(record) | dict(metadata),
    }
    return json.dumps({**record, **changes}).encode()
