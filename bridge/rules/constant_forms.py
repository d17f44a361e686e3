"""Whether a constant's values look as if they were worked out from weights, or as if someone wrote them down."""

from __future__ import annotations

from bridge.core import dtypes
from bridge.core.lazy import np
from bridge.core.sources import Source
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import ROUNDING

_SIDE = 64  # of the corner that is looked at. A vector has that many squared
_DIGITS = 4
_LARGEST = 1e30  # anything larger stands for infinity
_TERMS = 4  # of a recurrence. A window such as Hann's needs that many
_NOISE = 1e-5  # in a sinusoid that was worked out in float32


def look_learned(constant: Source) -> bool:
    """Unlike typed numbers, distances, frequencies and sinusoids. A mask's or a basis's first row has two values."""
    if not dtypes.is_inexact(constant.dtype):
        return False
    values = _corner(constant)
    if not values.any():
        return max(constant.shape) > _SIDE
    lines = [_first_line(values, axis) for axis in range(values.ndim)]
    if are_typed(values) or (values.ndim > 1 and len(np.unique(lines[-1])) < min(3, len(lines[-1]))):
        return False
    noise = max(_NOISE, model_numbers.tolerance_of(constant.dtype) / 4)
    return not any(_follows_a_recurrence(line, noise) for line in lines)


def are_typed(values: np.ndarray, tolerance: float = ROUNDING) -> bool:
    """Each has few digits, or is made of such a number as `1 / 9`, `sqrt(2 / 27)`, `log(100)` and `2 * pi` are."""
    values = values[(values != 0) & (abs(values) < _LARGEST)]
    with np.errstate(all="ignore"):
        for form in (values, 1 / values, values**2, values**-2, np.exp(values + (abs(values) < 1)), values / np.pi):
            scaled = form * 10 ** (_DIGITS - 1 - np.floor(np.log10(abs(form))))
            if np.allclose(scaled, scaled.round(), rtol=2 * tolerance, atol=0):
                return True
    return False


def is_a_ragged_mask(constant: Source) -> bool:
    """As pruning makes. A triangle or a half changes once along each axis, and a band or a checkerboard repeats."""
    mask = _corner(constant)
    if not np.isin(mask, (-1, 0, 1)).all():
        return False
    changes_once = all(np.count_nonzero(np.diff(mask, axis=axis), axis=axis).max() < 2 for axis in range(mask.ndim))
    step = 2 if mask.ndim == 1 else 1
    earlier, later = (mask[(part,) * mask.ndim] for part in (slice(None, -step), slice(step, None)))
    return not (changes_once or np.array_equal(earlier, later))


def _corner(constant: Source) -> np.ndarray:
    side = _SIDE if sum(size > 1 for size in constant.shape) > 1 else _SIDE**2
    values = constant.read(tuple((0, min(size, side)) for size in constant.shape))
    return np.atleast_1d(values.view(dtypes.to_numpy(constant.dtype)).real.astype(np.float64).squeeze())


def _first_line(values: np.ndarray, axis: int) -> np.ndarray:
    """Lines of zeros are padding."""
    lines = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
    return np.asarray(lines[lines.any(axis=1).argmax()])


def _follows_a_recurrence(line: np.ndarray, noise: float) -> bool:
    """Each value is one sum of the few before it."""
    if len(line) < _TERMS or np.count_nonzero(line) < len(line) - 2 or not np.isfinite(line).all():
        return False
    if np.allclose(np.diff(line), line[1] - line[0], rtol=1e-2, atol=0):
        return True
    windows = np.lib.stride_tricks.sliding_window_view(line, min(_TERMS, len(line) // 2))
    strengths = np.linalg.svd(windows, compute_uv=False)
    return bool(strengths[-1] < noise * strengths[0])
