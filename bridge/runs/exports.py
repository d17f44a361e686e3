"""The model that was exported for inference, in a folder that holds no checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bridge.formats import table
from bridge.runs.step_choice import several
from bridge.runs.survey import can_be_found
from bridge.storage.location import Location

_DEPTH = 2
_MOST_ENTRIES = 200  # of one folder, since each is looked into


def chosen(folder: Location, entries: Sequence[str], item: str | None) -> Location | None:
    found = list(_exports_in(folder, entries, _DEPTH))
    named = [name for name in found if item is None or f"{name}/".startswith(f"{item}/")]
    if len(named) == 1:
        return folder / named[0]
    if found:
        raise several(folder, found, item)
    return None


def _exports_in(folder: Location, entries: Sequence[str], depth: int) -> Iterator[str]:
    for name in filter(can_be_found, entries[:_MOST_ENTRIES]):
        child = folder / name
        if child.is_file():
            if (format := table.of_file(child)) and format.is_export:
                yield name
        elif depth > 1:
            yield from (f"{name}/{inner}" for inner in _exports_in(child, child.names(), depth - 1))
