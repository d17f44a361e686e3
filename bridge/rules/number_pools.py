"""Whether a number of one model is among another's, in any form that code may have given it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import permutations

from bridge.keras_model.model_numbers import Number, NumberUse

_MOST_COMBINED = 8
_SHIFT, _SCALE, _UNKNOWN = NumberUse.SHIFT, NumberUse.SCALE, NumberUse.UNKNOWN


class NumberPool:
    """A layer may combine its options, as in `max - min` or `mean / std`."""

    def __init__(self, numbers: Sequence[Number]) -> None:
        self.exact = {(number.use, number.value) for number in numbers}
        self.numbers = numbers
        self.combined = []
        for options in by_family(number for number in numbers if number.is_option and number.size == 1).values():
            for a, b in permutations(options[:_MOST_COMBINED], 2):
                width, ratio = a.amount - b.amount or 1, a.amount / (b.amount or 1)
                tolerance = 8 * max(a.tolerance, b.tolerance)
                for use, value in ((_SCALE, width), (_SCALE, 1 / width), (_SHIFT, -ratio)):
                    self.combined.append(a._replace(use=use, value=repr(value), tolerance=tolerance))

    def lacks(self, number: Number) -> bool:
        if (number.use, number.value) in self.exact:
            return False
        candidates = self.numbers if number.is_option else (*self.numbers, *self.combined)
        return not any(are_alike(number, other) for other in candidates)


def are_alike(a: Number, b: Number) -> bool:
    if (a.use, a.value) == (b.use, b.value):
        return True
    if a.size != b.size or not may_stand_for(a, b) or a.use not in (_SHIFT, _SCALE, _UNKNOWN):
        return False
    if b.is_option or a.use is not _UNKNOWN:
        a, b = b, a
    forms = [a.amount]
    if a.use is not b.use or a.is_option != b.is_option:  # `b` was worked out from `a`
        if b.use is not _SCALE:
            forms.append(-a.amount)
        if b.use is not _SHIFT and a.amount:
            forms += [1 / a.amount, abs(a.amount) ** 0.5, abs(a.amount) ** -0.5]
    tolerance = max(a.tolerance, b.tolerance)
    least = tolerance**2 / 100  # half precision has few digits for an epsilon
    return any(math.isclose(form, b.amount, rel_tol=tolerance, abs_tol=least) for form in forms)


def may_stand_for(a: Number, b: Number) -> bool:
    return a.use is b.use or {a.use, b.use} in ({_UNKNOWN, _SHIFT}, {_UNKNOWN, _SCALE})


def by_family(numbers: Iterable[Number]) -> dict[str, list[Number]]:
    families = defaultdict(list)
    for number in numbers:
        families[number.family].append(number)
    return families
