"""Element types, known by name so that moving bytes never has to import ml_dtypes."""

from __future__ import annotations

from functools import cache
from typing import Any

from bridge.core.errors import BridgeError, Malformed
from bridge.core.lazy import np, too_old

_NUMPY = {
    "bool": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8, "uint8": 1, "uint16": 2, "uint32": 4, "uint64": 8,
    "float16": 2, "float32": 4, "float64": 8, "complex64": 8, "complex128": 16,
}  # fmt: skip
_ML_DTYPES = {
    "bfloat16": 2, "float8_e5m2": 1, "float8_e4m3fn": 1, "float8_e4m3fnuz": 1, "float8_e4m3b11fnuz": 1,
    "float8_e5m2fnuz": 1, "float8_e3m4": 1, "float8_e8m0fnu": 1, "float4_e2m1fn": 1,
    "int4": 1, "uint4": 1, "int2": 1, "uint2": 1,
}  # fmt: skip
QUANTIZED = {"qint8": "int8", "quint8": "uint8", "qint16": "int16", "quint16": "uint16", "qint32": "int32"}
OPAQUE = frozenset({"string", "variant"})  # held as object arrays of bytes
EXTENDED = frozenset(_ML_DTYPES)  # those that NumPy has only through ml_dtypes
SUB_BYTE = frozenset({"float4_e2m1fn", "int4", "uint4", "int2", "uint2"})  # one value to a byte here and in files
UNKNOWN = "unknown"  # of a tensor that is listed but cannot be read
ITEMSIZE = _NUMPY | _ML_DTYPES | {name: _NUMPY[plain] for name, plain in QUANTIZED.items()} | dict.fromkeys(OPAQUE, 8)
ITEMSIZE[UNKNOWN] = 1


@cache
def carrier(name: str) -> np.dtype[Any]:
    """The dtype of buffers that hold this type: itself, or an unsigned integer with the same bits."""
    return np.dtype(f"u{_ML_DTYPES[name]}") if name in _ML_DTYPES else to_numpy(name)


@cache
def to_numpy(name: str) -> np.dtype[Any]:
    if name in _ML_DTYPES:
        import ml_dtypes

        if not hasattr(ml_dtypes, name):
            raise too_old("ml_dtypes", f"the dtype {name}")
        scalar_type: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar_type)
    if name == UNKNOWN:
        return np.dtype("V1")
    return np.dtype(object if name in OPAQUE else QUANTIZED.get(name, name))


@cache
def from_numpy(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "OSUT":
        return "string"
    if dtype.name not in ITEMSIZE:
        raise BridgeError(f"no checkpoint format holds the dtype {dtype}; convert it to numbers or bytes first")
    return str(dtype.name)


def known(name: object) -> str:
    """A dtype name from a file. Raises Malformed, for `errors.parsing` to report."""
    if not isinstance(name, str) or name not in ITEMSIZE or name == UNKNOWN:
        raise Malformed(f"the dtype {name!r} is not one that is known")
    return name


def is_numeric(name: str) -> bool:
    return name in _NUMPY or name in _ML_DTYPES


def integer_range(name: str) -> range | None:
    if name.startswith("uint"):
        return range(1 << int(name[4:]))
    if name.startswith("int"):
        half = 1 << (int(name[3:]) - 1)
        return range(-half, half)
    return None


def is_inexact(name: str) -> bool:
    return "float" in name or "complex" in name


def describe(name: str, shape: tuple[int, ...]) -> str:
    return f"{name}[{','.join(map(str, shape))}]"
