"""Where in a tensor the elements are that a layer uses, in the order in which it uses them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from bridge.core.regions import Shape

_WORTH_REMEMBERING = 4096


class Digit(NamedTuple):
    size: int
    stride: int


class Halves(NamedTuple):
    """The spans of each head in which a rotary embedding pairs the first half with the second."""

    head: int  # its size
    spans: tuple[tuple[int, int], ...]

    def interleaved(self, numbers: np.ndarray) -> np.ndarray:
        """One row of whole heads, reordered so that each pair are neighbours."""
        order = np.arange(self.head)
        for start, stop in self.spans:
            order[start:stop] = np.arange(start, stop).reshape(2, -1).T.ravel()
        return numbers.reshape(-1, self.head)[:, order].ravel()


class Place(NamedTuple):
    """Counting through the digits, the last fastest, gives offsets in the flattened tensor."""

    tensor: str
    shape: Shape  # the whole tensor's
    offset: int
    digits: tuple[Digit, ...]
    halves: Halves | None = None  # which are then interleaved

    @property
    def size(self) -> int:
        return prod(digit.size for digit in self.digits)

    @property
    def is_whole(self) -> bool:
        return self.size == prod(self.shape)

    @property
    def lowest(self) -> int:
        return self.offset + sum((size - 1) * stride for size, stride in self.digits if stride < 0)

    @property
    def highest(self) -> int:
        return self.offset + sum((size - 1) * stride for size, stride in self.digits if stride > 0)

    def _view(self, tensor: np.ndarray) -> np.ndarray:
        """Of a contiguous array, with an axis for each digit."""
        sizes = [digit.size for digit in self.digits]
        strides = [digit.stride * tensor.itemsize for digit in self.digits]
        buffer = tensor.reshape(-1).view(np.uint8)
        return np.ndarray(sizes, tensor.dtype, buffer, self.offset * tensor.itemsize, strides)

    def read(self, tensor: np.ndarray, count: int | None = None) -> np.ndarray:
        """Its elements, or the first few, in one row. It may share the tensor's memory."""
        view = self._view(tensor)
        if self.halves is not None:
            return self.halves.interleaved(view)[:count]
        return view.ravel() if count is None else view.flat[:count]

    def write(self, tensor: np.ndarray, values: np.ndarray | float) -> None:
        view = self._view(tensor)
        if isinstance(values, np.ndarray) and self.halves is not None:
            back = np.argsort(self.halves.interleaved(np.arange(self.halves.head)))
            values = values.reshape(-1, self.halves.head)[:, back]
        view[...] = values.reshape(view.shape) if isinstance(values, np.ndarray) else values


def halves_of(distances: np.ndarray) -> Halves | None:
    """From how far each output is from its partner. None if the pairs are neighbours, or are not halves."""
    sizes = np.flatnonzero(len(distances) % np.arange(1, len(distances) + 1) == 0) + 1
    head = next(int(size) for size in sizes if (distances.reshape(-1, size) == distances[:size]).all())
    spans = []
    start = 0
    while start < head:
        half = int(distances[start])
        if half < 0 or list(distances[start:head][: 2 * half]) != [half] * half + [-half] * half:
            return None
        if half > 1:
            spans.append((start, start + 2 * half))
        start += max(1, 2 * half)
    return Halves(head, tuple(spans)) if spans else None


def whole(tensor: str, shape: Shape) -> Place:
    return Place(tensor, shape, 0, joined([Digit(prod(shape), 1)]))


def fitted(tensor: str, shape: Shape, offset: int, axes: Sequence[np.ndarray]) -> Place | None:
    """None unless the axes' offsets are evenly spaced at each level, distinct, and inside the tensor."""
    digits: list[Digit] = []
    for axis in axes:
        found = _digits_of_bytes(axis.tobytes()) if len(axis) < _WORTH_REMEMBERING else digits_of(axis)
        if found is None:
            return None
        digits += found
    place = Place(tensor, shape, offset + sum(int(axis[0]) for axis in axes), joined(digits))
    reach = 0
    for size, stride in sorted(place.digits, key=lambda digit: abs(digit.stride)):
        if abs(stride) <= reach:
            return None
        reach += (size - 1) * abs(stride)
    return place if place.lowest >= 0 and place.highest < prod(shape) else None


@lru_cache(maxsize=256)  # models repeat a few shapes many times
def _digits_of_bytes(offsets: bytes) -> list[Digit] | None:
    return digits_of(np.frombuffer(offsets, np.int64))


def digits_of(offsets: np.ndarray) -> list[Digit] | None:
    digits: list[Digit] = []
    while len(offsets) > 1:
        gaps = np.diff(offsets)
        breaks = np.flatnonzero(gaps != gaps[0])
        size = int(breaks[0]) + 1 if len(breaks) else len(offsets)
        if len(offsets) % size or ((breaks + 1) % size).any():
            return None
        digits.insert(0, Digit(size, int(gaps[0])))
        offsets = offsets[::size]
    return digits


def joined(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """The fewest digits that count in the same way."""
    result: list[Digit] = []
    for digit in digits:
        if result and result[-1].stride == digit.size * digit.stride:
            result[-1] = Digit(result[-1].size * digit.size, digit.stride)
        elif digit.size > 1:
            result.append(digit)
    return tuple(result)
