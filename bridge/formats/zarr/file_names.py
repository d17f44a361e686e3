"""The files that show a folder to hold a zarr array or an OCDBT database."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.storage.location import Location

METADATA = ("zarr.json", ".zarray")
MANIFEST = "manifest.ocdbt"


def is_array(folder: Location) -> bool:
    return any((folder / file).is_file() for file in METADATA)


def holds_an_array(folder: Location, entries: Sequence[str]) -> bool:
    files = [folder / entry / name for entry in entries for name in METADATA]
    return any(folder.each(lambda file: file.is_file(), files))
