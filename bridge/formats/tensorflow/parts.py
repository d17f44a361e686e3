"""The names of the files that make up TF's checkpoints and SavedModels."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bridge.storage.location import Location

STATE_FILE = "checkpoint"
OF_A_PREFIX = re.compile(r"\.(index|meta|data-\d{5,}-of-\d{5,})$")
V1_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})")

GRAPHS = ("saved_model.pb", "saved_model.pbtxt")
FINGERPRINT, KERAS_METADATA = "fingerprint.pb", "keras_metadata.pb"
VARIABLES = "variables/variables"
OF_A_SAVED_MODEL = {
    *GRAPHS,
    FINGERPRINT,
    KERAS_METADATA,
    "variables",
    "assets",
    "assets.extra",
    "debug",
    "saved_model.cpb",
}


def strangers_in_saved_model(folder: Location) -> list[str]:
    """What a folder holds besides a SavedModel: everything, if it holds none."""
    names = folder.names()
    if not any(graph in names for graph in GRAPHS):
        return names
    return [name for name in names if name not in OF_A_SAVED_MODEL]


def refuse_data_without_index(folder: Location, entries: Sequence[str]) -> None:
    for name in entries:
        if ".data-" in name and OF_A_PREFIX.search(name):
            raise (folder / OF_A_PREFIX.sub(".index", name)).missing()
