"""Doubts about weights that have only their positions in common, where something shows that those may have changed.

Two kinds of position can change while a model computes what it did. Layers that run side by side are listed in the
order of a merge's inputs, and a subclass's in the order of its attributes, or of a dict.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence, Set
from functools import partial
from itertools import chain, pairwise

from bridge.core.identity import NTH_LAYER, ListOrder, Outline, WeightIdentity
from bridge.keras_model.outline_view import OutlineView, ViewKind
from bridge.rules.known_weights import KnownWeight, Pair, numbers_in, without_numbers, without_positions
from bridge.rules.model_pairs import path_below

_FIXED_EDGE = re.compile(rf"{NTH_LAYER}?\d+")  # in a path: a model's nth layer, or an item of a list
_IN_WIRED_MODELS = re.compile(rf"({NTH_LAYER}\d+/)+\w+|(layers/\w+{NTH_LAYER}\d+/)+\d+")  # a path, or a key
_OF_SETTINGS = (ViewKind.SETTINGS, ViewKind.ACTIVATIONS)  # which may change in a layer that stays where it is
# These may differ where no layer has moved, so only another order of the same things counts.
_UNSTEADY = (ViewKind.CODE, ViewKind.LAYERS, ViewKind.FLOW, ViewKind.FLOW_ACTIVATIONS, ViewKind.FLOW_INPUTS)
_OF_ITS_USE = (ViewKind.ENDPOINTS, ViewKind.OWN_FLOW)  # which are one weight's, and not its model's
Place = tuple[int, ...]  # empty if it is not known


def doubts(placed: Sequence[Pair], sure: Sequence[Pair], automatic: Collection[str]) -> list[Pair]:
    """`placed` are the pairs that rest on positions alone, and `sure` the model's others."""
    is_reordered = _is_listed_otherwise([*placed, *sure])
    found = _made_in_another_order(placed) + _with_each_others_names(placed, automatic)
    for like in _like_weights(placed, automatic):
        if moved := _used_otherwise(like):
            found += _each_with_the_next(moved)
        beside = [pair for pair in like if _runs_beside_others(*pair)]
        is_renumbered = _is_renumbered([[pair] for pair in beside])
        if len(beside) > 1 and (is_reordered or any(_outlines_disagree(*pair, is_renumbered) for pair in beside)):
            found += _each_with_the_next(beside)
        if len(set(map(_endpoints_of, like))) > 1 and _is_renumbered([[pair] for pair in like]):
            found += _each_with_the_next(like)  # an archive lists its towers as they were tracked
        for attributes in _by_attributes(like):
            if is_reordered or _is_renumbered(attributes):
                found += _each_with_the_next([pair for pairs in attributes for pair in pairs])
    return list(dict.fromkeys(found))


def _made_in_another_order(placed: Sequence[Pair]) -> list[Pair]:
    """The weights of a custom layer that a file only numbers, if their shapes come in another order."""
    layers: dict[str, list[Pair]] = defaultdict(list)
    for pair in placed:
        if all(weight.identity.keys for weight in pair) and any(weight.is_only_numbered for weight in pair):
            layers[pair[0].identity.keys[0].rpartition("/")[0]].append(pair)
    found = []
    for pairs in layers.values():
        ours = [weight.shape for weight, _ in pairs]
        theirs = [weight.shape for _, weight in pairs]
        if ours != theirs and sorted(ours) == sorted(theirs):
            found += _each_with_the_next(pairs)
    return found


def _with_each_others_names(placed: Sequence[Pair], automatic: Collection[str]) -> list[Pair]:
    """A file may name a layer, and only number its weights. Or it has only some of the layers that a weight is in."""
    named = [pair for pair in placed if all(weight.identity.is_named for weight in pair)]
    return _with_each_others(named, partial(_names_of_layers, automatic=automatic))


def _with_each_others(pairs: Sequence[Pair], marks_of: Callable[[KnownWeight], set[str]]) -> list[Pair]:
    """Those in which ours has a mark that theirs lacks, and that theirs alone has in another pair."""
    marks = {(ours, theirs): (marks_of(ours), marks_of(theirs)) for ours, theirs in pairs}
    theirs_alone = {mark for ours, theirs in marks.values() for mark in theirs - ours}
    return [pair for pair, (ours, theirs) in marks.items() if (ours - theirs) & theirs_alone]


def _names_of_layers(weight: KnownWeight, automatic: Collection[str]) -> set[str]:
    """All of them as one, and each that someone chose."""
    scope = without_numbers(weight.scope, automatic)
    return {scope, *(name for name in scope.split("/") if name not in automatic)}


def _each_with_the_next(pairs: Sequence[Pair]) -> list[Pair]:
    return [*pairs, *((ours, theirs) for (ours, _), (_, theirs) in pairwise([*pairs, pairs[0]]))]


def _like_weights(placed: Sequence[Pair], automatic: Collection[str]) -> list[list[Pair]]:
    """Those that would fit each other's places, and whose keys or paths differ only in their numbers."""
    groups: dict[Hashable, list[Pair]] = defaultdict(list)
    are_all_named = not any(_lost_its_layer(weight) for pair in placed for weight in pair)
    for ours, theirs in placed:
        place = ""
        if ours.identity.path and theirs.identity.path:
            place = ours.identity.path
        elif ours.identity.keys and theirs.identity.keys:
            place = ours.identity.keys[0]
        elif ours.is_only_numbered:
            place = ours.name.rpartition("/")[2]
        name = without_numbers(ours.identity.variable, automatic)
        if not are_all_named:
            name = name.rpartition("/")[2]
        groups[name, ours.shape, without_positions(without_numbers(place, automatic))].append((ours, theirs))
    return [like for like in groups.values() if len({ours for ours, _ in like}) > 1]


def _lost_its_layer(weight: KnownWeight) -> bool:
    """An export from JAX names only the layers that it calls."""
    return weight.identity.listed is ListOrder.TRAINED_FIRST and not weight.scope


def _used_otherwise(like: Sequence[Pair]) -> list[Pair]:
    for place_of in (_read_as, _needed_as):
        if moved := _out_of_order(like, place_of):
            return moved
    moved = _with_each_others(like, partial(_views, kinds=_OF_ITS_USE))
    of_programs = partial(_views, kinds=(ViewKind.PROGRAM,))
    return moved or [(ours, theirs) for ours, theirs in like if of_programs(ours) != of_programs(theirs)]


def _out_of_order(like: Sequence[Pair], place_of: Callable[[KnownWeight], Place]) -> list[Pair]:
    """An endpoint may leave some out. But it counts if each side leaves out one that the other uses."""
    places = {(ours, theirs): (place_of(ours), place_of(theirs)) for ours, theirs in like}
    in_both = [pair for pair in like if all(places[pair])]
    ours = sorted(in_both, key=lambda pair: places[pair][0])
    theirs = sorted(in_both, key=lambda pair: places[pair][1])
    moved = [pair for pair, other in zip(ours, theirs, strict=True) if pair != other]
    in_one = [pair for pair in like if any(places[pair]) and not all(places[pair]) and not _endpoints_of(pair)]
    return moved or (in_one if len({bool(places[pair][0]) for pair in in_one}) > 1 else [])


def _endpoints_of(pair: Pair) -> frozenset[str]:
    return frozenset(view for weight in pair for view in _views(weight, (ViewKind.ENDPOINTS,)))


def _read_as(weight: KnownWeight) -> Place:
    return () if weight.identity.read_as is None else (weight.identity.read_as,)


def _needed_as(weight: KnownWeight) -> Place:
    """A model that is only a chain of layers needs no trace, since it lists them in that order."""
    identity = weight.identity
    if identity.needed_as is not None:
        return (identity.needed_as,)
    is_wired = _IN_WIRED_MODELS.fullmatch(path_below(identity.model, weight) or next(iter(identity.keys), ""))
    return (-1, *identity.layers[0]) if is_wired and len(identity.layers) == 1 and not identity.outline else ()


def _views(weight: KnownWeight, kinds: Collection[ViewKind]) -> set[str]:
    return {view for view in weight.identity.outline if OutlineView.parse(view).kind in kinds}


def _runs_beside_others(ours: KnownWeight, theirs: KnownWeight) -> bool:
    """A side that knows its wiring has an outline only for such a weight. The others have one for all."""
    outlines = (ours.identity.outline, theirs.identity.outline)
    return all(outlines) or any(map(_has_wiring, outlines))


def _has_wiring(outline: Outline) -> bool:
    return any(view.startswith(ViewKind.WIRING) for view in outline)


def _outlines_disagree(ours: KnownWeight, theirs: KnownWeight, is_renumbered: bool) -> bool:
    """The same layers in another order always count. Other layers do for rules, or if automatic numbers disagree."""
    outlines = (ours.identity.outline, theirs.identity.outline)
    is_drafted = (ours.identity.is_drafted or theirs.identity.is_drafted) and any(map(_has_wiring, outlines))
    our_views = [OutlineView.parse(text) for text in ours.identity.outline]
    their_views = [OutlineView.parse(text) for text in theirs.identity.outline]
    for kind, generation in {view[:2] for view in our_views if view.kind not in _OF_ITS_USE}:
        one = {view for view in our_views if view[:2] == (kind, generation)}
        other = {view for view in their_views if view[:2] == (kind, generation)}
        if _is_within(one, other):
            continue
        if _is_within({view.layers for view in one}, {view.layers for view in other}):
            return True
        if kind not in _UNSTEADY and (is_renumbered or (is_drafted and kind not in _OF_SETTINGS)):
            return True
    return False


def _is_within(one: Set[Hashable], other: Set[Hashable]) -> bool:
    """One side may have a view of each model that a weight is in, and the other of only some."""
    return one <= other or other <= one


def _by_attributes(like: Sequence[Pair]) -> Iterator[list[list[Pair]]]:
    """For each object that holds these weights under several attributes or keys, the pairs under each."""
    holders: dict[tuple[str, ...], dict[str, list[Pair]]] = defaultdict(lambda: defaultdict(list))
    for ours, theirs in like:
        if ours.identity.path and theirs.identity.path:
            continue  # they were paired by those attributes
        edges = (ours.identity.path or theirs.identity.path).split("/")
        for depth, edge in enumerate(edges[:-1]):
            if not _FIXED_EDGE.fullmatch(edge):
                holders[tuple(edges[:depth])][edge].append((ours, theirs))
    return (list(attributes.values()) for attributes in holders.values() if len(attributes) > 1)


def _is_renumbered(groups: Sequence[Sequence[Pair]]) -> bool:
    """Whether automatic numbers show that the two sides made these in different orders."""
    depths = {(len(numbers_in(ours)), len(numbers_in(theirs))) for ours, theirs in chain(*groups)}
    if len(depths) > 1 and any(weight.identity.read_as is not None for weight in chain(*chain(*groups))):
        return False  # an export may have no name for a layer that it does not call
    firsts = []
    for pairs in groups:
        if not all(weight.identity.is_named for pair in pairs for weight in pair):
            return False
        firsts.append((min(numbers_in(ours) for ours, _ in pairs), min(numbers_in(theirs) for _, theirs in pairs)))
    return any(theirs > later for (_, theirs), (_, later) in pairwise(sorted(firsts)))


def _is_listed_otherwise(pairs: Sequence[Pair]) -> bool:
    """Whether any two weights, of whatever kind, come in one order on one side and in another on the other."""
    by_layers = []
    in_one_list = []
    for one, other in pairs:
        ours, theirs = one.identity, other.identity
        if _is_in_one_layer(ours) and _is_in_one_layer(theirs):
            depth = min(len(ours.layers[0]), len(theirs.layers[0]))
            by_layers.append((ours.layers[0][:depth], theirs.layers[0][:depth]))
        elif _trained_rank(ours) and _trained_rank(theirs):
            in_one_list.append((_trained_rank(ours), _trained_rank(theirs)))
    is_one_to_one = len(set(by_layers)) == len(dict(by_layers)) == len({theirs for _, theirs in by_layers})
    return not (is_one_to_one and _keeps_its_order(by_layers) and _keeps_its_order(in_one_list))


def _is_in_one_layer(identity: WeightIdentity) -> bool:
    return len(identity.layers) == 1 and any(identity.layers[0])


def _trained_rank(identity: WeightIdentity) -> tuple[int, ...]:
    """Where it comes among the weights that are trained. Empty if that is not known."""
    if identity.trained_as is not None:
        return (identity.trained_as,)
    return identity.layers[0] if _is_in_one_layer(identity) else ()


def _keeps_its_order(ranks: Sequence[tuple[tuple[int, ...], tuple[int, ...]]]) -> bool:
    return all(theirs <= later for (_, theirs), (_, later) in pairwise(sorted(ranks)))
