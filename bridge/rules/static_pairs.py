"""Which of the source's vocabularies and statistics each of the target's must equal."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.lazy import np
from bridge.core.sources import Abstract
from bridge.core.static_state import BUCKETS, CONSTANT, CONTENT, DEFAULT, KEYS, ROWS, STRINGS, VALUES
from bridge.core.tensor import TensorRecord
from bridge.keras_model import static_digests, static_options
from bridge.keras_model.model_config import snake_case
from bridge.keras_model.model_numbers import PART, SAMPLED
from bridge.keras_model.static_digests import Digested
from bridge.rules.known_weights import stem
from bridge.rules.model_homes import Found, Home, Homes

_KINDS = "|".join(map(snake_case, static_options.NUMBERS))
_NAMED_BY_KERAS = re.compile(rf"/(({_KINDS})(_[0-9]+)*|(_lookup_layer/)?lookup_table)$")
_COUNTED = re.compile(rf"({_KINDS})(_[0-9]{{1,9}})?")
KEYS_TEXT = "keys_text"  # what a graph computes a table's keys from
_PLAIN = (CONSTANT, STRINGS)


@dataclass(eq=False)
class LayerState:
    """One layer's static state."""

    owner: str
    parts: dict[str, TensorRecord]

    @property
    def kind(self) -> str:
        return KEYS if self.parts.keys() & {KEYS, VALUES, DEFAULT, ROWS} else min(self.parts)

    @property
    def size(self) -> int:
        return max(prod(tensor.shape) for tensor in self.parts.values())

    @cached_property
    def contents(self) -> dict[str, str]:
        return static_digests.of_layer({part: tensor.source for part, tensor in self.parts.items()})

    def differences(self, other: LayerState) -> list[str]:
        shared = [part for part in self.contents if part in other.contents]
        if KEYS_TEXT in self.parts.keys() ^ other.parts.keys():
            return [KEYS]  # nothing shows that they are the same
        if ROWS in shared:
            shared = [part for part in shared if part not in (KEYS, VALUES)]
        unequal = [part for part in shared if self.contents[part] != other.contents[part]]
        return [part for part in unequal if not _is_rounded(self.parts.get(part), other.parts.get(part))]


def _is_rounded(a: TensorRecord | None, b: TensorRecord | None) -> bool:
    """Under mixed precision, a graph has its constants in 16 bits. Against a digest, the model's numbers must tell."""
    if a is None or b is None:
        return False
    narrow, wide = (a, b) if a.source.dtype.endswith("float16") else (b, a)
    if not narrow.source.dtype.endswith("float16") or wide.source.dtype not in ("float32", "float64"):
        return False
    if isinstance(wide.source, Abstract):
        return prod(wide.shape) == prod(narrow.shape) <= SAMPLED
    return np.array_equal(wide.read().astype(narrow.dtype).reshape(-1), narrow.read().reshape(-1))


Layers = list[LayerState]
Pairs = list[tuple[LayerState, LayerState]]  # the target's, and the source's


class Counterparts:
    """Their models' weights come first, then names, then order, and last the shapes of plain constants."""

    def __init__(self, source: CheckpointRecord, found: Found) -> None:
        self.source = source
        self.found = found
        self.ours = by_layer(leaf for leaf in found if leaf.is_fixed)
        self.theirs: Layers = []
        self.pairs: Pairs = []
        if not self.ours:
            return
        for left, right in _alike(self.ours, by_layer((*source.tensors, *source.set_aside)), lambda layer: layer.kind):
            self.pairs += _renumbered(left, right)
        found = {**found, **{leaf: () for ours, _ in self.pairs for leaf in ours.parts.values()}}
        claimed = {tensor for tensors in found.values() for tensor in tensors}
        claimed.update(tensor for _, theirs in self.pairs for tensor in theirs.parts.values())
        self.theirs = by_layer(t for t in (*source.tensors, *source.set_aside) if t not in claimed)
        for ours in self.ours:
            if named := {part: found[leaf][0] for part, leaf in ours.parts.items() if found[leaf]}:
                self.pairs.append((ours, LayerState(_owner(next(iter(named.values()))), named)))
        for left, right in _alike(*self._unpaired(self.ours, self.theirs), lambda layer: layer.kind):
            if len(left) + len(right) > 2 and self._homes_of(left) == self._homes_of(right):
                for in_one_home in _alike(left, right, self._homes.get):
                    self._pair_by_names(*in_one_home)
            self._pair_by_names(left, right)
        our_constants, their_constants = map(_as_constants, self._unpaired(self.ours, self.theirs))
        for left, right in _alike(our_constants, their_constants, _shape):
            self.pairs += _without_equals(left, right)

    def _unpaired(self, ours: Layers, theirs: Layers) -> tuple[Layers, Layers]:
        paired = {layer for pair in self.pairs for layer in pair}
        return [layer for layer in ours if layer not in paired], [layer for layer in theirs if layer not in paired]

    def _pair_by_names(self, ours: Layers, theirs: Layers) -> None:
        for key in (_exact_name, _place, _own_name, _likely_name):
            alike = _alike(*self._unpaired(ours, theirs), key)
            self.pairs += [(left[0], right[0]) for left, right in alike if len(left) == len(right) == 1]
        left, right = self._unpaired(ours, theirs)
        if ours[0].kind not in _PLAIN:
            self.pairs += zip(left, right, strict=True) if len(left) == len(right) else _without_equals(left, right)

    def _homes_of(self, layers: Layers) -> set[Home]:
        return set(filter(None, map(self._homes.get, layers)))

    @cached_property
    def _homes(self) -> dict[LayerState, Home]:
        homes = {layer: self._places.going_to(layer.owner) for layer in self.ours}
        return homes | {layer: self._places.coming_from(layer.owner) for layer in self.theirs}

    @cached_property
    def _places(self) -> Homes:
        return Homes(self.source, self.found)

    def rivals(self) -> Iterator[tuple[LayerState, LayerState]]:
        """Where a part of the source is used, its layers that might as well be one's counterpart, and that differ."""
        spare = [layer for layer in self._unpaired([], self.theirs)[1] if layer.kind not in _PLAIN]
        if not spare or (PART not in self.source.numbers and self._places.empties("")):
            return
        partners = dict(self.pairs)
        for left, right in _alike(self.ours, spare, lambda layer: layer.kind):
            for ours, rival in product(left, right):
                is_named_apart = ours in partners and _given_name(partners[ours]) != _given_name(rival)
                may_fit = ours.size == rival.size and self._homes[ours] & self._homes[rival]
                if may_fit and not is_named_apart and all(map(rival.differences, left)):
                    yield ours, rival


def by_digests(source: CheckpointRecord, other: CheckpointRecord, found: Found) -> Pairs:
    """The like layers of two files, where either has only digests of one."""
    ours, theirs = ([t for t in side.set_aside if isinstance(t.source, Digested)] for side in (other, source))
    if not (ours or theirs):
        return []
    digests = {*ours, *theirs}
    pairs = Counterparts(replace(source, set_aside=tuple(theirs)), {**found, **dict.fromkeys(ours, ())}).pairs
    return [pair for pair in pairs if any(digests.intersection(layer.parts.values()) for layer in pair)]


def _renumbered(ours: Layers, theirs: Layers) -> Pairs:
    """Where Keras counted as many layers from another start, as it does after one more was made in the process."""
    left, right = ([layer for layer in side if _COUNTED.fullmatch(layer.owner)] for side in (ours, theirs))
    our_names, their_names = {layer.owner for layer in left}, {layer.owner for layer in right}
    if len(left) != len(right) or our_names == their_names or our_names.isdisjoint(their_names):
        return []
    return list(zip(left, right, strict=True))  # as each model has them, and not as they were made


def _given_name(layer: LayerState) -> str:
    """Without what Keras or a repetition added."""
    return _NAMED_BY_KERAS.sub("", "/" + layer.owner.partition("~")[0])


def _place(layer: LayerState) -> Hashable:
    """A layer in a dict is under its key in a live model, whatever Keras called it, and in tf-keras's export."""
    return _NAMED_BY_KERAS.sub("", layer.owner), layer.kind


def _own_name(layer: LayerState) -> Hashable:
    return layer.owner.rpartition("/")[2], layer.kind


def _exact_name(layer: LayerState) -> Hashable:
    return layer.owner, layer.kind


def _likely_name(layer: LayerState) -> Hashable:
    """A graph may number a layer's name, and rules may put it under another root."""
    return stem(layer.owner.rpartition("/")[2]), layer.kind


def _shape(layer: LayerState) -> Hashable:
    source = layer.parts[CONSTANT].source
    if source.dtype == "string":
        return prod(source.shape)
    return dtypes.is_inexact(source.dtype), tuple(size for size in source.shape if size != 1)


def _alike(ours: Layers, theirs: Layers, key: Callable[[LayerState], Hashable]) -> list[tuple[Layers, Layers]]:
    """Each side's layers that have one key, for every key that both sides have."""
    groups: dict[Hashable, tuple[Layers, Layers]] = defaultdict(lambda: ([], []))
    for side, layers in enumerate((ours, theirs)):
        for layer in layers:
            groups[key(layer)][side].append(layer)
    return [(left, right) for left, right in groups.values() if left and right]


def _without_equals(ours: Layers, theirs: Layers) -> Pairs:
    """Those that nothing on the other side equals, in order. A side that has more of them may have its own."""
    ours_alone = [layer for layer in ours if all(map(layer.differences, theirs))]
    theirs_alone = [layer for layer in theirs if all(map(layer.differences, ours))]
    return list(zip(ours_alone, theirs_alone, strict=False))


def _as_constants(layers: Iterable[LayerState]) -> Layers:
    """What one model has as a layer's statistics, another may have as plain constants."""
    found = []
    for layer in layers:
        for part, tensor in layer.parts.items():
            if part not in (KEYS, VALUES, DEFAULT, BUCKETS, ROWS, CONTENT):
                found.append(LayerState(layer.owner, {CONSTANT: tensor}))
    return found


def by_layer(tensors: Iterable[TensorRecord]) -> Layers:
    layers = static_digests.by_layer(tensors)
    return [LayerState(_owner(next(iter(parts.values()))), parts) for parts in layers.values()]


def _owner(tensor: TensorRecord) -> str:
    return tensor.name.rpartition("/")[0] or tensor.name
