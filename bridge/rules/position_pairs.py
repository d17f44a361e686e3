"""The weights of one model that stand in the same place on both sides: by paths, by keys, or by layers and order.

A position counts only if both sides have the same positions. With one layer more, the others may have moved, and
then it takes the same name as well.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

from bridge.core.identity import LayerPath, ListOrder
from bridge.core.regions import Shape
from bridge.keras_model import call_order
from bridge.rules.known_weights import (
    KnownWeight,
    Pair,
    grouped,
    have_one_name,
    numbers_in,
    shapes_of,
    with_a_plain_kernel,
    without_numbers,
    without_positions,
)
from bridge.rules.model_pairs import ModelPair, path_below


def by_paths(model: ModelPair) -> list[Pair]:
    if model.our_root is None or model.their_root is None:
        return []
    return _at_equal_positions(_by_path(model.our_root, model.ours), _by_path(model.their_root, model.theirs))


def _by_path(root: str, weights: Sequence[KnownWeight]) -> dict[str, KnownWeight]:
    paths = {path_below(root, weight): weight for weight in weights if weight.identity.path}
    plain = {path: with_a_plain_kernel(path) for path in paths}
    return {path if plain[path] in paths else plain[path]: weight for path, weight in paths.items()}


def by_keys(model: ModelPair) -> list[Pair]:
    ours = {key: weight for weight in model.ours for key in weight.identity.keys}
    theirs = {key: weight for weight in model.theirs for key in weight.identity.keys}
    return _at_equal_positions(_part_that_is(theirs, ours), _part_that_is(ours, theirs))


def _part_that_is(inner: Mapping[str, KnownWeight], outer: Mapping[str, KnownWeight]) -> Mapping[str, KnownWeight]:
    """One side may be a layer of the other, as a KerasHub backbone is of a task. A name that someone chose shows it."""
    roots = set()
    by_name = {weight.identity.variable: key for key, weight in outer.items() if weight.identity.is_named}
    for key, weight in inner.items():
        is_chosen = weight.identity.is_named and weight.scope and not weight.identity.automatic
        other = by_name.get(weight.identity.variable, "") if is_chosen else ""
        if other == key or other.endswith(f"/{key}"):
            roots.add(other.removesuffix(key))
    if len(roots) != 1:
        return outer
    (root,) = roots
    return {key.removeprefix(root): weight for key, weight in outer.items() if key.startswith(root)}


def _at_equal_positions(ours: Mapping[str, KnownWeight], theirs: Mapping[str, KnownWeight]) -> list[Pair]:
    may_have_moved = {without_positions(position) for position in ours.keys() ^ theirs.keys()}
    pairs = []
    for position, weight in ours.items():
        other = theirs.get(position)
        if other is None:
            continue
        if without_positions(position) not in may_have_moved or have_one_name(weight, other):
            pairs.append((weight, other))
    return pairs


def by_layers(ours: Sequence[KnownWeight], theirs: Sequence[KnownWeight], automatic: Collection[str]) -> list[Pair]:
    """One side may know less of the nesting than the other, so layers are taken as deep as both know them."""
    known = {layer for weight in (*ours, *theirs) for layer in weight.identity.layers}
    our_layers = _by_layer(ours, known)
    their_layers = _by_layer(theirs, known)
    pairs: list[Pair] = []
    by_frozen_order: list[Pair] = []
    for layer, weights in our_layers.items():
        if layer in their_layers:
            inside = _LayerPair(layer, weights, their_layers[layer], automatic)
            pairs += inside.pairs
            by_frozen_order += inside.by_frozen_order
    if our_layers.keys() != their_layers.keys():
        return [pair for pair in pairs if have_one_name(*pair)]
    if not by_frozen_order:
        return pairs
    doubtful = set(by_frozen_order)
    renumbered = _out_of_creation_order(pairs, automatic)
    if renumbered and any(one.identity.is_frozen is other.identity.is_frozen is None for one, other in doubtful):
        return [pair for pair in pairs if pair not in doubtful]  # neither side says which layers were frozen
    if renumbered <= doubtful:  # nothing else shows another order of building, so other layers may have been frozen
        return [pair for pair in pairs if pair not in renumbered]
    return pairs


def _by_layer(weights: Sequence[KnownWeight], known: Collection[LayerPath]) -> dict[LayerPath, list[KnownWeight]]:
    layers = defaultdict(list)
    for weight in weights:
        for outer in {_outermost(layer, known) for layer in weight.identity.layers}:
            layers[outer].append(weight)
    return layers


def _outermost(layer: LayerPath, known: Collection[LayerPath]) -> LayerPath:
    return next(layer[:depth] for depth in range(len(layer) + 1) if layer[:depth] in known)


def _out_of_creation_order(pairs: Sequence[Pair], automatic: Collection[str]) -> set[Pair]:
    families = defaultdict(list)
    for pair in pairs:
        families[without_numbers(pair[0].identity.variable, automatic)].append(pair)
    found = set()
    for family in families.values():
        as_we_made = sorted(family, key=lambda pair: numbers_in(pair[0]))
        as_they_made = sorted(family, key=lambda pair: numbers_in(pair[1]))
        found |= {one for one, other in zip(as_we_made, as_they_made, strict=True) if one != other}
    return found


class _LayerPair:
    """The weights in one layer of each side. They pair by ever less of their names, and by order where names repeat."""

    def __init__(
        self, layer: LayerPath, ours: list[KnownWeight], theirs: list[KnownWeight], automatic: Collection[str]
    ) -> None:
        self.layer = layer
        self.automatic = automatic
        self.pairs: list[Pair] = []
        self.by_frozen_order: list[Pair] = []
        self.is_order_disproved = False
        identities = [weight.identity for weight in (*ours, *theirs)]
        self.is_frozen_last = bool(layer) and any(identity.listed is ListOrder.FROZEN_LAST for identity in identities)
        endings = [slice(None)]
        if all(identity.is_named and identity.listed is not ListOrder.BY_CLASS for identity in identities):
            deepest = max(identity.variable.count("/") for identity in identities)
            endings += [slice(1, None), *(slice(-parts, None) for parts in range(max(2, deepest), 0, -1))]
        for ending in endings:
            self._pair_like_names(self._left(ours), self._left(theirs), ending)
        self._pair_numbered(self._left(ours), self._left(theirs))
        left = self._left(ours), self._left(theirs)
        if self.is_order_disproved or self._is_listed_otherwise():
            doubtful = set(self.by_frozen_order)
            self.pairs = [pair for pair in self.pairs if pair not in doubtful]
        elif shapes_of(left[0]) == shapes_of(left[1]):
            self.pairs += [(one[0], other[0]) for one, other in _alike(*left, lambda w: w.shape) if len(one) == 1]

    def _is_listed_otherwise(self) -> bool:
        """Whether weights of different names, too, are in another order, as after freezing other layers."""
        if not self.by_frozen_order or not self.is_frozen_last:
            return False
        partner = dict(self.pairs)
        return [partner[weight] for weight in self._in_order(list(partner))] != self._in_order(list(partner.values()))

    def _left(self, weights: list[KnownWeight]) -> list[KnownWeight]:
        taken = {weight for pair in self.pairs for weight in pair}
        return [weight for weight in weights if weight not in taken]

    def _pair_like_names(self, ours: list[KnownWeight], theirs: list[KnownWeight], ending: slice) -> None:
        def name_of(weight: KnownWeight) -> str:
            parts = without_numbers(weight.identity.variable, self.automatic).split("/")
            is_too_short = ending.start == 1 and len(parts) < 3  # what it drops is to be a model's name
            return "/".join(parts if is_too_short else parts[ending])

        for like in _alike(ours, theirs, name_of):
            self._pair_in_order(*like)

    def _pair_numbered(self, ours: list[KnownWeight], theirs: list[KnownWeight]) -> None:
        """A file may only number a custom layer's own weights. They go by their layer's name, shape and order."""

        def kind_of(weight: KnownWeight) -> Hashable:
            return without_numbers(weight.scope, self.automatic).rpartition("/")[2], weight.shape

        for like in _alike(ours, theirs, kind_of):
            is_numbered = any(all(weight.is_only_numbered for weight in side) for side in like)
            if is_numbered and not any(map(_may_be_out_of_order, like)):
                self._pair_in_order(*like)

    def _pair_in_order(self, ours: list[KnownWeight], theirs: list[KnownWeight]) -> None:
        if len(ours) == 1:
            self.pairs.append((ours[0], theirs[0]))
            return
        our_order = self._in_order(ours)
        their_order = self._in_order(theirs)
        if not our_order or not their_order or self.is_order_disproved:
            return
        if _lists_frozen_apart(ours) or _lists_frozen_apart(theirs):
            if (frozen := _frozen_by_shape(our_order)) is None or frozen != _frozen_by_shape(their_order):
                return
            our_order.sort(key=lambda weight: bool(weight.identity.is_frozen))
            their_order.sort(key=lambda weight: bool(weight.identity.is_frozen))
        pairs = list(zip(our_order, their_order, strict=True))
        if shapes_of(ours) == shapes_of(theirs) and any(one.shape != other.shape for one, other in pairs):
            self.is_order_disproved = True
            return
        self.pairs += pairs
        for side, listed in enumerate((our_order, their_order)):
            lists = Counter(w.identity.layers for w in listed if w.identity.listed is ListOrder.FROZEN_LAST)
            self.by_frozen_order += [pair for pair in pairs if lists[pair[side].identity.layers] > 1]

    def _in_order(self, weights: list[KnownWeight]) -> list[KnownWeight]:
        """Empty where their side does not know the order."""
        if all(weight.is_only_numbered and weight.identity.keys for weight in weights):
            keys = {weight: weight.identity.keys[0].rpartition("/") for weight in weights}
            if len({layer for layer, _, _ in keys.values()}) == 1:
                return sorted(weights, key=lambda weight: keys[weight][2].zfill(9))
        ranks = {}
        for weight in weights:
            first = min(layer for layer in weight.identity.layers if layer[: len(self.layer)] == self.layer)
            is_last = self.is_frozen_last and bool(weight.identity.is_frozen)
            ranks[weight] = (is_last, first, weight.identity.order or 0)
        in_layer = grouped(weights, lambda weight: ranks[weight][1])
        for weight in weights:
            if weight.identity.order is None and len(in_layer[ranks[weight][1]]) > 1:
                return []
        return sorted(weights, key=ranks.__getitem__) if len(set(ranks.values())) == len(weights) else []


def _may_be_out_of_order(weights: Sequence[KnownWeight]) -> bool:
    """Keras 3 can freeze one of a layer's weights. An `.h5` then lists it after the others, and does not say so."""
    listed = [weight for weight in weights if weight.identity.listed is ListOrder.FROZEN_LAST]
    return len({weight.scope for weight in listed}) < len(listed)


def _lists_frozen_apart(weights: Sequence[KnownWeight]) -> bool:
    is_mixed = len({weight.identity.is_frozen for weight in weights}) > 1
    return is_mixed and weights[0].identity.listed is ListOrder.TRAINED_FIRST


def _frozen_by_shape(listed: Sequence[KnownWeight]) -> dict[Shape, list[bool | None]] | None:
    """Which are frozen, as they were built. Where a list has those apart, the order in which they are read tells."""
    found = {}
    for shape, like in grouped(listed, lambda weight: weight.shape).items():
        if (built := call_order.as_read(like) if _lists_frozen_apart(like) else like) is None:
            return None
        found[shape] = [weight.identity.is_frozen for weight in built]
    return found


def _alike(
    ours: Sequence[KnownWeight], theirs: Sequence[KnownWeight], key_of: Callable[[KnownWeight], Hashable]
) -> Iterator[tuple[list[KnownWeight], list[KnownWeight]]]:
    """Each side's weights with one key, where both have as many."""
    their_groups = grouped(theirs, key_of)
    for key, weights in grouped(ours, key_of).items():
        if len(their_groups.get(key, ())) == len(weights):
            yield weights, their_groups[key]
