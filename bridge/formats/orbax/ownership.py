"""Which files in a folder are an Orbax checkpoint's, at any depth, and which of those checkpoints we wrote."""

from __future__ import annotations

import re
from collections.abc import Collection

from bridge.formats.msgpack.flax_format import is_msgpack_tree
from bridge.formats.orbax import files, step_record
from bridge.formats.zarr.file_names import MANIFEST, METADATA
from bridge.storage import commits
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
    paths = {path for path in folder.files() if not commits.is_bookkeeping(path)}
    return sorted(path for path in paths if not _belongs(folder, path, paths))


def _belongs(folder: Location, path: str, paths: Collection[str]) -> bool:
    if is_of_a_tree(path):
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
    step = commits.standing_for(step)
    entries = step.names()
    is_finished = files.STEP in entries and not step_record.is_uncommitted(step, entries)
    return is_finished and any(root not in (step, step / item) for root in trees_of(step))


def is_task_file(path: str) -> bool:
    """Whether a path in a tree is one of the data files that we name at random."""
    folder, _, name = path.partition("/")
    return folder == commits.DATA_FOLDER and OUR_DATA_FILE.fullmatch(name) is not None


def is_of_a_tree(path: str) -> bool:
    """Whether a path is one that Orbax gives a file of a tree in a database."""
    return path in _FLAT or bool(_DATABASE.fullmatch(path) or _PER_PROCESS.fullmatch(path))


def is_ours(step: Location) -> bool:
    """Whether we wrote all that is in a step, finished or not."""
    roots, items = trees_of(step), step_record.handlers(step_record.read(step))
    if step.remote and any((root / files.SIDECAR).is_file() for root in roots[:1]):
        step.files()  # one listing, which is remembered, serves all its items and its removal
    for root in roots:
        if root.names() and commits.is_vacant(root, is_task_file):
            continue
        if items and root != step and root.name not in items:
            return False  # a conversion that somebody keeps there
        if not (root / files.SIDECAR).is_file() or strangers(root):
            return False
    return bool(roots)


def is_conversion(step: Location) -> bool:
    """Whether one tree of ours was written there without `step=`, which under a bare number always makes an item."""
    if not (step / files.SIDECAR).is_file():
        return False
    return step.name.isdecimal() or (step / files.MARKER).head() == files.MARKER_TEXT_OF_NO_STEP
