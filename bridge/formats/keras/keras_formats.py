"""Keras's files, as the table of formats sees them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import DamagedError, FormatError, parsing
from bridge.formats.keras.member_names import CONFIG, METADATA, WEIGHTS
from bridge.formats.orbax.orbax_format import Orbax
from bridge.formats.protocol import Format, StoredAs, WrittenFormat
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.writing import Order, Writer

_HDF5 = b"\x89HDF\r\n\x1a\n"
_SHARD = re.compile(r"(.*)_\d{5,}\.weights\.h5")
_STATE_TREE = re.compile(rb"\('(metrics|optimizer|(non_)?trainable)_variables',")


class Archive(WrittenFormat):
    name, title = "keras", "Keras's .keras"
    stored_as = StoredAs.FILE
    needs_template = True

    def sniff_file(self, file: Location, head: bytes) -> bool:
        if not head.startswith(b"PK\3\4"):
            return False
        if file.name.endswith(".keras") or b'"keras_version"' in head:
            return True
        size = file.size() or 0
        return WEIGHTS.encode() in file.read_range(max(0, size - 65536), min(size, 65536))

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.keras import keras_reader

        return keras_reader.of_archive(at).checkpoint(self.name, at, naming)

    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        from bridge.formats.keras.keras_writer import FileWriter

        return FileWriter(checkpoint, order, True, _is_keras_file)


class Unzipped(WrittenFormat):
    name, title = "keras_folder", "an unzipped .keras"
    stored_as = StoredAs.FOLDER
    needs_template = True

    def sniff_folder(self, folder: Location, entries: Sequence[str]) -> bool:
        return all(name in entries for name in (CONFIG, METADATA, WEIGHTS))

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.keras import keras_reader

        return keras_reader.of_folder(at).checkpoint(self.name, at, naming)

    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        from bridge.formats.keras.keras_writer import FileWriter, FolderWriter

        if order.destination.name.endswith((".h5", ".hdf5")):
            return FileWriter(checkpoint, order, False, _is_keras_file)
        return FolderWriter(checkpoint, order)


class Hdf5(WrittenFormat):
    name, title = "keras_h5", ".h5 and .weights.h5"
    stored_as = StoredAs.FILE
    needs_template = True

    def sniff_file(self, file: Location, head: bytes) -> bool:
        return head.startswith(_HDF5)

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.keras import keras_reader

        return keras_reader.of_hdf5(at).checkpoint(self.name, at, naming)

    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        from bridge.formats.keras.keras_writer import FileWriter

        return FileWriter(checkpoint, order, False, _is_keras_file)


class Shards(Format):
    name, title = "keras_shards", ".weights.json"
    stored_as = StoredAs.FILE

    def sniff_file(self, file: Location, head: bytes) -> bool:
        return b'"weight_map"' in head and (b'.h5"' in head or file.name.endswith(".weights.json"))

    def is_shard(self, name: str, siblings: Sequence[str]) -> bool:
        shard = _SHARD.fullmatch(name)
        return shard is not None and f"{shard[1]}.weights.json" in siblings

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.keras import keras_reader

        return keras_reader.of_shards(at).checkpoint(self.name, at, naming)


class StateTree(Format):
    """An Orbax checkpoint in all but what is known of its tensors."""

    name, title = "keras_orbax", "Keras's OrbaxCheckpoint"
    stored_as = StoredAs.FOLDER

    def sniff_folder(self, folder: Location, entries: Sequence[str]) -> bool:
        is_stock = "_METADATA" in entries and "bridge.json" not in entries
        return is_stock and bool(_STATE_TREE.search((folder / "_METADATA").head()))

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.keras import state_tree

        return state_tree.recognised(Orbax().read(at, naming))


def _is_keras_file(file: Location) -> bool:
    """An HDF5 file may hold someone's data, and only reading it tells."""
    from bridge.formats.keras import keras_reader

    if not Hdf5().sniff_file(file, file.head()):
        return Archive().sniff_file(file, file.head())
    try:
        with parsing(file):
            keras_reader.of_hdf5(file)
    except (FormatError, DamagedError):
        return False
    return True


KERAS_FORMATS: list[Format] = [Archive(), Unzipped(), Hdf5(), Shards(), StateTree()]
