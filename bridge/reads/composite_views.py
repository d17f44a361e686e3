"""The values that a quantized weight, or one with LoRA's factors, stands for."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.core import dtypes, regions
from bridge.core.composites import GROUPS, MINIMUM, SCALE, ZERO_POINT, Scheme
from bridge.core.errors import DamagedError
from bridge.core.lazy import np
from bridge.core.regions import Region
from bridge.core.sources import Source
from bridge.reads import views


class Dequantized(views.View):
    """Integer codes as the float32 values that they stand for."""

    def __init__(self, codes: Source, parts: Sequence[Source], scheme: Scheme) -> None:
        inputs = [codes]
        for name, part in zip(scheme.parts, parts, strict=True):
            inputs.append(part if name == GROUPS else _aligned(part, scheme))
        super().__init__(inputs, scheme.shape, "float32")
        self.scheme = scheme

    def needs(self, region: Region) -> Sequence[tuple[Source, Region]]:
        stored = region
        if (packed := self.scheme.packed_axis) is not None:
            start, stop = region[packed]
            stored = regions.with_axis(region, packed, (start // 2, (stop + 1) // 2))
        needed = [(self.inner, stored)]
        for name, part in zip(self.scheme.parts, self.inputs[1:], strict=True):
            needed.append((part, self._region_in(name, part, region)))
        return needed

    def _region_in(self, name: str, part: Source, region: Region) -> Region:
        grouped = self.scheme.group_axis
        if name == GROUPS and grouped is not None:
            return (region[grouped],)
        return tuple(
            (0, size) if size == 1 or axis == grouped else region[axis] for axis, size in enumerate(part.shape)
        )

    def assemble(self, region: Region, parts: Sequence[np.ndarray]) -> np.ndarray:
        codes, *others = _typed(self.inputs, parts)
        if (packed := self.scheme.packed_axis) is not None:
            codes = _unpacked(codes, packed, *region[packed])
        given = dict(zip(self.scheme.parts, others, strict=True))
        if self.scheme.group_axis is not None:
            groups = given.pop(GROUPS).astype(np.intp)
            if groups.min() < 0 or groups.max() >= given[SCALE].shape[self.scheme.group_axis]:
                raise DamagedError("it is quantized in groups, and names a group that has no scale")
            given = {name: part.take(groups, self.scheme.group_axis) for name, part in given.items()}
        values = codes.astype(np.float64) - given.get(ZERO_POINT, 0)
        values = values / given[SCALE] if self.scheme.divides else values * given[SCALE]
        if MINIMUM in given:
            values = values + given[MINIMUM]
        return np.asarray(values, np.float32)


def _aligned(part: Source, scheme: Scheme) -> Source:
    """A scale or a zero point, in a shape that broadcasts against the values."""
    sizes = tuple(size for size in part.shape if size != 1)
    shape = [1] * len(scheme.shape)
    for axis, size in zip(scheme.axes, sizes, strict=True):
        shape[axis] = size
    order = sorted(range(len(sizes)), key=scheme.axes.__getitem__)
    return views.reshaped(views.Transposed(views.reshaped(part, sizes), order), tuple(shape))


def _unpacked(pairs: np.ndarray, axis: int, start: int, stop: int) -> np.ndarray:
    """The codes from `start` to `stop`, given the int8 bytes that hold them."""
    low = (pairs << 4) >> 4
    high = pairs >> 4
    codes = np.stack([low, high], axis + 1).reshape(regions.with_axis(pairs.shape, axis, -1))
    return codes.take(np.arange(stop - start) + start % 2, axis)


def _typed(sources: Sequence[Source], parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [part.view(dtypes.to_numpy(source.dtype)) for source, part in zip(sources, parts, strict=True)]


class LoraSum(views.View):
    """`base + scale * a @ b`, in the base's dtype."""

    def __init__(self, base: Source, a: Source, b: Source, scale: float) -> None:
        super().__init__([base, a, b], base.shape)
        self.scale = scale

    def needs(self, region: Region) -> Sequence[tuple[Source, Region]]:
        base, a, b = self.inputs
        rank = (0, b.shape[0])
        return [(base, region), (a, (*region[:-1], rank)), (b, (rank, region[-1]))]

    def assemble(self, region: Region, parts: Sequence[np.ndarray]) -> np.ndarray:
        base, a, b = (part.astype(np.float64) for part in _typed(self.inputs, parts))
        total = base + self.scale * (a @ b)
        return total.astype(dtypes.to_numpy(self.dtype)).view(dtypes.carrier(self.dtype))
