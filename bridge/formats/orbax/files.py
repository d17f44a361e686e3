"""The files of an Orbax checkpoint, and what their presence says about a folder."""

from __future__ import annotations

import json
from collections.abc import Collection
from contextlib import suppress

from bridge.core.tree import Container
from bridge.formats.zarr.file_names import MANIFEST, is_array
from bridge.storage.location import Location

SIDECAR = "bridge.json"
TREE = "_METADATA"
STEP = "_CHECKPOINT_METADATA"
SHARDING = "_sharding"
STRINGS = "_strings.json"
ARRAY_METADATA = "array_metadatas"
AGGREGATE = "checkpoint"
MARKER = "commit_success.txt"
DEFAULT_ITEM = "default"

ALL_WRITTEN = "store_array_data_equal_to_fill_value"
STORE_MARK = {"written_by": "checkpoint-bridge"}
SEQUENCE_KEY, DICT_KEY = 1, 2
EMPTY_KINDS = {
    "None": Container.NONE,
    "Dict": Container.DICT,
    "List": Container.LIST,
    "Tuple": Container.TUPLE,
    "NamedTuple": Container.NONE,
}

PYTREE_SIGNS = frozenset({SIDECAR, TREE, MANIFEST, "ocdbt.process_0"})
OWN = PYTREE_SIGNS | {STEP, SHARDING, STRINGS, ARRAY_METADATA, AGGREGATE, MARKER, "d", "orbax.checkpoint"}


def is_uncommitted(folder: Location, names: Collection[str]) -> bool:
    """In a bucket nothing is renamed into place, so a marker, here or in the step above, says that a save ended."""
    if not folder.remote or MARKER in names:
        return False
    if SIDECAR in names or (DEFAULT_ITEM in names and (folder / DEFAULT_ITEM / SIDECAR).is_file()):
        return not (folder.parent / MARKER).is_file()
    with suppress(ValueError, AttributeError, RecursionError):
        return STEP in names and json.loads((folder / STEP).read()).get("commit_timestamp_nsecs", 0) is None
    return False


def strangers(folder: Location) -> list[str]:
    """What a folder holds besides an Orbax checkpoint: everything, if it holds none."""
    names = folder.names()
    if PYTREE_SIGNS.isdisjoint(names) and STEP not in names:
        return names

    def holds_only_arrays(child: Location) -> bool:
        inside = child.names()
        return is_array(child) or (bool(inside) and all(holds_only_arrays(child / name) for name in inside))

    def belongs(name: str) -> bool:
        if name in OWN or name.startswith("ocdbt.process_"):
            return True
        if PYTREE_SIGNS.isdisjoint(names):  # a step, whose items are checkpoints
            return (folder / name).is_dir() and not strangers(folder / name)
        return MANIFEST not in names and holds_only_arrays(folder / name)

    return [name for name in names if not belongs(name)]
