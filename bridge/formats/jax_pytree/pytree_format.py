"""JAX's own pytree checkpoint, as the table of formats sees it."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.formats.protocol import Format, StoredAs
from bridge.storage.location import Location

_TREE, _ARRAYS = "pytreedef.json", "array_store"


class JaxPytree(Format):
    name, title = "jax", "JAX pytree"
    stored_as = StoredAs.FOLDER
    members = frozenset({_TREE})

    def sniff_folder(self, folder: Location, entries: Sequence[str]) -> bool:
        return _TREE in entries

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.jax_pytree import pytree_reader

        return pytree_reader.read(at / _TREE, at / _ARRAYS)
