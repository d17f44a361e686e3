"""A tensor: its names, its layout and a source for its values."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from bridge.core import dtypes
from bridge.core.errors import BridgeError, DamagedError, StorageError, parsing
from bridge.core.layout import Layout
from bridge.core.lazy import np
from bridge.core.regions import Region
from bridge.core.sources import InMemory, Source

Path = tuple[str | int, ...]


class Role(NamedTuple):
    """What a tensor is for, where a file says. Strict matching does not insist on `bookkeeping`."""

    kind: Literal["slot", "optimizer", "metric", "bookkeeping"]
    optimizer: str = ""
    slot: str = ""
    variable: str = ""


@dataclass(eq=False, repr=False, slots=True)
class Tensor:
    """One array of a checkpoint. Nothing is read until `read()` or an index asks for it."""

    name: str
    _source: Source
    _path: Path = ()  # its place in the tree, which is not always its name split at slashes
    key: str = ""
    aliases: tuple[str, ...] = ()
    layout: Layout | None = None
    _kind: str = ""  # the Python type it was saved from: "scalar", "str", "bytes" or "key:<PRNG>"; else an array
    _box: str = ""  # the attribute of the Flax wrapper that held it, which Orbax counts as a level of the tree
    _role: Role | None = None
    _origin: str = ""  # what rules made it from, for reports

    @property
    def shape(self) -> tuple[int, ...]:
        return self._source.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """Strings and variants are object arrays of bytes."""
        return dtypes.to_numpy(self._source.dtype)

    @property
    def nbytes(self) -> int:
        return self._source.nbytes

    def read(self) -> np.ndarray:
        return self._read(None)

    def __getitem__(self, index: Any) -> Any:
        """NumPy's basic indexing. Only the box around the selection is held in memory."""
        parts = list(index) if isinstance(index, tuple) else [index]
        spare = len(self.shape) - sum(part is not None and part is not ... for part in parts)
        if spare < 0:
            raise IndexError(f"too many indices for {self!r}")
        at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
        parts[at : at + 1] = [slice(None)] * spare
        region: list[tuple[int, int]] = []
        within: list[Any] = []
        for part in parts:
            if part is None:
                within.append(None)
            elif isinstance(part, slice):
                picked = range(self.shape[len(region)])[part]
                region.append((min(picked[0], picked[-1]), max(picked[0], picked[-1]) + 1) if picked else (0, 0))
                within.append(slice(None, None, picked.step))
            elif isinstance(part, bool) or not hasattr(part, "__index__"):
                raise IndexError(f"{self.name} takes integers and slices; for other indices, read() it first")
            else:
                position = range(self.shape[len(region)])[operator.index(part)]
                region.append((position, position + 1))
                within.append(0)
        return self._read(tuple(region))[tuple(within)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} {self._signature}>"

    @property
    def _signature(self) -> str:
        return dtypes.describe(self._source.dtype, self.shape)

    def _is(self, *kinds: str) -> bool:
        return self._role is not None and self._role.kind in kinds

    def _read(self, region: Region | None) -> np.ndarray:
        with reading(self.name):
            values = self._source.read(region)
        return values if values.dtype == self.dtype else values.view(self.dtype)

    def _as_saved(self, values: np.ndarray) -> Any:
        """A Python scalar or string for a tensor that was saved from one; otherwise `values`."""
        if self._kind == "str":
            with parsing(f"tensor {self.name!r}"):
                return values.item().decode("utf-8", "surrogatepass")
        return values.item() if self._kind in ("scalar", "bytes") else values


def python_value(path: Path, value: Any, key: str = "") -> Tensor:
    """A tensor, not yet named, that remembers having been a Python number or string."""
    if isinstance(value, str | bytes):
        source = InMemory(np.array(value, object))
        return Tensor("", source, path, key, _kind="str" if isinstance(value, str) else "bytes")
    array = np.array(value) if isinstance(value, int | float | complex) else None
    if array is None or array.dtype == object:
        raise ValueError(f"{'/'.join(map(str, path))!r} is {value!r:.60}, not an array, a 64-bit number or a string")
    return Tensor("", InMemory(array), path, key, _kind="scalar")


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
