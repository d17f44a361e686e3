"""How well the name of a layer in one model agrees with that of a layer in another."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from bridge.keras_model.model_config import unnumbered
from bridge.migration.conventions.forms import Layer

_KERAS_CLASSES = re.compile(
    r"dense|einsum_dense|(depthwise_|separable_)?conv[123]d(_transpose)?|embedding|\w+_normalization|p_re_lu|"
    r"multi_head_attention|(lstm|gru|simple_rnn)(_cell)?|rnn|bidirectional|sequential|functional|model"
)
_FLAX_CLASSES = re.compile(r"(Dense|Conv|Embed|PReLU|\w*Norm|MultiHead|\w*Attention|\w*Cell|RNN|Sequential)\w*_\d+")
_BY_POSITION = re.compile(r"variables|layer(_with_weights)?-\d|_operations|keras_api")
_NOISE = frozenset({"param", "model", "cell", "root", "state"})
_SYNONYMS = {"dw": "depthwise", "pw": "pointwise"}
_MOST_BEARERS = 32  # a name that more layers of one model have says nothing of any


class Name(NamedTuple):
    words: frozenset[str]
    numbers: tuple[int, ...]


def _families(layers: Sequence[Layer]) -> dict[str, set[str]]:
    families = defaultdict(set)
    for layer in layers:
        for segment in layer.name.split("/"):
            families[unnumbered(segment)].add(segment)
    return families


class Namer:
    """A framework's own `dense_3` or `Dense_0` says only in what order layers were made, so it is left out."""

    def __init__(self, layers: Sequence[Layer], others: Sequence[Layer]) -> None:
        self._ours, self._theirs = _families(layers), _families(others)
        self._same = {stem for stem, family in self._ours.items() if family == self._theirs.get(stem)}
        scopes = {layer.name.partition("/")[0] for layer in layers}
        self._has_scope = len(scopes) == 1 and all("/" in layer.name for layer in layers)
        self._telling = cache(self._told)
        self.names = cache(self._names)

    def _names(self, layer: Layer) -> set[Name]:
        role, tensor = next(iter(layer.weights.items()))
        paths = ("/".join(alias.split("/")[: -1 - role.count("/")]) for alias in tensor.aliases)
        spellings = [layer.name, *(path for path in paths if not _BY_POSITION.search(path))]
        if self._has_scope:
            spellings.append(layer.name.partition("/")[2])
        names = {name for name in map(self._parsed, spellings) if name.words}
        if not names and set(layer.name.split("/")) <= {"", "params", *_NOISE}:  # the top of a model
            return {Name(frozenset({f"/{layer.name}"}), ())}
        return names

    def _told(self, segment: str) -> str:
        stem = unnumbered(segment)
        family = self._ours.get(stem, set())
        if stem in self._same or segment not in family:
            return segment
        if _FLAX_CLASSES.fullmatch(segment):
            return segment if f"{stem.lower()}_0" in self._theirs.get(stem.lower(), ()) else ""
        if f"{stem}_0" in family:  # Keras never numbers from zero, so a person did
            return segment
        if _KERAS_CLASSES.fullmatch(stem):
            return ""
        return stem if stem in family else segment

    def _parsed(self, name: str) -> Name:
        text = re.sub(r"([a-z])([A-Z])", r"\1_\2", " ".join(map(self._telling, name.split("/")))).lower()
        text = re.sub(r"(?<=[a-z])[123]_?d(?![a-z])|(?<=wise)_kernel$", "", text)
        words = {_SYNONYMS.get(word, word.removesuffix("s") or word) for word in re.findall(r"[^\W\d_]+", text)}
        return Name(frozenset(words - _NOISE), tuple(map(int, re.findall(r"\d{1,9}", text))))


def agreements(ours: Mapping[Name, Sequence[Layer]], theirs: Mapping[Name, Sequence[Layer]]) -> set[tuple[Name, Name]]:
    """The pairs of names that have the same numbers, and of which one has all the other's words."""
    a, b = ([name for name, bearers in side.items() if len(bearers) <= _MOST_BEARERS] for side in (ours, theirs))
    return {*_within(a, b), *((first, second) for second, first in _within(b, a))}


def _within(names: Sequence[Name], others: Sequence[Name]) -> Iterator[tuple[Name, Name]]:
    having: dict[tuple[tuple[int, ...], str], list[Name]] = defaultdict(list)
    for other in others:
        for word in other.words:
            having[other.numbers, word].append(other)
    for name in names:
        rarest = min((having.get((name.numbers, word), []) for word in name.words), key=len)
        yield from ((name, other) for other in rarest if name.words <= other.words)


def score(a: Name, b: Name) -> float:
    return len(a.words & b.words) / len(a.words | b.words)
