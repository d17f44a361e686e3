"""Decides which layer of one model is which of another. Order and shape never break a tie: only names do."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bridge.migration.layers import Layer

_KERAS_CLASSES = re.compile(
    r"dense|einsum_dense|(depthwise_|separable_)?conv[123]d(_transpose)?|embedding|\w+_normalization|"
    r"multi_head_attention|(lstm|gru|simple_rnn)(_cell)?|rnn|bidirectional|sequential|functional|model"
)
_FLAX_CLASSES = re.compile(r"(Dense|Conv|Embed|\w*Norm|MultiHead|\w*Attention|\w*Cell|RNN|Sequential)\w*_\d+")
_NOISE = frozenset({"param", "model", "cell", "root", "state"})


class _Name(NamedTuple):
    words: frozenset[str]
    numbers: tuple[int, ...]


def _stem(segment: str) -> str:
    return re.sub(r"_\d+$", "", segment)


def _families(layers: Sequence[Layer]) -> dict[str, set[str]]:
    families = defaultdict(set)
    for layer in layers:
        for segment in layer.name.split("/"):
            families[_stem(segment)].add(segment)
    return families


def _names(layers: Sequence[Layer], others: Sequence[Layer]) -> dict[Layer, set[_Name]]:
    """A framework's own `dense_3` or `Dense_0` says only in what order layers were made, so it is left out."""
    ours, theirs = _families(layers), _families(others)

    def telling(segment: str) -> str:
        stem = _stem(segment)
        family = ours.get(stem, set())
        if family == theirs.get(stem) or segment not in family:
            return segment
        if _FLAX_CLASSES.fullmatch(segment):
            return segment if f"{stem.lower()}_0" in theirs.get(stem.lower(), ()) else ""
        if f"{stem}_0" in family:  # Keras never numbers from zero, so a person did
            return segment
        return "" if _KERAS_CLASSES.fullmatch(stem) else stem if stem in family else segment

    def parsed(name: str) -> _Name:
        text = re.sub(r"([a-z])([A-Z])", r"\1_\2", " ".join(map(telling, name.split("/")))).lower()
        text = re.sub(r"(?<=[a-z])[123]d(?![a-z])", "", text)
        words = {word.removesuffix("s") or word for word in re.findall(r"[^\W\d_]+", text)}
        return _Name(frozenset(words - _NOISE), tuple(map(int, re.findall(r"\d{1,9}", text))))

    scopes = {layer.name.partition("/")[0] for layer in layers}
    has_scope = len(scopes) == 1 and all("/" in layer.name for layer in layers)
    return {
        layer: {
            parsed(name) for name in (layer.name, layer.name.partition("/")[2] if has_scope else "", *layer.other_names)
        }
        for layer in layers
    }


class _Scorer:
    def __init__(self, sources: Sequence[Layer], targets: Sequence[Layer]) -> None:
        self.names = _names(sources, targets) | _names(targets, sources)
        self.series: list[dict[frozenset[str], set[tuple[int, ...]]]] = [defaultdict(set), defaultdict(set)]
        for series, layers in zip(self.series, (sources, targets), strict=True):
            for layer in layers:
                for name in self.names[layer]:
                    series[name.words].add(name.numbers)

    def __call__(self, source: Layer, target: Layer) -> float:
        return max(self._score(a, b) for a in self.names[source] for b in self.names[target])

    def _score(self, a: _Name, b: _Name) -> float:
        shared = a.words & b.words
        if a.numbers != b.numbers or not shared or shared not in (a.words, b.words):
            return 0
        ours, theirs = self.series[0][a.words], self.series[1][b.words]
        if a.numbers and not (ours <= theirs or theirs <= ours):
            return 0  # one may count from 1 and the other from 0
        return len(shared) / len(a.words | b.words)


class Pairing(NamedTuple):
    by_name: dict[Layer, Layer]
    by_elimination: dict[Layer, Layer]  # the only one left of its kind and shape, on both sides
    tied: dict[Layer, list[Layer]]


def pair(sources: Sequence[Layer], targets: Sequence[Layer], fitting: Mapping[Layer, Sequence[Layer]]) -> Pairing:
    """`fitting` has, for each source that is still to be paired, the targets that it could fill."""
    score = _Scorer(sources, targets)
    scores = {(source, target): score(source, target) for source, fits in fitting.items() for target in fits}
    by_name: dict[Layer, Layer] = {}
    while True:
        taken = set(by_name.values())
        scores = {(s, t): value for (s, t), value in scores.items() if s not in by_name and t not in taken}
        best: dict[Layer, float] = defaultdict(float)
        for layers, value in scores.items():
            for layer in layers:
                best[layer] = max(best[layer], value)
        holders = Counter(layer for layers, value in scores.items() for layer in layers if value == best[layer])
        sure = {s: t for (s, t), v in scores.items() if v and v == best[s] == best[t] and holders[s] == holders[t] == 1}
        if not sure:
            break
        by_name |= sure
    rivals = Counter(layer for layers in scores for layer in layers)
    by_elimination = {s: t for s, t in scores if rivals[s] == rivals[t] == 1}
    tied: dict[Layer, list[Layer]] = defaultdict(list)
    for source, target in scores:
        if source not in by_elimination:
            tied[source].append(target)
    return Pairing(by_name, by_elimination, tied)
