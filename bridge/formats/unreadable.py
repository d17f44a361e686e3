"""A tensor that is listed but cannot be read, so that the others in its file still can."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import prod
from typing import NoReturn

from bridge.core import dtypes
from bridge.core.errors import BridgeError, DamagedError, FormatError, damaged, parsing
from bridge.core.regions import Shape
from bridge.core.sources import Source
from bridge.core.tensor import TensorRecord, reading


class Unreadable(Source):
    """Any use of its values raises `error`. It has whatever shape and dtype its file could still tell."""

    checksummed = True  # no flipped bit can get through

    def __init__(self, error: BridgeError, shape: Shape = (), dtype: str = dtypes.UNKNOWN) -> None:
        self.kind = type(error)
        self.cause = str(error)
        self.shape = shape
        self.dtype = dtype

    @property
    def nbytes(self) -> int:
        return 0 if self.dtype == dtypes.UNKNOWN else prod(self.shape) * dtypes.ITEMSIZE[self.dtype]

    def refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise self.kind(f"{self.cause}. To use the other tensors, leave this one out with --exclude (exclude=)")

    read_into = read = scan = blocks = check_size = refuse


def unsupported(file: object, key: str, cause: str, shape: Shape = ()) -> Unreadable:
    """A tensor that is valid in its format, but of a kind that we do not read."""
    return Unreadable(FormatError(f"{file}: tensor {key!r} {cause}"), shape)


def of_unknown_dtype(file: object, key: str, dtype: object, shape: Shape) -> Unreadable:
    return unsupported(file, key, f"has the dtype {dtype!r:.80}, which cannot be read", shape)


def broken(file: object, cause: str, shape: Shape = (), dtype: str = dtypes.UNKNOWN) -> Unreadable:
    return Unreadable(damaged(file, cause), shape, dtype)


def deferring(
    file: object, open_source: Callable[[], Source], shape: Shape = (), dtype: str = dtypes.UNKNOWN
) -> Source:
    """One tensor's source. If its own metadata is bad, the error waits until it is read."""
    try:
        with parsing(file):
            return open_source()
    except (DamagedError, FormatError) as error:
        return Unreadable(error, shape, dtype)


def refuse_any(tensors: Iterable[TensorRecord]) -> None:
    """Lets a write fail before it has moved any bytes."""
    for tensor in tensors:
        if isinstance(tensor.source, Unreadable) or tensor.source.dtype == dtypes.UNKNOWN:
            with reading(tensor.name):
                tensor.source.check_size()
