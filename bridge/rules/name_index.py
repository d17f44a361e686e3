"""Matches many patterns against many names, without trying each against each."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from bridge.core.tensor import TensorRecord
from bridge.rules.patterns import pattern

_BOX = "/value"


class NameIndex:
    """Takes pairs of a spelling and the name that it stands for."""

    def __init__(self, spellings: Iterable[tuple[str, str]]) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)
        for spelling, name in spellings:
            self._names[spelling].append(name)

    @classmethod
    def of(cls, names: Iterable[str]) -> NameIndex:
        return cls((name, name) for name in names)

    def matching(self, text: str) -> dict[str, dict[str, str]]:
        """Each name that the pattern matches, with the values of its placeholders."""
        wanted = pattern(text)
        if not wanted.placeholders:
            return {name: {} for name in self._names.get(wanted.fill({}), ())}
        found: dict[str, dict[str, str]] = {}
        for spelling in self._candidates(text):
            if (values := wanted.match(spelling)) is not None:
                for name in self._names[spelling]:
                    found.setdefault(name, values)
        return found

    def _candidates(self, text: str) -> Sequence[str]:
        """Those with the pattern's literal start, or those with its rarest literal segment, whichever are fewer."""
        start = re.split(r"[{}]", text, maxsplit=1)[0].rstrip("/")
        first = bisect_left(self._sorted, start)
        end = bisect_left(self._sorted, True, first, key=lambda spelling: not spelling.startswith(start))
        segments = [segment for segment in text.split("/") if "{" not in segment and "}" not in segment]
        rarest = min((self._by_segment.get(segment, []) for segment in segments), key=len, default=self._sorted)
        return rarest if len(rarest) <= end - first else self._sorted[first:end]

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._names)

    @cached_property
    def _by_segment(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for spelling in self._sorted:
            for segment in set(spelling.split("/")):
                index[segment].append(spelling)
        return index


def unboxed(names: Collection[str]) -> dict[str, str]:
    """Stock Orbax saves an NNX or boxed variable one level down. For each such name, the name without that level."""
    boxes = {name.removesuffix(_BOX): name for name in names if name.endswith(_BOX)}
    inside = Counter(parent for name in names for parent in ancestors(name) if parent in boxes) if boxes else {}
    return {name: box for box, name in boxes.items() if inside[box] == 1}


def ancestors(name: str) -> list[str]:
    """`a`, `a/b` and `a/b/c` for `a/b/c`."""
    return [*(name[: slash.start()] for slash in re.finditer("/", name)), name]


class AnyOf:
    """Whether one of some patterns matches a tensor's name. A class, since a checkpoint that holds one must pickle."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._literals: set[str] = set()
        self._subtrees: set[str] = set()
        self._others: list[str] = []
        for text in patterns:
            parent = pattern(text.removesuffix("/{rest*}"))
            if parent.placeholders:
                self._others.append(text)
            elif parent.text == text:
                self._literals.add(parent.fill({}))
            else:
                self._subtrees.add(parent.fill({}))

    def matches(self, name: str) -> bool:
        if name in self._literals or (self._subtrees and not self._subtrees.isdisjoint(ancestors(name))):
            return True
        return any(pattern(text).match(name) is not None for text in self._others)

    def __call__(self, tensor: TensorRecord) -> bool:
        return self.matches(tensor.name)
