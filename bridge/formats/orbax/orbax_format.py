"""Orbax checkpoints, the store among them, as the table of formats sees them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.formats.flax import is_msgpack_tree
from bridge.formats.orbax import files
from bridge.formats.protocol import SteppedFormat, StoredAs
from bridge.formats.zarr.file_names import METADATA, is_array
from bridge.storage import staging
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.writing import Order, Writer


class Orbax(SteppedFormat):
    name, title = "orbax", "Orbax"
    stored_as = StoredAs.FOLDER
    members = files.OWN - {"d"}

    def sniff_folder(self, folder: Location, entries: Sequence[str]) -> bool:
        if not files.PYTREE_SIGNS.isdisjoint(entries):
            return True
        if any(name in entries for name in METADATA):
            return False
        if files.AGGREGATE in entries and is_msgpack_tree((folder / files.AGGREGATE).head()):
            return True
        if any(name.endswith(".index") for name in entries):
            return False
        return any(is_array(folder / name) for name in entries[:16])

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        entries = at.names()
        if files.SIDECAR in entries:
            from bridge.formats.orbax import store_reader

            return store_reader.read(at)
        from bridge.formats.orbax import stock_reader

        return stock_reader.read(at, entries)

    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        from bridge.formats.orbax.store_writer import StoreWriter

        return StoreWriter(checkpoint, order)

    def is_ours(self, step: Location) -> bool:
        is_alone = set(step.names()) <= {files.DEFAULT_ITEM, files.STEP, files.MARKER}
        item = step / files.DEFAULT_ITEM
        return is_alone and (item / files.SIDECAR).is_file() and not files.strangers(item)

    def remove(self, step: Location) -> None:
        staging.discard(step, markers=(files.MARKER, f"{files.DEFAULT_ITEM}/{files.MARKER}"))
