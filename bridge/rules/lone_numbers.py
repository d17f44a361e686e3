"""What one model does to its inputs or outputs with a small constant, and the other is seen not to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from math import isfinite

from bridge.keras_model import model_numbers, static_digests
from bridge.keras_model.layer_kinds import Shown
from bridge.keras_model.model_numbers import Number, NumberUse, Sight, Standing, scope_of
from bridge.keras_model.number_pools import NumberPool
from bridge.rules import moved_steps, other_steps
from bridge.rules.number_differences import Difference
from bridge.rules.number_sides import ARITHMETIC, WRAPPER, ModelNumbers

_OF_SIGNATURES = (WRAPPER, "servingdefault")  # the families of the functions that TF adds to an export


def unanswered(ours: ModelNumbers, theirs: ModelNumbers) -> list[Difference]:
    """Without a table, one takes other inputs."""
    if not (ours.is_whole and theirs.is_whole) or bool(ours.tables) != bool(theirs.tables):
        return []
    found = [Difference(number, None) for number in _needed(ours, theirs)]
    return found + [Difference(None, number) for number in _needed(theirs, ours)]


def _needed(side: ModelNumbers, other: ModelNumbers) -> list[Number]:
    if curves := other_steps.curves_alone(side, other):
        return curves
    if side.sight is other.sight is Sight.COMPILED:  # which do not show where a number stands
        telling = (n for n in side.numbers if n.owner and ((isfinite(n.amount) and n.amount) or n.is_outer))
        return other.lacking(side, telling)
    if needed := [number for number in side.lacked_by(other) if _is_needed(number, side, other)]:
        return needed
    others = (
        *_repeated(side, other),
        *applied_alone(side, other),
        *_untaken_alone(side, other),
        *_lone_code(side, other),
        *_nowhere_in_an_export(side, other),
        *moved_steps.called_more_often(side, other),
    )
    unknown = [code for code in side.code_unlike(other) if code.is_outer and other.is_a_model]
    return [*other.unexcused(side, others), *unknown]


def _nowhere_in_an_export(side: ModelNumbers, other: ModelNumbers) -> Iterator[Number]:
    """A graph has each fill value and threshold as it was given. A compiled call has epsilons and rates so too."""
    if not (side.wiring.is_listed and other.is_an_export) or other.may_have_folded:
        return
    is_compiled = other.sight is Sight.COMPILED
    called = side.wiring.named[Shown.STOCK] | {scope_of(n.owner) for n in side.wiring.with_code if is_compiled}
    for number in side.numbers:
        is_given = number.use is NumberUse.UNKNOWN and (is_compiled or number.standing is Standing.HELD)
        is_shown = (is_compiled and side.sight is Sight.LAYERS) or (is_given and scope_of(number.owner) in called)
        if is_shown and number.is_one_float and number.family not in side.layers and other.pool.lacks(number):
            yield number


def _lone_code(side: ModelNumbers, other: ModelNumbers) -> Iterator[Number]:
    """A trace shows what such a layer does."""
    lone = side.wiring.lacked_by(other.wiring)
    return (n for n in lone if n.family not in side.layers and n.standing is not Standing.WAIVED)


def _untaken_alone(side: ModelNumbers, other: ModelNumbers) -> Iterator[Number]:
    """Only live code has branches that it did not take."""
    theirs = {number.spelled for number in other.untaken}
    return (n for n in side.untaken if theirs and n.standing is Standing.OPTION and n.spelled not in theirs)


def applied_alone(unseen: ModelNumbers, other: ModelNumbers) -> Iterator[Number]:
    """The steps of code that was not traced, unless the other has a number that may be worked out from them."""
    shown = unseen.methods_shown_by(other)
    shows_its_call = other.sight or other.unseen or other.functions or other.layers or other.wiring.is_live
    applied = [n for n in unseen.applied if (n.family in shown if n.family in unseen.methods else shows_its_call)]
    if not applied:
        return
    if any(map(NumberPool([n for n in unseen.numbers if n.use is not NumberUse.OPTION]).lacks, other.in_order())):
        return
    # Such code has every value in its reach, whatever it does with it.
    owned = NumberPool([*(n for n in other.numbers if n.owner), *map(_as_used, other.applied)])
    unexcused = set(other.unexcused(unseen, map(_as_used, applied)))
    for number in applied:
        if _as_used(number) not in unexcused:
            continue
        are_both_unseen = bool(other.methods if number.family in unseen.methods else other.unseen)
        pool = owned if are_both_unseen or other.unseen else other.pool
        if (are_both_unseen or number.standing is Standing.OPTION) and pool.lacks(_as_used(number)):
            yield number


def _as_used(applied: Number) -> Number:
    return applied._replace(use=NumberUse.UNKNOWN if isfinite(applied.amount) else NumberUse.TEXT)


def _repeated(side: ModelNumbers, other: ModelNumbers) -> Iterator[Number]:
    """As where it clips two features, and the other only one. Or it rescales, and so does the model inside it."""
    if other.sight is None:
        return
    theirs = Counter((n.use, n.value) for n in other.numbers if n.standing >= Standing.OUTER)
    masking = {n.family for n in side.numbers if n.kind[1] == "mask_value"}  # Keras 3 has a 0 more, to fill in
    least = Standing.OUTER if side.sight is Sight.GRAPH else Standing.GIVEN  # a live model may be traced twice
    counts: Counter[tuple[NumberUse, str]] = Counter()
    for number in side.numbers:
        if number.standing >= least and number.use in (*ARITHMETIC, NumberUse.UNKNOWN, NumberUse.TEXT):
            key = number.use, number.value
            counts[key] += 1
            if counts[key] > theirs[key] > 0 and number.family not in masking and _is_needed(number, side, other):
                yield number


def _is_needed(number: Number, side: ModelNumbers, other: ModelNumbers) -> bool:
    """A live module may have more code than an export of it, or less. Only a function that both have tells."""
    if number.use is NumberUse.HASH or number.is_neutral:
        return False
    if number.value == model_numbers.REVERSAL and _stacks_in_reverse(other):
        return False
    if other.may_have_folded and _may_be_folded(number):
        return True
    if side.is_an_export and number.family in other.wired and (number.is_outer or number.use in ARITHMETIC):
        return True
    if other.wiring.has_no_place_for(number, side.wiring):
        return True
    if number.standing < Standing.OUTER:
        return False
    is_of_own_code = number.family in side.layers or number.family in other.layers
    if is_of_own_code and number.use in (NumberUse.UNKNOWN, NumberUse.DIVISOR) and side.is_of_jax != other.is_of_jax:
        return False  # one may have an operation for what the other works out
    is_a_bound = number.use is NumberUse.UNKNOWN and number.size == 1 and abs(number.amount) > 1
    has_it_unseen = other.unseen & {number.family, ""} or other.methods_shown_by(side)
    if side.sight is not None and has_it_unseen and (number.use in ARITHMETIC or is_a_bound):
        return True
    if number.standing >= Standing.GIVEN and other.sight is not None:
        return True
    if number.family in other.functions | other.layers:
        return True
    if number.family in side.layers:  # an export has all of its model's steps, and may have more around them
        return side.sight is Sight.TRACE and other.sight not in (None, Sight.LAYERS)
    written = {function for function in side.functions if not function.startswith(_OF_SIGNATURES)}
    has_the_same_functions = bool(written) and written <= other.functions
    return has_the_same_functions or side.sight is other.sight is Sight.GRAPH


def _stacks_in_reverse(side: ModelNumbers) -> bool:
    """Keras 3 goes from RGB to BGR by `x[..., 2]`, `x[..., 1]` and `x[..., 0]`."""
    columns = [number.value for number in side.numbers if number.kind == (NumberUse.COLUMN, "")]
    return columns[:3] == [static_digests.of_tokens([0, channel]) for channel in (2, 1, 0)]


def _may_be_folded(number: Number) -> bool:
    is_a_variance = (number.standing, number.use) == (Standing.HELD, NumberUse.UNKNOWN) and number.tolerance > 0
    return is_a_variance or (number.is_outer and number.use in model_numbers.APPLIED_USES)


def could_be_folded(number: Number) -> bool:
    """Unlike a bound or a list of ids, wherever it stands."""
    return number.use in model_numbers.APPLIED_USES or _may_be_folded(number)
