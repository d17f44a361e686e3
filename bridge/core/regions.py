"""All arithmetic on boxes of an array. A region is one half-open (start, stop) pair per axis."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from bridge.core.errors import Malformed

Shape = tuple[int, ...]
Region = tuple[tuple[int, int], ...]

_MOST_CUT_AXES = 8  # `partitions` visits 2**n corners of every part


def whole(shape: Shape) -> Region:
    return tuple([(0, dim) for dim in shape])


def extent(region: Region) -> Shape:
    return tuple([stop - start for start, stop in region])


def volume(region: Region) -> int:
    return prod([stop - start for start, stop in region])


def intersect(a: Region, b: Region) -> Region | None:
    common = []
    for (a0, a1), (b0, b1) in zip(a, b, strict=True):
        start, stop = a0 if a0 > b0 else b0, a1 if a1 < b1 else b1  # twice as fast as max and min
        if start >= stop:
            return None
        common.append((start, stop))
    return tuple(common)


def relative(region: Region, outer: Region) -> Region:
    return tuple([(start - base, stop - base) for (start, stop), (base, _) in zip(region, outer, strict=True)])


def absolute(region: Region, outer: Region) -> Region:
    return tuple([(start + base, stop + base) for (start, stop), (base, _) in zip(region, outer, strict=True)])


def hull(parts: Sequence[Region]) -> Region:
    """The smallest region that holds them all."""
    return tuple([(min(spans)[0], max([stop for _, stop in spans])) for spans in zip(*parts, strict=True)])


def index(region: Region, outer: Region | None = None) -> tuple[Any, ...]:
    """The NumPy index of `region` in an array that holds `outer`. It gives a view, even of a 0-d array."""
    if outer is not None:
        region = relative(region, outer)
    return (*[slice(start, stop) for start, stop in region], ...)


def with_axis(values: tuple[Any, ...], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def cells(region: Region, cell: Shape) -> Iterator[tuple[int, ...]]:
    """Grid positions of the cells that `region` touches, in C order."""
    if not volume(region):
        return iter(())
    spans = [range(start // size, -(-stop // size)) for (start, stop), size in zip(region, cell, strict=True)]
    return itertools.product(*spans)


def count_cells(shape: Shape, cell: Shape) -> int:
    return prod([-(-dim // max(size, 1)) for dim, size in zip(shape, cell, strict=True)])


def count_touched(region: Region, cell: Shape) -> int:
    return prod([-(-stop // size) - start // size for (start, stop), size in zip(region, cell, strict=True)])


def cell_region(position: Sequence[int], cell: Shape) -> Region:
    return tuple([(at * size, (at + 1) * size) for at, size in zip(position, cell, strict=True)])


def tiles(region: Region, cell: Shape) -> list[Region]:
    """`region`, cut along a grid."""
    if not volume(region):
        return []
    cuts = [
        [(max(at, start), min(at + size, stop)) for at in range(start - start % size, stop, size)]
        for (start, stop), size in zip(region, cell, strict=True)
    ]
    return list(itertools.product(*cuts))


def block_shape(shape: Shape, elements: int, unit: Shape | None = None) -> Shape:
    """The largest multiple of `unit` within `elements`, grown from the last axis so that it stays contiguous."""
    block = [max(1, min(size, dim)) for size, dim in zip(unit or (1,) * len(shape), shape, strict=True)]
    for axis in reversed(range(len(shape))):
        others = prod(block) // block[axis]
        if others * shape[axis] > elements:
            block[axis] *= max(1, elements // prod(block))
            break
        block[axis] = max(1, shape[axis])
    return tuple(block)


def blocks(shape: Shape, elements: int, unit: Shape | None = None) -> list[Region]:
    if 0 < prod(shape) <= elements:
        return [whole(shape)]
    return tiles(whole(shape), block_shape(shape, elements, unit))


def blocks_of(region: Region, elements: int, unit: Shape | None = None) -> list[Region]:
    return [absolute(block, region) for block in blocks(extent(region), elements, unit)]


def blocks_in_order(region: Region, elements: int, unit: Shape, order: Sequence[int]) -> list[Region]:
    """As `blocks_of`, were the axes to lie in this order."""
    back = sorted(range(len(order)), key=order.__getitem__)
    found = blocks_of(permuted(region, order), elements, permuted(unit, order))
    return [permuted(block, back) for block in found]


def permuted(values: tuple[Any, ...], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple([values[axis] for axis in order])


def is_aligned(region: Region, cell: Shape, shape: Shape) -> bool:
    """Whether it is made of whole cells, of which the array's edges may cut some."""
    cuts = zip(region, cell, shape, strict=True)
    return not any(start % size or (stop % size and stop != dim) for (start, stop), size, dim in cuts)


def are_consecutive(shape: Shape, parts: Sequence[Region]) -> bool:
    """Whether they are one run of elements in C order."""
    at = flat_span(shape, parts[0])[0]
    for part in parts:
        start, at = at, at + volume(part)
        if flat_span(shape, part) != (start, at):
            return False
    return True


def reshaped(region: Region, shape: Shape, other: Shape) -> Region | None:
    """The same elements in a C-order array of the `other` shape, if they are a region there too."""
    first, last = flat_span(shape, region)
    low, high, found = first, last - 1, []
    for dim in reversed(other):
        (low, start), (high, end) = divmod(low, dim), divmod(high, dim)
        found.append((start, end + 1))
    box = tuple(reversed(found))
    return box if _runs(region, shape) == _runs(box, other) else None


def _runs(region: Region, shape: Shape) -> list[tuple[int, int]]:
    """The counts and strides that walk a region, with axes merged wherever they can be."""
    runs: list[tuple[int, int]] = []
    stride = 1
    for size, dim in zip(reversed(extent(region)), reversed(shape), strict=True):
        if size != 1 and runs and runs[-1][0] * runs[-1][1] == stride:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size != 1:
            runs.append((size, stride))
        stride *= dim
    return runs


def flat_span(shape: Shape, region: Region) -> tuple[int, int]:
    """C-order offsets of a region's first element and past its last. It is contiguous if that is its volume."""
    first = last = 0
    for dim, (start, stop) in zip(shape, region, strict=True):
        first, last = first * dim + start, last * dim + stop - 1
    return first, last + 1


def span_regions(shape: Shape, start: int, stop: int) -> Iterator[Region]:
    """The few regions that together are the C-order elements from `start` to `stop`."""
    if not shape:
        yield ()
        return
    row = prod(shape[1:])
    while start < stop:
        at, within = divmod(start, row)
        if rows := 0 if within else (stop - start) // row:
            yield ((at, at + rows), *whole(shape[1:]))
            start += rows * row
        else:
            end = min(row, stop - at * row)
            yield from (((at, at + 1), *rest) for rest in span_regions(shape[1:], within, end))
            start = at * row + end


def partitions(shape: Shape, parts: Sequence[Region]) -> bool:
    """Whether the parts cover every element exactly once: then their signed corners cancel, but for the whole's."""
    if any(not 0 <= a <= b <= dim for part in parts for (a, b), dim in zip(part, shape, strict=True)):
        return False
    if not prod(shape):
        return True
    cut = [axis for axis, dim in enumerate(shape) if any(part[axis] != (0, dim) for part in parts)]
    if len(cut) > _MOST_CUT_AXES:
        raise Malformed(f"a tensor is sliced along {len(cut)} axes, over the limit of {_MOST_CUT_AXES}")
    corners: Counter[tuple[int, ...]] = Counter()
    for weight, part in [(-1, whole(shape)), *((1, part) for part in parts)]:
        for sides in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple(part[axis][side] for axis, side in zip(cut, sides, strict=True))
            corners[corner] += weight * (-1) ** sum(sides)
    return not any(corners.values())
