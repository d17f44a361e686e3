"""The names of the files that make up TF's checkpoints and SavedModels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress

from bridge.core.errors import DamagedError, Malformed
from bridge.storage import commits
from bridge.storage.location import Location

STATE_FILE = "checkpoint"
FLAX_PART = ".flax"  # CLU keeps a model beside a TF prefix, which has only the counter and the data iterator
OF_A_PREFIX = re.compile(r"\.(index|meta|data-\d{5,}-of-\d{5,})$")
V1_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})")

GRAPHS = ("saved_model.pb", "saved_model.pbtxt")
FINGERPRINT, KERAS_METADATA = "fingerprint.pb", "keras_metadata.pb"
HUB_MODULE = "tfhub_module.pb"
VARIABLES = "variables/variables"
_WRITTEN_BY_TF = re.compile(
    r"saved_model\.(pb|pbtxt|cpb)|fingerprint\.pb|keras_metadata\.pb|debug/saved_model_debug_info\.pb"
    r"|variables/variables(\.index|(\.data)?-\d{5,}-of-\d{5,})"
)
_BLOCK_BYTES = 4 << 20


def strangers_in_saved_model(folder: Location, template: Location | None) -> list[str]:
    """What a folder holds, at any depth, besides a SavedModel and copies of the template's files."""
    folder = commits.standing_for(folder)
    names = commits.contents(folder)
    graph = next((folder / name for name in GRAPHS if name in names), None)
    if graph is None and not folder.remote:
        return names
    paths = [path for path in folder.files() if path.partition("/")[0] in names and not _WRITTEN_BY_TF.fullmatch(path)]
    others = [path for path in paths if template is None or not _are_equal(folder / path, template / path)]
    if graph is None or not any(path.startswith("assets/") for path in others):
        return sorted(others)
    return sorted(set(others) - _assets_named_by(graph))


def _assets_named_by(graph: Location) -> set[str]:
    """A damaged graph names none."""
    from bridge.formats.tensorflow import graph_file

    with suppress(Malformed, DamagedError):
        metas = graph_file.read(graph, graph_file.SavedModelDef).message.meta_graphs
        return {f"assets/{name}" for meta in metas for _, name in graph_file.assets(meta)}
    return set()


def _are_equal(a: Location, b: Location) -> bool:
    size = a.size()
    if size is None or size != b.size():
        return False
    blocks = [(start, min(_BLOCK_BYTES, size - start)) for start in range(0, size, _BLOCK_BYTES)]
    return all(a.read_range(*block) == b.read_range(*block) for block in blocks)


def refuse_data_without_index(folder: Location, entries: Sequence[str]) -> None:
    for name in entries:
        if ".data-" in name and OF_A_PREFIX.search(name):
            raise (folder / OF_A_PREFIX.sub(".index", name)).missing()
