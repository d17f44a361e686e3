"""Decides which layer of one model is which of another. Order and shape never break a tie: only names do."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple

from bridge.migration.by_name import name_scores
from bridge.migration.by_name.canonical_layers import Readings
from bridge.migration.by_name.name_scores import Name, Namer
from bridge.migration.by_name.recipes import Recipes
from bridge.migration.conventions.forms import Layer, Odds

MOST_CANDIDATES = 20

Series = tuple[frozenset[str], frozenset[str]]  # the words of numbered layers in the source, and in the target
Members = Mapping[tuple[int, ...], Layer]


class Tie(NamedTuple):
    candidates: list[Layer]  # the first few
    total: int
    may_be_offset: bool


class NamePairing(NamedTuple):
    by_name: dict[Layer, Layer]
    by_part_of_name: list[Layer]
    by_elimination: dict[Layer, Layer]  # the only one left of its kind and shape, on both sides
    tied: dict[Layer, Tie]
    contested: set[Layer]  # the targets in ties


class Pairer:
    """Names are judged among all of a model's layers, also those that something else has settled."""

    def __init__(self, recipes: Recipes, sources: Sequence[Layer], targets: Sequence[Layer]) -> None:
        self.recipes = recipes
        self.namers = Namer(sources, targets), Namer(targets, sources)
        self.series = [_series(namer, layers) for namer, layers in zip(self.namers, (sources, targets), strict=True)]

    def fitting(self, sources: Sequence[Layer], targets: Sequence[Layer], odds: Odds) -> dict[Readings, list[Readings]]:
        """For each sort of source, the sorts of target that it could fill."""
        by_key: dict[object, dict[Readings, None]] = defaultdict(dict)
        for theirs in dict.fromkeys(map(self.recipes.read_target, targets)):
            for reading in theirs:
                by_key[reading.key][theirs] = None
        found = {}
        for ours in dict.fromkeys(map(self.recipes.read_source, sources)):
            alike = dict.fromkeys(chain.from_iterable(by_key[reading.key] for reading in ours))
            found[ours] = [theirs for theirs in alike if self._fit(ours, theirs, odds)]
        return found

    def pair(self, sources: Sequence[Layer], targets: Sequence[Layer], odds: Odds) -> NamePairing:
        def fits(source: Layer, target: Layer) -> bool:
            return self._fit(self.recipes.read_source(source), self.recipes.read_target(target), odds)

        ours, theirs = _bearers(self.namers[0], sources), _bearers(self.namers[1], targets)
        agreeing = sorted(name_scores.agreements(ours, theirs), key=lambda names: names[0].numbers)
        series = {(a.words, b.words) for a, b in agreeing if a.numbers}
        movable = {pair for pair in series if _could_shift(*self._members(pair), fits)}
        doubted = {pair for pair in series if not _is_nested(*self._members(pair))}
        doubted |= {pair for pair in movable if len({min(members) for members in self._members(pair)}) > 1}
        fitting = self.fitting(sources, targets, odds)
        while True:
            scores: dict[tuple[Layer, Layer], float] = defaultdict(float)
            for a, b in agreeing:
                if not a.numbers or (a.words, b.words) not in doubted:
                    for both in ((s, t) for s in ours[a] for t in theirs[b] if fits(s, t)):
                        scores[both] = max(scores[both], name_scores.score(a, b))
            by_name = _surest(scores)
            shifted = {layer for pair in doubted for layer in self.series[0][pair[0]].values()}
            found = self._by_shape(sources, targets, by_name, fitting, shifted)
            # A member that only a stranger could be paired with shows that the whole series may have slipped.
            loose = {*found.by_elimination, *found.by_elimination.values(), *found.tied, *found.contested}
            slipped = {
                pair
                for pair in movable - doubted
                if any(not loose.isdisjoint(members.values()) for members in self._members(pair))
                and not self._is_whole(pair, fits)
            }
            if not slipped:
                found.by_part_of_name.extend(source for source, target in by_name.items() if scores[source, target] < 1)
                return found
            doubted |= slipped

    def _members(self, pair: Series) -> tuple[Members, Members]:
        return self.series[0].get(pair[0], {}), self.series[1].get(pair[1], {})

    def _is_whole(self, pair: Series, fits: Callable[[Layer, Layer], bool]) -> bool:
        ours, theirs = self._members(pair)
        return ours.keys() == theirs.keys() and all(fits(layer, theirs[numbers]) for numbers, layer in ours.items())

    def _fit(self, ours: Readings, theirs: Readings, odds: Odds) -> bool:
        return any(self.recipes.best_odds(recipe) <= odds for recipe in self.recipes.between(ours, theirs))

    def _by_shape(
        self,
        sources: Sequence[Layer],
        targets: Sequence[Layer],
        by_name: dict[Layer, Layer],
        fitting: Mapping[Readings, Sequence[Readings]],
        shifted: set[Layer],
    ) -> NamePairing:
        taken = set(by_name.values())
        free: dict[Readings, list[Layer]] = defaultdict(list)
        for target in targets:
            if target not in taken:
                free[self.recipes.read_target(target)].append(target)
        left = {source: self.recipes.read_source(source) for source in sources if source not in by_name}
        rivals: Counter[Readings] = Counter()
        for ours, count in Counter(left.values()).items():
            rivals.update(dict.fromkeys(fitting[ours], count))
        found = NamePairing(by_name, [], {}, {}, set())
        in_ties: set[Readings] = set()
        for source, ours in left.items():
            sorts = [theirs for theirs in fitting[ours] if free[theirs]]
            total = sum(len(free[theirs]) for theirs in sorts)
            if total == 1 and rivals[sorts[0]] == 1:
                found.by_elimination[source] = free[sorts[0]][0]
            elif total:
                first = list(islice(chain.from_iterable(free[theirs] for theirs in sorts), MOST_CANDIDATES))
                found.tied[source] = Tie(first, total, source in shifted)
                in_ties.update(sorts)
        found.contested.update(target for theirs in in_ties for target in free[theirs])
        return found


def _bearers(namer: Namer, layers: Iterable[Layer]) -> dict[Name, list[Layer]]:
    found = defaultdict(list)
    for layer in layers:
        for name in namer.names(layer):
            found[name].append(layer)
    return found


def _series(namer: Namer, layers: Sequence[Layer]) -> dict[frozenset[str], dict[tuple[int, ...], Layer]]:
    found: dict[frozenset[str], dict[tuple[int, ...], Layer]] = defaultdict(dict)
    for name, bearers in _bearers(namer, [*layers, *(part for layer in layers for part in layer.parts)]).items():
        if name.numbers:
            found[name.words][name.numbers] = bearers[0]
    return found


def _is_nested(ours: Members, theirs: Members) -> bool:
    return ours.keys() <= theirs.keys() or theirs.keys() <= ours.keys()


def _could_shift(ours: Members, theirs: Members, fits: Callable[[Layer, Layer], bool]) -> bool:
    """Whether the shapes would also allow one series to count from another number than the other."""
    if not ours or not theirs:
        return False
    for at, (a, b) in enumerate(zip(min(ours), min(theirs), strict=False)):
        for shift in {1, -1, b - a} - {0}:
            moved = {(*n[:at], n[at] + shift, *n[at + 1 :]): layer for n, layer in ours.items() if len(n) > at}
            met = moved.keys() & theirs.keys()
            if met and all(fits(moved[numbers], theirs[numbers]) for numbers in met):
                return True
    return False


def _surest(scores: Mapping[tuple[Layer, Layer], float]) -> dict[Layer, Layer]:
    """Pairs whose names agree better with each other than with any other's, over and over."""
    by_name: dict[Layer, Layer] = {}
    while True:
        taken = set(by_name.values())
        scores = {(s, t): value for (s, t), value in scores.items() if s not in by_name and t not in taken}
        best: dict[Layer, float] = defaultdict(float)
        for layers, value in scores.items():
            for layer in layers:
                best[layer] = max(best[layer], value)
        holders = Counter(layer for layers, value in scores.items() for layer in layers if value == best[layer])
        sure = {s: t for (s, t), v in scores.items() if v == best[s] == best[t] and holders[s] == holders[t] == 1}
        if not sure:
            return by_name
        by_name |= sure
