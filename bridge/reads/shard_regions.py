"""Tensors whose shards are held by several processes: who can make which part of one, after any rules."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple, TypeVar

from bridge.core import regions
from bridge.core.errors import DamagedError
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import Mosaic, Shards, Source
from bridge.reads import views

_MOST_PARTS = 4096  # of one tensor, that reshaping may make

S = TypeVar("S", bound=Source)
ShareValues = Callable[[Iterable[Source]], None]  # makes sources readable in every process, if all call it


class HeldPart(NamedTuple):
    """A box of a tensor, with the ranks that can read it."""

    region: Region
    source: Source  # of that region alone; only its holders can read it
    holders: frozenset[int]

    def cut(self, box: Region) -> HeldPart:
        """A box inside it."""
        return HeldPart(box, _boxed(self.source, regions.relative(box, self.region)), self.holders)


class Spread(Mosaic):
    """All the distinct shards of a tensor, wherever they are."""

    def __init__(self, name: str, shape: Shape, dtype: str, held: Sequence[HeldPart], share: ShareValues) -> None:
        super().__init__(shape, dtype, [])
        self.name = name
        self.share = share
        self.depth = 1
        self.hold(held)

    def hold(self, held: Sequence[HeldPart]) -> None:
        """The shards must be stored sources, since any views above know their depth."""
        self.held = held
        self.parts = [(part.region, part.source) for part in held]


class Divided(Shards):
    """A tensor as one process sees it once the work is divided. `writers` has every part, with the rank that writes it.

    The parts' edges lie on a grid of `chunk`.
    """

    def __init__(self, like: Source, given: Sequence[tuple[HeldPart, int]], rank: int, chunk: Shape) -> None:
        own = [(part.region, part.source) for part, writer in given if writer == rank]
        super().__init__(like.shape, like.dtype, own, [region for region, _ in own])
        self.writers = [(part.region, writer) for part, writer in given]
        self.chunk = chunk


class Elsewhere(Source):
    """A shard that only other processes hold."""

    is_at_hand = True

    def __init__(self, shape: Shape, dtype: str) -> None:
        self.shape = shape
        self.dtype = dtype

    def read_into(self, region: Region, out: np.ndarray) -> None:
        raise DamagedError("part of it is on devices that this process cannot address")


class _Entangled(Exception):
    """An element needs shards that no one process holds, the parts are too many, or the view is not known."""


def is_spread(source: Source) -> bool:
    """Whether devices of other processes have a part in a live tensor, be that a shard or a replica."""
    return isinstance(source, Shards) and source.owned is not None


def is_held_whole(source: Source) -> bool:
    if not isinstance(source, Shards):
        return True
    return sum(regions.volume(region) for region, _ in source.parts) == prod(source.shape)


def require_values(sources: Sequence[Source]) -> None:
    """Says that these are about to be read. In a save by many hosts, that fetches the shards which others hold."""
    if spreads := sources_under(sources, Spread):
        spreads[0].share(spreads)


def sources_under(sources: Iterable[Source], kind: type[S]) -> list[S]:
    """The sources of one kind that some others are made from, each once."""
    found = []
    seen = set()
    pending = list(sources)
    while pending:
        source = pending.pop()
        if id(source) not in seen:
            seen.add(id(source))
            if isinstance(source, kind):
                found.append(source)
            else:
                pending += source.inputs
    return found


def parts_of(source: Source, everyone: frozenset[int]) -> list[HeldPart] | None:
    """Boxes that make up the source, each made from shards that one process holds. None if there are none such."""
    try:
        return _parts(source, everyone)
    except _Entangled:
        return None


def _parts(source: Source, everyone: frozenset[int]) -> list[HeldPart]:
    """Applies each view to the shards under it, where reading would apply it to the whole."""
    whole = HeldPart(regions.whole(source.shape), source, everyone)
    if not prod(source.shape):
        return [whole]
    inputs = [list(source.held)] if isinstance(source, Spread) else [_parts(one, everyone) for one in source.inputs]
    if all(part.holders == everyone for parts in inputs for part in parts):
        return [whole]
    match source:
        case Spread():
            return inputs[0]
        case views.Transposed():
            order = sorted(range(len(source.back)), key=source.back.__getitem__)
            return [HeldPart(regions.permuted(r, order), views.Transposed(s, order), h) for r, s, h in inputs[0]]
        case views.Flipped():
            return [HeldPart(source.forward(r)[0].region, views.Flipped(s, source.axes), h) for r, s, h in inputs[0]]
        case views.Sliced():
            window = source.forward(whole.region)[0].region
            return [part._replace(region=regions.relative(part.region, window)) for part in _within(inputs[0], window)]
        case views.Joined():
            return _joined(inputs, source)
        case views.Resized():
            padding = [link.region for link in source.forward(whole.region) if link.source is not source.inner]
            zeros = whole._replace(source=views.zeros_like(source))
            return [*_within(inputs[0], whole.region), *map(zeros.cut, padding)]
        case views.Reshaped():
            pieces = (piece for part in inputs[0] for piece in _reshaped(part, source.inner.shape, source.shape))
            most = max(_MOST_PARTS, len(inputs[0]))
            if len(found := list(itertools.islice(pieces, most + 1))) <= most:
                return found
        case views.Converted() | views.Scaled() | views.Shifted():
            return [part._replace(source=_applied_to(source, part.source)) for part in inputs[0]]
        case views.Summed():
            return _summed(inputs)
    raise _Entangled


def _boxed(source: Source, box: Region) -> Source:
    for axis, (start, stop) in enumerate(box):
        if stop - start < source.shape[axis]:
            source = views.Sliced(source, axis, start, stop)
    return source


def _within(parts: Sequence[HeldPart], window: Region | None) -> list[HeldPart]:
    """Without those that are empty."""
    overlaps = ((part, regions.intersect(part.region, part.region if window is None else window)) for part in parts)
    return [part.cut(common) for part, common in overlaps if common is not None]


def _joined(inputs: Sequence[Sequence[HeldPart]], view: views.Joined) -> list[HeldPart]:
    moved = []
    for parts, offset in zip(inputs, view.bounds, strict=False):
        for part in _within(parts, None):
            start, stop = part.region[view.axis]
            region = regions.with_axis(part.region, view.axis, (start + offset, stop + offset))
            moved.append(part._replace(region=region))
    return moved


def _applied_to(elementwise: views.View, inner: Source) -> Source:
    view = copy.copy(elementwise)
    views.View.__init__(view, [inner], inner.shape, elementwise.dtype)
    return view


def _summed(inputs: Sequence[Sequence[HeldPart]]) -> list[HeldPart]:
    """Cuts the terms at each other's edges, so that each box has one part of every term."""
    sums = [[part] for part in inputs[0]]
    for parts in inputs[1:]:
        longer_sums = []
        for terms in sums:
            for part in _within(parts, terms[0].region):
                earlier = [term.cut(part.region) for term in terms]
                longer_sums.append([*earlier, part])
        sums = longer_sums
    return [_sum_of(terms) for terms in sums]


def _sum_of(terms: Sequence[HeldPart]) -> HeldPart:
    holders = frozenset.intersection(*(term.holders for term in terms))
    if not holders:
        raise _Entangled
    return HeldPart(terms[0].region, views.Summed([term.source for term in terms]), holders)


def _reshaped(part: HeldPart, old: Shape, new: Shape) -> Iterator[HeldPart]:
    """Each group of axes is reshaped by itself. There the part is some runs of elements, and each run a few boxes."""
    groups = list(axis_groups(old, new))
    flat = views.reshaped(part.source, tuple(regions.volume(part.region[before]) for before, _ in groups))
    choices = []
    for before, after in groups:
        boxes = []
        at = 0
        for start, stop in _runs(old[before], part.region[before]):
            for box in regions.span_regions(new[after], start, stop):
                boxes.append(((at, at + regions.volume(box)), box))
                at += regions.volume(box)
            if len(boxes) > _MOST_PARTS:
                raise _Entangled
        choices.append(boxes)
    for chosen in itertools.product(*choices):
        region = tuple(span for _, box in chosen for span in box)
        values = _boxed(flat, tuple(span for span, _ in chosen))
        yield HeldPart(region, views.reshaped(values, regions.extent(region)), part.holders)


def axis_groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Consecutive axes of the two shapes that hold the same elements."""
    old_start = new_start = 0
    for old_stop in range(1, len(old)):
        size = prod(old[:old_stop])
        new_stop = next((stop for stop in range(new_start, len(new) + 1) if prod(new[:stop]) == size), None)
        if new_stop is not None:
            yield slice(old_start, old_stop), slice(new_start, new_stop)
            old_start, new_start = old_stop, new_stop
    yield slice(old_start, None), slice(new_start, None)


def _runs(shape: Shape, box: Region) -> Iterator[tuple[int, int]]:
    """The stretches of C order that a box is made of."""
    last_cut = max((axis for axis, dim in enumerate(shape) if box[axis] != (0, dim)), default=0)
    for position in itertools.product(*(range(*span) for span in box[:last_cut])):
        yield regions.flat_span(shape, (*((at, at + 1) for at in position), *box[last_cut:]))
