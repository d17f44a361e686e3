"""Lazy rearrangements of sources. A view reads nothing: it says where a region lies, and `read_plan` does the rest."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from math import prod
from operator import itemgetter, mul

from bridge.core import dtypes, regions
from bridge.core.errors import BridgeError, Malformed
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import InMemory, Link, Source, links_to, objects, raw_bytes
from bridge.reads import planned_scans


class View(Source):
    """A subclass has `forward`. Where that gives None, it has `needs` and `assemble`."""

    is_at_hand = False

    def __init__(self, inputs: Sequence[Source], shape: Shape, dtype: str | None = None) -> None:
        self.inputs, self.inner = inputs, inputs[0]
        self.shape, self.dtype = shape, dtype or self.inner.dtype
        self.checksummed = all(source.checksummed for source in inputs)
        self.is_remote = any(source.is_remote for source in inputs)
        self.depth = 1 + max(source.depth for source in inputs)

    @property
    def stored_order(self) -> Sequence[int]:
        return self.inner.stored_order

    def check_size(self) -> None:
        for source in self.inputs:
            source.check_size()

    def read_into(self, region: Region, out: np.ndarray) -> None:
        planned_scans.read_into(self, region, out)

    def scan(self, blocks: Sequence[Region]) -> Iterator[np.ndarray]:
        return planned_scans.scan(self, blocks)

    def suits(self, blocks: Sequence[Region]) -> bool:
        return False

    def stream_shape(self, elements: int) -> Shape:
        return regions.block_shape(self.shape, elements)


class Reshaped(View):
    @property
    def stored_order(self) -> Sequence[int]:
        return range(len(self.shape))

    def forward(self, region: Region) -> Sequence[Link] | None:
        """Whatever its strides, a buffer's axes can be split, but they cannot always be merged."""
        box = regions.reshaped(region, self.shape, self.inner.shape)
        if box is None or not {*accumulate(regions.extent(region), mul)} <= {1, *accumulate(regions.extent(box), mul)}:
            return None
        return [Link(self.inner, box, lambda out: out.reshape(regions.extent(box)))]

    def needs(self, region: Region) -> Sequence[tuple[Source, Region]]:
        if (box := regions.reshaped(region, self.shape, self.inner.shape)) is not None:
            return [(self.inner, box)]
        span = regions.flat_span(self.shape, region)
        return [(self.inner, part) for part in regions.span_regions(self.inner.shape, *span)]

    def assemble(self, region: Region, parts: Sequence[np.ndarray]) -> np.ndarray:
        flat = parts[0].reshape(-1) if len(parts) == 1 else np.concatenate([part.reshape(-1) for part in parts])
        if flat.size == regions.volume(region):
            return flat.reshape(regions.extent(region))
        strides = [prod(self.shape[axis + 1 :]) * flat.itemsize for axis in range(len(self.shape))]
        return np.lib.stride_tricks.as_strided(flat, regions.extent(region), strides, writeable=False)


class Transposed(View):
    def __init__(self, inner: Source, order: Sequence[int]) -> None:
        super().__init__([inner], regions.permuted(inner.shape, order))
        self.back = sorted(range(len(order)), key=order.__getitem__)

    @property
    def stored_order(self) -> Sequence[int]:
        return [self.back[axis] for axis in self.inner.stored_order]

    def forward(self, region: Region) -> Sequence[Link]:
        return [Link(self.inner, regions.permuted(region, self.back), lambda out: out.transpose(self.back))]


class Flipped(View):
    def __init__(self, inner: Source, axes: Sequence[int]) -> None:
        super().__init__([inner], inner.shape)
        self.axes = tuple(axes)

    def forward(self, region: Region) -> Sequence[Link]:
        mirrored = tuple(
            (dim - stop, dim - start) if axis in self.axes else (start, stop)
            for axis, (dim, (start, stop)) in enumerate(zip(self.shape, region, strict=True))
        )
        return [Link(self.inner, mirrored, lambda out: np.flip(out, self.axes) if self.axes else out)]


class Sliced(View):
    def __init__(self, inner: Source, axis: int, start: int, stop: int) -> None:
        super().__init__([inner], regions.with_axis(inner.shape, axis, stop - start))
        self.axis, self.start = axis, start

    def forward(self, region: Region) -> Sequence[Link]:
        start, stop = region[self.axis]
        return [Link(self.inner, regions.with_axis(region, self.axis, (start + self.start, stop + self.start)))]


class Joined(View):
    def __init__(self, parts: Sequence[Source], axis: int) -> None:
        self.axis = axis
        self.bounds = list(accumulate((part.shape[axis] for part in parts), initial=0))
        super().__init__(parts, regions.with_axis(parts[0].shape, axis, self.bounds[-1]))

    def forward(self, region: Region) -> Sequence[Link]:
        start, stop = region[self.axis]
        first = bisect_right(self.bounds, start) - 1
        end = bisect_left(self.bounds, stop)
        whole = regions.whole(self.shape)
        places = [regions.with_axis(whole, self.axis, span) for span in pairwise(self.bounds[first : end + 1])]
        return links_to(list(zip(places, self.inputs[first:end], strict=True)), region)


class Resized(View):
    """Cropped, or padded with zeros, at the end of each axis."""

    def __init__(self, inner: Source, shape: Shape) -> None:
        super().__init__([inner], shape)

    def forward(self, region: Region) -> Sequence[Link]:
        links, rest = [], region
        for axis, ((start, stop), dim) in enumerate(zip(region, self.inner.shape, strict=True)):
            edge = min(max(start, dim), stop)
            padding = regions.with_axis(rest, axis, (edge, stop))
            if regions.volume(padding):
                links.append(Link(zeros_like(self), padding, itemgetter(regions.index(padding, region))))
            rest = regions.with_axis(rest, axis, (start, edge))
        return [*links, *links_to([(regions.whole(self.inner.shape), self.inner)], region)]


class _Elementwise(View):
    def forward(self, region: Region) -> Sequence[Link]:
        return [Link(self.inner, region, convert=self._convert)]

    def _convert(self, raw: np.ndarray) -> np.ndarray:
        values = self.change(raw.view(dtypes.to_numpy(self.inner.dtype)))
        return np.asarray(values).view(dtypes.carrier(self.dtype))

    def change(self, values: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class Converted(_Elementwise):
    def __init__(self, inner: Source, dtype: str) -> None:
        super().__init__([inner], inner.shape, dtype)

    def change(self, values: np.ndarray) -> np.ndarray:
        new = dtypes.to_numpy(self.dtype)
        if not np.can_cast(values.dtype, new, "unsafe"):  # ml_dtypes has no casts among some of its own types
            values = values.astype(np.float64)
        return values.astype(new)


class Scaled(_Elementwise):
    def __init__(self, inner: Source, factor: float) -> None:
        super().__init__([inner], inner.shape)
        self.factor = factor

    def change(self, values: np.ndarray) -> np.ndarray:
        with _refusing_overflow(f"scaling by {self.factor}", self.dtype):
            return np.asarray(_widened(values) * self.factor, values.dtype)


class Shifted(_Elementwise):
    def __init__(self, inner: Source, amount: float) -> None:
        super().__init__([inner], inner.shape)
        self.amount = amount

    def change(self, values: np.ndarray) -> np.ndarray:
        allowed = dtypes.integer_range(self.dtype)
        if allowed is None:
            with _refusing_overflow(f"adding {self.amount}", self.dtype):
                return np.asarray(_widened(values) + self.amount, values.dtype)
        exact = np.array(values.astype(object) + int(self.amount), object)
        if int(np.min(exact)) not in allowed or int(np.max(exact)) not in allowed:
            raise BridgeError(f"adding {self.amount} overflows {self.dtype}. Cast to a wider type first")
        return exact.astype(values.dtype)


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
        super().__init__(parts, parts[0].shape)

    def needs(self, region: Region) -> Sequence[tuple[Source, Region]]:
        return [(part, region) for part in self.inputs]

    def assemble(self, region: Region, parts: Sequence[np.ndarray]) -> np.ndarray:
        total = parts[0].view(dtypes.to_numpy(self.dtype))
        for part in parts[1:]:
            total += part.view(total.dtype)
        return parts[0]


class _Zeros(InMemory):
    """Holds one element, however large it is."""

    def __init__(self, shape: Shape, dtype: str) -> None:
        super().__init__(objects([b""], ()) if dtype in dtypes.OPAQUE else np.zeros((), dtypes.carrier(dtype)), dtype)
        self.shape = shape

    def decode(self) -> np.ndarray:
        return np.broadcast_to(self.array, self.shape)


def zeros_like(source: Source, shape: Shape | None = None) -> Source:
    return _Zeros(source.shape if shape is None else shape, source.dtype)


def any_nonzero(source: Source) -> bool:
    blocks = planned_scans.scan(source, source.blocks())
    return any(block.view(dtypes.to_numpy(source.dtype)).astype(bool).any() for block in blocks)


def first_unlike(sources: Sequence[Source]) -> int | None:
    """The position of the first source whose bits are not those of the one at 0."""
    first = sources[0]
    for position, source in enumerate(sources):
        if (source.shape, source.dtype) != (first.shape, first.dtype):
            return position
    blocks = first.blocks(max(4096, (4 << 20) // len(sources)))
    with planned_scans.Scans([[(source, blocks) for source in sources]], planned_scans.DEFAULT_MEMORY).current():
        for ours, *others in zip(*[planned_scans.scan(source, blocks) for source in sources], strict=True):
            for position, other in enumerate(others, 1):
                compared = (ours, other) if ours.dtype == object else (raw_bytes(ours), raw_bytes(other))
                if not np.array_equal(*compared):
                    return position
    return None


def concatenated(parts: Sequence[Source], axis: int) -> Source:
    return Joined(parts, axis)


def stacked(parts: Sequence[Source], axis: int) -> Source:
    return Joined([reshaped(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)


def picked(source: Source, axis: int, position: int) -> Source:
    """One position along an axis, without that axis."""
    return reshaped(Sliced(source, axis, position, position + 1), (*source.shape[:axis], *source.shape[axis + 1 :]))


def reshaped(source: Source, shape: Shape) -> Source:
    if prod(shape) != prod(source.shape):
        raise Malformed(f"{list(source.shape)} cannot be reshaped to {list(shape)}")
    return Reshaped([source.inner if isinstance(source, Reshaped) else source], shape)


def first_values(source: Source, most: int) -> np.ndarray:
    """In a row, and in their own dtype."""
    count = prod(source.shape)
    first = reshaped(source, (count,)).read(((0, min(count, most)),))
    return first if source.dtype == "string" else first.view(dtypes.to_numpy(source.dtype))
