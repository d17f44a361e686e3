"""Orbax checkpoints, the store among them, as the table of formats sees them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.regions import Region, Shape
from bridge.core.tensor import TensorRecord
from bridge.formats.msgpack.flax_format import is_msgpack_tree
from bridge.formats.orbax import files, ownership, side_items, step_record
from bridge.formats.protocol import SplitFormat, SteppedFormat, StoredAs
from bridge.formats.zarr.file_names import METADATA, holds_an_array
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.writer_protocol import Order, Writer


class Orbax(SteppedFormat, SplitFormat):
    """Orbax's folders. What we write in this format is the store."""

    name, title = "orbax", "Orbax"
    stored_as = StoredAs.FOLDER
    members = files.OWN - {"d"}
    keeps_metadata = True
    holds_items = True
    markers = frozenset({files.MARKER, files.STEP})
    continues = frozenset({"orbax", "flax", "t5x"})

    def sniff_folder(self, folder: Location, entries: Sequence[str]) -> bool:
        if not files.PYTREE_SIGNS.isdisjoint(entries) or side_items.is_side_item(folder, entries):
            return True
        if any(name in entries for name in METADATA):
            return False
        if files.AGGREGATE in entries and is_msgpack_tree((folder / files.AGGREGATE).head()):
            return True
        if any(name.endswith(".index") for name in entries):
            return False
        if files.STEP in entries and step_record.handlers(step_record.read(folder)):
            return False  # it lists items, and in a bucket it is slow to look into each
        return holds_an_array(folder, entries[:16])

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        entries = at.names()
        own = step_record.read(at) if files.STEP in entries else {}
        of_step = step_record.read(at.parent)
        items = step_record.handlers(of_step)
        checkpoint = _read_tree(at, entries)
        record = of_step if at.name in items else own
        checkpoint.metadata = checkpoint.metadata or step_record.custom_metadata(record)
        if at.name in items:
            checkpoint.left_behind = tuple(f"the item {item!r}" for item in items if item != at.name)
        return checkpoint

    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        from bridge.formats.orbax.store_writer import StoreWriter

        return StoreWriter(checkpoint, order)

    def chunk_for(self, tensor: TensorRecord, parts: Sequence[Region], most_bytes: int | None) -> Shape | None:
        from bridge.formats.orbax import store_writer

        return store_writer.chunk_for(tensor, parts, most_bytes)

    def can_name_item(self, item: str) -> bool:
        return item not in files.OWN

    def is_ours(self, step: Location, template: Location | None) -> bool:
        return ownership.is_ours(step) and not ownership.is_conversion(step)

    def items_of(self, step: Location) -> set[str]:
        return {root.name for root in ownership.trees_of(step) if root != step}

    def add_item(self, step: Location, item: str, metadata: Mapping[str, Any]) -> None:
        step_record.add_item(step, item, metadata)

    def complete_after_kill(self, step: Location) -> None:
        from bridge.formats.orbax import store_destinations

        store_destinations.record_committed_items(step)


def _read_tree(at: Location, entries: Sequence[str]) -> CheckpointRecord:
    if files.SIDECAR in entries:
        from bridge.formats.orbax import store_reader

        return store_reader.read(at)
    if side_items.is_side_item(at, entries):
        return side_items.read(at, entries)
    from bridge.formats.orbax import stock_reader

    return stock_reader.read(at, entries)
