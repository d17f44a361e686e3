"""The HDF5 files that an index lists, as Keras or transformers writes them."""

from __future__ import annotations

from bridge.core.errors import Malformed, parsing
from bridge.core.identity import WeightIdentity
from bridge.formats.keras import hdf5, legacy_h5
from bridge.formats.keras.hdf5 import Contents
from bridge.formats.schema import MapOf, conforming, load_json
from bridge.keras_model.variables import KerasModel
from bridge.storage import extents
from bridge.storage.extents import Extent
from bridge.storage.location import Location


class Hdf5Shards:
    """`files` has each by its name."""

    def __init__(self, index: Location) -> None:
        self.index = index
        self.files: dict[str, Extent] = {}
        self._contents: dict[str, Contents] = {}
        self._holders: dict[str, list[str]] = {}
        for group, names in load_json(index.read(), {"weight_map": MapOf((str, list))}, index)["weight_map"].items():
            listed = [names] if isinstance(names, str) else names
            self._holders[group.strip("/")] = conforming(listed, [str], "a list of shards")
        for name in dict.fromkeys(name for names in self._holders.values() for name in names):
            with parsing(shard := index.parent / name):
                self.files[name] = extents.whole(shard)
                self._contents[name] = hdf5.contents(self.files[name])
        if not self.files:
            raise Malformed("it lists no shards")

    @property
    def are_of_keras(self) -> bool:
        return not all(map(legacy_h5.has_layout, self._contents.values()))

    def of_transformers(self) -> KerasModel:
        models = [legacy_h5.model(contents, self.index) for contents in self._contents.values()]
        entries = [entry for model in models for entry in model.entries]
        if len({entry.key for entry in entries}) < len(entries):
            raise Malformed("two shards hold one weight")
        for entry in entries:
            entry.identity = WeightIdentity(variable=entry.name)  # a shard knows no positions
        return KerasModel(entries)

    def merged(self) -> Contents:
        """What one file would have held."""
        merged = Contents(groups={"": {}})
        filled = {}
        for name, contents in self._contents.items():
            if repeated := merged.datasets.keys() & contents.datasets.keys():
                raise Malformed(f"two shards hold {min(repeated)!r}")
            merged.datasets |= contents.datasets
            filled[name] = {key.rpartition("/")[0] for key in contents.datasets}
            for path, attributes in contents.groups.items():
                merged.groups.setdefault(path, {}).update(attributes)
        for group, names in self._holders.items():
            if lacking := [name for name in names if group not in filled[name]]:
                raise Malformed(f"it lists {group!r} in {lacking[0]}, which does not hold it")
        return merged
