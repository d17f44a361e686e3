"""The weights that a TensorFlow.js manifest lists. Each group's lie back to back, across its shards."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

from bridge.core import dtypes, limits, static_state, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.composites import MINIMUM, SCALE
from bridge.core.errors import FormatError, Malformed
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import InMemory, Source, objects, read_flat
from bridge.core.tensor import Purpose, Role, TensorRecord
from bridge.formats import exported_weights
from bridge.formats.schema import conforming, load_json
from bridge.formats.tfjs import graph_model
from bridge.keras_model import given_numbers, model_config, static_options
from bridge.storage import extents
from bridge.storage.location import Location

_NUMBER = (int, float)
_QUANTIZATION = {"dtype": str, "scale?": _NUMBER, "min?": _NUMBER}
_MANIFEST = [{"paths": [str], "weights": [{"name": str, "shape": [int], "dtype": str, "quantization?": _QUANTIZATION}]}]
_DTYPES = ("float32", "int32", "bool", "complex64", "string")
_QUANTIZED_DTYPES = ("uint8", "uint16", "float16")


class _Group:
    """The bytes of several shards, as one run."""

    def __init__(self, folder: Location, paths: Sequence[str]) -> None:
        self.shards = [extents.whole(folder / path.removeprefix("./")) for path in paths]
        self.starts = list(accumulate((shard.size for shard in self.shards), initial=0))
        self.size = self.starts[-1]

    def read_into(self, offset: int, buffer: np.ndarray) -> None:
        if offset + buffer.size > self.size:
            raise Malformed("its shards are shorter than its weights")
        while buffer.size:
            number = bisect_right(self.starts, offset) - 1
            count = min(buffer.size, self.starts[number + 1] - offset)
            self.shards[number].read_into(offset - self.starts[number], buffer[:count])
            buffer = buffer[count:]
            offset += count

    def read(self, offset: int, size: int) -> bytes:
        buffer = np.empty(min(size, self.size + 1), np.uint8)
        self.read_into(offset, buffer)
        return buffer.tobytes()


class _GroupRange(Source):
    """A little-endian, C-order array at an offset of a group."""

    def __init__(self, group: _Group, offset: int, shape: Shape, dtype: str) -> None:
        self.group = group
        self.offset = offset
        self.shape = shape
        self.dtype = dtype
        self.is_remote = any(shard.file.remote for shard in group.shards[:1])

    def read_into(self, region: Region, out: np.ndarray) -> None:
        read_flat(self._read_at, self.shape, region, out, 8 << 20 if self.is_remote else 32 << 10)

    def _read_at(self, element: int, flat: np.ndarray) -> None:
        self.group.read_into(self.offset + element * flat.itemsize, flat.view(np.uint8))


def read(file: Location, format: str) -> CheckpointRecord:
    content = load_json(file.read(), (dict, list), file)
    model = content if isinstance(content, dict) else {"weightsManifest": content}
    if not model.get("weightsManifest"):
        raise FormatError(f"{file} is a TensorFlow.js model that lists no weights. Save it again with its weights")
    is_graph = model.get("format") == "graph-model" or "node" in _topology(model)
    groups = conforming(model["weightsManifest"], _MANIFEST, "its manifest")
    limits.check(sum(len(group["weights"]) for group in groups), limits.TENSORS, "the number of tensors", file)
    tensors = []
    shards: dict[str, int] = {}
    for listed in groups:
        group = _Group(file.parent, listed["paths"])
        shards |= {shard.file.url: shard.size for shard in group.shards}
        tensors += _records(group, listed["weights"], is_graph)
    exported_weights.check_total(tensors, sum(shards.values()), file)
    if len({tensor.name for tensor in tensors}) < len(tensors):
        raise Malformed("it lists a weight twice")
    found = CheckpointRecord(format, str(file), tensors, tree.arrange(tensors, file))
    if is_graph:
        return replace(found, numbers=graph_model.lines(_topology(model).get("node"), tensors))
    if not _topology(model):
        return found
    config = model_config.parsed(_topology(model).get("model_config", _topology(model)))
    with_weights = {name for tensor in tensors for name in tensor.key.split("/")}
    version = str(_topology(model).get("keras_version", ""))
    found = replace(found, convention="keras", numbers=given_numbers.lines(config, version, with_weights))
    return static_state.added(found, static_options.groups(config, {}, {}))


def _topology(model: Mapping[str, Any]) -> Mapping[str, Any]:
    topology = model.get("modelTopology")
    return topology if isinstance(topology, dict) else {}


def _records(group: _Group, weights: Sequence[Mapping[str, Any]], is_graph: bool) -> list[TensorRecord]:
    tensors = []
    offset = 0
    for weight in weights:
        name = weight["name"]
        shape = limits.checked_shape(weight["shape"])
        quantization = weight.get("quantization", {})
        dtype = quantization.get("dtype", weight["dtype"])
        if dtype not in (_QUANTIZED_DTYPES if quantization else _DTYPES):
            raise Malformed(f"the weight {name!r} has the dtype {dtype!r}, so where the next one starts is unknown")
        source: Source
        if dtype == "string":
            source, offset = _strings(group, offset, shape)
        else:
            source = _GroupRange(group, offset, shape, dtype)
            offset += source.nbytes
        parts = _scale_and_minimum(name, quantization) if dtypes.integer_range(dtype) and quantization else {}
        tensors.append(exported_weights.constant(name, source, is_weight=not is_graph or bool(parts)))
        if weight.get("group") == "optimizer":
            tensors[-1].role = Role(Purpose.OPTIMIZER)
        tensors += exported_weights.quantization_parts(name, parts)
    if offset != group.size:  # with no checksums, this is all that shows a shard to be another model's, or cut short
        raise Malformed(f"its shards hold {group.size:,} bytes, and the weights that it lists in them {offset:,}")
    return tensors


def _scale_and_minimum(name: str, quantization: Mapping[str, Any]) -> dict[str, float]:
    try:
        return {SCALE: float(quantization["scale"]), MINIMUM: float(quantization["min"])}
    except (KeyError, OverflowError):
        raise Malformed(f"the weight {name!r} is quantized, and lacks its scale or its minimum") from None


def _strings(group: _Group, offset: int, shape: Shape) -> tuple[Source, int]:
    """And the offset after them. Each follows its length, so they must be read to learn that."""
    items = []
    for _ in range(prod(shape)):
        size = int.from_bytes(group.read(offset, 4), "little")
        items.append(group.read(offset + 4, size))
        offset += 4 + size
    return InMemory(objects(items, shape)), offset
