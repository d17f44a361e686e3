"""A zarr array's metadata, version 2 or 3, reduced to what a reader needs."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import NoneType
from typing import Any

from bridge.core import dtypes, limits
from bridge.core.errors import Malformed
from bridge.core.lazy import np
from bridge.core.regions import Shape
from bridge.formats.schema import conforming, load_json

_V2_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}
_STREAMABLE = ("", "zstd", "gzip")
_LITTLE = ({"name": "bytes"}, {"name": "bytes", "configuration": {"endian": "little"}})
_CRC = {"name": "crc32c"}
_FILLS = {"bool": False, "complex64": [0, 0], "complex128": [0, 0], "float8_e8m0fnu": 1}  # the last has no zero
_V2 = {"shape": [int], "chunks": [int], "dtype": (str, list), "compressor?": (dict, NoneType)}
_CODECS = [{"name": str}]
_V3 = {
    "shape": [int],
    "data_type": (str, dict),
    "fill_value": object,
    "chunk_grid": {"configuration": {"chunk_shape": [int]}},
    "chunk_key_encoding?": {"name": str, "configuration?": dict},
    "codecs": _CODECS,
}
_SHARDING = {"configuration": {"chunk_shape": [int], "codecs": _CODECS, "index_codecs": object}}


class UnknownDtype(Exception):
    """Valid in zarr, but not one that we read. The argument is the dtype."""


@dataclass(frozen=True)
class Metadata:
    """An array's shape and dtype, and how its chunks are named and encoded."""

    shape: Shape
    dtype: str
    chunk: Shape
    key_prefix: str
    separator: str
    fill: Any  # None: every chunk is always written
    compression: str
    crc: bool
    shard: Shape | None  # the box that one file holds, where that is several chunks and their index
    foreign: Mapping[str, Any] | None  # the whole JSON, where only TensorStore has the codecs

    def key(self, position: tuple[int, ...]) -> str:
        if self.key_prefix:
            return self.separator.join([self.key_prefix, *map(str, position)])
        return self.separator.join(map(str, position)) or "0"

    def of_one_chunk(self) -> dict[str, Any]:
        """The foreign JSON, changed to that of an array which is a single chunk of this one."""
        described = {**(self.foreign or {}), "shape": list(self.chunk)}
        if self.shard is not None:
            described["codecs"] = described["codecs"][0]["configuration"]["codecs"]
            described["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": list(self.chunk)}}
        return described


@lru_cache(maxsize=1024)  # models repeat a few shapes many times
def parse(data: bytes) -> Metadata:
    return from_json(load_json(data, dict, "an array's metadata"))


def from_json(raw: Mapping[str, Any]) -> Metadata:
    found = _from_v3(raw) if raw.get("zarr_format") == 3 else _from_v2(raw)
    for box in (found.chunk, found.chunk if found.shard is None else found.shard):
        if len(box) != len(found.shape) or (0 in box and 0 not in found.shape):
            raise Malformed(f"chunks of {list(box)} do not suit the shape {list(found.shape)}")
    if found.separator not in (".", "/"):
        raise Malformed(f"{found.separator!r} is not a separator of chunk keys")
    if found.shard and 0 not in found.shape and any(a % b for a, b in zip(found.shard, found.chunk, strict=True)):
        raise Malformed("its chunks do not divide its shards")
    return found


def _from_v2(raw: Mapping[str, Any]) -> Metadata:
    dtype = str(conforming(raw, _V2)["dtype"])  # a list, if it is structured
    is_plain = raw.get("order", "C") == "C" and not raw.get("filters") and not dtype.startswith(">")
    if code := re.fullmatch(r"[<>|]([biufc])(\d{1,2})", dtype):
        dtype = _V2_KINDS[code[1]] + ("" if code[1] == "b" else str(8 * int(code[2])))
    compression = conforming(raw.get("compressor") or {"id": ""}, {"id": str}, "its compressor")["id"]
    return Metadata(
        limits.checked_shape(raw["shape"]), _numeric(dtype), limits.checked_shape(raw["chunks"]), "",
        raw.get("dimension_separator", "."), raw.get("fill_value"), compression, False, None,
        None if is_plain and compression in _STREAMABLE else raw,
    )  # fmt: skip


def _from_v3(raw: Mapping[str, Any]) -> Metadata:
    conforming(raw, _V3)
    outer = chunk = limits.checked_shape(raw["chunk_grid"]["configuration"]["chunk_shape"])
    codecs = list(raw["codecs"])
    shard = None
    if len(codecs) == 1 and codecs[0]["name"] == "sharding_indexed":
        sharding = conforming(codecs[0], _SHARDING, "its sharding codec")["configuration"]
        if sharding["index_codecs"] == [_LITTLE[1], _CRC] and sharding.get("index_location", "end") == "end":
            shard = outer
            chunk = limits.checked_shape(sharding["chunk_shape"])
            codecs = list(sharding["codecs"])
    if not codecs:
        raise Malformed("it lists no codec")
    crc = codecs[-1]["name"] == "crc32c"
    middle = [codec["name"] for codec in (codecs[1:-1] if crc else codecs[1:])]
    compression = "+".join(middle)
    encoding = raw.get("chunk_key_encoding", {"name": "default"})
    prefix, separator = ("c", "/") if encoding["name"] == "default" else ("", ".")
    dtype = _numeric(raw["data_type"])
    return Metadata(
        limits.checked_shape(raw["shape"]), dtype, chunk, prefix,
        encoding.get("configuration", {}).get("separator", separator), _fill(raw["fill_value"], dtype), compression,
        crc, shard, None if codecs[0] in _LITTLE and compression in _STREAMABLE else raw,
    )  # fmt: skip


def _numeric(dtype: object) -> str:
    if not isinstance(dtype, str) or not dtypes.is_numeric(dtype):
        raise UnknownDtype(dtype)
    return dtype


def _fill(value: Any, dtype: str) -> Any:
    """A float may be spelled as its bits, like "0x7fc00001". It becomes a NumPy scalar, which keeps a NaN's payload."""
    parts = value if isinstance(value, list) else [value]
    if not any(isinstance(part, str) and part.startswith("0x") for part in parts):
        return value
    real = dtypes.to_numpy({"complex64": "float32", "complex128": "float64"}.get(dtype, dtype))
    try:
        data = b"".join(
            int(part, 16).to_bytes(real.itemsize, "little")
            if str(part).startswith("0x")
            else np.array(float(part)).astype(real).tobytes()
            for part in parts
        )
        (scalar,) = np.frombuffer(data, dtypes.to_numpy(dtype))
    except (ValueError, TypeError, OverflowError) as error:
        raise Malformed(f"its fill value, {value!r:.60}, is not a {dtype}") from error
    return scalar


@lru_cache(maxsize=1024)
def for_store(shape: Shape, dtype: str, chunk: Shape) -> bytes:
    """Version 3, uncompressed, with a CRC-32C on each chunk."""
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": _FILLS.get(dtype, 0),  # never used, since every chunk is written
        "codecs": [_LITTLE[1], _CRC],
    }
    return json.dumps(metadata, separators=(",", ":")).encode()
