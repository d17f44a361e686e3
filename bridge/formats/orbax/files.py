"""The files of an Orbax checkpoint."""

from __future__ import annotations

from bridge.core.tree import Container
from bridge.formats.zarr.file_names import MANIFEST

SIDECAR = "bridge.json"
TREE = "_METADATA"
STEP = "_CHECKPOINT_METADATA"
SHARDING = "_sharding"
STRINGS = "_strings.json"
ARRAY_METADATA = "array_metadatas"
AGGREGATE = "checkpoint"
MARKER = "commit_success.txt"
MARKER_TEXT = b"Checkpoint commit was successful\n"
MARKER_TEXT_OF_NO_STEP = MARKER_TEXT + b"It was not saved as a step, so keep= spares it\n"
DEFAULT_ITEM = "default"
MAIN_ITEMS = (DEFAULT_ITEM, "state", "pytree")  # of Orbax's manager, of its v1 API, and of early v1 and Keras
PARTIAL_SAVE = ".partial_save"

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
