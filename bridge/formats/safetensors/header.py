"""A safetensors file's header, and the index of a sharded one, to and from a checkpoint."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from typing import Any

from bridge.core import dtypes, limits, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import FormatError, Malformed, MismatchError, parsing
from bridge.core.sources import Source
from bridge.core.tensor import TensorRecord
from bridge.formats import description
from bridge.formats.ranges import FileRange
from bridge.formats.schema import MapOf, conforming, load_json
from bridge.storage.location import Location

_DTYPES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32", "I32": "int32",
    "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
    "C64": "complex64", "F8_E5M2": "float8_e5m2", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
_CODES = {name: code for code, name in _DTYPES.items()}
_METADATA, _OURS = "__metadata__", "checkpoint-bridge"
_CONVENTIONS = {"tf": "keras", "flax": "flax"}  # by the `format` that transformers writes
_ENTRIES = MapOf({"dtype": str, "shape": list, "data_offsets": [int]})


def _sources(file: Location) -> tuple[dict[str, Source], dict[str, Any]]:
    file.require(8)
    file.refuse_pointer(file.head())
    (length,) = struct.unpack("<Q", file.read_range(0, 8))
    file.require(8 + length)
    limits.check(length, limits.METADATA_BYTES, "the size of the header", file)
    header = load_json(file.read_range(8, length), dict, file)
    metadata = conforming(header.pop(_METADATA, None) or {}, {f"{_OURS}?": str}, "its metadata")
    conforming(header, _ENTRIES, "an entry of its header")
    sources: dict[str, Source] = {}
    end = 0
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _DTYPES:
            raise FormatError(f"{file}: tensor {key!r} has the dtype {entry['dtype']!r}, which cannot be read yet")
        source = FileRange(file, 8 + length + end, limits.checked_shape(entry["shape"]), _DTYPES[entry["dtype"]])
        if entry["data_offsets"] != [end, end + source.nbytes]:
            raise Malformed(f"the offsets of tensor {key!r} leave a gap, overlap, or do not fit its shape")
        sources[key] = source
        end += source.nbytes
    if (file.size() or 0) > 8 + length + end:
        raise Malformed("it goes on after its last tensor")
    return sources, metadata


def read(file: Location) -> CheckpointRecord:
    with parsing(file):
        sources, metadata = _sources(file)
        if _OURS not in metadata:
            return _checkpoint(file, sources, metadata)
        described = description.loads(metadata[_OURS].encode(), file, object)
        if {entry["name"] for entry in described["tensors"]} != sources.keys():
            return _checkpoint(file, sources, metadata)  # another tool changed the tensors and kept our metadata
        return description.rebuild(described, "safetensors", file, lambda e: (e["name"], sources[e["name"]]))


def read_sharded(index: Location) -> CheckpointRecord:
    with parsing(index):
        shard_of = load_json(index.read(), {"weight_map": MapOf(str)}, index)["weight_map"]
        sources: dict[str, Source] = {}
        metadata: dict[str, Any] = {}
        for name in sorted(set(shard_of.values())):
            if name.endswith((".bin", ".pt", ".h5", ".msgpack")):
                raise FormatError(f"{index} lists shards such as {name}, not safetensors. Get the safetensors release")
            with parsing(index.parent / name):
                found, metadata = _sources(index.parent / name)
            if twice := found.keys() & sources.keys():
                raise Malformed(f"tensor {min(twice)!r} is in two shards")
            sources |= found
        if absent := shard_of.keys() - sources.keys():
            raise Malformed(f"tensor {min(absent)!r} is missing from its shard, {shard_of[min(absent)]}")
        return _checkpoint(index, sources, metadata)


def _checkpoint(where: Location, sources: Mapping[str, Source], metadata: Mapping[str, Any]) -> CheckpointRecord:
    """Names are the keys. They nest at slashes, and a dotted key also answers to its slashed form."""
    tensors = [
        TensorRecord(key, source, tree.split(key), key, (key.replace(".", "/"),) if "." in key else ())
        for key, source in sorted(sources.items())
    ]
    convention = _CONVENTIONS.get(str(metadata.get("format")), "")
    return CheckpointRecord("safetensors", str(where), tensors, tree.arrange(tensors, where), convention=convention)


def laid_out(checkpoint: CheckpointRecord) -> tuple[bytes, list[TensorRecord]]:
    """The start of the file, and the tensors in the order in which they follow it."""
    problems = [
        (t.name, f"safetensors has no {t.source.dtype}; leave it out with --exclude, or cast it with a rule")
        for t in checkpoint.tensors
        if t.source.dtype not in _CODES
    ]
    if _METADATA in checkpoint.by_name:
        problems.append((_METADATA, "safetensors reserves this name; rename it with a rule"))
    if problems:
        raise MismatchError(f"{checkpoint.path} cannot be written as safetensors", problems)
    # Widest first, so that every tensor is aligned for its type.
    tensors = sorted(checkpoint.tensors, key=lambda tensor: -dtypes.ITEMSIZE[tensor.source.dtype])
    header: dict[str, Any] = {_METADATA: {_OURS: description.dumps(description.describe(checkpoint)).decode()}}
    end = 0
    for tensor in tensors:
        offsets = [end, end + tensor.nbytes]
        end += tensor.nbytes
        header[tensor.name] = {"dtype": _CODES[tensor.source.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, tensors
