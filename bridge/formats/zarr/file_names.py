"""The files that show a folder to hold a zarr array or an OCDBT database."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bridge.storage.location import Location

METADATA = ("zarr.json", ".zarray")
MANIFEST = "manifest.ocdbt"


def is_array(folder: Location) -> bool:
    return any((folder / file).is_file() for file in METADATA)


def holds_an_array(folder: Location, entries: Sequence[str]) -> bool:
    """Of names that differ only in their numbers, as a run's steps do, two stand for all."""
    alike: dict[str, list[str]] = {}
    for entry in entries:
        alike.setdefault(re.sub(r"\d+", "0", entry), []).append(entry)
    files: list[Location] = []
    for names in alike.values():
        files += [folder / name / file for name in names[:2] for file in METADATA]
    return any(folder.each(lambda file: file.is_file(), files))
