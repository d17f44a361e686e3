"""Reads the format that came before bundles: a table whose records hold the values themselves."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bridge.core import dtypes, limits, regions
from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import Malformed, parsing
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import Decoded, Source, objects
from bridge.formats import unreadable
from bridge.formats.tensorflow import protobufs, slices, sstable, tf_keys
from bridge.storage.location import Location

# dtype -> the field that holds it, and the integer type that has its bits
_FIELDS = {
    "float32": ("floats", "u4"), "float64": ("doubles", "u8"), "complex64": ("complex64s", "u4"),
    "complex128": ("complex128s", "u8"), "int64": ("int64s", "i8"), "bool": ("bools", "u1"),
    "float16": ("halves", "u2"), "bfloat16": ("halves", "u2"),
}  # fmt: skip


class _Record(Decoded):
    checksummed = True

    def __init__(self, file: Location, block: sstable.Handle, key: bytes, place: Region, dtype: str) -> None:
        self.file, self.block, self.key, self.place = file, block, key, place
        self.shape = regions.extent(place)
        self.dtype = dtype

    def check_size(self) -> None:
        self.file.require(sum(self.block))

    def decode(self) -> np.ndarray:
        with parsing(self.file):
            record = dict(sstable.read_block(self.file, self.block)).get(self.key)
            if record is None:
                raise Malformed(f"the slice {slices.as_text(self.place)} is missing from its block")
            values = protobufs.parse(protobufs.V1Record, record).data.values
            try:
                return self._array(values)
            except (ValueError, OverflowError) as error:
                raise Malformed(f"a record does not hold {dtypes.describe(self.dtype, self.shape)}") from error

    def _array(self, values: Any) -> np.ndarray:
        if self.dtype in dtypes.OPAQUE:
            return objects(list(values.strings), self.shape)
        carrier = dtypes.carrier(self.dtype)
        if values.raw:
            return np.frombuffer(values.raw, carrier).reshape(self.shape)
        field, bits = _FIELDS.get(self.dtype, ("ints", carrier))
        return np.array(getattr(values, field), bits).view(carrier).reshape(self.shape)


class _ShardEntry(NamedTuple):
    """What one shard's table of contents says of a tensor."""

    file: Location
    handles: Sequence[tuple[bytes, sstable.Handle]]
    tensor: Any


def is_v1(file: Location) -> bool:
    """Both formats are tables. V1's first record starts with a message, and a bundle's with a number."""
    with parsing(file):
        return sstable.first_value(file)[:1] in (b"\x0a", b"")


def read(files: Sequence[Location], naming: Naming) -> CheckpointRecord:
    listings: dict[str, list[_ShardEntry]] = defaultdict(list)
    for file in files:
        with parsing(file):
            handles = sstable.block_handles(file)
            for tensor in protobufs.parse(protobufs.V1Record, sstable.first_value(file)).contents.tensors:
                protobufs.require_text(tensor.name)
                listings[tensor.name].append(_ShardEntry(file, handles, tensor))
    with parsing(files[0]):
        sources = {key: _source(key, listed) for key, listed in listings.items()}
        return tf_keys.from_keys("tf-v1", str(files[0]), sources, None, naming)


def _source(key: str, listings: Sequence[_ShardEntry]) -> Source:
    file, _, first = listings[0]
    shape = limits.checked_shape(dim.size for dim in first.shape.dims)
    if first.dtype not in protobufs.DTYPES:
        return unreadable.of_unknown_dtype(file, key, first.dtype, shape)
    dtype = protobufs.DTYPES[first.dtype]

    def assembled() -> Source:
        parts = [part for listing in listings for part in _slices(listing, shape, dtype)]
        return slices.assembled(key, shape, dtype, parts)

    return unreadable.deferring(file, assembled, shape, dtype)


def _slices(listing: _ShardEntry, shape: Shape, dtype: str) -> Iterator[tuple[Region, Source]]:
    file, handles, tensor = listing
    if (tuple(dim.size for dim in tensor.shape.dims), protobufs.DTYPES.get(tensor.dtype)) != (shape, dtype):
        raise Malformed(f"tensor {tensor.name!r} has another shape or dtype in {file.name}")
    for piece in tensor.slices:
        key, region = slices.key_of(tensor.name.encode(), piece), slices.region_of(piece, shape)
        position = bisect_left(handles, key, key=lambda handle: handle[0])
        if position < len(handles):  # one that is not there shows as a gap
            _, block = handles[position]
            if regions.volume(region) > 32 * block[1]:
                raise Malformed(f"tensor {tensor.name!r} is larger than the block that holds it")
            yield region, _Record(file, block, key, region, dtype)
