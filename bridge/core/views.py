"""Lazy rearrangements of a source. Each reads only what the region asked of it needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod

from bridge.core import dtypes, regions
from bridge.core.errors import BridgeError, Malformed
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import InMemory, Mosaic, Source, raw_bytes, read_flat


class View(Source):
    def __init__(self, inner: Source, shape: Shape, dtype: str | None = None) -> None:
        self.inner, self.shape, self.dtype = inner, shape, dtype or inner.dtype
        self.checksummed = inner.checksummed

    def check_size(self) -> None:
        self.inner.check_size()


class Reshaped(View):
    def read_into(self, region: Region, out: np.ndarray) -> None:
        read_flat(self._read_at, self.shape, region, out)

    def _read_at(self, start: int, flat: np.ndarray) -> None:
        for part in regions.span_regions(self.inner.shape, start, start + flat.size):
            size = regions.volume(part)
            self.inner.read_into(part, flat[:size].reshape(regions.extent(part)))
            flat = flat[size:]


class Transposed(View):
    def __init__(self, inner: Source, order: Sequence[int]) -> None:
        super().__init__(inner, tuple(inner.shape[axis] for axis in order))
        self.back = sorted(range(len(order)), key=order.__getitem__)

    def read_into(self, region: Region, out: np.ndarray) -> None:
        self.inner.read_into(tuple(region[axis] for axis in self.back), out.transpose(self.back))


class Flipped(View):
    def __init__(self, inner: Source, axes: Sequence[int]) -> None:
        super().__init__(inner, inner.shape)
        self.axes = tuple(axes)

    def read_into(self, region: Region, out: np.ndarray) -> None:
        mirrored = tuple(
            (dim - stop, dim - start) if axis in self.axes else (start, stop)
            for axis, (dim, (start, stop)) in enumerate(zip(self.shape, region, strict=True))
        )
        self.inner.read_into(mirrored, np.flip(out, self.axes) if self.axes else out)


class Sliced(View):
    def __init__(self, inner: Source, axis: int, start: int, stop: int) -> None:
        super().__init__(inner, regions.with_axis(inner.shape, axis, stop - start))
        self.axis, self.start = axis, start

    def read_into(self, region: Region, out: np.ndarray) -> None:
        start, stop = region[self.axis]
        self.inner.read_into(regions.with_axis(region, self.axis, (start + self.start, stop + self.start)), out)


class Resized(View):
    """Cropped, or padded with zeros, at the end of each axis."""

    def read_into(self, region: Region, out: np.ndarray) -> None:
        common = regions.intersect(region, regions.whole(self.inner.shape))
        if common != region:
            out[...] = b"" if self.dtype in dtypes.OPAQUE else 0
        if common is not None:
            self.inner.read_into(common, out[regions.index(common, region)])


class Cast(View):
    def __init__(self, inner: Source, dtype: str) -> None:
        super().__init__(inner, inner.shape, dtype)

    def read_into(self, region: Region, out: np.ndarray) -> None:
        tiles = regions.tiles(region, regions.block_shape(regions.extent(region), 1 << 20))
        for tile, values in zip(tiles, self.scan(tiles), strict=True):
            out[regions.index(tile, region)] = values

    def scan(self, blocks: Sequence[Region]) -> Iterator[np.ndarray]:
        old, new = dtypes.to_numpy(self.inner.dtype), dtypes.to_numpy(self.dtype)
        for raw in self.inner.scan(blocks):
            values = raw.view(old)
            if not np.can_cast(old, new, "unsafe"):  # ml_dtypes has no casts among some of its own types
                values = values.astype(np.float64)
            yield values.astype(new).view(dtypes.carrier(self.dtype))


class Scaled(View):
    def __init__(self, inner: Source, factor: float) -> None:
        super().__init__(inner, inner.shape)
        self.factor = factor

    def read_into(self, region: Region, out: np.ndarray) -> None:
        self.inner.read_into(region, out)
        values = out.view(dtypes.to_numpy(self.dtype))
        with _refusing_overflow(f"scaling by {self.factor}", self.dtype):
            values[...] = _widened(values) * self.factor


class Shifted(View):
    def __init__(self, inner: Source, amount: float) -> None:
        super().__init__(inner, inner.shape)
        self.amount = amount

    def read_into(self, region: Region, out: np.ndarray) -> None:
        self.inner.read_into(region, out)
        values = out.view(dtypes.to_numpy(self.dtype))
        allowed = dtypes.integer_range(self.dtype)
        if allowed is None:
            with _refusing_overflow(f"adding {self.amount}", self.dtype):
                values[...] = _widened(values) + self.amount
            return
        exact = np.array(values.astype(object) + int(self.amount), object)
        if int(np.min(exact)) not in allowed or int(np.max(exact)) not in allowed:
            raise BridgeError(f"adding {self.amount} overflows {self.dtype}. Cast to a wider type first")
        values[...] = exact


@contextmanager
def _refusing_overflow(action: str, dtype: str) -> Iterator[None]:
    try:
        with np.errstate(over="raise"):
            yield
    except FloatingPointError as error:
        raise BridgeError(f"{action} overflows {dtype}. Cast to a wider type first") from error


def _widened(values: np.ndarray) -> np.ndarray:
    """In a narrow float, the constant itself would be rounded before it is used."""
    return values.astype(np.float32) if values.itemsize < 4 else values


class Summed(View):
    def __init__(self, parts: Sequence[Source]) -> None:
        super().__init__(parts[0], parts[0].shape)
        self.others = parts[1:]

    def read_into(self, region: Region, out: np.ndarray) -> None:
        self.inner.read_into(region, out)
        values = out.view(dtypes.to_numpy(self.dtype))
        for other in self.others:
            values += other.read(region).view(values.dtype)


def zeros_like(source: Source) -> Source:
    if not source.shape:
        return InMemory(np.zeros((), dtypes.carrier(source.dtype)), source.dtype)
    return Resized(Sliced(source, 0, 0, 0), source.shape)


def any_nonzero(source: Source) -> bool:
    return any(block.view(dtypes.to_numpy(source.dtype)).astype(bool).any() for block in source.scan(source.blocks()))


def same_bits(a: Source, b: Source) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    blocks = a.blocks()
    return all((raw_bytes(x) == raw_bytes(y)).all() for x, y in zip(a.scan(blocks), b.scan(blocks), strict=True))


def concatenated(parts: Sequence[Source], axis: int) -> Source:
    placed, at = [], 0
    for part in parts:
        placed.append((regions.with_axis(regions.whole(part.shape), axis, (at, at + part.shape[axis])), part))
        at += part.shape[axis]
    return Mosaic(regions.with_axis(parts[0].shape, axis, at), parts[0].dtype, placed)


def stacked(parts: Sequence[Source], axis: int) -> Source:
    return concatenated([Reshaped(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)


def picked(source: Source, axis: int, position: int) -> Source:
    """One position along an axis, without that axis."""
    return Reshaped(Sliced(source, axis, position, position + 1), (*source.shape[:axis], *source.shape[axis + 1 :]))


def reshaped(source: Source, shape: Shape) -> Source:
    if prod(shape) != prod(source.shape):
        raise Malformed(f"{list(source.shape)} cannot be reshaped to {list(shape)}")
    return Reshaped(source, shape)
