"""One call of one layer: its inputs, its weights, and its options with their types checked."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bridge.core.regions import Shape
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.variables import KerasModel, KerasVariable
from bridge.migration.trace.keras_config.sketch import NotUnderstood, SketchArray
from bridge.migration.trace.operations import Pointwise

# What Keras 1 called the weights.
_SPELLINGS = {
    "kernel": ("W", "depthwise_kernel"), "bias": ("b",), "recurrent_kernel": ("U",), "embeddings": ("W",),
    "moving_mean": ("running_mean",), "moving_variance": ("running_std",), "alpha": ("alphas",),
}  # fmt: skip
_erf = np.vectorize(math.erf, otypes=[np.float32])


@dataclass(frozen=True)
class Dialect:
    """The release and backend of Keras that wrote a file."""

    version: tuple[int, ...]  # empty if the file does not say
    is_theano: bool  # whose convolutions flip their kernels

    @classmethod
    def of(cls, model: KerasModel) -> Dialect:
        release = re.match(r"([0-3])(?:\.(\d{1,3}))?", model.version)  # TensorFlow.js writes a version of its own
        numbers = release.groups("0") if release else ()
        return cls(tuple(map(int, numbers)), model.convention == "keras on theano")

    @property
    def is_keras_1(self) -> bool:
        return bool(self.version) and self.version < (2,)


class Tensors(list[SketchArray]):
    """The tensors in one keyword argument."""


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer. It remembers what has been read of it, so that nothing is ignored unnoticed."""

    config: LayerConfig
    x: SketchArray  # its first tensor
    inputs: Sequence[SketchArray]  # those that it was given by position
    keywords: Mapping[str, Any]
    entries: Sequence[KerasVariable]
    dialect: Dialect
    options_read: set[str] = field(default_factory=set)
    keywords_read: set[str] = field(default_factory=set)
    doubts: list[str] = field(default_factory=list)  # why its values may be wrong, though its structure is right

    def on(self, config: LayerConfig, *inputs: SketchArray) -> LayerCall:
        return replace(self, config=config, x=inputs[0], inputs=inputs, keywords={})

    def keyword(self, name: str) -> Any:
        self.keywords_read.add(name)
        return self.keywords.get(name)

    def tensors(self, name: str) -> list[SketchArray]:
        """Those in a keyword argument."""
        return self.keyword(name) if isinstance(self.keywords.get(name), Tensors) else []

    def within(self, start: str) -> LayerCall:
        """With only the weights of the sublayer whose name starts so."""
        inside = [entry for entry in self.entries if any(part.startswith(start) for part in entry.trail[1:-1])]
        return replace(self, entries=inside)

    def optional(self, role: str) -> SketchArray | None:
        found = [entry for entry in self.entries if entry.trail[-1] in (role, *_SPELLINGS.get(role, ()))]
        if len(found) > 1 or any("float" not in entry.source.dtype for entry in found):
            raise NotUnderstood(f"its {role} is quantized, or there are several")
        return self.x.sketch.weight(found[0].key, found[0].source.shape) if found else None

    def weight(self, role: str) -> SketchArray:
        if (found := self.optional(role)) is None:
            raise NotUnderstood(f"the file has no {role} for it")
        return found

    def biased(self, x: SketchArray) -> SketchArray:
        bias = self.optional("bias")
        return x if bias is None else x + bias

    def option(self, name: str, default: Any = None) -> Any:
        self.options_read.add(name)
        value = self.config.options.get(name)
        if isinstance(value, dict) and value.get("class_name") == "__tuple__":
            inner = value.get("config")
            value = inner.get("value") if isinstance(inner, dict) else value.get("items")
        return default if value is None else value

    def number(self, name: str, default: float) -> float:
        value = self.option(name, default)
        if not isinstance(value, int | float) or not abs(value) < 1e38:
            raise NotUnderstood(f"its {name} is not a number")
        return value

    def integers(self, name: str, default: Any = None, count: int | None = None, least: int = -64) -> Shape:
        return integers(self.option(name, default), name, count, least)

    def activated(self, x: SketchArray, option: str = "activation", default: str = "linear") -> SketchArray:
        name = self.option(option, default)
        if name == "hard_sigmoid":
            if not self.dialect.version:
                self.doubts.append("Keras's releases differ in hard_sigmoid, and the file does not name its own")
            slope = 1 / 6 if self.dialect.version >= (3,) else 0.2
            return (x * slope + 0.5).apply(Pointwise.CLAMP, np.clip, 0, 1)
        if not isinstance(name, str) or name not in ACTIVATIONS:
            raise NotUnderstood(f"its {option} is not one of Keras's usual ones")
        if name == "gelu" and () < self.dialect.version < (2, 4):
            self.doubts.append("its release of Keras had no gelu, so that is a function of the model's own")
        return ACTIVATIONS[name](x)


def integers(value: Any, name: str, count: int | None = None, least: int = -64) -> Shape:
    """One number stands for as many as are needed."""
    values = value if isinstance(value, list | tuple) else [value] * (count or 1)
    if count not in (None, len(values)) or not all(type(n) is int and least <= n < 1 << 24 for n in values):
        raise NotUnderstood(f"its {name} is {value!r:.60}")
    return tuple(values)


def relu(x: SketchArray) -> SketchArray:
    return x.apply(Pointwise.RELU, np.maximum, 0)


def leaky(x: SketchArray, slope: SketchArray | float) -> SketchArray:
    return relu(x) + x.apply(Pointwise.MINIMUM, np.minimum, 0) * slope


def elu(x: SketchArray, alpha: float = 1.0) -> SketchArray:
    return x.apply(Pointwise.ELU, lambda x: np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))))


def softmax(x: SketchArray, axes: Sequence[int] = (-1,)) -> SketchArray:
    powers = (x - x.reduce(np.max, axes)).apply(Pointwise.EXP, np.exp)
    return powers / powers.reduce(np.sum, axes)


def _sigmoid(x: SketchArray) -> SketchArray:
    return x.apply(Pointwise.SIGMOID, lambda x: 1 / (1 + np.exp(-x)))


def _softplus(x: SketchArray) -> SketchArray:
    return x.apply(Pointwise.SOFTPLUS, lambda x: np.logaddexp(x, 0))


ACTIVATIONS: dict[str, Callable[[SketchArray], SketchArray]] = {
    "linear": lambda x: x,
    "relu": relu,
    "relu6": lambda x: relu(x).apply(Pointwise.MINIMUM, np.minimum, 6),
    "leaky_relu": lambda x: leaky(x, 0.2),
    "elu": elu,
    "selu": lambda x: elu(x, 1.6732632423543772) * 1.0507009873554805,
    "tanh": lambda x: x.apply(Pointwise.TANH, np.tanh),
    "sigmoid": _sigmoid,
    **dict.fromkeys(("swish", "silu"), lambda x: x * _sigmoid(x)),
    **dict.fromkeys(("hard_swish", "hard_silu"), lambda x: x * (x + 3).apply(Pointwise.CLAMP, np.clip, 0, 6) / 6),
    "gelu": lambda x: x * 0.5 * ((x * math.sqrt(0.5)).apply(Pointwise.ERF, _erf) + 1),
    "softplus": _softplus,
    "softsign": lambda x: x / (x.apply(Pointwise.OTHER, np.abs) + 1),
    "mish": lambda x: x * _softplus(x).apply(Pointwise.TANH, np.tanh),
    "exponential": lambda x: x.apply(Pointwise.EXP, np.exp),
    "softmax": softmax,
    "log_softmax": lambda x: softmax(x).apply(Pointwise.LOG, np.log),
}
