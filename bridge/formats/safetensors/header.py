"""A safetensors file's header, and the index of a sharded one, to and from a checkpoint."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core import dtypes, limits, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import FormatError, Malformed, MismatchError, parsing
from bridge.core.sources import Source
from bridge.core.tensor import TensorRecord
from bridge.formats import description, unreadable
from bridge.formats.ranges import FileRange
from bridge.formats.safetensors import metadata_entries
from bridge.formats.schema import MapOf, conforming, load_json
from bridge.storage.location import Location

_DTYPES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32", "I32": "int32",
    "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
    "C64": "complex64", "F8_E5M2": "float8_e5m2", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
_CODES = {name: code for code, name in _DTYPES.items()}
_METADATA = "__metadata__"
_ENTRIES = MapOf({"dtype": str, "shape": list, "data_offsets": [int]})


def _sources(file: Location) -> tuple[dict[str, Source], dict[str, Any]]:
    file.require(8)
    file.refuse_pointer(file.head())
    (length,) = struct.unpack("<Q", file.read_range(0, 8))
    file.require(8 + length)
    limits.check(length, limits.METADATA_BYTES, "the size of the header", file)
    header = load_json(file.read_range(8, length), dict, file)
    metadata = conforming(header.pop(_METADATA, None) or {}, {f"{metadata_entries.OURS}?": str}, "its metadata")
    conforming(header, _ENTRIES, "an entry of its header")
    sources: dict[str, Source] = {}
    end = 0
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        offsets = entry["data_offsets"]
        if len(offsets) != 2 or not end == offsets[0] <= offsets[1]:
            raise Malformed(f"the offsets of tensor {key!r} leave a gap or overlap")
        sources[key] = _source(file, 8 + length + end, offsets[1] - end, key, entry)
        end = offsets[1]
    if (file.size() or 0) > 8 + length + end:
        raise Malformed("it goes on after its last tensor")
    return sources, metadata


def _source(file: Location, offset: int, size: int, key: str, entry: Mapping[str, Any]) -> Source:
    shape = limits.checked_shape(entry["shape"])
    if entry["dtype"] not in _DTYPES:
        return unreadable.of_unknown_dtype(file, key, entry["dtype"], shape)
    source = FileRange(file, offset, shape, _DTYPES[entry["dtype"]])
    if source.nbytes != size:
        return unreadable.broken(file, f"the offsets of tensor {key!r} do not fit its shape", shape, source.dtype)
    return source


def read(file: Location) -> CheckpointRecord:
    with parsing(file):
        return _checkpoint(file, *_sources(file))


def load_index(index: Location) -> Any:
    return load_json(index.read(), {"weight_map": MapOf(str)}, index)


def read_sharded(index: Location) -> CheckpointRecord:
    with parsing(index):
        listed = load_index(index)
        sources: dict[str, Source] = {}
        metadata: dict[str, Any] = {}
        names = sorted(set(listed["weight_map"].values()))
        index.parent.prefetch_starts(names)
        for name in names:
            if name.endswith((".bin", ".pt", ".h5", ".msgpack")):
                raise FormatError(f"{index} lists shards such as {name}, not safetensors. Get the safetensors release")
            shard = index.parent / name
            with parsing(shard):
                found, of_shard = _sources(shard)
            twice = found.keys() & sources.keys()
            sources |= found | {key: unreadable.broken(index, f"tensor {key!r} is in two shards") for key in twice}
            metadata = of_shard | metadata
        for key, name in listed["weight_map"].items():
            if key not in sources:
                sources[key] = unreadable.broken(index, f"tensor {key!r} is missing from its shard, {name}")
        if isinstance(listed.get("metadata"), dict) and metadata_entries.OURS in listed["metadata"]:
            metadata[metadata_entries.OURS] = conforming(listed["metadata"][metadata_entries.OURS], str, "its metadata")
        return _checkpoint(index, sources, metadata)


def _checkpoint(where: Location, sources: Mapping[str, Source], metadata: Mapping[str, Any]) -> CheckpointRecord:
    if metadata_entries.OURS in metadata:
        described = description.loads(metadata[metadata_entries.OURS].encode(), where, object)
        # Another tool may have changed the tensors and kept our metadata.
        is_current = {entry["name"] for entry in described["tensors"]} == sources.keys()
        if is_current and not any(source.dtype == dtypes.UNKNOWN for source in sources.values()):
            found = description.rebuild(described, "safetensors", where, lambda e: (e["name"], sources[e["name"]]))
            return metadata_entries.keeping(metadata, found)
    return metadata_entries.keeping(metadata, _named_by_keys(where, sources, str(metadata.get("format"))))


def _named_by_keys(where: Location, sources: Mapping[str, Source], framework: str) -> CheckpointRecord:
    """Keys nest at slashes, and a dotted key also answers to its slashed form."""
    tensors = [
        TensorRecord(key, source, tree.split(key), key, (key.replace(".", "/"),) if "." in key else ())
        for key, source in sorted(sources.items())
    ]
    convention = metadata_entries.CONVENTIONS.get(framework, "")
    return CheckpointRecord("safetensors", str(where), tensors, tree.arrange(tensors, where), convention=convention)


def refuse_unwritable(checkpoint: CheckpointRecord) -> None:
    problems = [
        (t.name, f"safetensors has no {t.source.dtype}; leave it out with --exclude, or cast it with a rule")
        for t in checkpoint.tensors
        if t.source.dtype not in _CODES
    ]
    if _METADATA in checkpoint.by_name:
        problems.append((_METADATA, "safetensors reserves this name; rename it with a rule"))
    if problems:
        raise MismatchError(f"{checkpoint.path} cannot be written as safetensors", problems)


def laid_out(tensors: Sequence[TensorRecord], metadata: Mapping[str, str]) -> tuple[bytes, list[TensorRecord]]:
    """The start of a file, and the tensors in the order in which they follow it."""
    # Widest first, so that every tensor is aligned for its type.
    tensors = sorted(tensors, key=lambda tensor: -dtypes.ITEMSIZE[tensor.source.dtype])
    header: dict[str, Any] = {_METADATA: metadata}
    end = 0
    for tensor in tensors:
        offsets = [end, end + tensor.nbytes]
        end += tensor.nbytes
        header[tensor.name] = {"dtype": _CODES[tensor.source.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, tensors
