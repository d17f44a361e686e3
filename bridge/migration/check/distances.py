"""How far apart two arrays are, and how much of that their rounding explains."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

EPSILON = float(np.finfo(np.float32).eps)
SMALLEST_MASK = 1e4  # BERT's
_QUANTILES = np.linspace(0, 1, 64)
_SMALLEST_SIZE = 1e-30  # below this, one framework flushes to zero what another keeps
_LARGEST_EXACT_INTEGER = 2**23
_ALIKE = 1e-6
_UNLIKE = 0.05


class Gap(NamedTuple):
    """A difference and the most that is allowed, both relative to the size of what differs."""

    error: float
    allowed: float
    fits: bool = True  # False if the shapes differ

    @property
    def agrees(self) -> bool:
        return self.fits and self.error <= self.allowed

    @property
    def excess(self) -> float:
        if self.allowed:
            return self.error / self.allowed
        return np.inf if self.error else 0.0


MISFIT = Gap(np.inf, 0.0, fits=False)


class RowSummary(NamedTuple):
    """The quantiles of each column of a layer's results.

    They are small, and the same however an implementation orders or repeats its rows. A change to one row shifts them.
    """

    rows: int
    quantiles: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> RowSummary:
        if not len(rows):
            return cls(0, np.zeros((len(_QUANTILES), rows.shape[1]), rows.dtype))
        ranks = np.minimum((_QUANTILES * len(rows)).astype(int), len(rows) - 1)
        columns = rows.T.copy()  # NumPy sorts neighbours far faster
        columns.sort()
        return cls(len(rows), columns[:, ranks].T)

    @property
    def size(self) -> float:
        return float(np.abs(self.quantiles).max(initial=0))

    def distance(self, other: RowSummary) -> float | None:
        """None if the other has another number of rows, unless it only repeats these, as a broadcast does."""
        if self.quantiles.shape != other.quantiles.shape:
            return None
        error = distance(self.quantiles, other.quantiles)
        fewer, more = sorted((self.rows, other.rows))
        may_repeat = fewer and more % fewer == 0 and error < _UNLIKE
        return error if fewer == more or may_repeat or error < _ALIKE else None

    def distance_in_proportion(self, other: RowSummary) -> float:
        """With the other scaled to fit: column by column, if there are enough rows for that to say something."""
        axis = 0 if self.rows > 2 else None
        sizes = [np.abs(summary.quantiles).max(axis, initial=_SMALLEST_SIZE) for summary in (self, other)]
        with np.errstate(all="ignore"):
            return distance(self.quantiles, other.quantiles * (sizes[0] / sizes[1]))


def distance(a: np.ndarray, b: np.ndarray) -> float:
    """The largest difference, over the largest finite value. A NaN is infinitely far from anything."""
    gap = float(differences(a, b).max(initial=0))
    if not gap or np.isinf(gap):
        return gap
    return gap / max(float(_sizes(a, b).max()), _SMALLEST_SIZE)


def differences(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of each element. Equal infinities do not differ."""
    if a.dtype.kind in "OSU" or b.dtype.kind in "OSU":
        return np.where(a == b, 0.0, np.inf)
    if a.dtype.kind in "iub" and b.dtype.kind in "iub":
        # float64 cannot tell all int64s apart.
        return np.asarray(np.maximum(np.abs(a.astype(float) - b.astype(float)), a != b))
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.asarray(np.abs(a - b))
    if np.isnan(gaps).any():
        gaps = np.where(a == b, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf))
    return gaps


def _sizes(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind in "OSUb" or b.dtype.kind in "OSUb":
        return np.ones(a.shape)
    return np.asarray(np.nan_to_num(np.maximum(np.abs(a), np.abs(b)), nan=0, posinf=0))


def is_discrete(array: np.ndarray) -> bool:
    """Integers, text, or floats that only hold integers, as ids do after a cast."""
    if array.dtype.kind != "f":
        return array.dtype.kind != "c"
    return bool(np.abs(array).max(initial=0) < _LARGEST_EXACT_INTEGER and (array == np.rint(array)).all())


def masked_on_both_sides(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where both hold a number that stands for minus infinity, such as -1e4, -1e9 or the least float."""
    if a.dtype.kind != "f" or b.dtype.kind != "f" or not (a < -SMALLEST_MASK / 2).any():
        return np.zeros(a.shape, bool)
    ours, theirs = _mask_constants(a), _mask_constants(b)
    is_same = np.isclose(a, b, rtol=16 * EPSILON, atol=0)
    return np.asarray((ours > 0) & (theirs > 0) & ((ours != theirs) | is_same))


def _mask_constants(array: np.ndarray) -> np.ndarray:
    """The round number that each element is within a percent of, negated. Zero where there is none."""
    sizes = np.clip(-np.nan_to_num(array.astype(float)), 1, 1e30)
    found = np.zeros(array.shape)
    powers_of_ten = 10 ** np.floor(np.log10(sizes * 1.02))
    for constant in (powers_of_ten, 2 * powers_of_ten, 2 ** np.rint(np.log2(sizes))):
        is_near = (constant >= SMALLEST_MASK) & (np.abs(sizes - constant) < constant / 100)
        found = np.where(is_near, constant, found)
    return found


class OutputDifference:
    """One output of two models, in one layout. Each column is held to its own size, and integers are exact."""

    def __init__(self, ours: np.ndarray, theirs: np.ndarray, ignored: np.ndarray) -> None:
        self.ignored = ignored | masked_on_both_sides(ours, theirs)
        self.is_discrete = is_discrete(ours) and is_discrete(theirs)
        self.gaps = self._counted(differences(ours, theirs))
        self.sizes = self._counted(_sizes(ours, theirs))
        self.noise = np.zeros_like(self.gaps)

    def _counted(self, array: np.ndarray) -> np.ndarray:
        return np.atleast_1d(np.where(self.ignored, 0, array))

    @property
    def overall(self) -> float:
        """The largest difference, over the largest value."""
        return float(self.gaps.max(initial=0)) / max(float(self.sizes.max(initial=0)), _SMALLEST_SIZE)

    def add_noise(self, before: np.ndarray, after: np.ndarray) -> None:
        moved = self._counted(differences(before, after))
        self.noise = np.maximum(self.noise, moved if self.is_discrete else np.nan_to_num(moved, posinf=0))

    def gap(self, margin: float, floor: float, least_size: float, rtol: float | None) -> Gap:
        """In the column that is worst. `margin` times the noise is allowed, and `floor` times the size."""
        if not self.gaps.size:
            return Gap(0.0, 0.0)
        whole = max(float(self.sizes.max()), _SMALLEST_SIZE)
        if self.is_discrete:
            # An element that rounding alone can flip, as at a tie in an argmax, is no evidence.
            return Gap(float(self.gaps.max(initial=0, where=self.noise == 0)) / max(whole, 1), 0.0)
        found = []
        for axis in range(min(1, self.gaps.ndim - 1), self.gaps.ndim):
            others = tuple(other for other in range(self.gaps.ndim) if other != axis)
            sizes = np.maximum(self.sizes.max(others).astype(float), max(min(least_size, whole), _SMALLEST_SIZE))
            errors = self.gaps.max(others) / sizes
            allowed = np.maximum(margin * self.noise.max(others) / sizes, floor)
            if rtol is not None:
                allowed = np.clip(allowed, rtol, rtol * whole / sizes)
            worst = np.argmax(errors / np.maximum(allowed, _SMALLEST_SIZE))
            found.append(Gap(float(errors[worst]), float(allowed[worst])))
        return max(found, key=lambda gap: gap.excess)


def short(number: float, digits: int = 1) -> str:
    """Like 2e-3."""
    mantissa, _, exponent = f"{number:.{digits - 1}e}".partition("e")
    if not exponent or not number or int(exponent) >= -1:
        return f"{number:.{max(digits, 2)}g}"
    return f"{float(mantissa):g}e{int(exponent)}"
