"""Which files in a folder are an Orbax checkpoint's, at any depth, and which of those checkpoints we wrote."""

from __future__ import annotations

import re
from collections.abc import Collection

from bridge.formats.msgpack.flax_format import is_msgpack_tree
from bridge.formats.orbax import files, step_record
from bridge.formats.zarr.file_names import MANIFEST, METADATA
from bridge.storage import commits, staging
from bridge.storage.location import Location

OUR_DATA_FILE = re.compile(r"[0-9a-f]{16}-(\d+-\d+-\d+|index)")
_FLAT = files.OWN - {"d", "ocdbt.process_0", files.ARRAY_METADATA, files.AGGREGATE}
_DATABASE = re.compile(rf"(ocdbt\.\w+/)*(manifest\.ocdbt|d/([0-9a-f]{{32}}|{OUR_DATA_FILE.pattern}))")
_PER_PROCESS = re.compile(rf"{files.ARRAY_METADATA}/process_\d+")
_IN_AN_ARRAY = re.compile(r"zarr\.json|\.zarray|\.zattrs|c|(c[./])?\d+([./]\d+)*")


def strangers(folder: Location) -> list[str]:
    """What a folder holds besides an Orbax checkpoint: everything, if it holds none."""
    folder = commits.standing_for(folder)
    names = commits.contents(folder)
    if files.PYTREE_SIGNS.isdisjoint(names):
        if files.STEP not in names:
            return names
        items = [name for name in names if name not in _FLAT]
        not_folders = [name for name in items if not (folder / name).is_dir()]
        return not_folders or [f"{item}/{name}" for item in items for name in strangers(folder / item)]
    paths = {path for path in folder.files() if not staging.is_scratch(path.partition("/")[0])}
    return sorted(path for path in paths - {"lost+found"} if not _belongs(folder, path, paths))


def _belongs(folder: Location, path: str, paths: Collection[str]) -> bool:
    if path in _FLAT or _DATABASE.fullmatch(path) or _PER_PROCESS.fullmatch(path):
        return True
    if path == files.AGGREGATE:
        return is_msgpack_tree((folder / path).head())
    if MANIFEST in paths:
        return False  # the arrays are in the database, so any beside it are somebody else's
    splits = [(path[:at], path[at + 1 :]) for at, letter in enumerate(path) if letter == "/"]
    return any(
        _IN_AN_ARRAY.fullmatch(inside) and any(f"{array}/{name}" in paths for name in METADATA)
        for array, inside in splits
    )


def trees_of(step: Location) -> list[Location]:
    """A step's items, or the step itself if it is one tree."""
    names = commits.contents(step)
    if "d" in names or not files.PYTREE_SIGNS.isdisjoint(names):
        return [step]
    return [step / name for name in names if name not in _FLAT]


def has_items_besides(step: Location, item: str) -> bool:
    """Whether a save of `item` adds to a finished step, and must not replace it."""
    entries = commits.contents(step)
    is_finished = files.STEP in entries and not step_record.is_uncommitted(step, entries)
    return is_finished and any(root not in (step, step / item) for root in trees_of(step))


def is_only_our_data(root: Location, entries: list[str]) -> bool:
    """As in a bucket before a writer commits."""
    return entries == ["d"] and all(map(OUR_DATA_FILE.fullmatch, (root / "d").names()))


def is_ours(step: Location) -> bool:
    """Whether we wrote all that is in a step, finished or not."""
    roots, items = trees_of(step), step_record.handlers(step_record.read(step))
    if items and any(root != step and root.name not in items for root in roots):
        return False  # a conversion that somebody keeps there
    return bool(roots) and all(
        is_only_our_data(root, root.names()) or ((root / files.SIDECAR).is_file() and not strangers(root))
        for root in roots
    )
