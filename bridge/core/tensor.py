"""The record of a tensor: its names, its layout and a source for its values."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from bridge.core import dtypes
from bridge.core.composites import Lora, Quantization
from bridge.core.errors import BridgeError, DamagedError, Malformed, StorageError, parsing
from bridge.core.identity import WeightIdentity
from bridge.core.layout import Layout
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import InMemory, Source

Path = tuple[str | int, ...]


class Kind(StrEnum):
    """The Python type that a tensor was saved from."""

    ARRAY = "array"
    SCALAR = "scalar"
    STR = "str"
    BYTES = "bytes"
    PRNG_KEY = "key"


class Purpose(StrEnum):
    SLOT = "slot"
    OPTIMIZER = "optimizer"  # its state other than slots
    METRIC = "metric"
    BOOKKEEPING = "bookkeeping"  # strict matching does not insist on these


class Role(NamedTuple):
    """What a tensor is for, where a file says. Only a slot has the last three."""

    purpose: Purpose
    optimizer: str = ""
    slot: str = ""
    variable: str = ""


@dataclass(eq=False, repr=False, slots=True)
class TensorRecord:
    """One tensor of a checkpoint: all that is known of it without reading it."""

    name: str
    source: Source
    path: Path = ()  # its place in the tree, which is not always its name split at slashes
    key: str = ""  # what its file calls it
    aliases: tuple[str, ...] = ()
    layout: Layout | None = None
    kind: Kind = Kind.ARRAY
    key_impl: str = ""  # of a PRNG key
    box: str = ""  # the attribute of the wrapper that held it in a pytree, which files may count as a level
    role: Role | None = None
    identity: WeightIdentity | None = None  # of a weight, where its file or its live model tells more than a name
    origin: str = ""  # what rules made it from, for reports
    quantization: Quantization | None = None
    lora: Lora | None = None
    is_fixed: bool = False  # it is held where no write or restore can change it, as a constant of a graph is

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.to_numpy(self.source.dtype)

    @property
    def nbytes(self) -> int:
        return self.source.nbytes

    @property
    def signature(self) -> str:
        return dtypes.describe(self.source.dtype, self.shape)

    def is_for(self, *purposes: Purpose) -> bool:
        return self.role is not None and self.role.purpose in purposes

    def read(self, region: Region | None = None) -> np.ndarray:
        with reading(self.name):
            values = self.source.read(region)
        return values if values.dtype == self.dtype else values.view(self.dtype)

    def as_saved(self, values: np.ndarray) -> Any:
        """A Python scalar or string for a tensor that was saved from one; otherwise `values`."""
        if self.kind is Kind.STR:
            with parsing(f"tensor {self.name!r}"):
                return values.item().decode("utf-8", "surrogatepass")
        return values.item() if self.kind in (Kind.SCALAR, Kind.BYTES) else values

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} {self.signature}>"


def python_value(path: Path, value: Any, key: str = "") -> TensorRecord:
    """A tensor, not yet named, that remembers having been a Python number or string."""
    if isinstance(value, str | bytes):
        kind = Kind.STR if isinstance(value, str) else Kind.BYTES
        return TensorRecord("", InMemory(np.array(value, object)), path, key, kind=kind)
    array = np.array(value) if isinstance(value, int | float | complex) else None
    if array is None or array.dtype == object:
        raise Malformed(f"{'/'.join(map(str, path))!r} is {value!r:.60}, not an array, a 64-bit number or a string")
    return TensorRecord("", InMemory(array), path, key, kind=Kind.SCALAR)


def host_array(path: Path, array: np.ndarray | np.generic) -> TensorRecord:
    """A tensor, not yet named, over a NumPy array."""
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        raise Malformed("it is an object array of something other than strings")
    if np.ma.is_masked(array):
        raise Malformed("it is a masked array, and no format holds a mask; save its data and its mask apart")
    return TensorRecord("", InMemory(array), path)


class reading:
    """Adds the tensor's name to errors about the file under it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, DamagedError | StorageError):
            raise type(error)(f"tensor {self.name!r}: {error}") from error
        if isinstance(error, MemoryError):
            raise BridgeError(f"tensor {self.name!r} does not fit in memory; read it in slices") from error
