"""Reads each kind of Keras file as a `KerasModel`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bridge.core import limits
from bridge.core.errors import FormatError, Malformed, parsing
from bridge.formats.foreign import PICKLE_ADVICE
from bridge.formats.keras import (
    ASSETS,
    CONFIG,
    METADATA,
    SHARD_INDEX,
    TASK_CONFIG,
    TASK_WEIGHTS,
    WEIGHTS,
    hdf5,
    legacy_h5,
    weights_h5,
)
from bridge.formats.keras.hdf5 import Contents
from bridge.formats.keras.hdf5_shards import Hdf5Shards
from bridge.formats.keras.keras_file import KerasFile
from bridge.formats.schema import load_json
from bridge.keras_model import model_config
from bridge.keras_model.model_config import LayerConfig, snake_case
from bridge.keras_model.variables import KerasModel
from bridge.storage import extents
from bridge.storage.extents import Extent
from bridge.storage.location import Location
from bridge.storage.zip_archive import ZipArchive

_MOST_MEMBERS = 100_000
_OF_A_PRESET = (".json", ".weights.h5")  # what KerasHub saves beside a model


def of_hdf5(file: Location) -> KerasModel:
    extent = extents.whole(file)
    return KerasFile(**vars(_of_contents(hdf5.contents(extent), file)), weights=extent, members={})


def of_archive(file: Location) -> KerasModel:
    archive = ZipArchive(file, _MOST_MEMBERS)
    members = {name: archive.member(name) for name in archive.names}
    found = [name for name in members if name.rpartition("/")[2] == WEIGHTS]
    if not found and "model.weights.npz" in members:
        raise FormatError(f"{file} was saved with weights_format='npz', so its weights are a pickle, {PICKLE_ADVICE}")
    if len(found) != 1 and WEIGHTS not in found:
        raise FormatError(f"{file} is an archive with no {WEIGHTS} of its own. Extract it, and open what comes out")
    folder = "" if WEIGHTS in found else found[0].removesuffix(WEIGHTS)  # someone zipped the folder itself
    inside = {name.removeprefix(folder): member for name, member in members.items() if name.startswith(folder)}
    return _of_members(inside, file)


def of_folder(folder: Location) -> KerasModel:
    beside = [name for name in folder.names() if name.endswith(_OF_A_PRESET) and not name.startswith(".")]
    weights = SHARD_INDEX if SHARD_INDEX in beside and WEIGHTS not in beside else WEIGHTS
    members = {name: extents.whole(folder / name) for name in (METADATA, CONFIG, weights)}
    assets = [f"{ASSETS}/{name}" for name in (folder / ASSETS).files()]
    for name in beside + assets:
        if name not in members and (size := (folder / name).size()) is not None:
            members[name] = Extent(folder / name, 0, size)
    if weights == WEIGHTS:
        return _of_members(members, folder)
    shards = Hdf5Shards(folder / SHARD_INDEX)
    return _of_members(members | shards.files, folder, shards)


def of_shards(index: Location) -> KerasModel:
    shards = Hdf5Shards(index)
    model = _of_contents(shards.merged(), index) if shards.are_of_keras else shards.of_transformers()
    members = {index.name: extents.whole(index), **shards.files}
    return _in_files(model, members, list(shards.files))


def _of_contents(contents: Contents, where: Location) -> KerasModel:
    if legacy_h5.has_layout(contents):
        return legacy_h5.model(contents, where)
    if weights_h5.has_layout(contents):
        return weights_h5.model(contents, None, None, "")
    raise FormatError(f"{where} is an HDF5 file, but not a model or weights as Keras writes them. Read it with h5py")


def _of_members(members: Mapping[str, Extent], where: Location, shards: Hdf5Shards | None = None) -> KerasModel:
    def loaded(name: str) -> Any:
        return load_json(_metadata_in(members[name]), dict, where) if name in members else {}

    document = loaded(CONFIG)
    config = model_config.parsed(document)
    contents = shards.merged() if shards else hdf5.contents(members[WEIGHTS])
    parts = list(shards.files) if shards else [WEIGHTS]
    task = model_config.parsed(loaded(TASK_CONFIG)) if TASK_WEIGHTS in members else None
    if task is not None and config is not None:
        with parsing(members[TASK_WEIGHTS].file):
            contents = _with_backbone(hdf5.contents(members[TASK_WEIGHTS]), contents, config)
        config = replace(task, layers=[config], inner={})
        parts.append(TASK_WEIGHTS)
    version = str(loaded(METADATA).get("keras_version", ""))
    model = weights_h5.model(contents, config, _optimizer_in(document.get("compile_config")), version)
    return _in_files(model, members, parts)


def _with_backbone(task: Contents, backbone: Contents, config: LayerConfig) -> Contents:
    """KerasHub saves a task without its backbone. This is what Keras would have saved of the two."""
    place = f"layers/{snake_case(config.kind)}"
    if any(key.startswith(f"{place}/") for key in task.datasets):
        raise Malformed("it holds weights of the backbone, which has a file of its own")
    datasets = {f"{place}/{key}": source for key, source in backbone.datasets.items()}
    groups = {f"{place}/{path}".rstrip("/"): attributes for path, attributes in backbone.groups.items()}
    return Contents(datasets | task.datasets, task.groups | groups)


def _in_files(model: KerasModel, members: Mapping[str, Extent], parts: Sequence[str]) -> KerasFile:
    return KerasFile(**vars(model), weights=members[parts[0]], members=members, parts=parts)


def _optimizer_in(compiled: Any) -> LayerConfig | None:
    optimizer = compiled.get("optimizer") if isinstance(compiled, dict) else None
    return LayerConfig(optimizer, {}) if isinstance(optimizer, str) else model_config.parsed(optimizer)


def _metadata_in(member: Extent) -> bytes:
    limits.check(member.size, limits.METADATA_BYTES, "the size of the metadata", member.file)
    return b"".join(member.blocks(0, member.size))
