"""Whether a constant's values look as if they were worked out from weights, or as if someone wrote them down."""

from __future__ import annotations

from fractions import Fraction
from math import isclose, isfinite, prod

from bridge.core import dtypes
from bridge.core.lazy import np
from bridge.core.sources import Source
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import ROUNDING, Number

_SIDE = 64  # of the corner that is looked at. A vector has that many squared
_MOST_TYPED, _DENOMINATOR = 32, 16
_EPSILON = 2e-3
_LARGEST = 1e30  # anything larger stands for infinity
_TERMS = 4  # of a recurrence. A window such as Hann's needs that many
_NOISE = 1e-5  # in a sinusoid that was worked out in float32
_OF_CODES = ("int8", "uint8")  # wider integers are ids


class ConstantValues:
    """A corner of an array, without its axes of one."""

    def __init__(self, constant: Source) -> None:
        self.constant = constant
        side = _SIDE if sum(size > 1 for size in constant.shape) > 1 else _SIDE**2
        corner = constant.read(tuple((0, min(size, side)) for size in constant.shape))
        self.values = corner.view(dtypes.to_numpy(constant.dtype)).real.astype(np.float64).squeeze()

    def are_typed(self) -> bool:
        return _are_typed(np.unique(self.values))

    def look_learned(self) -> bool:
        """Unlike distances, frequencies and sinusoids."""
        values, dtype = self.values, self.constant.dtype
        if not (dtypes.is_inexact(dtype) or dtype in _OF_CODES):
            return False
        if not values.any():
            return values.size < prod(self.constant.shape)  # the corner may be padding
        lines = [_first_line(values, axis) for axis in range(values.ndim)]
        first = np.unique(lines[-1])
        starts_a_table = values.ndim > 1 and (len(first) == 1 or (len(first) == 2 and _are_typed(first)))
        if starts_a_table:
            return False
        noise = max(_NOISE, model_numbers.tolerance_of(dtype) / 4)
        return not any(_follows_a_recurrence(line, noise) for line in lines)

    def are_of_a_mask(self) -> bool:
        return bool(np.isin(self.values, (-1, 0, 1)).all())

    def are_ragged(self) -> bool:
        """A triangle or a half changes once along each axis, and a band or a checkerboard repeats."""
        values = self.values
        axes = range(values.ndim)
        changes_once = all(np.count_nonzero(np.diff(values, axis=axis), axis=axis).max() < 2 for axis in axes)
        step = 2 if values.ndim == 1 else 1
        earlier, later = (values[(part,) * values.ndim] for part in (slice(None, -step), slice(step, None)))
        return not (changes_once or np.array_equal(earlier, later))


def is_typed(number: Number) -> bool:
    """It may also be a ratio, as LoRA's scale is. In half precision any number is one, and an epsilon is rounded."""
    value = number.amount
    if not isfinite(value):
        return True
    if number.tolerance > ROUNDING:
        is_an_epsilon = abs(value) < _EPSILON and isclose(value, float(f"{value:.1g}"), rel_tol=2 * number.tolerance)
        return is_an_epsilon or value == float(f"{value:.2g}") or value.is_integer()
    nearest = {form: Fraction(form).limit_denominator(_DENOMINATOR) for form in (value, value**2)}
    return _are_typed(np.array([value])) or any(isclose(*pair, rel_tol=ROUNDING) for pair in nearest.items())


def _are_typed(values: np.ndarray) -> bool:
    """Each has few digits, or is made of such a number as `1 / 9`, `sqrt(2 / 27)`, `log(100)` and `2 * pi` are."""
    values = values[(values != 0) & (abs(values) < _LARGEST)]
    if len(values) > _MOST_TYPED:
        return False
    with np.errstate(all="ignore"):
        powers = np.exp(values) if (abs(values) > 1).all() else values  # those of small numbers are all near 1
        of_sizes = (values, 1 / values, values**-2)
        others = (values**2, powers, values / np.pi)
        return any(_have_digits(form, 4) for form in of_sizes) or any(_have_digits(form, 2) for form in others)


def _have_digits(values: np.ndarray, most: int) -> bool:
    scaled = values * 10 ** (most - 1 - np.floor(np.log10(abs(values))))
    return np.allclose(scaled, scaled.round(), rtol=ROUNDING, atol=0)


def _first_line(values: np.ndarray, axis: int) -> np.ndarray:
    """Lines of zeros are padding."""
    lines = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
    return np.asarray(lines[lines.any(axis=1).argmax()])


def _follows_a_recurrence(line: np.ndarray, noise: float) -> bool:
    """Each value is one sum of the few before it."""
    if len(line) < _TERMS or np.count_nonzero(line) < len(line) - 2 or not np.isfinite(line).all():
        return False
    if (line == line[0]).all():  # as a column of a row that is repeated is
        return False
    if np.allclose(np.diff(line), line[1] - line[0], rtol=1e-2, atol=0):
        return True
    windows = np.lib.stride_tricks.sliding_window_view(line, min(_TERMS, len(line) // 2))
    strengths = np.linalg.svd(windows, compute_uv=False)
    return bool(strengths[-1] < noise * strengths[0])
