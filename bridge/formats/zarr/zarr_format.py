"""One zarr array, as the table of formats sees it, or as a caller's TensorStore spec names it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core import tree
from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import FormatError
from bridge.core.tensor import TensorRecord
from bridge.formats.protocol import Format, StoredAs
from bridge.formats.zarr.file_names import METADATA
from bridge.storage.location import Location
from bridge.storage.paths import locate

_SCHEMES = {"file": "", "gfile": "", "gcs": "gs://", "s3": "s3://"}


class Zarr(Format):
    name = title = "zarr"
    stored_as = StoredAs.FOLDER
    members = frozenset(METADATA)

    def sniff_folder(self, folder: Location, entries: Sequence[str]) -> bool:
        return not self.members.isdisjoint(entries)

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        return _one_array(at.parent, at.name)


def from_spec(spec: Mapping[str, Any]) -> CheckpointRecord:
    """Takes specs as jax.experimental.array_serialization makes them."""
    try:
        if spec["driver"] not in ("zarr", "zarr2", "zarr3"):
            raise KeyError(spec["driver"])
        kvstore = spec["kvstore"]
        is_ocdbt = isinstance(kvstore, Mapping) and kvstore["driver"] == "ocdbt"
        if is_ocdbt:
            root = _location(kvstore["base"])
            name = "/".join(part.strip("/") for part in (kvstore.get("path"), spec.get("path")) if part)
        else:
            array = _location(kvstore, spec.get("path"))
            root, name = array.parent, array.name
        metadata = dict(spec.get("metadata", {}))
    except (KeyError, TypeError, AttributeError) as error:
        raise FormatError(f"a spec must be of a zarr array in files, GCS, S3 or OCDBT; this one has {error}") from error
    is_whole = {"shape", "chunks"} <= metadata.keys() and ("dtype" in metadata or "dtype" in spec)
    return _one_array(root, name, is_ocdbt, {"dtype": spec.get("dtype"), **metadata} if is_whole else None)


def _location(kvstore: Any, inside: str | None = None) -> Location:
    if isinstance(kvstore, Mapping):
        scheme = _SCHEMES[kvstore["driver"]]
        bucket = f"{scheme}{kvstore['bucket']}/" if scheme else ""
        kvstore = bucket + kvstore.get("path", "")
    return locate(f"{kvstore.rstrip('/')}/{inside.strip('/')}" if inside else kvstore.rstrip("/"))


def _one_array(root: Location, name: str, is_ocdbt: bool = False, metadata: Any = None) -> CheckpointRecord:
    from bridge.formats.zarr.arrays import Arrays

    source = Arrays(root, is_ocdbt, all_written=False).open(name, metadata)
    tensor = TensorRecord(name, source, tree.BARE_LEAF, name, (tree.join(tree.BARE_LEAF),))
    path = f"{root}/{name}"
    return CheckpointRecord("zarr", path, [tensor], {(): tree.Container.LEAF}, footprint=(path,))
