"""Reads the store: an Orbax checkpoint with our sidecar. docs/store.md has the format."""

from __future__ import annotations

import base64
import binascii
from collections.abc import Mapping
from types import NoneType
from typing import Any

from bridge.core import dtypes, limits
from bridge.core.byte_codecs import crc32c
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import DamagedError, Malformed, parsing
from bridge.core.sources import Source
from bridge.formats import description
from bridge.formats.orbax import files
from bridge.formats.ranges import Packed
from bridge.formats.schema import MapOf
from bridge.formats.tensorflow import tf_keys
from bridge.formats.zarr.arrays import Arrays
from bridge.formats.zarr.file_names import MANIFEST
from bridge.storage.location import Location

# Types that zarr lacks, and the type of the array that holds each.
STAND_INS = dtypes.QUANTIZED | {"uint4": "uint8", "uint2": "uint8", "string": "uint8", "variant": "uint8"}
_SIDECAR = {
    "tensors": [{"array": str, "dtype": str, "shape": [int], "key?": str}],
    "tf_graph": (str, NoneType),
    "tf_names": bool,
    "database": str,
    "files": MapOf(int),
}


def read(root: Location) -> CheckpointRecord:
    root.prefetch_starts([files.SIDECAR, files.TREE, files.STRINGS, files.SHARDING, MANIFEST])
    sidecar = root / files.SIDECAR
    with parsing(sidecar):
        described = description.loads(sidecar.read(), sidecar, _SIDECAR)
        arrays = Arrays(root, is_ocdbt=True, all_written=True)

        def stale(cause: str) -> DamagedError:
            return DamagedError(
                f"{sidecar} is stale, or the store is damaged: {cause}. Copy the whole checkpoint again, or convert "
                "its source again"
            )

        if arrays.index is None or arrays.index.uuid != described["database"]:
            raise stale(f"it belongs to another {MANIFEST}")
        for name, crc in described["files"].items():
            if crc32c((root / name).read()) != crc:
                raise stale(f"{name} has changed since it was written")

        def source_of(entry: Mapping[str, Any]) -> tuple[str, Source]:
            source, dtype = arrays.open(entry["array"]), dtypes.known(entry["dtype"])
            is_packed = dtype in dtypes.OPAQUE
            if source.dtype != STAND_INS.get(dtype, dtype) or not (is_packed or list(source.shape) == entry["shape"]):
                raise stale(f"tensor {entry['name']!r} has another shape or dtype")
            if is_packed:
                source = Packed(source, limits.checked_shape(entry["shape"]), dtype, root)
            source.dtype = dtype
            return entry.get("key", entry["array"]), source

        checkpoint = description.rebuild(described, "orbax", root, source_of)
        if described["tf_graph"] is not None:
            tf_keys.attach(checkpoint, _decoded(described["tf_graph"]) or None, described["tf_names"])
        return checkpoint


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text.encode())
    except binascii.Error as error:
        raise Malformed("its TF graph is not base64") from error
