"""From pairs of places to the rules that move the elements of one into the other."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from bridge.core.regions import Region, Shape, extent
from bridge.migration.by_dataflow import permutations
from bridge.migration.correspondence import WeightGroup
from bridge.migration.trace import places
from bridge.migration.trace.places import Digit, Place
from bridge.rules.patterns import literal, pattern
from bridge.rules.rule_record import RuleRecord
from bridge.rules.steps import Add, Regroup, Reshape, Split, Stack, Step, Ungroup


class PlacePair(NamedTuple):
    """The sum of the sources, plus `shift`, goes to the first target. Any others, which add to it, get zeros."""

    sources: tuple[Place, ...]
    targets: tuple[Place, ...]
    shift: float = 0.0

    @property
    def reversed(self) -> PlacePair:
        return PlacePair(self.targets, self.sources, -self.shift)


def groups(
    links: Sequence[PlacePair], source_names: Collection[str], target_names: Collection[str]
) -> list[WeightGroup]:
    """Tensors that the links do not wholly account for get no rule."""
    found = []
    for connected in _connected(links):
        connected = _as_one(connected) or connected
        if group := _stacked(connected, source_names):
            found.append(group)
        elif (group := _stacked([link.reversed for link in connected], target_names)) and group.rule:
            found.append(WeightGroup(group.targets, group.sources, group.rule.inverse()))
        elif group := _listed(connected):
            found.append(group)
    return found


def _connected(links: Sequence[PlacePair]) -> Iterator[list[PlacePair]]:
    """Links that share tensors. Of a tensor that is used twice, as a tied table is, the first whole use counts."""
    touching: dict[tuple[int, str], list[int]] = defaultdict(list)
    taken: set[tuple[int, str]] = set()

    def ends(link: PlacePair) -> list[tuple[tuple[int, str], Place]]:
        sources = [((0, place.tensor), place) for place in link.sources]
        return sources + [((1, place.tensor), place) for place in link.targets]

    kept = []
    for number, link in enumerate(links):
        if not any(end in taken or (place.is_whole and end in touching) for end, place in ends(link)):
            kept.append(number)
            for end, place in ends(link):
                touching[end].append(number)
                if place.is_whole:
                    taken.add(end)
    seen: set[int] = set()
    for first in kept:
        if first not in seen:
            numbers = [first]
            seen.add(first)
            for number in numbers:
                for end, _ in ends(links[number]):
                    fresh = [other for other in dict.fromkeys(touching.pop(end, ())) if other not in seen]
                    seen.update(fresh)
                    numbers += fresh
            yield [links[number] for number in sorted(numbers)]


def _as_one(links: Sequence[PlacePair]) -> list[PlacePair] | None:
    """Parts of one tensor that go to one tensor, all alike and evenly spaced, need not be cut apart."""
    if any(len(link.sources + link.targets) > 2 for link in links):
        return None
    if len({(a._replace(offset=0), b._replace(offset=0), shift) for (a,), (b,), shift in links}) > 1:
        return None
    ordered = sorted(links, key=lambda link: link.sources[0].offset)
    wholes = []
    for parts in ([link.sources[0] for link in ordered], [link.targets[0] for link in ordered]):
        outer = places.digits_of(np.array([part.offset for part in parts]))
        if outer is None:
            return None
        wholes.append(parts[0]._replace(digits=places.joined([*outer, *parts[0].digits])))
    return [PlacePair((wholes[0],), (wholes[1],), links[0].shift)]


@dataclass
class _Cut:
    """Steps that cut one side's tensors into its places."""

    tensors: list[str]
    steps: list[Step]
    parts: list[Place]  # in the order in which the steps give them
    boxes: dict[Place, Place]  # each, as a place in its own part


def _cut(parts: Sequence[Place]) -> _Cut | None:
    by_tensor: dict[str, list[Place]] = defaultdict(list)
    for part in parts:
        by_tensor[part.tensor].append(part)
    cut = _Cut(list(by_tensor), [], [], {})
    plans = []
    for own in by_tensor.values():
        steps = _cut_along(own[0].shape, own, cut)
        if steps is None and (finer := permutations.finer_shape(own[0].shape, own)):
            steps = _cut_along(finer, own, cut)
        if steps is None:
            return None
        plans.append(steps)
    cut.steps = permutations.for_all(plans)
    return cut


def _cut_along(shape: Shape, parts: Sequence[Place], cut: _Cut) -> list[Step] | None:
    """Adds to `cut` if, in this shape of their tensor, the parts are the cells of a grid."""
    at: dict[Region, tuple[Place, Place]] = {}
    for part in parts:
        box = box_of(part, shape)
        if box is None:
            return None
        at[box[0]] = part, box[1]
    spans = [sorted({region[axis] for region in at}) for axis in range(len(shape))]
    sizes = [extent(tuple(own)) for own in spans]
    if tuple(map(sum, sizes)) != shape or not len(parts) == len(at) == prod(map(len, spans)):
        return None
    for region in itertools.product(*spans):
        part, boxed = at[region]
        cut.parts.append(part)
        cut.boxes[part] = boxed
    steps: list[Step] = [] if shape == parts[0].shape else [Reshape({"from": parts[0].shape, "to": shape})]
    for axis, own in enumerate(sizes):
        if len(own) > 1:
            steps.append(
                Split({"axis": axis, "parts": len(own)} if len(set(own)) == 1 else {"axis": axis, "sizes": own})
            )
    return steps


def box_of(part: Place, shape: Shape) -> tuple[Region, Place] | None:
    """The box that the part fills in a tensor of this shape, and its place in an array of that box alone."""
    if part.is_whole:
        return tuple((0, dim) for dim in shape), part._replace(shape=shape)
    low, high = (np.unravel_index(number, shape) for number in (part.lowest, part.highest))
    region = tuple((int(a), int(b) + 1) for a, b in zip(low, high, strict=True))
    sizes = extent(region)
    strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    digits = permutations.cut_at_strides(part.digits, strides)
    if digits is None or min(sizes) < 1 or prod(sizes) != part.size:
        return None
    inside = []
    for size, stride in digits:
        axis = next(axis for axis, unit in enumerate(strides) if unit <= abs(stride))
        if stride % strides[axis] or abs(stride) // strides[axis] * size > sizes[axis]:
            return None
        inside.append(Digit(size, stride // strides[axis] * prod(sizes[axis + 1 :])))
    return region, Place(part.tensor, sizes, 0, places.joined(inside), part.halves)


def _listed(links: Sequence[PlacePair]) -> WeightGroup | None:
    """A rule that names every tensor."""
    source = _cut([place for link in links for place in link.sources])
    target = _cut([place for link in links for place in link.targets])
    if source is None or target is None:
        return None
    # A side that is not cut can take any order by its names, so follow the other.
    if target.steps:
        links = sorted(links, key=lambda link: target.parts.index(link.targets[0]))
    else:
        links = sorted(links, key=lambda link: source.parts.index(link.sources[0]))
        target.parts = [place for link in links for place in link.targets]
        target.tensors = [place.tensor for place in target.parts]
    if not source.steps:
        source.parts = [place for link in links for place in link.sources]
        source.tensors = [place.tensor for place in source.parts]
    moves = _moves([(source.boxes[link.sources[0]], target.boxes[link.targets[0]]) for link in links], links)
    steps = [
        *source.steps,
        *_grouping(Regroup, [link.sources for link in links], source.parts),
        *moves,
        *_grouping(Ungroup, [link.targets for link in links], target.parts),
        *(step.inverse() for step in reversed(target.steps)),
    ]
    rule = RuleRecord(tuple(map(literal, source.tensors)), tuple(map(literal, target.tensors)), tuple(steps))
    return WeightGroup(tuple(source.tensors), tuple(target.tensors), rule)


def _moves(pairs: Sequence[tuple[Place, Place]], links: Sequence[PlacePair]) -> list[Step]:
    steps = permutations.for_pairs(pairs)
    shifts = [link.shift for link in links]
    if any(shifts):
        steps.append(Add(shifts if len(set(shifts)) > 1 else shifts[0]))
    return steps


def _grouping(step: type[Step], wanted: Sequence[Sequence[Place]], parts: Sequence[Place]) -> list[Step]:
    position = {part: number for number, part in enumerate(parts)}
    positions = [[position[part] for part in group] for group in wanted]
    return [] if positions == [[number] for number in range(len(parts))] else [step(positions)]


def _stacked(links: Sequence[PlacePair], source_names: Collection[str]) -> WeightGroup | None:
    """A rule with a pattern, where numbered tensors become the slices of one."""
    if len(links) < 2 or any(len(link.sources + link.targets) > 2 or not link.sources[0].is_whole for link in links):
        return None
    target = _cut([link.targets[0] for link in links])
    if target is None or len(target.tensors) > 1 or [type(step) for step in target.steps] != [Split]:
        return None
    axis, shape = target.steps[0].options["axis"], target.parts[0].shape
    links = sorted(links, key=lambda link: target.parts.index(link.targets[0]))
    names = tuple(link.sources[0].tensor for link in links)
    series = _series(names, source_names)
    if series is None or shape[axis] != len(links):
        return None
    one = (*shape[:axis], *shape[axis + 1 :])
    moves = _moves([(link.sources[0], target.boxes[link.targets[0]]._replace(shape=one)) for link in links], links)
    text, start = series
    stack = Stack({"over": "i"} | {option: n for option, n in (("axis", axis), ("start", start)) if n})
    return WeightGroup(
        names, tuple(target.tensors), RuleRecord((text,), (literal(target.tensors[0]),), (*moves, stack))
    )


def _series(names: Sequence[str], all_names: Collection[str]) -> tuple[str, int] | None:
    """The pattern that matches just these names, which count upwards, and their first number."""
    for number in re.finditer(r"\d+", names[0]):
        before = names[0][: number.start()]
        after = names[0][number.end() :]
        start = int(number[0])
        if all(name == f"{before}{n}{after}" for n, name in enumerate(names, start)):
            text = f"{literal(before)}{{i}}{literal(after)}"
            if sum(pattern(text).match(name) is not None for name in all_names) == len(names):
                return text, start
    return None
