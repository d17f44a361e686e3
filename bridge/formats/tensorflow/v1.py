"""Reads the format that came before bundles: a table whose records hold the values themselves."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from bridge.core import dtypes, limits, regions
from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import Malformed, parsing
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import Decoded, Source, objects
from bridge.formats.tensorflow import messages, native, slices, sstable
from bridge.storage.location import Location

# dtype -> the field that holds it, and the integer type that has its bits
_FIELDS = {
    "float32": ("floats", "u4"), "float64": ("doubles", "u8"), "complex64": ("complex64s", "u4"),
    "complex128": ("complex128s", "u8"), "int64": ("int64s", "i8"), "bool": ("bools", "u1"),
    "float16": ("halves", "u2"), "bfloat16": ("halves", "u2"),
}  # fmt: skip


class _Record(Decoded):
    checksummed = True

    def __init__(self, file: Location, block: sstable.Handle, key: bytes, shape: Shape, dtype: str) -> None:
        self.file, self.block, self.key, self.shape, self.dtype = file, block, key, shape, dtype

    def check_size(self) -> None:
        self.file.require(sum(self.block))

    def decode(self) -> np.ndarray:
        with parsing(self.file):
            record = dict(sstable.read_block(self.file, self.block)).get(self.key)
            if record is None:
                raise Malformed("a slice is missing from its block")
            values = messages.parse(messages.V1Record, record).data.values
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


def is_v1(file: Location) -> bool:
    """Both formats are tables. V1's first record starts with a message, and a bundle's with a number."""
    with parsing(file):
        return sstable.first_value(file)[:1] in (b"\x0a", b"")


def read(files: Sequence[Location], naming: Naming) -> CheckpointRecord:
    wholes: dict[str, tuple[Shape, str]] = {}
    parts: dict[str, list[tuple[Region, Source]]] = defaultdict(list)
    for file in files:
        with parsing(file):
            handles = sstable.block_handles(file)
            for tensor in messages.parse(messages.V1Record, sstable.first_value(file)).contents.tensors:
                messages.require_text(tensor.name)
                shape = limits.checked_shape(dim.size for dim in tensor.shape.dims)
                dtype = messages.dtype_name(tensor.dtype, tensor.name)
                if wholes.setdefault(tensor.name, (shape, dtype)) != (shape, dtype):
                    raise Malformed(f"tensor {tensor.name!r} has another shape or dtype in another shard")
                for piece in tensor.slices:
                    key, region = slices.key_of(tensor.name.encode(), piece), slices.region_of(piece, shape)
                    position = bisect_left(handles, key, key=lambda handle: handle[0])
                    if position == len(handles):
                        raise Malformed(f"a slice of tensor {tensor.name!r} is missing")
                    _, block = handles[position]
                    if regions.volume(region) > 32 * block[1]:
                        raise Malformed(f"tensor {tensor.name!r} is larger than the block that holds it")
                    parts[tensor.name].append((region, _Record(file, block, key, regions.extent(region), dtype)))
    with parsing(files[0]):
        sources = {key: slices.assembled(key, shape, dtype, parts[key]) for key, (shape, dtype) in wholes.items()}
        return native.from_keys("tf-v1", str(files[0]), sources, None, naming)
