"""Keras's files, as the table of formats sees them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import DamagedError, FormatError, parsing
from bridge.formats import shard_index
from bridge.formats.keras import CONFIG, METADATA, SHARD_INDEX, WEIGHTS
from bridge.formats.orbax.orbax_format import Orbax
from bridge.formats.protocol import Format, StoredAs, WrittenFormat
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.writer_protocol import Order, Writer

_HDF5 = b"\x89HDF\r\n\x1a\n"
_LISTS_WEIGHTS = re.compile(re.escape(WEIGHTS.encode()) + rb"(?!\.npy|/)")
_SHARD = re.compile(r"(.*)_\d{5,}\.weights\.h5")
_STATE_TREE = re.compile(rb"\('(metrics|optimizer|(non_)?trainable)_variables',")


class WrittenByKeras(WrittenFormat):
    """A format of Keras's. A template of one can give a file of another, so the writer judges the suffix."""

    needs_template = True

    def can_be_named_as(self, other: Format) -> bool:
        return isinstance(other, WrittenByKeras)

    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        from bridge.formats.keras import keras_writer

        return keras_writer.planned(checkpoint, order, _is_keras_file)


class KerasArchive(WrittenByKeras):
    name, title = "keras", "Keras's .keras"
    stored_as = StoredAs.FILE
    suffixes = (".keras",)

    def sniff_file(self, file: Location, head: bytes) -> bool:
        if not head.startswith(b"PK\3\4"):
            return False
        is_npz = head[30 : 30 + int.from_bytes(head[26:28], "little")].endswith(b".npy")
        if not is_npz and (file.name.endswith(".keras") or b'"keras_version"' in head):
            return True
        size = file.size() or 0
        return _LISTS_WEIGHTS.search(file.read_range(max(0, size - 65536), min(size, 65536))) is not None

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.keras import keras_reader

        return keras_reader.of_archive(at).checkpoint(self.name, at, naming)


class KerasFolder(WrittenByKeras):
    name, title = "keras_folder", "an unzipped .keras"
    stored_as = StoredAs.FOLDER

    def sniff_folder(self, folder: Location, entries: Sequence[str]) -> bool:
        return CONFIG in entries and METADATA in entries and (WEIGHTS in entries or SHARD_INDEX in entries)

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.keras import keras_reader

        return keras_reader.of_folder(at).checkpoint(self.name, at, naming)


class KerasHdf5(WrittenByKeras):
    name, title = "keras_h5", "Keras's .h5"
    stored_as = StoredAs.FILE
    suffixes = (".h5", ".hdf5")

    def sniff_file(self, file: Location, head: bytes) -> bool:
        return head.startswith(_HDF5)

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.keras import keras_reader

        return keras_reader.of_hdf5(at).checkpoint(self.name, at, naming)


class KerasShards(Format):
    name, title = "keras_shards", "Keras's .weights.json"
    stored_as = StoredAs.FILE
    suffixes = (".weights.json",)

    def sniff_file(self, file: Location, head: bytes) -> bool:
        is_named_so = file.name.endswith((".weights.json", f".h5{shard_index.SUFFIX}"))
        lists_h5 = b'.h5"' in head and not file.name.endswith(f".safetensors{shard_index.SUFFIX}")
        return b'"weight_map"' in head and (lists_h5 or is_named_so)

    def is_shard(self, name: str, siblings: Sequence[str]) -> bool:
        shard = _SHARD.fullmatch(name)
        is_of_keras = shard is not None and f"{shard[1]}.weights.json" in siblings
        return is_of_keras or shard_index.has_index(name, siblings, ".h5")

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.keras import keras_reader

        return keras_reader.of_shards(at).checkpoint(self.name, at, naming)

    def as_template(self) -> WrittenFormat:
        """The shards and their index are written as a folder."""
        return KerasFolder()


class KerasOrbax(Format):
    """An Orbax checkpoint in all but what is known of its tensors."""

    name, title = "keras_orbax", "Keras's OrbaxCheckpoint"
    stored_as = StoredAs.FOLDER

    def sniff_folder(self, folder: Location, entries: Sequence[str]) -> bool:
        is_stock = "_METADATA" in entries and "bridge.json" not in entries
        return is_stock and bool(_STATE_TREE.search((folder / "_METADATA").head()))

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.keras_model import state_tree

        return state_tree.recognised(Orbax().read(at, naming))


def _is_keras_file(file: Location) -> bool:
    """An HDF5 file may hold someone's data, and only reading it tells."""
    from bridge.formats.keras import keras_reader

    if not KerasHdf5().sniff_file(file, file.head()):
        return KerasArchive().sniff_file(file, file.head())
    try:
        with parsing(file):
            keras_reader.of_hdf5(file)
    except (FormatError, DamagedError):
        return False
    return True
