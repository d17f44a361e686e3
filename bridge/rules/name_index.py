"""Matches many patterns against many names, without trying each against each."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from bridge.core.tensor import TensorRecord
from bridge.rules.patterns import GAP, pattern

_BOX = "/value"
_WORDS = re.compile(r"[A-Za-z]+|[0-9]+")
_WHOLE_WORDS = re.compile(r"(?<![\0A-Za-z])[A-Za-z]+(?![\0A-Za-z])|(?<![\x000-9])[0-9]+(?![\x000-9])")
_FEW = 16  # patterns or names that are sooner tried than indexed


class NameIndex:
    """Names that patterns can be looked up in. It takes pairs of a spelling and the name that it stands for."""

    def __init__(self, spellings: Iterable[tuple[str, str]]) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)
        for spelling, name in spellings:
            self._names[spelling].append(name)
        self._tried = 0

    @classmethod
    def of(cls, names: Iterable[str]) -> NameIndex:
        return cls((name, name) for name in names)

    def matching(self, text: str) -> dict[str, dict[str, str]]:
        """Each name that the pattern matches, with the values of its placeholders."""
        wanted = pattern(text)
        if not wanted.placeholders:
            return {name: {} for name in self._names.get(wanted.fill({}), ())}
        found: dict[str, dict[str, str]] = {}
        for spelling in self.candidates(wanted.skeleton):
            if (values := wanted.match(spelling)) is not None:
                for name in self._names[spelling]:
                    found.setdefault(name, values)
        return found

    def candidates(self, skeleton: str) -> Sequence[str]:
        """The spellings with its start, or those with its rarest mark, whichever are fewer."""
        start = skeleton.partition(GAP)[0].rstrip("/")
        first = bisect_left(self._sorted, start)
        end = bisect_left(self._sorted, True, first, key=lambda spelling: not spelling.startswith(start))
        self._tried += end - first
        if end - first > _FEW and self._tried > _FEW * len(self._sorted):
            rarest = min((self._by_mark.get(mark, []) for mark in _sure_marks(skeleton)), key=len, default=self._sorted)
            if len(rarest) < end - first:
                return rarest
        return self._sorted[first:end]

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._names)

    @cached_property
    def _by_mark(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for spelling in self._sorted:
            for mark in _marks(spelling):
                index[mark].append(spelling)
        return index


def _marks(name: str) -> set[str]:
    """What a name can be looked up by: its ancestors, its segments, and its words and numbers."""
    return {*ancestors(name), *name.split("/"), *_WORDS.findall(name)}


def _sure_marks(skeleton: str) -> list[str]:
    """Marks of every name that has this text around its gaps."""
    found = [*ancestors(skeleton), *skeleton.split("/"), *_WHOLE_WORDS.findall(skeleton)]
    return [mark for mark in found if mark and GAP not in mark]


def unboxed(names: Collection[str]) -> dict[str, str]:
    """A boxed variable may be saved one level down. For each such name, the name without that level."""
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
        others: dict[str, list[str]] = {}
        for text in patterns:
            parent = pattern(text.removesuffix("/{rest*}"))
            if parent.placeholders:
                others[text] = _sure_marks(pattern(text).skeleton)
            elif parent.text == text:
                self._literals.add(parent.fill({}))
            else:
                self._subtrees.add(parent.fill({}))
        uses = Counter(mark for marks in others.values() for mark in marks)
        self._by_mark: dict[str, list[str]] = {}  # each under its rarest; under "" if it is tried on every name
        for text, marks in others.items():
            mark = min(marks, key=uses.__getitem__, default="") if len(others) > _FEW else ""
            self._by_mark.setdefault(mark, []).append(text)

    def matches(self, name: str) -> bool:
        if name in self._literals or (self._subtrees and not self._subtrees.isdisjoint(ancestors(name))):
            return True
        marks = {"", *_marks(name)} if any(self._by_mark) else [""]
        return any(pattern(text).match(name) is not None for mark in marks for text in self._by_mark.get(mark, ()))

    def __call__(self, tensor: TensorRecord) -> bool:
        return self.matches(tensor.name)
