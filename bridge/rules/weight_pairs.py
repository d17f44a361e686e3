"""Which weight of one side is which of the other: two files, a file and a live model, or rules and either.

A name that someone chose tells, and so does a position. An automatic name does not: `dense_1` is whichever layer its
process made second. What neither settles, or what they disagree on, is a doubt, and never a pair.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

from bridge.core.identity import NTH_LAYER, ListOrder, WeightIdentity
from bridge.core.regions import Shape
from bridge.rules import moved_layers, position_pairs
from bridge.rules.known_weights import KnownWeight, Pair, grouped, shapes_of, stem, with_a_plain_kernel, without_numbers
from bridge.rules.model_pairs import ModelPair, models_in_common

_FEW = 4
_REORDERED = (ListOrder.TRAINED_FIRST, ListOrder.BY_NAME)


@dataclass
class WeightPairs:
    """Each of ours with one of theirs. A shared weight that a file holds twice is in two pairs."""

    pairs: list[Pair] = field(default_factory=list)
    doubts: list[Pair] = field(default_factory=list)  # each of ours, with each that it might be

    def reversed(self) -> WeightPairs:
        return WeightPairs([(b, a) for a, b in self.pairs], [(b, a) for a, b in self.doubts])


def paired(ours: Sequence[KnownWeight], theirs: Sequence[KnownWeight]) -> WeightPairs:
    if _standing(theirs) > _standing(ours):
        return _WeightPairer(theirs, ours).run().reversed()
    return _WeightPairer(ours, theirs).run()


def _standing(weights: Sequence[KnownWeight]) -> tuple[bool, int]:
    """The side that knows best where its models start is looked for in the other."""
    return any(weight.identity.is_drafted for weight in weights), sum(weight.is_in_a_model for weight in weights)


class _WeightPairer:
    """The work of pairing two sides, from the surest evidence to the least."""

    def __init__(self, ours: Sequence[KnownWeight], theirs: Sequence[KnownWeight]) -> None:
        # Outside any model, a variable's path is its name, and is followed only for rules.
        self.ours = [weight for weight in ours if weight.identity.is_drafted or weight.is_in_a_model]
        self.theirs = theirs
        self.automatic = {name for weight in (*ours, *theirs) for name in weight.identity.automatic}
        self.found = WeightPairs()
        self.taken: set[KnownWeight] = set()

    def run(self) -> WeightPairs:
        self._take(self._unchanged())
        if self.taken.issuperset(self.ours):
            return self.found
        in_known_models = set()
        for model in models_in_common(self.ours, self.theirs):
            self._pair_model(model)
            in_known_models.update(model.ours)
        for pairs in self._by_whole_names():
            self._take([pair for pair in pairs if pair[0] not in in_known_models])
        self._doubt_the_rest()
        self._doubt_like_variables()
        self._doubt_numbered()
        self._doubt_places_in_lists()
        return self.found

    def _take(self, pairs: Sequence[Pair]) -> None:
        fresh = [pair for pair in dict.fromkeys(pairs) if self.taken.isdisjoint(pair)]
        self.found.pairs += fresh
        self.taken.update(weight for pair in fresh for weight in pair)

    def _left(self, weights: Sequence[KnownWeight]) -> list[KnownWeight]:
        return [weight for weight in weights if weight not in self.taken]

    def _unchanged(self) -> list[Pair]:
        by_name = {weight.name: weight for weight in self.theirs}
        pairs = []
        for weight in self.ours:
            other = by_name.get(weight.name)
            if other is None:
                continue
            if _place_of(weight) == _place_of(other) or (other.has_only_a_name and not self._family(weight)):
                pairs.append((weight, other))
        return pairs

    def _pair_model(self, model: ModelPair) -> None:
        at_paths = position_pairs.by_paths(model)
        self._take([pair for pair in at_paths if NTH_LAYER not in pair[0].identity.path])  # attributes are names too
        at_a_path = {weight for pair in at_paths for weight in pair}
        in_place = at_paths + [pair for pair in position_pairs.by_keys(model) if at_a_path.isdisjoint(pair)]
        placed = {weight for pair in in_place for weight in pair}
        ours = [weight for weight in self._left(model.ours) if weight not in placed]
        theirs = [weight for weight in self._left(model.theirs) if weight not in placed]
        if model.their_root is not None:
            theirs = [weight for weight in theirs if not weight.identity.path]
        in_place += position_pairs.by_layers(ours, theirs, self.automatic)
        self._reconcile(in_place, dict(self._by_names(model.ours, model.theirs, self._variable, self._variable)))

    def _reconcile(self, in_place: Sequence[Pair], named: dict[KnownWeight, KnownWeight]) -> None:
        """Layers that changed places in a model's wiring are a doubt. If only a list of them changed, names hold."""
        namesakes = {other: weight for weight, other in named.items()}
        agreed = []
        for weight, other in in_place:
            by_name = named.get(weight, other)
            if by_name.scope == other.scope and namesakes.get(other, weight).scope == weight.scope:
                agreed.append((weight, other))
            elif weight in named and other in namesakes and _is_wired(weight) and weight not in self.taken:
                self.found.doubts += [(weight, by_name), (weight, other)]
        placed = [pair for pair in agreed if pair[0] not in named and pair[0] not in self.taken]
        sure = [pair for pair in in_place if pair[0] not in named and pair[0] in self.taken]
        self.found.doubts += moved_layers.doubts(placed, [*sure, *named.items()], self.automatic)
        self.taken.update(weight for weight, _ in self.found.doubts)
        self._take([pair for pair in agreed if _may_be_one_layer(*pair)])
        self._take(list(named.items()))

    def _variable(self, weight: KnownWeight) -> str:
        return with_a_plain_kernel(without_numbers(weight.identity.variable, self.automatic))

    def _inside_its_model(self, weight: KnownWeight) -> str:
        return self._variable(weight).partition("/")[2]

    def _by_whole_names(self) -> Iterator[list[Pair]]:
        """Some files leave the model's own name out of its variables'."""
        yield self._by_names(self.ours, self.theirs, self._variable, self._variable)
        for names in ((self._inside_its_model, self._variable), (self._variable, self._inside_its_model)):
            pairs = self._by_names(self.ours, self.theirs, *names)
            if len(pairs) > len(self.found.pairs):  # a few such names are other layers, and no other root
                yield pairs

    def _by_names(
        self,
        ours: Sequence[KnownWeight],
        theirs: Sequence[KnownWeight],
        our_name: Callable[[KnownWeight], str],
        their_name: Callable[[KnownWeight], str],
    ) -> list[Pair]:
        """Weights whose names, less automatic numbers, occur once, or once with their layer's shapes."""
        our_shapes = _shapes_by_layer(ours)
        their_shapes = _shapes_by_layer(theirs)
        their_groups = grouped(theirs, their_name)
        pairs = []
        for name, like_ours in grouped(ours, our_name).items():
            like_theirs = their_groups.get(name, [])
            both = (*like_ours, *like_theirs)
            if len(like_ours) != len(like_theirs) or not all(weight.identity.is_named for weight in both):
                continue
            is_whole = like_theirs[0].has_only_a_name and name == like_ours[0].identity.variable
            if "/" not in name and not is_whole:  # many a weight is called `kernel`
                continue
            if len(like_ours) == 1:
                pairs.append((like_ours[0], like_theirs[0]))
                continue
            our_kinds = grouped(like_ours, lambda weight: our_shapes[weight.scope])
            their_kinds = grouped(like_theirs, lambda weight: their_shapes[weight.scope])
            if our_kinds.keys() == their_kinds.keys():
                single = [kind for kind in our_kinds if len(our_kinds[kind]) == len(their_kinds[kind]) == 1]
                pairs += [(our_kinds[kind][0], their_kinds[kind][0]) for kind in single]
        return pairs

    def _family(self, weight: KnownWeight) -> str:
        """What its name has in common with those that it could be taken for. Empty if its name is not automatic."""
        name = weight.name.removesuffix(":0")
        if not self.automatic or self.automatic.isdisjoint(map(stem, name.split("/"))):
            return ""
        is_its_path = name.rpartition("/")[0] == weight.identity.path.rpartition("/")[0]
        return "" if is_its_path and not weight.has_only_a_name else without_numbers(name, self.automatic)

    def _doubt_the_rest(self) -> None:
        """Whatever is left goes by its name, unless another process could have given that name to another weight."""
        theirs = grouped(self.theirs, self._family)
        for family, ours in grouped(self.ours, self._family).items():
            if not family or not self._left(ours):
                continue
            # One of these may have our name as an alias, with an outer scope more or less.
            related = [weight for other in theirs if _is_scoped_alike(family, other) for weight in theirs[other]]
            if len(ours) > 1 or len(related) > 1:
                self.found.doubts += filter(_both_claim, _each_with_a_few(self._left(ours), self._left(related)))

    def _doubt_like_variables(self) -> None:
        """A draft may have called a weight by its path, where a file has only its variable's automatic name."""
        their_names = {weight.name for weight in self.theirs}
        lost = [w for w in self._left(self.ours) if w.name not in their_names and not self._family(w)]
        theirs = grouped([w for w in self._left(self.theirs) if w.is_in_a_model and self._family(w)], self._variable)
        for variable, ours in grouped(lost, self._variable).items():
            if len(ours) > 1 and ours[0].identity.is_drafted:
                self.found.doubts += _each_with_a_few(ours, theirs.get(variable, []))

    def _doubt_numbered(self) -> None:
        """One side only numbers a custom layer's like weights, and the other names them in no known order."""
        theirs = grouped(self._left(self.theirs), _layer_and_shape)
        for kind, ours in grouped(self._left(self.ours), _layer_and_shape).items():
            like = theirs.get(kind, [])
            if len(like) > 1 and ours[0].is_only_numbered != like[0].is_only_numbered:
                self.found.doubts += _each_with_a_few(ours, like)

    def _doubt_places_in_lists(self) -> None:
        """An export's `variables/0` is whichever weight came first in a list that freezing or renaming reorders."""
        theirs = {weight.name: weight for weight in self.theirs if weight.identity.listed in _REORDERED}
        for weight in self._left(self.ours):
            if weight.identity.listed in _REORDERED and weight.name in theirs:
                self.found.doubts.append((weight, theirs[weight.name]))


def _layer_and_shape(weight: KnownWeight) -> tuple[str, Shape]:
    return stem(weight.scope.rpartition("/")[2]), weight.shape


def _each_with_a_few(ours: Sequence[KnownWeight], theirs: Sequence[KnownWeight]) -> list[Pair]:
    """Every weight of both sides is in a pair. All the pairs would only lengthen an error."""
    return [*product(ours, theirs[:_FEW]), *product(ours[:1], theirs[_FEW:])]


def _is_scoped_alike(name: str, other: str) -> bool:
    return name == other or name.endswith(f"/{other}") or other.endswith(f"/{name}")


def _place_of(weight: KnownWeight) -> WeightIdentity:
    return weight.identity._replace(automatic=(), is_drafted=False)


def _both_claim(pair: Pair) -> bool:
    """Against a plain tree, and with no rules, the user has asked for names."""
    ours, theirs = pair
    return ours.identity.is_drafted or theirs.is_in_a_model or not ours.identity.is_named


def _is_wired(weight: KnownWeight) -> bool:
    """Whether its position follows from what its model computes."""
    return not weight.identity.path or NTH_LAYER in weight.identity.path


def _may_be_one_layer(ours: KnownWeight, theirs: KnownWeight) -> bool:
    """A `pooler` is not a `classifier` for standing in its place. Some files have only an outer layer's name."""
    if not (ours.identity.is_named and theirs.identity.is_named and ours.scope and theirs.scope):
        return True
    our_stems = [stem(name) for name in ours.scope.split("/")]
    their_stems = [stem(name) for name in theirs.scope.split("/")]
    return our_stems[-1] in their_stems or their_stems[-1] in our_stems


def _shapes_by_layer(weights: Sequence[KnownWeight]) -> dict[str, tuple[Shape, ...]]:
    layers = grouped(weights, lambda weight: weight.scope)
    return {scope: tuple(shapes_of(inside)) for scope, inside in layers.items()}
