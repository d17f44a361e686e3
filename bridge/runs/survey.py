"""The finished checkpoints in a folder. An entry is looked into only when asked about, since in a bucket that costs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bridge.formats import table
from bridge.formats.orbax import files as orbax
from bridge.formats.orbax import side_items, step_record
from bridge.formats.protocol import Format
from bridge.formats.tensorflow.tf_files import FLAX_PART, V1_SHARD
from bridge.storage import commits
from bridge.storage.location import LFS_POINTER, Location
from bridge.storage.staging import UNFINISHED

_UNFINISHED = re.compile(
    rf"{re.escape(UNFINISHED)}|{re.escape(orbax.PARTIAL_SAVE)}|\.tmp-\d+$|^temp-\d+$|_temp(_[0-9a-f]+)?$|[_.-]tmp$"
)
_NOT_A_CHECKPOINT = re.compile(
    r"\.data-\d+-of-\d+|^events\.out\.|^\.|\d_gda$|\.(meta|txt|md|py|log|csv|png|jpe?g|gif|svg|wav|mp[34])$"
)
_DEPTH = 3


class FolderEntry(NamedTuple):
    """A finished checkpoint in a folder, or a folder that holds some."""

    at: Location
    format: Format | None  # None for a folder whose checkpoints lie further down
    is_side_item: bool = False


def can_be_found(name: str) -> bool:
    """Whether an entry of this name could be a checkpoint."""
    return bool(name) and "/" not in name and not (_NOT_A_CHECKPOINT.search(name) or _UNFINISHED.search(name))


class Survey:
    """The checkpoints in one folder. `names` are those that `item=` would give: a TF prefix in place of its files."""

    def __init__(self, folder: Location, entries: Sequence[str], depth: int = _DEPTH) -> None:
        self.folder, self.entries, self._depth = folder, entries, depth
        self._entry_of: dict[str, str] = {}
        self._looked_at: dict[str, FolderEntry | None] = {}
        for entry in (entry.removesuffix(commits.PREVIOUS) for entry in entries):
            if can_be_found(entry):
                shard = V1_SHARD.fullmatch(entry)
                self._entry_of.setdefault(shard[1] if shard else entry.removesuffix(".index"), entry)
        self.names = sorted(self._entry_of)

    def finished(self, name: str) -> FolderEntry | None:
        if name not in self._looked_at:
            self._looked_at[name] = self._look_at(name) if name in self._entry_of else None
        return self._looked_at[name]

    def checkpoints(self) -> Iterator[str]:
        return (name for name in self.names if (entry := self.finished(name)) and not entry.is_side_item)

    def side_items(self) -> list[str]:
        return [name for name in self.names if (entry := self.finished(name)) and entry.is_side_item]

    def _look_at(self, name: str) -> FolderEntry | None:
        if format := table.of_prefix(self.folder / name):
            return FolderEntry(self.folder / name, format)
        child = self.folder / self._entry_of[name]
        return self._file(child) if child.is_file() else self._folder(child)

    def _file(self, file: Location) -> FolderEntry | None:
        name = file.name
        if any(format.is_shard(name, self.entries) for format in table.FORMATS) or self._is_flax_part(name):
            return None
        if format := table.of_file(file):
            if format.is_export:
                return None
            # An index of another kind of shards is sniffed only so that, when it is named, its error can say so.
            is_foreign_index = (
                format.name == "safetensors" and name.endswith(".index.json") and "safetensors" not in name
            )
            return None if is_foreign_index or format.is_shadowed(file, self.entries) else FolderEntry(file, format)
        is_pointer = name.endswith((".safetensors", ".msgpack", ".mpk")) and file.head().startswith(LFS_POINTER)
        return FolderEntry(file, None) if is_pointer else None

    def _is_flax_part(self, name: str) -> bool:
        """It is written first, so without its prefix it is of a save that has not finished."""
        stem = name.removesuffix(FLAX_PART).rstrip("0123456789")
        is_numbered_prefix = re.compile(rf"{re.escape(stem)}\d*\.index").fullmatch
        return name.endswith(FLAX_PART) and any(map(is_numbered_prefix, self.entries))

    def _folder(self, folder: Location) -> FolderEntry | None:
        standing = commits.standing_for(folder)
        entries = standing.names() if self._depth else []
        if not entries or step_record.is_uncommitted(standing, entries):
            return None
        if format := table.of_folder(standing, entries):
            return FolderEntry(folder, format, side_items.is_side_item(standing, entries))
        inside = Survey(standing, entries, self._depth - 1)
        first = next(inside.checkpoints(), None)
        if first is None and not (orbax.STEP in entries and inside.side_items()):
            return None
        is_orbax_step = orbax.STEP in entries or orbax.DEFAULT_ITEM in entries
        return FolderEntry(folder, table.named("orbax") if is_orbax_step else None)


def is_named_unfinished(path: str) -> bool:
    """Whether a folder, its step or its run has the name of a save that has not been committed."""
    for name in path.split("/")[-3:]:
        is_standing_in = name == commits.ARRIVING or name.endswith(commits.PREVIOUS)
        if (UNFINISHED in name and not is_standing_in) or orbax.PARTIAL_SAVE in name:
            return True
    return False


def is_unfinished(folder: Location, entries: Sequence[str]) -> bool:
    """Whether a folder is, or is an item of, a save that is still running or has died."""
    if is_named_unfinished(folder.url):
        return True
    if step_record.is_uncommitted(folder, entries):
        return True
    step = folder.parent
    is_item = bool(record := step_record.read(step)) and not isinstance(record.get("item_handlers"), str)
    return is_item and step_record.is_uncommitted(step, step.names())
