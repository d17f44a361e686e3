"""The files that show a folder to hold a zarr array or an OCDBT database."""

from __future__ import annotations

from bridge.storage.location import Location

METADATA = ("zarr.json", ".zarray")
MANIFEST = "manifest.ocdbt"


def is_array(folder: Location) -> bool:
    return any((folder / file).is_file() for file in METADATA)
