"""Works out the betas of TF1's Adam from what it keeps: each beta to the power of one more than the step."""

from __future__ import annotations

from collections.abc import Sequence
from math import isclose, log
from typing import NamedTuple

from bridge.core.lazy import np

_USUAL = (0.9, 0.999)
_FIRSTS = [n / 100 for n in range(1, 100)]
_SECONDS = [*_FIRSTS, *(n / 1000 for n in range(991, 1000)), *(n / 10000 for n in range(9991, 10000))]
_SMALLEST = 1e-37  # float32 has little below this


class Betas(NamedTuple):
    """The decay rates of Adam's two moments."""

    first: float
    second: float
    is_sure: bool
    are_spent: bool = False  # both powers have reached zero, and no longer show the step


def betas(powers: Sequence[float | None], step: float | None) -> Betas | None:
    """People choose round betas, and few of those give both powers at one step. None if that settles nothing."""
    first, second = powers
    if first is None or second is None or not 0 <= first < 1 or not 0 <= second < 1:
        return None
    if second < _SMALLEST:  # long runs lose both
        return Betas(*_USUAL, is_sure=False, are_spent=True) if first < _SMALLEST else None
    exponents = {beta: max(1, round(log(second) / log(np.float32(beta)))) for beta in _SECONDS}
    exponents = {beta: exponent for beta, exponent in exponents.items() if _gives(beta, exponent, second)}
    is_counted = step is not None and step + 1 in exponents.values()
    if step is not None and is_counted:
        exponents = {beta: exponent for beta, exponent in exponents.items() if exponent == step + 1}
    found = [(a, b) for b, exponent in exponents.items() for a in _FIRSTS if _gives(a, exponent, first)]
    if _USUAL in found:
        return Betas(*_USUAL, is_sure=is_counted or first >= _SMALLEST)
    if first < _SMALLEST:
        found = [pair for pair in found if pair[0] == _USUAL[0]]
    return Betas(*found[0], is_sure=False) if len(found) == 1 else None


def _gives(beta: float, exponent: int, power: float) -> bool:
    """Each step's product is rounded, so the error grows with the root of their number."""
    return isclose(float(np.float32(beta)) ** exponent, power, rel_tol=1e-6 * exponent**0.5, abs_tol=_SMALLEST)
