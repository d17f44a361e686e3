"""Keras's layers over images and sequences: convolutions, pooling, padding and resizing. Each has its channels last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce, wraps

import numpy as np

from bridge.core.regions import Shape
from bridge.migration.trace.keras_config.layer_call import LayerCall, integers
from bridge.migration.trace.keras_config.sketch import NotUnderstood, SketchArray, padded, taps, window_counts
from bridge.migration.trace.operations import Padding, WindowKind, WindowOp


def _has_channels_first(call: LayerCall) -> bool:
    return bool(call.option("data_format") == "channels_first")


def _spatial(layer: Callable[[LayerCall, SketchArray], SketchArray]) -> Callable[[LayerCall], SketchArray]:
    @wraps(layer)
    def either_way(call: LayerCall) -> SketchArray:
        if call.x.rank < 3:
            raise NotUnderstood(f"its input has the shape {call.x.shape}")
        if not _has_channels_first(call):
            return layer(call, call.x)
        return layer(call, call.x.moved(1, -1)).moved(-1, 1)

    return either_way


def _padding(call: LayerCall, x: SketchArray, window: Sequence[int], strides: Shape, dilations: Shape) -> Padding:
    mode = call.option("padding", "valid")
    pairs = []
    if mode not in ("valid", "same", "causal", "full") or len(window) != x.rank - 2:
        raise NotUnderstood(f"its padding is {mode!r:.40}, with the window {tuple(window)}")
    for size, width, stride, gap in zip(x.shape[1:-1], window, strides, dilations, strict=True):
        reach = (width - 1) * gap
        needed = max(0, (size - 1) // stride * stride + reach + 1 - size)
        # Theano pads by half a window whatever the stride.
        same = ((reach + 1) // 2, reach // 2) if call.dialect.is_theano else (needed // 2, needed - needed // 2)
        pairs.append({"valid": (0, 0), "same": same, "causal": (reach, 0), "full": (reach, reach)}[mode])
    return tuple(pairs)


def _flipped(kernel: SketchArray) -> SketchArray:
    return reduce(lambda part, axis: part.cut(axis, slice(None, None, -1)), range(kernel.rank - 2), kernel)


def _kernel(call: LayerCall, x: SketchArray, role: str = "kernel") -> SketchArray:
    kernel = call.weight(role)
    if call.dialect.is_keras_1 and kernel.rank == x.rank + 1 == 4:  # one dimension was computed as two
        if kernel.shape[1:3] != (1, x.shape[-1]):
            kernel = kernel.transpose((2, 3, 1, 0))
        kernel = kernel.reshape((kernel.shape[0], *kernel.shape[2:]))
    elif call.dialect.is_keras_1 and _has_channels_first(call):
        kernel = kernel.transpose((*range(2, kernel.rank), 1, 0))
    if kernel.rank != x.rank:
        raise NotUnderstood(f"the kernel {kernel.shape} does not fit {x.shape}")
    return _flipped(kernel) if call.dialect.is_theano else kernel


def _convolved(call: LayerCall, x: SketchArray, kernel: SketchArray) -> SketchArray:
    strides, dilations = (call.integers(name, 1, x.rank - 2, least=1) for name in ("strides", "dilation_rate"))
    return x.convolve(kernel, _padding(call, x, kernel.shape[:-2], strides, dilations), strides, dilations)


def _by_channel(call: LayerCall, x: SketchArray) -> SketchArray:
    kernel = _kernel(call, x)
    return _convolved(call, x, kernel.reshape((*kernel.shape[:-2], 1, -1)))


@_spatial
def convolution(call: LayerCall, x: SketchArray) -> SketchArray:
    return call.activated(call.biased(_convolved(call, x, _kernel(call, x))))


@_spatial
def depthwise(call: LayerCall, x: SketchArray) -> SketchArray:
    return call.activated(call.biased(_by_channel(call, x)))


@_spatial
def separable(call: LayerCall, x: SketchArray) -> SketchArray:
    ones, none = (1,) * (x.rank - 2), ((0, 0),) * (x.rank - 2)
    mixed = _by_channel(call, x).convolve(_kernel(call, x, "pointwise_kernel"), none, ones, ones)
    return call.activated(call.biased(mixed))


@_spatial
def transposed(call: LayerCall, x: SketchArray) -> SketchArray:
    if call.dialect.is_keras_1:
        raise NotUnderstood("Keras 1's releases differ in how they lay out its kernel")
    kernel = _flipped(_kernel(call, x)).moved(-1, -2)
    count = x.rank - 2
    pairs = []
    strides, dilations = (call.integers(name, 1, count, least=1) for name in ("strides", "dilation_rate"))
    extras = call.integers("output_padding", -1, count)
    for width, stride, gap, extra in zip(kernel.shape, strides, dilations, extras, strict=False):
        reach = (width - 1) * gap
        if call.option("padding") != "same":
            pairs.append((reach, reach + extra if extra >= 0 else max(reach, stride - 1)))
        else:
            total = stride - 1 + reach if extra < 0 else 2 * reach - (reach + 1) // 2 * 2 + extra
            before = reach - max(0, 2 * reach - total) // 2
            pairs.append((before, total - before))
    return call.activated(call.biased(x.convolve(kernel, tuple(pairs), (1,) * count, dilations, strides)))


@_spatial
def pooling(call: LayerCall, x: SketchArray) -> SketchArray:
    window = call.integers("pool_size", 2, x.rank - 2, least=1)
    ones = (1,) * len(window)
    if call.dialect.is_theano and call.option("padding") == "same":
        call.doubts.append("Theano pads a pooling in a way of its own")
    strides = call.integers("strides", window, len(window), least=1)
    padding = _padding(call, x, window, strides, ones)
    counts = window_counts(x.shape[1:-1], window, padding, strides, ones)

    def pooled(values: np.ndarray, function: np.ufunc, blank: float) -> np.ndarray:
        return reduce(
            function, (seen for _, seen in taps(padded(values, padding, blank), window, strides, ones, counts))
        )

    def run(values: np.ndarray) -> np.ndarray:
        if call.config.kind.startswith("Max"):
            return pooled(values, np.maximum, -np.inf)
        return np.asarray(pooled(values, np.add, 0) / pooled(np.ones_like(values), np.add, 0))

    kind = WindowKind.MAX_POOL if call.config.kind.startswith("Max") else WindowKind.AVERAGE_POOL
    return x.sketch.emit(run, WindowOp, [x], (x.shape[0], *counts, x.shape[-1]), kind, padding, window, strides)


def global_pooling(call: LayerCall) -> SketchArray:
    x = call.x
    axes = range(2, x.rank) if _has_channels_first(call) else range(1, x.rank - 1)
    pooled = x.reduce(np.max if "Max" in call.config.kind else np.mean, axes)
    return pooled if call.option("keepdims") else pooled.reshape((x.shape[0], -1))


@_spatial
def margins(call: LayerCall, x: SketchArray) -> SketchArray:
    name, sign = ("cropping", -1) if call.config.kind.startswith("Cropping") else ("padding", 1)
    given = call.option(name)
    count = x.rank - 2
    if not isinstance(given, list):
        given = [given] * count
    elif len(given) == 2 * count:
        given = [given[at : at + 2] for at in range(0, len(given), 2)]
    padding = tuple((sign * pair[0], sign * pair[1]) for pair in (integers(own, name, 2) for own in given))
    if len(padding) != count:
        raise NotUnderstood(f"its {name} does not fit {x.shape}")
    sizes = [size + sum(pair) for size, pair in zip(x.shape[1:-1], padding, strict=True)]
    return x.slide(
        WindowKind.PAD, (x.shape[0], *sizes, x.shape[-1]), padding, lambda values: padded(values, padding, 0)
    )


@_spatial
def upsampling(call: LayerCall, x: SketchArray) -> SketchArray:
    factors = call.integers("size", 2, x.rank - 2, least=1)
    method = call.option("interpolation", "nearest")
    if method == "bilinear" and call.dialect.version < (2, 4):
        call.doubts.append("before Keras 2.4, where bilinear samples lie depends on the backend and its release")
    if method not in ("nearest", "bilinear"):
        raise NotUnderstood(f"its interpolation is {method!r:.40}")

    def run(values: np.ndarray) -> np.ndarray:
        for axis, factor in enumerate(factors, 1):
            values = values.repeat(factor, axis) if method == "nearest" else _interpolated(values, factor, axis)
        return values

    sizes = [size * factor for size, factor in zip(x.shape[1:-1], factors, strict=True)]
    kind = WindowKind.RESIZE_NEAREST if method == "nearest" else WindowKind.RESIZE_LINEAR
    return x.slide(kind, (x.shape[0], *sizes, x.shape[-1]), (), run)


def _interpolated(values: np.ndarray, factor: int, axis: int) -> np.ndarray:
    size = values.shape[axis]
    at = np.clip((np.arange(size * factor) + 0.5) / factor - 0.5, 0, size - 1)
    low = at.astype(int)
    share = (at - low).astype(np.float32).reshape(-1, *[1] * (values.ndim - axis - 1))
    return np.asarray(values.take(low, axis) * (1 - share) + values.take(low + 1, axis, mode="clip") * share)
