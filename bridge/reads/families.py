"""Which sources are made from the same stored bytes, and so are best read together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from bridge.core.sources import Source


def labels(groups: Sequence[Iterable[Source]]) -> list[int]:
    """For each group, the position of the first that it is linked to, however indirectly, by a stored source."""
    parents = list(range(len(groups)))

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


def grouped(groups: Sequence[Iterable[Source]]) -> list[list[int]]:
    """The positions of the groups, family by family."""
    found: dict[int, list[int]] = {}
    for number, label in enumerate(labels(groups)):
        found.setdefault(label, []).append(number)
    return list(found.values())


def shared(sources: Sequence[Source]) -> set[int]:
    """The ids of those that have a relative among the others."""
    found = labels([[source] for source in sources])
    sizes = Counter(found)
    return {id(source) for source, label in zip(sources, found, strict=True) if sizes[label] > 1}
