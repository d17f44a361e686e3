"""Families: sources that are made from the same stored bytes, and so are best read together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import TypeVar

from bridge.core.sources import Source

T = TypeVar("T")
_WORTH_A_TASK = 1 << 20


def labels(groups: Sequence[Collection[Source]]) -> list[int]:
    """For each group, the position of the first that it is linked to, however indirectly, by a stored source."""
    parents = list(range(len(groups)))
    every = list(chain.from_iterable(groups))
    if len(set(map(id, every))) == len(every) and not any(map(attrgetter("inputs"), every)):
        return parents

    def root(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    first_user: dict[int, int] = {}
    for number, group in enumerate(groups):
        pending = list(group)
        while pending:
            source = pending.pop()
            if source.is_at_hand:
                continue
            if id(source) in first_user:
                low, high = sorted((root(first_user[id(source)]), root(number)))
                parents[high] = low
            else:
                first_user[id(source)] = number
                pending += source.inputs
    return [root(number) for number in range(len(groups))]


def grouped(groups: Sequence[Collection[Source]]) -> list[list[int]]:
    """The positions of the groups, family by family."""
    found: dict[int, list[int]] = {}
    for number, label in enumerate(labels(groups)):
        found.setdefault(label, []).append(number)
    return list(found.values())


def shared(sources: Sequence[Source]) -> set[int]:
    """The ids of those that have a relative among the others."""
    found = labels([[source] for source in sources])
    sizes = Counter(found)
    if len(sizes) == len(sources):
        return set()
    return {id(source) for source, label in zip(sources, found, strict=True) if sizes[label] > 1}


def batches(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> list[list[T]]:
    """The items, in order, in groups of up to `limit` bytes.

    Tasks that read one stored tensor run on one thread. So items with a `source` in common are not mixed with others,
    which would tie those tasks together too, unless they are too small to deserve a task.
    """
    items = list(items)
    family_of = labels([[item.source] if hasattr(item, "source") else [] for item in items])
    relatives = Counter(family_of)
    groups: list[list[T]] = []
    room = -1
    for label, pairs in groupby(zip(family_of, items, strict=True), itemgetter(0)):
        run = [(item, size_of(item)) for _, item in pairs]
        run_bytes = sum([size for _, size in run])
        is_apart = relatives[label] > 1 and run_bytes >= _WORTH_A_TASK
        if is_apart or run_bytes > room:
            room = -1
        for item, size in run:
            if size > room:
                groups.append([])
                room = limit
            groups[-1].append(item)
            room -= size
        if is_apart:
            room = -1
    return groups
