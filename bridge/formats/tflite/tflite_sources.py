"""The ways in which TFLite stores values other than one after another: packed, as strings, and sparse."""

from __future__ import annotations

import struct
from itertools import pairwise
from math import prod
from typing import NamedTuple

from bridge.core import dtypes
from bridge.core.errors import Malformed, parsing
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import Decoded, Source, objects, read_flat
from bridge.formats.flatbuffer import Table
from bridge.formats.ranges import FileRange
from bridge.storage.location import Location

_BITS = {"int4": 4, "uint4": 4, "int2": 2}
# The fields that are read, by their positions in TFLite's schema.fbs.
_TRAVERSAL_ORDER, _BLOCK_MAP, _LEVELS = 0, 1, 2  # of a tensor's sparsity
_IS_COMPRESSED, _DENSE_SIZE, _SEGMENTS, _INDICES = 0, 1, 2, 4  # of a level. Each of the last two is a type and a table
_INDEX_TYPES = {1: "int32", 2: "uint16", 3: "uint8"}


class Span(NamedTuple):
    """Where a buffer lies in the file."""

    offset: int
    size: int


def dense(file: Location, span: Span, shape: Shape, dtype: str) -> Source:
    count = prod(shape)
    if dtype == "string" and span.size >= 4 * (count + 2):
        return _OffsetStrings(file, span, shape)
    if dtype in _BITS and span.size == (count * _BITS[dtype] + 7) // 8:
        return _PackedIntegers(file, span.offset, shape, dtype)
    if dtype != "string" and dtype not in _BITS and span.size == count * dtypes.ITEMSIZE[dtype]:
        return FileRange(file, span.offset, shape, dtype)
    raise Malformed(f"a buffer of {span.size:,} bytes cannot hold {dtypes.describe(dtype, shape)}")


class _PackedIntegers(Source):
    """Several values to a byte, the first in its lowest bits."""

    def __init__(self, file: Location, offset: int, shape: Shape, dtype: str) -> None:
        self.file = file
        self.offset = offset
        self.shape = shape
        self.dtype = dtype

    def read_into(self, region: Region, out: np.ndarray) -> None:
        read_flat(self._read_at, self.shape, region, out)

    def _read_at(self, element: int, flat: np.ndarray) -> None:
        bits = _BITS[self.dtype]
        first, skipped = divmod(element, 8 // bits)
        packed = np.empty(((skipped + flat.size) * bits + 7) // 8, np.uint8)
        self.file.read_into(self.offset + first, packed)
        codes = (packed[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
        flat[:] = codes.reshape(-1)[skipped : skipped + flat.size]


class _OffsetStrings(Decoded):
    """Their number, where each starts and the last ends, and then their bytes."""

    dtype = "string"

    def __init__(self, file: Location, span: Span, shape: Shape) -> None:
        self.file = file
        self.span = span
        self.shape = shape

    def decode(self) -> np.ndarray:
        data = self.file.read_range(*self.span)
        count, *edges = struct.unpack_from(f"<{prod(self.shape) + 2}I", data)
        with parsing(self.file):
            if count != prod(self.shape) or edges != sorted(edges) or edges[-1] > len(data):
                raise Malformed("a tensor's strings do not fit its buffer")
        return objects([data[start:stop] for start, stop in pairwise(edges)], self.shape)


class _Level(NamedTuple):
    """One axis of a sparse tensor, or of its blocks. A dense one has every index, and so no lists of them."""

    size: int
    stride: int  # in the whole tensor
    segments: Source | None = None  # for each entry of the level above, where its own start among the indices
    indices: Source | None = None


class SparseTensor(Decoded):
    """A pruned tensor, with its zeros put back. Each level lists what there is under each entry of the one above."""

    def __init__(self, file: Location, span: Span, shape: Shape, dtype: str, sparsity: Table) -> None:
        self.file = file
        self.shape = shape
        self.dtype = dtype
        self.levels = _levels(file, sparsity, shape)
        count = 1
        for level in self.levels:
            count = count * level.size if level.indices is None else level.indices.shape[0]
        if dtype == "string":
            raise Malformed("a tensor of strings is sparse")
        self.values = dense(file, span, (count,), dtype)

    def decode(self) -> np.ndarray:
        places = np.zeros(1, np.int64)
        with parsing(self.file):
            for level in self.levels:
                places = _one_level_down(places, level)
        whole = np.zeros(prod(self.shape), dtypes.carrier(self.dtype))
        whole[places] = self.values.read()
        return whole.reshape(self.shape)


def _one_level_down(places: np.ndarray, level: _Level) -> np.ndarray:
    if level.segments is None or level.indices is None:
        return np.ravel(places[:, None] + level.stride * np.arange(level.size))
    counts = np.diff(level.segments.read().astype(np.int64)).astype(np.intp)
    indices = level.indices.read().astype(np.int64)
    fits = (
        len(counts) == len(places) and counts.sum() == len(indices) and ((counts >= 0) & (counts <= level.size)).all()
    )
    if not fits or ((indices < 0) | (indices >= level.size)).any():
        raise Malformed("a sparse tensor's indices do not fit its shape")
    return np.asarray(np.repeat(places, counts) + level.stride * indices)


def _levels(file: Location, sparsity: Table, shape: Shape) -> list[_Level]:
    """The order counts the tensor's own axes, and after them those of its blocks."""
    order = sparsity.numbers(_TRAVERSAL_ORDER, "i")
    blocked = sparsity.numbers(_BLOCK_MAP, "i")
    tables = sparsity.tables(_LEVELS)
    rank = len(shape)
    is_sound = sorted(order) == list(range(rank + len(blocked))) and len(tables) == len(order)
    if not is_sound or len(set(blocked) & set(range(rank))) != len(blocked):
        raise Malformed("a sparse tensor's levels are not those of its shape")
    strides = [prod(shape[axis + 1 :]) for axis in range(rank)]
    axes = [_Level(size, stride) for size, stride in zip(shape, strides, strict=True)]
    for number, axis in enumerate(blocked):
        block = tables[order.index(rank + number)].number(_DENSE_SIZE, "i")
        if block < 1 or shape[axis] % block:
            raise Malformed("a sparse tensor's blocks do not divide its shape")
        axes[axis] = _Level(shape[axis] // block, strides[axis] * block)
        axes.append(_Level(block, strides[axis]))
    levels = []
    for axis, table in zip(order, tables, strict=True):
        level = axes[axis]
        if table.number(_IS_COMPRESSED, "b"):
            level = level._replace(segments=_list(file, table, _SEGMENTS), indices=_list(file, table, _INDICES))
        levels.append(level)
    return levels


def _list(file: Location, level: Table, field: int) -> Source:
    dtype = _INDEX_TYPES.get(level.number(field, "B"))
    vector = level.table(field + 1)
    if dtype is None or vector is None:
        raise Malformed("a sparse tensor has no indices")
    offset, count = vector.span(0, dtypes.ITEMSIZE[dtype])
    return FileRange(file, offset, (count,), dtype)
