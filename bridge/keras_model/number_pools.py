"""Whether a number of one model is among another's, in any form that code may have given it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations

from bridge.keras_model.model_numbers import AFTER_AN_EPSILON, ROUNDING, Number, NumberUse

_MOST_COMBINED = 12
_SHIFT, _SCALE, _UNKNOWN, _OPTION = NumberUse.SHIFT, NumberUse.SCALE, NumberUse.UNKNOWN, NumberUse.OPTION
_AMOUNTS = {_SHIFT, _SCALE, _UNKNOWN, _OPTION, NumberUse.IN_REACH, NumberUse.DIVISOR}
_FACTORS = (255, 1 / 255, 1 / math.tau)
_EPSILONS = (1e-2, 1e-3, 1e-4, 1e-5)


class NumberPool:
    """Some numbers, and what a layer may have made of its options."""

    def __init__(self, numbers: Sequence[Number]) -> None:
        self.exact = {(number.use, number.value) for number in numbers}
        self.numbers = numbers
        families = by_family(number for number in numbers if number.use is _OPTION).values()
        self.combined = [number for options in families for number in _combined(options[:_MOST_COMBINED])]

    def lacks(self, number: Number) -> bool:
        if (number.use, number.value) in self.exact:
            return False
        if number.use is _OPTION:  # the integers that a graph does to its shapes are none of a layer's
            candidates = [other for other in self.numbers if other.owner or other.tolerance]
        elif number.tolerance > AFTER_AN_EPSILON:  # in 16 bits, one of many combinations would be near it by chance
            candidates = list(self.numbers)
        else:
            candidates = [*self.numbers, *self.combined]
        return not any(are_alike(number, other) for other in candidates)


def _combined(options: Sequence[Number]) -> Iterator[Number]:
    """As in `mean * 255`, `std + 1e-3`, `2 / (max - min)` and `mean / std`. The linear ones hold for arrays too."""
    for a in options:
        for value in (*(a.amount * factor for factor in _FACTORS), *(a.amount + epsilon for epsilon in _EPSILONS)):
            yield a._replace(value=repr(value), tolerance=8 * ROUNDING)
    for a, b in permutations(options, 2):
        if width := a.amount - b.amount:
            scales = [(_SCALE, value) for value in (width, width / 2, 1 / width, 2 / width)]
            scales += [(NumberUse.DIVISOR, value) for value in (width, width / 2)]
            for use, value in (*scales, (_SHIFT, -a.amount / (b.amount or 1)), (_OPTION, (a.amount + b.amount) / 2)):
                tolerance = 8 * max(a.tolerance, b.tolerance)
                yield a._replace(use=use, value=repr(value), size=max(a.size, b.size), tolerance=tolerance)


def are_alike(a: Number, b: Number) -> bool:
    if (a.use, a.value) == (b.use, b.value):
        return True
    if a.use is NumberUse.COLUMN:  # a bound has each way in which it may have been written
        return a.kind == b.kind and not set(a.spelled.split("|")).isdisjoint(b.spelled.split("|"))
    if a.size != b.size or not may_stand_for(a, b) or a.use not in _AMOUNTS:
        return False
    if {a.use, b.use} == {_SCALE, NumberUse.DIVISOR}:
        return False
    if b.use is _OPTION or a.use in (_SHIFT, _SCALE):
        a, b = b, a
    forms = [a.amount]
    if a.use is not b.use:  # `b` was worked out from `a`
        if b.use is not _SCALE:
            forms.append(-a.amount)
        if b.use is not _SHIFT and a.amount:
            forms += [1 / a.amount, abs(a.amount) ** 0.5, abs(a.amount) ** -0.5]
    tolerance = max(a.tolerance, b.tolerance)
    least = tolerance**2 / 100  # half precision has few digits for an epsilon
    return any(math.isclose(form, b.amount, rel_tol=tolerance, abs_tol=least) for form in forms)


def may_stand_for(a: Number, b: Number) -> bool:
    uses = {a.use, b.use}
    return len(uses) == 1 or (uses < _AMOUNTS and uses not in ({_SHIFT, _SCALE}, {_SHIFT, NumberUse.DIVISOR}))


def by_family(numbers: Iterable[Number]) -> dict[str, list[Number]]:
    families = defaultdict(list)
    for number in numbers:
        families[number.family].append(number)
    return families
