"""Whether a constant's values look as if they were worked out from weights, or as if someone wrote them down."""

from __future__ import annotations

from fractions import Fraction
from functools import lru_cache
from math import e, frexp, isclose, log, log2, pi, prod, sqrt, tau

from bridge.core import dtypes
from bridge.core.lazy import np
from bridge.core.sources import Source
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import ROUNDING, Number

CHANNELS = 3  # an array with no longer axis is part of a formula, as a matrix between colour spaces is
_SIDE = 64  # of the corner that is looked at. A vector has that many squared
_MOST_TYPED, _DENOMINATOR = 8, 16
_LARGEST_COUNT, _LARGEST_RATIO = 2**16, 2**14
_EPSILON = 2e-3
_LARGEST = 1e30  # anything larger stands for infinity
_TERMS = 4  # of a recurrence. A window such as Hann's needs that many
_NOISE = 1e-5  # in a sinusoid that was worked out in float32
_OF_CODES = ("int8", "uint8")  # wider integers are ids
_SELU = (1.6732632423543772, 1.0507009873554805)
_OF_ACTIVATIONS = (0.044715, sqrt(2 / pi), 1.702, 1 / 6, *_SELU, prod(_SELU))
_OF_MATHEMATICS = (e, log(2), log(10), log(tau), log(tau) / 2, sqrt(tau), pi / 180)
_OF_IMAGES = (255, 127.5, 1000 * 2**-23)  # the last is the least sum of weights in JAX's resizing
_WIDTHS = [odd << shift for odd in (1, 3, 5) for shift in range(13)]


class ConstantValues:
    """A corner of an array, without its axes of one."""

    def __init__(self, constant: Source) -> None:
        self.constant = constant
        side = _SIDE if sum(size > 1 for size in constant.shape) > 1 else _SIDE**2
        corner = constant.read(tuple((0, min(size, side)) for size in constant.shape))
        self.values = corner.view(dtypes.to_numpy(constant.dtype)).real.astype(np.float64).squeeze()

    def look_measured(self) -> bool:
        return dtypes.is_inexact(self.constant.dtype) and self.look_learned() and not self._are_typed()

    def _are_typed(self) -> bool:
        """A corner of zeros may be padding."""
        return bool(self.values.any()) and _are_typed(np.unique(self.values))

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

    def are_a_ragged_mask(self) -> bool:
        return bool(np.isin(self.values, (-1, 0, 1)).all()) and self.are_ragged()

    def are_ragged(self) -> bool:
        """A triangle or a half changes once along each axis, and a band or a checkerboard repeats."""
        values = self.values
        if max(values.shape, default=0) <= CHANNELS:
            return False
        axes = range(values.ndim)
        changes_once = all(np.count_nonzero(np.diff(values, axis=axis), axis=axis).max() < 2 for axis in axes)
        step = 2 if values.ndim == 1 else 1
        earlier, later = (values[(part,) * values.ndim] for part in (slice(None, -step), slice(step, None)))
        return not (changes_once or np.array_equal(earlier, later))


@lru_cache(maxsize=1024)  # each layer repeats its epsilon
def looks_measured(number: Number, is_on_a_weight: bool) -> bool:
    return not (_is_typed(number) or (not is_on_a_weight and _is_of_a_formula(number)))


def _is_typed(number: Number) -> bool:
    """It may also be a ratio, as LoRA's scale is. In half precision any number is one, and an epsilon is rounded."""
    value = number.amount
    if not 0 < abs(value) < _LARGEST:
        return True
    if number.tolerance > ROUNDING:
        is_an_epsilon = abs(value) < _EPSILON and isclose(value, float(f"{value:.1g}"), rel_tol=2 * number.tolerance)
        is_a_range = value.is_integer() and isclose(abs(value), 2 ** round(log2(abs(value))), rel_tol=number.tolerance)
        return is_an_epsilon or is_a_range or value == float(f"{value:.2g}")
    is_a_count = value.is_integer() and abs(value) < _LARGEST_COUNT
    return is_a_count or _are_typed(np.array([value])) or _is_a_ratio(value) or _is_a_ratio(value**2)


def _is_a_ratio(value: float) -> bool:
    """Of small numbers. Any large value is near some ratio."""
    ratio = Fraction(value).limit_denominator(_DENOMINATOR)
    return abs(ratio.numerator) * ratio.denominator <= _LARGEST_RATIO and isclose(value, ratio, rel_tol=ROUNDING)


def _is_of_a_formula(number: Number) -> bool:
    """Libraries apply these to results. Half precision hides the digits of a width's root, and of a short number."""
    size = abs(number.amount)
    known = [*_OF_ACTIVATIONS, *_OF_MATHEMATICS, *_OF_IMAGES]
    if number.tolerance > ROUNDING:
        known += [float(f"{size:.1g}"), *map(sqrt, _WIDTHS)]
    tolerance = max(ROUNDING, number.tolerance / 2)
    # A dtype's epsilon, or 1 less that.
    is_a_limit = frexp(np.float32(size))[0] == 0.5 or isclose(size, 1, abs_tol=_NOISE)
    return is_a_limit or any(isclose(form, each, rel_tol=tolerance) for each in known for form in (size, 1 / size))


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
