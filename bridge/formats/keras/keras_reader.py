"""Reads each kind of Keras file as a `KerasModel`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bridge.core import limits
from bridge.core.errors import FormatError, Malformed, parsing
from bridge.core.identity import WeightIdentity
from bridge.formats.foreign import PICKLE_ADVICE
from bridge.formats.keras import ASSETS, CONFIG, METADATA, WEIGHTS, hdf5, legacy_h5, weights_h5
from bridge.formats.keras.hdf5 import Contents
from bridge.formats.keras.keras_file import KerasFile
from bridge.formats.schema import MapOf, conforming, load_json
from bridge.keras_model import model_config
from bridge.keras_model.model_config import LayerConfig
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
    members = {name: extents.whole(folder / name) for name in (METADATA, CONFIG, WEIGHTS)}
    beside = [name for name in folder.names() if name.endswith(_OF_A_PRESET) and not name.startswith(".")]
    assets = [f"{ASSETS}/{name}" for name in (folder / ASSETS).files()]
    for name in beside + assets:
        if name not in members and (size := (folder / name).size()) is not None:
            members[name] = Extent(folder / name, 0, size)
    return _of_members(members, folder)


def of_shards(index: Location) -> KerasModel:
    listed = load_json(index.read(), {"weight_map": MapOf((str, list))}, index)["weight_map"]
    holders = {
        group.strip("/"): conforming([names] if isinstance(names, str) else names, [str], "a list of shards")
        for group, names in listed.items()
    }
    shards = {}
    for name in dict.fromkeys(name for names in holders.values() for name in names):
        with parsing(shard := index.parent / name):
            shards[name] = hdf5.contents(extents.whole(shard))
    if shards and all(map(legacy_h5.has_layout, shards.values())):  # as transformers writes them
        entries = [entry for contents in shards.values() for entry in legacy_h5.model(contents, index).entries]
        if len({entry.key for entry in entries}) < len(entries):
            raise Malformed("two shards hold one weight")
        for entry in entries:
            entry.identity = WeightIdentity(variable=entry.name)  # a shard knows no positions
        return KerasModel(entries)
    merged = Contents(groups={"": {}})
    for contents in shards.values():
        if repeated := merged.datasets.keys() & contents.datasets.keys():
            raise Malformed(f"two shards hold {min(repeated)!r}")
        merged.datasets |= contents.datasets
        for path, attributes in contents.groups.items():
            merged.groups.setdefault(path, {}).update(attributes)
    filled = {name: {key.rpartition("/")[0] for key in contents.datasets} for name, contents in shards.items()}
    for group, names in holders.items():
        if lacking := [name for name in names if group not in filled[name]]:
            raise Malformed(f"it lists {group!r} in {lacking[0]}, which does not hold it")
    return _of_contents(merged, index)


def _of_contents(contents: Contents, where: Location) -> KerasModel:
    if legacy_h5.has_layout(contents):
        return legacy_h5.model(contents, where)
    if weights_h5.has_layout(contents):
        return weights_h5.model(contents, None, None, "")
    raise FormatError(f"{where} is an HDF5 file, but not a model or weights as Keras writes them. Read it with h5py")


def _of_members(members: Mapping[str, Extent], where: Location) -> KerasModel:
    def loaded(name: str) -> Any:
        return load_json(_metadata_in(members[name]), dict, where) if name in members else {}

    config, metadata = loaded(CONFIG), loaded(METADATA)
    model = weights_h5.model(
        hdf5.contents(members[WEIGHTS]),
        model_config.parsed(config),
        _optimizer_in(config.get("compile_config")),
        str(metadata.get("keras_version", "")),
    )
    return KerasFile(**vars(model), weights=members[WEIGHTS], members=members)


def _optimizer_in(compiled: Any) -> LayerConfig | None:
    optimizer = compiled.get("optimizer") if isinstance(compiled, dict) else None
    return LayerConfig(optimizer, {}) if isinstance(optimizer, str) else model_config.parsed(optimizer)


def _metadata_in(member: Extent) -> bytes:
    limits.check(member.size, limits.METADATA_BYTES, "the size of the metadata", member.file)
    return b"".join(member.blocks(0, member.size))
