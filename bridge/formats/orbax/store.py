"""Reads the store: an Orbax checkpoint with our sidecar. docs/store.md has the format."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

from bridge.core import dtypes, limits
from bridge.core.checkpoint import Checkpoint
from bridge.core.errors import DamagedError, parsing
from bridge.core.packing import crc32c
from bridge.core.sources import Source
from bridge.formats import description
from bridge.formats.orbax import files
from bridge.formats.orbax.arrays import Arrays
from bridge.formats.ranges import Packed
from bridge.storage.location import Location

# Types that zarr lacks, and the type of the array that holds each.
STAND_INS = dtypes.QUANTIZED | {"uint4": "uint8", "uint2": "uint8", "string": "uint8", "variant": "uint8"}


def read(root: Location) -> Checkpoint:
    sidecar = root / files.SIDECAR
    with parsing(sidecar):
        described = description.loads(sidecar.read(), sidecar)
        arrays = Arrays(root, is_ocdbt=True, all_written=True)

        def stale(cause: str) -> DamagedError:
            return DamagedError(
                f"{sidecar} is stale, or the store is damaged: {cause}. Copy the whole checkpoint again, or convert "
                "its source again"
            )

        if arrays.index is None or arrays.index.uuid != described["database"]:
            raise stale(f"it belongs to another {files.MANIFEST}")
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

        tensors, containers = description.rebuild(described, sidecar, source_of)
        graph = None if described["tf_graph"] is None else base64.b64decode(described["tf_graph"])
        return Checkpoint("orbax", str(root), tensors, containers, graph, bool(described["tf_names"]))
