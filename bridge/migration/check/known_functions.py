"""Activations and poolings, recognised by what they do to the numbers, and so however they are spelled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import erf

import numpy as np

from bridge.migration.check.distances import distance, short

Function = Callable[[np.ndarray], np.ndarray]

_SAMPLE = 128
_SAME = 2e-6
_SOFT_CAPS = (5, 10, 15, 20, 30, 50, 100)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _elu(x: np.ndarray, alpha: float = 1.0) -> np.ndarray:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


# Of two that give the same on some values, the earlier is named.
_ACTIVATIONS: dict[str, Function] = {
    "relu": lambda x: np.maximum(x, 0),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "GELU": lambda x: x * (1 + np.vectorize(erf)(x / 2**0.5)) / 2,
    "GELU with tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "quick GELU": lambda x: x * _sigmoid(1.702 * x),
    "silu (swish)": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "elu": _elu,
    "selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "softplus": lambda x: np.logaddexp(0, x),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "squared relu": lambda x: np.maximum(x, 0) ** 2,
    "a hard sigmoid with the slope 1/6": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "a hard sigmoid with the slope 0.2": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "hard swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}
_OVER_AN_AXIS: dict[str, Function] = {
    "softmax": lambda x: np.exp(x - np.logaddexp.reduce(x)),
    "log softmax": lambda x: x - np.logaddexp.reduce(x),
    "L2 normalisation": lambda x: x / np.linalg.norm(x),
    "a division by the sum, which normalises": lambda x: x / np.abs(x).sum(),
}


def activation(before: np.ndarray, after: np.ndarray) -> str:
    """The name of the function that takes one array to the other. Empty if it is none that is known."""
    if before.size != after.size:
        return ""
    order = np.argsort(before, axis=None)
    sample = order[np.linspace(0, len(order) - 1, min(len(order), _SAMPLE)).astype(int)]
    x, y = before.ravel()[sample].astype(float), after.ravel()[sample].astype(float)
    if not np.isfinite(x).all() or distance(x, y) <= _SAME:
        return ""
    for name, function in _ACTIVATIONS.items():
        if distance(function(x), y) <= _SAME:
            return name
    if x[0] < 0 < x[-1] and distance(np.where(x > 0, x, x * y[0] / x[0]), y) <= _SAME and 0 < y[0] / x[0] < 1:
        return f"leaky relu with the slope {short(y[0] / x[0], 3)}"
    alpha = y[0] / np.expm1(x[0]) if x[0] < 0 < x[-1] else 0
    if alpha > 0 and distance(_elu(x, alpha), y) <= _SAME:
        return f"elu with the alpha {short(alpha, 3)}"
    for cap in _SOFT_CAPS:
        if distance(cap * np.tanh(x / cap), y) <= _SAME:
            return f"a soft cap at {cap}"
    return _over_an_axis(before, after)


def _over_an_axis(before: np.ndarray, after: np.ndarray) -> str:
    if before.shape != after.shape:
        return ""
    for axis in reversed(range(before.ndim)):
        line = tuple(slice(None) if other == axis else -1 for other in range(before.ndim))
        for name, function in _OVER_AN_AXIS.items():
            with np.errstate(all="ignore"):
                if before.shape[axis] > 1 and distance(function(before[line].astype(float)), after[line]) <= _SAME:
                    return name if axis == before.ndim - 1 else f"{name} over axis {axis}"
    return ""


def pooling(before: np.ndarray, after: np.ndarray) -> str:
    """The name of the way in which all the positions of one array become the other."""
    if before.ndim < 3 or before.size <= after.size:
        return ""
    for name, pooled in poolings(before):
        if pooled.size == after.size and distance(pooled.ravel(), after.ravel()) <= 4 * _SAME:
            return name
    return ""


def poolings(array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    positions = array.reshape(len(array), -1, array.shape[-1])
    yield "the mean", positions.mean(1)
    yield "the sum", positions.sum(1)
    yield "the maximum", positions.max(1)
    yield "the first position", positions[:, 0]
    yield "the last position", positions[:, -1]
