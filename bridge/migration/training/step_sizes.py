"""The size of an array, and of one array against another."""

from __future__ import annotations

import numpy as np

_MISFIT = 1e-3  # slots that are alike agree to about 1e-6


def size(array: np.ndarray) -> float:
    """The root of the mean square."""
    return float(np.sqrt(np.mean(np.square(np.abs(array), dtype=np.float64)))) if array.size else 0.0


def multiple_of(basis: np.ndarray, array: np.ndarray, misfit: float) -> float:
    """The multiple of `basis` that an array is, but for this share of it. Zero if it is none."""
    if not basis.any():
        return 0.0
    factor = float(np.vdot(basis, array).real / np.vdot(basis, basis).real)
    return factor if size(array - factor * basis) < misfit * size(array) else 0.0


def factor_between(ours: np.ndarray, theirs: np.ndarray) -> float:
    """To the digits that slots which are alike give, or zero where one is no multiple of the other."""
    factor = multiple_of(ours.astype(np.float64), theirs, _MISFIT)
    return float(np.sign(factor)) if abs(abs(factor) - 1) < _MISFIT else float(f"{factor:.5g}")
