"""Whether two models compute with the same small constants, which no write can change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import filterfalse, islice, product
from math import isfinite

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import RuleError
from bridge.core.static_state import KEYS
from bridge.core.tensor import TensorRecord
from bridge.keras_model import model_numbers, static_digests
from bridge.keras_model.model_numbers import Number, NumberUse, Sight, Standing
from bridge.keras_model.number_pools import NumberPool, are_alike, by_family, may_stand_for
from bridge.rules import exported_settings, layer_options, lone_numbers, moved_steps, other_architectures, other_steps
from bridge.rules.number_differences import Difference
from bridge.rules.number_sides import ARITHMETIC, GIVEN_TO_CODE, MOST_LISTED, ModelNumbers

_OF_A_STEP = (*ARITHMETIC, NumberUse.OPTION, NumberUse.HASH, NumberUse.SETTING)
Pairs = list[tuple[Number, Number]]


def conflicts(ours: ModelNumbers, theirs: ModelNumbers, is_one_model: bool) -> list[Difference]:
    """Where each has a number that the other lacks. In two different models, the formulas of layers may differ."""
    if theirs.unserved and not ours.unserved:
        return [Difference(None, number) for number in theirs.unserved]
    if pairs := next(filter(None, _comparisons(ours, theirs, is_one_model)), None):
        return [Difference(*pair) for pair in pairs]
    our_doubts, their_doubts = (
        [*(a.unread if b.is_a_model else ()), *_code_against_another(a, b), *islice(layer_options.not_shown(a, b), 1)]
        for a, b in ((ours, theirs), (theirs, ours))
    )
    return [Difference(n, None) for n in our_doubts] or [Difference(None, n) for n in their_doubts]


def _comparisons(ours: ModelNumbers, theirs: ModelNumbers, is_one_model: bool) -> Iterator[Pairs]:
    """What each finds. Those that name a difference best come first."""

    def alone(numbers_of: Callable[[ModelNumbers, ModelNumbers], list[Number]]) -> Pairs:
        return _paired(numbers_of(ours, theirs), numbers_of(theirs, ours))

    def either_way(pairs_of: Callable[[ModelNumbers, ModelNumbers], Iterable[tuple[Number, Number]]]) -> Pairs:
        return [*pairs_of(ours, theirs), *((a, b) for b, a in pairs_of(theirs, ours))]

    pairs = _in_like_layers(ours, theirs, Standing.INNER if is_one_model else Standing.OPTION)
    if is_one_model and not pairs:
        pairs = _in_other_places(ours, theirs)
    yield [(a, b) for a, b in pairs if not _are_for_other_lengths(a, b)]
    yield alone(ModelNumbers.lacked_by)
    yield either_way(_against_steps)
    yield either_way(_against_code)
    yield alone(lambda a, b: [n for n in lone_numbers.applied_alone(a, b) if n.standing > Standing.INNER])
    if is_one_model:  # the code may be in a class of another name
        yield alone(_reached_alone)
    yield either_way(_against_tables)
    yield _exchanged_tables(ours, theirs)
    yield _in_other_branches(ours, theirs, is_one_model)
    if is_one_model:
        yield either_way(_hashed_instead)
        yield alone(_columns_alone)
        yield moved_steps.pairs(ours, theirs)[:MOST_LISTED]
        yield exported_settings.pairs(ours, theirs)
        yield list(other_steps.pairs(ours, theirs))
    yield list(islice(layer_options.unlike(ours, theirs, is_one_model), MOST_LISTED))


def _in_like_layers(ours: ModelNumbers, theirs: ModelNumbers, least: Standing) -> Pairs:
    traced = ours.layers & theirs.layers
    our_families, their_families = (by_family(_compared(side, least, traced)) for side in (ours, theirs))
    are_as_run = ours.is_as_run and theirs.is_as_run
    pairs: Pairs = []
    for name, family in our_families.items():
        if not (name and (other := their_families.get(name))):
            continue
        if unlike := _paired(_alone(family, other, ours, theirs), _alone(other, family, theirs, ours)):
            pairs += unlike
            continue
        if are_as_run or ours.sight == theirs.sight or family[0].standing < Standing.GIVEN:  # so in one order
            for our_list, their_list in zip(_given_and_used(family), _given_and_used(other), strict=True):
                pairs += (pair for pair in _exchanged(our_list, their_list) if not _is_listed(pair, ours, theirs))
        pairs += _other_settings(family, other, are_as_run)
        if ours.has_a_graph_of(name) and theirs.has_a_graph_of(name):
            pairs += _used_otherwise(family, other)
    return pairs


def _in_other_places(ours: ModelNumbers, theirs: ModelNumbers) -> Pairs:
    """The shifts and scales that both have, whatever their layers are called."""
    if not (ours.is_as_run and theirs.is_as_run):
        return []
    left, right = _shared_arithmetic(ours, theirs), _shared_arithmetic(theirs, ours)
    have_other_names = ours.sight != theirs.sight or ours.wiring.is_listed  # for their operations
    pairs = _exchanged(left, right) if have_other_names else []
    return pairs or _used_otherwise(*([n for n in side if not n.is_neutral] for side in (left, right)))


def _compared(side: ModelNumbers, least: Standing, traced: set[str]) -> Iterator[Number]:
    """Where both sides traced a layer, that shows which of its settings matter at inference."""
    for number in side.numbers:
        is_a_setting = (number.use, number.standing) == (NumberUse.OPTION, Standing.INNER)
        if number.standing >= least and not (is_a_setting and number.family in traced):
            yield number


def _alone(family: list[Number], other: list[Number], side: ModelNumbers, whole: ModelNumbers) -> list[Number]:
    """Those that the other side's like layers lack. An option may be used by a layer inside its own, or in pieces."""
    has_options = any(number.use in GIVEN_TO_CODE for number in other)
    pool = NumberPool([*other, *(number for number in whole.numbers if has_options and not number.owner)])
    if {side.sight, whole.sight} == {Sight.GRAPH, Sight.COMPILED}:  # each has its own scopes inside a layer
        pool = whole.pool
    alone = (number for number in family if (whole.pool if number.use in GIVEN_TO_CODE else pool).lacks(number))
    return list(islice(alone, MOST_LISTED))


def _paired(ours: list[Number], theirs: list[Number]) -> Pairs:
    pairs = []
    spare = list(theirs)
    for number in ours:
        for other in spare:
            is_formula = max(number.standing, other.standing) is Standing.INNER
            is_another_form = number.use is not other.use and may_stand_for(number, other)
            if number.kind == other.kind or (is_another_form and not is_formula):
                spare.remove(other)
                pairs.append((number, other))
                break
    return pairs


def _given_and_used(family: list[Number]) -> tuple[list[Number], list[Number]]:
    """A file shows what a layer was given, a graph what it uses, and a live model both."""
    given = [number for number in family if number.use is NumberUse.OPTION]
    return given, [number for number in family if number.use not in GIVEN_TO_CODE and "=" not in number.value]


def _exchanged(ours: list[Number], theirs: list[Number]) -> Pairs:
    """Where the same code has its numbers in other places."""
    if [number.use for number in ours] != [number.use for number in theirs]:
        return []
    pairs = list(zip(ours, theirs, strict=True))
    if any((a.standing >= Standing.OUTER) != (b.standing >= Standing.OUTER) for a, b in pairs):
        return []
    return [(a, b) for a, b in pairs if not are_alike(a, b)]


def _is_listed(pair: tuple[Number, Number], *sides: ModelNumbers) -> bool:
    """A frozen graph has its branches in any order, so only its lists of steps show that of such numbers."""
    has_no_order = any(side.sight is Sight.GRAPH and not side.functions for side in sides)
    are_steps = all(n.use is NumberUse.COLUMN or (n.is_outer and n.size == 1) for n in pair)
    return has_no_order and are_steps and all(side.step_lists for side in sides)


def _used_otherwise(ours: list[Number], theirs: list[Number]) -> Pairs:
    """As where one divides by a variance and the other by its root, or shifts after it scales."""
    left, right = ([n for n in side if n.is_outer and isfinite(n.amount)] for side in (ours, theirs))
    return [(a, b) for a, b in zip(left, right, strict=True) if a.use is not b.use] if len(left) == len(right) else []


def _other_settings(ours: list[Number], theirs: list[Number], are_in_order: bool) -> Iterator[tuple[Number, Number]]:
    """Where both have as many layers of a kind, and more of them count their tokens on one side."""
    for kind in dict.fromkeys(number.kind for number in ours if number.use is NumberUse.SETTING):
        left, right = ([number for number in side if number.kind == kind] for side in (ours, theirs))
        if {number.owner for number in left} == {number.owner for number in right} and not are_in_order:
            left, right = sorted(left), sorted(right)
        elif not are_in_order:
            left, right = (sorted(side, key=lambda number: number.value) for side in (left, right))
        if len(left) == len(right):
            yield from ((a, b) for a, b in zip(left, right, strict=True) if a.value != b.value)


def _shared_arithmetic(side: ModelNumbers, other: ModelNumbers) -> list[Number]:
    """The shifts and scales of inputs and outputs that both have."""
    arithmetic = (number for number in side.in_order() if number.use in ARITHMETIC)
    return list(filterfalse(NumberPool(other.in_order()).lacks, arithmetic))


def _are_for_other_lengths(a: Number, b: Number) -> bool:
    """As the masks and the positions of two exports are, for inputs of two lengths."""
    if a.use in (NumberUse.TOKENS, NumberUse.IN_REACH):
        return False
    return a.size != b.size and min(a.standing, b.standing) is Standing.INNER


def _reached_alone(side: ModelNumbers, other: ModelNumbers) -> list[Number]:
    return other.lacking(side, (number for number in side.numbers if number.use is NumberUse.IN_REACH))


def _against_steps(compiled: ModelNumbers, other: ModelNumbers) -> Pairs:
    """A compiled call may have the other's statistic among its constants by chance, and use another in its place."""
    if compiled.sight is not Sight.COMPILED:
        return []
    steps = list(filter(NumberPool(compiled.in_order()).lacks, other.in_order()))
    options = (number for number in other.numbers if number.use is NumberUse.OPTION)
    pairs = _paired(compiled.lacked_by(other), [*steps, *compiled.lacking(other, options)])
    return pairs or _other_arrays(compiled, other)


def _other_arrays(compiled: ModelNumbers, other: ModelNumbers) -> Pairs:
    """Such a call does not show which layer an array is in, so one goes with any of its size that it lacks."""
    sides = ((compiled, other), (other, compiled))
    ours, theirs = (b.lacking(a, (n for n in a.numbers if n.owner and n.size > 1)) for a, b in sides)
    return [(a, b) for a in ours for b in theirs if a.size == b.size and may_stand_for(a, b)][:MOST_LISTED]


def _against_code(unseen: ModelNumbers, other: ModelNumbers) -> Pairs:
    """Code that was not traced may use any value in its reach, in place of a statistic of the other's."""
    reached = _reached_alone(unseen, other)
    if shown := unseen.methods_shown_by(other):
        reached = [number for number in reached if number.family in shown or number.family not in unseen.methods]
    if not reached:
        return []
    outer = [number for number in other.lacked_by(unseen) if number.standing >= Standing.OUTER]
    return _paired(reached, outer)


def _against_tables(listing: ModelNumbers, other: ModelNumbers) -> Iterator[tuple[Number, Number]]:
    """A custom layer's list may be the vocabulary of a table that only the other model shows."""
    may_hide_one = listing.sight in (None, Sight.TRACE)
    lists = [number for number in listing.numbers if number.use is NumberUse.TOKENS and may_hide_one]
    if not lists:
        return
    tables = other.short_tables()
    ours = {number.value for number in (*lists, *listing.short_tables())}
    theirs = {number.value for number in (*other.numbers, *tables)}
    for table in tables:
        if table.value in ours:
            continue
        for number in lists:
            if number.value not in theirs and (number.standing is Standing.OPTION or number.size == table.size > 1):
                yield number, table
                break


def _columns_alone(side: ModelNumbers, other: ModelNumbers) -> list[Number]:
    """Each version of Keras has other names for the slices in its wiring."""
    are_wired = side.wiring.is_listed and other.wiring.is_listed
    return other.lacking(side, (n for n in side.numbers if n.use is NumberUse.COLUMN and are_wired))


def _hashed_instead(side: ModelNumbers, other: ModelNumbers) -> Pairs:
    """Where it hashes tokens, and the other has a vocabulary more."""
    if len(other.tables) <= len(side.tables):
        return []
    hashes = other.lacking(side, (number for number in side.numbers if number.use is NumberUse.HASH))
    owner = next(owner for owner in other.tables if owner not in side.tables)
    return [(number, model_numbers.mark(owner, NumberUse.LOOKED_UP)) for number in hashes[:1]]


def _exchanged_tables(ours: ModelNumbers, theirs: ModelNumbers) -> Pairs:
    """Where both have the same vocabularies, and look a feature up in different ones."""
    if not (ours.looked_up and theirs.looked_up):
        return []
    our_tables, their_tables = ours.tables_by_feature(), theirs.tables_by_feature()
    if _values_of(*our_tables.values()) != _values_of(*their_tables.values()):
        return []
    pairs = []
    for feature, found in our_tables.items():
        if (other := their_tables.get(feature)) and _values_of(found).isdisjoint(_values_of(other)):
            pairs.append((found[0], other[0]))
    return pairs


def _in_other_branches(ours: ModelNumbers, theirs: ModelNumbers, is_one_model: bool) -> Pairs:
    """Where their code has other values under one name, and the traces do not show both."""
    shared = _values_of(ours.untaken) & _values_of(theirs.untaken)
    left, right = ([n for n in side.untaken if n.value not in shared] for side in (ours, theirs))
    pairs = ((a, b) for a, b in product(left, right) if a.kind == b.kind and (is_one_model or a.family == b.family))
    return list(islice(((a, b) for a, b in pairs if Standing.OPTION in (a.standing, b.standing)), 1))


def _code_against_another(side: ModelNumbers, other: ModelNumbers) -> list[Number]:
    """The Lambdas of a file that may have any number, where the other model has one of its own in their place."""
    if not (unlike := side.code_unlike(other)):
        return []
    theirs = [*other.code_unlike(side), *side.lacking(other, (number for number in other.numbers if number.owner))]
    return [
        a for a in unlike if any(a.family == b.family or a.use is b.use or (a.is_outer and b.is_outer) for b in theirs)
    ]


def _values_of(*lists: list[Number]) -> set[str]:
    return {number.value for numbers in lists for number in numbers}


def rivals(ours: ModelNumbers, theirs: ModelNumbers) -> Iterator[tuple[Number, Number]]:
    """Where a part of a model is used, any of its layers that are named alike may be the one that the target has."""
    for name, family in ours.families.items():
        sides = (family, theirs.families.get(name, []))
        left, right = ([n for n in side if n.standing >= Standing.HELD and n.use in _OF_A_STEP] for side in sides)
        if not any(number.owner in ours.on_outputs for number in left):  # so it has none of a head's
            right = [number for number in right if number.owner not in theirs.on_outputs]
        if name and len({number.owner for number in left}) < len({number.owner for number in right}):
            yield from _paired(left, list(filter(NumberPool(family).lacks, right)))


def differences(ours: ModelNumbers, theirs: ModelNumbers) -> list[Difference]:
    """Of two files of one model."""
    return (
        conflicts(ours, theirs, True)
        or lone_numbers.unanswered(ours, theirs)
        or other_architectures.differences(ours, theirs)
    )


def not_among(recorded: Sequence[str], static: Iterable[TensorRecord]) -> tuple[str, ...]:
    """Without the numbers that these tensors may stand for, whose values rules carry from file to file."""
    layers = [owner for owner, parts in static_digests.by_layer(static).items() if KEYS not in parts]
    if not layers:
        return tuple(recorded)
    families = {model_numbers.family_of(owner.rpartition("/")[2]) for owner in layers}
    of_many = (NumberUse.PROGRAM, NumberUse.STEP_LIST)
    return model_numbers.waiving(recorded, lambda n: n.size > 1 or n.family in families or n.use in of_many)


def require_as_drafted(source: CheckpointRecord, recorded: Sequence[str], static: Sequence[str]) -> None:
    if found := differences(
        ModelNumbers.of_lines(recorded, static_digests.as_tensors(static)), ModelNumbers.of(source)
    ):
        raise RuleError(
            f"{found[0].owner}: {found[0].described('the model that the rules were drafted for', source.path)}. Give "
            f"the other model what this file has and draft them again, or else say so with exclude={found[0].pattern!r}"
        )
