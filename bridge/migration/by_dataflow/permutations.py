"""The fewest reshapes, flips and transposes that reorder one array's elements as another has them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import Any, NamedTuple

from bridge.core.regions import Shape
from bridge.migration.trace.places import Digit, Place
from bridge.rules.steps import Flip, Interleave, On, Reshape, Split, Step, Transpose


class _Block(NamedTuple):
    """Elements that stay together, with their spacing in each array."""

    size: int
    source_stride: int
    target_stride: int
    is_flipped: bool


def for_pairs(pairs: Sequence[tuple[Place, Place]]) -> list[Step]:
    """Steps for several parts at once. In each pair of whole arrays, the nth element of one is the nth of the other."""
    before, between, after = [], [], []
    for source, target in pairs:
        if source.halves == target.halves:
            source, target = source._replace(halves=None), target._replace(halves=None)
        ours, source = _interleaving(source)
        theirs, target = _interleaving(target)
        before.append(ours)
        between.append(steps_between(source, target))
        after.append([step.inverse() for step in reversed(theirs)])
    return [*for_all(before), *for_all(between), *for_all(after)]


def _interleaving(place: Place) -> tuple[list[Step], Place]:
    """The steps that interleave its halves, and the place afterwards."""
    if place.halves is None:
        return [], place
    head, spans = place.halves
    steps = []
    if place.digits[-1].size % head or place.digits[-1].stride not in _strides(place.shape):
        steps = steps_between(place, _flat(place))
        place = _flat(place)
    options: dict[str, Any] = {"head": head}
    if later_axes := _strides(place.shape)[::-1].index(place.digits[-1].stride):
        options["axis"] = -1 - later_axes
    if spans != ((0, head),):
        options["spans"] = spans
    return [*steps, Interleave(options)], place


def _flat(place: Place) -> Place:
    return Place("", (place.size,), 0, (Digit(place.size, 1),))


def steps_between(source: Place, target: Place) -> list[Step]:
    """For one pair, by their digits alone."""
    counts = sorted({*_counts(source.digits), *_counts(target.digits)})
    if not _is_chain(counts):
        return steps_between(source, _flat(source)) + steps_between(_flat(source), target)
    pairs = zip(_cut_at_counts(source.digits, counts), _cut_at_counts(target.digits, counts), strict=True)
    blocks = _blocks(_Block(a.size, abs(a.stride), abs(b.stride), a.stride * b.stride < 0) for a, b in pairs)
    if len(blocks) < 2 and not any(block.is_flipped for block in blocks):
        return _reshape(source.shape, target.shape)
    shape = source.shape
    if not {block.source_stride for block in blocks} <= set(_strides(shape)):
        shape = tuple(block.size for block in blocks)
    axes_of = {
        block: [
            axis
            for axis, stride in enumerate(_strides(shape))
            if shape[axis] > 1 and block.source_stride <= stride < block.source_stride * block.size
        ]
        for block in blocks
    }
    flipped = [axis for block in blocks if block.is_flipped for axis in axes_of[block]]
    order = [axis for block in sorted(blocks, key=lambda block: -block.target_stride) for axis in axes_of[block]]
    order = _with_unit_axes(order, shape, target.shape)
    return [
        *_reshape(source.shape, shape),
        *([Flip(flipped)] if flipped else []),
        *([Transpose(order)] if order != sorted(order) else []),
        *_reshape(tuple(shape[axis] for axis in order), target.shape),
    ]


def for_all(plans: Sequence[Sequence[Step]]) -> list[Step]:
    """Steps that do for every part what its own plan does."""
    if (common := _common_plan(plans)) is not None:
        return common
    if any(isinstance(step, Split) for plan in plans for step in plan):
        return _one_after_another(plans)
    alike: dict[str, list[int]] = defaultdict(list)
    for position, plan in enumerate(plans):
        alike[str([(step.name, step.options) for step in plan])].append(position)
    return [On.of(step, positions, positions) for positions in alike.values() for step in plans[positions[0]]]


def _one_after_another(plans: Sequence[Sequence[Step]]) -> list[Step]:
    steps: list[Step] = []
    start = 0
    for plan in plans:
        count = 1
        for step in plan:
            parts = range(start, start + count)
            if isinstance(step, Split):
                count *= step.options.get("parts") or len(step.options["sizes"])
            steps.append(On.of(step, parts, range(start, start + count)))
        start += count
    return steps


def _common_plan(plans: Sequence[Sequence[Step]]) -> list[Step] | None:
    """Reshapes may differ in one size, which becomes -1."""
    if len({tuple(step.name for step in plan) for plan in plans}) > 1:
        return None
    common: list[Step] = []
    for steps in zip(*plans, strict=True):
        if all(step.options == steps[0].options for step in steps):
            common.append(steps[0])
            continue
        shapes = {end: _common_shape([step.options.get(end) for step in steps]) for end in ("from", "to")}
        if None in shapes.values():
            return None
        common.append(Reshape(shapes))
    return common


def cut_at_strides(digits: Sequence[Digit], strides: Iterable[int]) -> list[Digit] | None:
    """The digits, with none that reaches across one of the strides."""
    for boundary in strides:
        finer = []
        for size, stride in digits:
            if not abs(stride) < boundary < abs(stride) * size:
                finer.append(Digit(size, stride))
                continue
            inner = boundary // abs(stride)
            if boundary % stride or size % inner:
                return None
            finer += [Digit(size // inner, stride * inner), Digit(inner, stride)]
        digits = finer
    return list(digits)


def finer_shape(shape: Shape, parts: Iterable[Place]) -> Shape | None:
    """The tensor's shape, with axes cut where interleaved parts repeat."""
    strides = sorted({prod(shape), *_strides(shape), *(abs(digit.stride) for part in parts for digit in part.digits)})
    return tuple(outer // inner for inner, outer in pairwise(strides))[::-1] if _is_chain(strides) else None


def _strides(shape: Shape) -> list[int]:
    return [prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _counts(digits: Sequence[Digit]) -> list[int]:
    return list(accumulate((digit.size for digit in reversed(digits)), mul, initial=1))


def _is_chain(numbers: Sequence[int]) -> bool:
    return all(larger % smaller == 0 for smaller, larger in pairwise(numbers))


def _cut_at_counts(digits: Sequence[Digit], counts: Sequence[int]) -> list[Digit]:
    finer = []
    for digit, below in zip(reversed(digits), _counts(digits), strict=False):
        inside = [count for count in counts if below <= count <= below * digit.size]
        finer += [Digit(high // low, digit.stride * (low // below)) for low, high in pairwise(inside)]
    return finer


def _blocks(small: Iterable[_Block]) -> list[_Block]:
    """In the source's order."""
    blocks: list[_Block] = []
    for block in sorted(small, key=lambda block: -block.source_stride):
        if blocks and (blocks[-1].target_stride, blocks[-1].is_flipped) == (
            block.target_stride * block.size,
            block.is_flipped,
        ):
            block = block._replace(size=blocks.pop().size * block.size)
        blocks.append(block)
    return blocks


def _with_unit_axes(order: Sequence[int], shape: Shape, wanted: Shape) -> list[int]:
    """Axes of size one go where the target has them, which often saves a reshape."""
    units = [axis for axis, size in enumerate(shape) if size == 1]
    others = list(order)
    if len(wanted) != len(shape) or wanted.count(1) != len(units):
        return units + others
    return [units.pop(0) if size == 1 else others.pop(0) for size in wanted]


def _reshape(shape: Shape, wanted: Shape) -> list[Step]:
    return [] if shape == wanted else [Reshape({"from": shape, "to": wanted})]


def _common_shape(shapes: Sequence[Any]) -> list[int] | None:
    if None in shapes or len(set(map(len, shapes))) > 1:
        return None
    common = [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True)]
    return common if common.count(-1) < 2 else None
