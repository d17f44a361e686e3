"""safetensors: one file, or several under a JSON index, is read; one file is written."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bridge.core import dtypes, limits, tree
from bridge.core.checkpoint import Checkpoint
from bridge.core.errors import DestinationError, FormatError, MismatchError, parsing
from bridge.core.sources import Source
from bridge.core.tensor import Tensor
from bridge.formats import description, writing
from bridge.formats.ranges import FileRange
from bridge.formats.search import is_safetensors
from bridge.formats.writing import AppendTensors, Job
from bridge.storage import staging
from bridge.storage.local import LocalPath
from bridge.storage.location import Location

_DTYPES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32", "I32": "int32",
    "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
    "C64": "complex64", "F8_E5M2": "float8_e5m2", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
_CODES = {name: code for code, name in _DTYPES.items()}
_METADATA, _OURS = "__metadata__", "checkpoint-bridge"


def _sources(file: Location) -> tuple[dict[str, Source], str | None]:
    file.require(8)
    file.refuse_pointer(file.head())
    (length,) = struct.unpack("<Q", file.read_range(0, 8))
    file.require(8 + length)
    limits.check(length, limits.METADATA_BYTES, "the size of the header", file)
    header = description.load_json(file.read_range(8, length), file)
    ours = (header.pop(_METADATA, None) or {}).get(_OURS)
    sources: dict[str, Source] = {}
    end, stamp = 0, file.stamp()
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _DTYPES:
            raise FormatError(f"{file}: tensor {key!r} has the dtype {entry['dtype']!r}, which cannot be read yet")
        source = FileRange(file, 8 + length + end, limits.checked_shape(entry["shape"]), _DTYPES[entry["dtype"]], stamp)
        if entry["data_offsets"] != [end, end := end + source.nbytes]:
            raise ValueError(f"the offsets of tensor {key!r} leave a gap, overlap, or do not fit its shape")
        sources[key] = source
    if (file.size() or 0) > 8 + length + end:
        raise ValueError("it goes on after its last tensor")
    return sources, ours


def read(file: Location) -> Checkpoint:
    with parsing(file):
        sources, ours = _sources(file)
        if ours is None:
            return _checkpoint(file, sources)
        described = description.loads(ours.encode(), file)
        if {entry["name"] for entry in described["tensors"]} != sources.keys():
            return _checkpoint(file, sources)  # another tool changed the tensors and carried the metadata along
        tensors, containers = description.rebuild(described, file, lambda e: (e["name"], sources[e["name"]]))
        return Checkpoint("safetensors", str(file), tensors, containers)


def read_sharded(index: Location) -> Checkpoint:
    with parsing(index):
        shard_of = description.load_json(index.read(), index)["weight_map"]
        sources: dict[str, Source] = {}
        for name in sorted(set(shard_of.values())):
            if name.endswith((".bin", ".pt", ".h5", ".msgpack")):
                raise FormatError(f"{index} lists shards such as {name}, not safetensors. Get the safetensors release")
            with parsing(index.parent / name):
                found, _ = _sources(index.parent / name)
            if twice := found.keys() & sources.keys():
                raise ValueError(f"tensor {min(twice)!r} is in two shards")
            sources |= found
        if absent := shard_of.keys() - sources.keys():
            raise ValueError(f"tensor {min(absent)!r} is missing from its shard, {shard_of[min(absent)]}")
        return _checkpoint(index, sources)


def _checkpoint(where: Location, sources: Mapping[str, Source]) -> Checkpoint:
    """Names are the keys. They nest at slashes, and a dotted key also answers to its slashed form."""
    tensors = [
        Tensor(key, source, tree.split(key), key, (key.replace(".", "/"),) if "." in key else ())
        for key, source in sorted(sources.items())
    ]
    return Checkpoint("safetensors", str(where), tensors, tree.arrange(tensors, where))


def check(checkpoint: Checkpoint, file: Location, overwrite: bool) -> None:
    problems = [
        (t.name, f"safetensors has no {t._source.dtype}; leave it out with --exclude, or cast it with a rule")
        for t in checkpoint._tensors
        if t._source.dtype not in _CODES
    ]
    if _METADATA in checkpoint._by_name:
        problems.append((_METADATA, "safetensors reserves this name; rename it with a rule"))
    if problems:
        raise MismatchError(f"{checkpoint.path} cannot be written as safetensors", problems)
    if file.is_dir():
        raise DestinationError(f"{file} is a folder, and safetensors is one file. Use {file}/model.safetensors")
    if file.is_file() and not is_safetensors(file.head()):
        raise writing.not_a_checkpoint(file)
    if file.is_file() and not overwrite:
        raise writing.taken(file)


def write(checkpoint: Checkpoint, file: Location, job: Job) -> None:
    check(checkpoint, file, job.overwrite)
    # Widest first, so that every tensor is aligned for its type.
    tensors = sorted(checkpoint._tensors, key=lambda tensor: -dtypes.ITEMSIZE[tensor._source.dtype])
    header: dict[str, Any] = {_METADATA: {_OURS: description.dumps(description.describe(checkpoint)).decode()}}
    end = 0
    for tensor in tensors:
        offsets = [end, end := end + tensor.nbytes]
        header[tensor.name] = {"dtype": _CODES[tensor._source.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = struct.pack("<Q", len(text)) + text

    def write_to(draft: Location) -> None:
        tasks, offset = [], len(head)
        limit = end if draft.remote or job.scattered else job.task_bytes
        for group in writing.batches(tensors, lambda tensor: tensor.nbytes, limit) or [[]]:
            nbytes = sum(tensor.nbytes for tensor in group)
            tasks.append(AppendTensors(draft, offset, [(t.name, t._source) for t in group], nbytes, job.block_bytes))
            offset += nbytes
        job.run([replace(tasks[0], offset=0, header=head), *tasks[1:]])

    if file.remote:
        write_to(file)  # one object, which appears whole or not at all
        return
    with staging.staging(file) as folder:
        write_to(folder / "file")
        with staging.locked(file.parent):
            check(checkpoint, file, job.overwrite)
            (folder / "file").rename(file)
            LocalPath(file.parent.url).sync()
