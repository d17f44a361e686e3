"""The objects and unfinished uploads that no checkpoint in a bucket needs, and their removal."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from bridge.core import log
from bridge.core.errors import BridgeError, StorageError
from bridge.storage.bucket import BucketPath
from bridge.storage.location import Location
from bridge.storage.overlap import together
from bridge.storage.versions import ANY


def remove_all(folder: Location, objects: Collection[Location]) -> None:
    folder.each(lambda file: BucketPath(file.url).remove_version(ANY), objects)


def uploads_in(folder: Location, prefix: str = "") -> list[tuple[str, str]]:
    """The unfinished ones, each as a path and a receipt. No listing shows them, but they are billed."""
    return BucketPath(folder.url).unfinished_uploads(prefix) or []


def discard_all(folder: Location, uploads: Collection[tuple[str, str]]) -> None:
    with suppress(BridgeError):
        folder.each(lambda upload: BucketPath(f"{folder}/{upload[0]}").discard(upload[1]), uploads)


def discard_uploads(folder: Location, prefix: str = "") -> None:
    discard_all(folder, uploads_in(folder, prefix))


def clear_up(folder: Location, objects: Collection[Location], uploads: Collection[tuple[str, str]]) -> None:
    """After a commit, which stands even where the bucket's policy lets nothing be deleted."""
    try:
        together(folder, lambda: remove_all(folder, objects), lambda: discard_all(folder, uploads))
    except StorageError as error:
        log.debug(f"leaving files that are no longer needed: {error}")
