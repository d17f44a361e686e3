"""The asset files that a SavedModel's graph names as its own."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from google.protobuf import text_encoding

from bridge.core.errors import Malformed
from bridge.formats.tensorflow import protobufs
from bridge.storage.location import Location

_SCHEMA = {
    "Asset": "bytes filename 2",
    "Any": "bytes value 2",
    "AnyList": "*Any values 1",
    "Collection": "AnyList any_list 5",
    "CollectionEntry": "string key 1, Collection value 2",
    "MetaGraph": "*CollectionEntry collections 4, *Asset assets 6",
    "SavedModel": "*MetaGraph meta_graphs 2",
}
_CLASSES = protobufs.declare("bridge_assets", _SCHEMA, {})
_TF1_COLLECTION = "saved_model_assets"
_QUOTED = r'"((?:[^"\\]|\\.)*)"'
_FILENAME_IN_TEXT = re.compile(rf"\bfilename: {_QUOTED}")
_PACKED_IN_TEXT = re.compile(rf'tensorflow\.AssetFileDef"\s+value: {_QUOTED}')


def paths_named_by(graph: Location) -> set[str]:
    """By their paths in the SavedModel. A damaged graph names none."""
    with suppress(Malformed, ValueError):
        data = graph.read()
        names = _in_text(data) if graph.name.endswith(".pbtxt") else _in_binary(data)
        return {f"assets/{os.fsdecode(name)}" for name in names}
    return set()


def _in_text(data: bytes) -> Iterator[bytes]:
    text = data.decode()
    yield from map(text_encoding.CUnescape, _FILENAME_IN_TEXT.findall(text))
    for packed in _PACKED_IN_TEXT.findall(text):
        yield protobufs.parse(_CLASSES["Asset"], text_encoding.CUnescape(packed)).filename


def _in_binary(data: bytes) -> Iterator[bytes]:
    for meta_graph in protobufs.parse(_CLASSES["SavedModel"], data).meta_graphs:
        for asset in meta_graph.assets:
            yield asset.filename
        for collection in meta_graph.collections:
            if collection.key == _TF1_COLLECTION:
                for packed in collection.value.any_list.values:
                    yield protobufs.parse(_CLASSES["Asset"], packed.value).filename
