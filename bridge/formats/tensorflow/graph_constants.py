"""The values of a graph's Const nodes."""

from __future__ import annotations

from math import prod
from typing import Any

from bridge.core import byte_codecs, dtypes, limits
from bridge.core.errors import Malformed
from bridge.core.lazy import np
from bridge.core.regions import Shape
from bridge.core.sources import Decoded, Source, objects
from bridge.formats import unreadable
from bridge.formats.ranges import FileRange
from bridge.formats.tensorflow import graph_file, protobufs
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import SAMPLED, Number, Standing
from bridge.reads import views
from bridge.storage.location import Location

# dtype -> the field that lists its values, and the type of those
_LISTS = {
    "float32": ("float_val", "f4"), "float64": ("double_val", "f8"), "complex64": ("scomplex_val", "f4"),
    "complex128": ("dcomplex_val", "f8"), "int64": ("int64_val", "i8"), "bool": ("bool_val", "?"),
    "float16": ("half_val", "u2"), "bfloat16": ("half_val", "u2"), "uint32": ("uint32_val", "u4"),
    "uint64": ("uint64_val", "u8"),
}  # fmt: skip


class _Listed(Decoded):
    """Values that were parsed with the graph. As in TF, the last is repeated to fill the shape."""

    def __init__(self, values: bytes | list[bytes], shape: Shape, dtype: str) -> None:
        self.values = values
        self.shape = shape
        self.dtype = dtype

    def decode(self) -> np.ndarray:
        if isinstance(self.values, list):
            given = objects(self.values or [b""], (max(1, len(self.values)),))
        else:
            given = np.frombuffer(self.values or bytes(dtypes.ITEMSIZE[self.dtype]), dtypes.carrier(self.dtype))
        if given.size == 1:
            return np.broadcast_to(given.reshape(()), self.shape)
        return np.pad(given, (0, prod(self.shape) - given.size), "edge").reshape(self.shape)


def dtype_of(tensor: Any) -> str:
    return protobufs.DTYPES.get(tensor.dtype, dtypes.UNKNOWN)


def type_attribute(node: Any, name: str) -> str:
    return protobufs.DTYPES.get(graph_file.attribute(node, name).type, dtypes.UNKNOWN)


def repeats_one_value(tensor: Any) -> bool:
    if tensor.HasField("place") or tensor.tensor_content:
        return False
    dtype = dtype_of(tensor)
    return len(tensor.string_val if dtype == "string" else getattr(tensor, _LISTS.get(dtype, ("int_val",))[0])) < 2


def source_of(node: Any, file: Location) -> Source:
    tensor = graph_file.attribute(node, "value").tensor
    shape = limits.checked_shape(dim.size for dim in tensor.tensor_shape.dim)
    dtype = dtype_of(tensor)
    if dtype in (dtypes.UNKNOWN, "variant"):
        return unreadable.of_unknown_dtype(file, node.name, tensor.dtype, shape)
    return unreadable.deferring(file, lambda: _source(tensor, shape, dtype, file), shape, dtype)


def _source(tensor: Any, shape: Shape, dtype: str, file: Location) -> Source:
    count = prod(shape)
    nbytes = count * dtypes.ITEMSIZE[dtype]
    is_packed = tensor.HasField("place") or bool(tensor.tensor_content)
    if dtype == "string":
        return _strings(tensor, shape, is_packed, file)
    stored_bytes = tensor.place.size if tensor.HasField("place") else len(tensor.tensor_content)
    if is_packed and (stored_bytes != nbytes or tensor.place.offset < 0):
        raise Malformed(f"a constant's bytes are not those of {dtypes.describe(dtype, shape)}")
    if tensor.HasField("place"):
        return FileRange(file, tensor.place.offset, shape, dtype)
    values = tensor.tensor_content or tensor.float8_val or _listed_bytes(tensor, dtype)
    if len(values) > nbytes or len(values) % dtypes.ITEMSIZE[dtype]:
        raise Malformed(f"a constant's values do not fit {dtypes.describe(dtype, shape)}")
    if len(values) < nbytes:
        _check_repeats(nbytes, file)
    return _Listed(values, shape, dtype)


def _listed_bytes(tensor: Any, dtype: str) -> bytes:
    field, kind = _LISTS.get(dtype, ("int_val", dtypes.carrier(dtype)))
    listed_as = "i4" if field in ("int_val", "half_val") else kind
    return np.array(getattr(tensor, field), listed_as).astype(kind).tobytes()


def _strings(tensor: Any, shape: Shape, is_packed: bool, file: Location) -> Source:
    values = list(tensor.string_val)
    if is_packed:  # their lengths, then their bytes
        content = tensor.tensor_content or _left_in_file(tensor.place, file)
        cursor = byte_codecs.Cursor(content)
        values = [cursor.take(size) for size in cursor.varints(prod(shape))]
    if len(values) > prod(shape):
        raise Malformed("a constant has more strings than its shape")
    if len(values) < prod(shape):
        _check_repeats(prod(shape) * (64 + len(values[-1]) if values else 64), file)
    return _Listed(values, shape, "string")


def _left_in_file(place: Any, file: Location) -> bytes:
    if place.offset < 0 or place.size < 0:
        raise Malformed("a constant lies outside the file")
    return file.read_range(place.offset, place.size)


def _check_repeats(nbytes: int, file: Location) -> None:
    most = max(limits.FREE_INDEX_BYTES, limits.INDEX_EXPANSION * (file.size() or 0))
    limits.check(nbytes, most, "the size of a constant that repeats one value", file)


def as_number(owner: str, standing: Standing, operator: str, source: Source) -> Number:
    values = views.first_values(source, SAMPLED)
    return model_numbers.of_values(owner, standing, operator, values, model_numbers.tolerance_of(source.dtype))
