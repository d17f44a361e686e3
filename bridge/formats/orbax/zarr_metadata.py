"""A zarr array's metadata, version 2 or 3, reduced to what a reader needs."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from bridge.core import dtypes, limits
from bridge.core.regions import Shape

FILES = ("zarr.json", ".zarray")
_V2_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}
_STREAMABLE = ("", "zstd", "gzip")
_LITTLE = ({"name": "bytes"}, {"name": "bytes", "configuration": {"endian": "little"}})
_CRC = {"name": "crc32c"}


@dataclass(frozen=True)
class Metadata:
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


@lru_cache(maxsize=1024)  # models repeat a few shapes many times
def parse(data: bytes) -> Metadata:
    return from_json(json.loads(data))


def from_json(raw: Mapping[str, Any]) -> Metadata:
    found = _from_v3(raw) if raw.get("zarr_format") == 3 else _from_v2(raw)
    for box in (found.chunk, found.shard or found.chunk):
        if len(box) != len(found.shape) or (0 in box and 0 not in found.shape):
            raise ValueError(f"chunks of {list(box)} do not suit the shape {list(found.shape)}")
    if found.separator not in (".", "/"):
        raise ValueError(f"{found.separator!r} is not a separator of chunk keys")
    if found.shard and 0 not in found.shape and any(a % b for a, b in zip(found.shard, found.chunk, strict=True)):
        raise ValueError("its chunks do not divide its shards")
    return found


def _from_v2(raw: Mapping[str, Any]) -> Metadata:
    dtype = raw["dtype"]
    is_plain = raw.get("order", "C") == "C" and not raw.get("filters") and dtype[0] != ">"
    if code := re.fullmatch(r"[<>|]([biufc])(\d+)", dtype):
        dtype = _V2_KINDS[code[1]] + ("" if code[1] == "b" else str(8 * int(code[2])))
    compression = (raw.get("compressor") or {"id": ""})["id"]
    return Metadata(
        limits.checked_shape(raw["shape"]), _numeric(dtype), limits.checked_shape(raw["chunks"]), "",
        raw.get("dimension_separator", "."), raw.get("fill_value"), compression, False, None,
        None if is_plain and compression in _STREAMABLE else raw,
    )  # fmt: skip


def _from_v3(raw: Mapping[str, Any]) -> Metadata:
    outer = chunk = limits.checked_shape(raw["chunk_grid"]["configuration"]["chunk_shape"])
    codecs, shard = list(raw["codecs"]), None
    if len(codecs) == 1 and codecs[0]["name"] == "sharding_indexed":
        sharding = codecs[0]["configuration"]
        if sharding["index_codecs"] == [_LITTLE[1], _CRC] and sharding.get("index_location", "end") == "end":
            shard, chunk, codecs = outer, limits.checked_shape(sharding["chunk_shape"]), list(sharding["codecs"])
    crc = codecs[-1]["name"] == "crc32c"
    middle = [codec["name"] for codec in codecs[1 : len(codecs) - crc]]
    compression = "+".join(middle)
    encoding = raw.get("chunk_key_encoding", {"name": "default"})
    prefix, separator = ("c", "/") if encoding["name"] == "default" else ("", ".")
    return Metadata(
        limits.checked_shape(raw["shape"]), _numeric(raw["data_type"]), chunk, prefix,
        encoding.get("configuration", {}).get("separator", separator), raw["fill_value"], compression, crc, shard,
        None if codecs[0] in _LITTLE and compression in _STREAMABLE else raw,
    )  # fmt: skip


def _numeric(dtype: object) -> str:
    if dtypes.known(dtype) in dtypes.OPAQUE:
        raise ValueError(f"zarr arrays of {dtype} are not something that Orbax writes")
    return str(dtype)


@lru_cache(maxsize=1024)
def for_store(shape: Shape, dtype: str, chunk: Shape) -> bytes:
    """Version 3, uncompressed, with a CRC-32C on each chunk."""
    fill = False if dtype == "bool" else [0, 0] if dtype.startswith("complex") else int(dtype == "float8_e8m0fnu")
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": fill,  # never used, since every chunk is written; float8_e8m0fnu has no zero
        "codecs": [_LITTLE[1], _CRC],
    }
    return json.dumps(metadata, separators=(",", ":")).encode()
