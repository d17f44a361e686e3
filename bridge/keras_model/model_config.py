"""A model's configuration, in one form for every version of Keras. It is only data: nothing in it is decoded or run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from bridge.core import limits
from bridge.core.errors import Malformed

_KERAS_1_CLASSES = {"Deconvolution2D": "Conv2DTranspose", "TimeDistributedDense": "Dense"}
_KERAS_1_OPTIONS = {
    "border_mode": "padding", "subsample": "strides", "subsample_length": "strides", "atrous_rate": "dilation_rate",
    "inner_activation": "recurrent_activation", "pool_length": "pool_size", "stride": "strides", "length": "size",
}  # fmt: skip
_ORDERINGS = {"th": "channels_first", "tf": "channels_last"}
_OWN_MODULES = ("keras.", "tf_keras.", "tensorflow.")


@dataclass(eq=False)
class LayerConfig:
    """A layer, a model or an optimizer."""

    kind: str  # its class, by today's name
    options: Mapping[str, Any]
    calls: list[Any] = field(default_factory=list)  # its `inbound_nodes`
    layers: list[LayerConfig] = field(default_factory=list)  # of a model, or the cells of a stack
    inner: dict[str, LayerConfig] = field(default_factory=dict)  # what it wraps, by option
    is_custom: bool = False  # its class is known not to be Keras's, whatever it is called
    name: str = ""
    built_for: Any = None
    is_operation: bool = False  # Keras 3 does not count `x + y` as a layer
    supports_masking: bool | None = None  # only a live layer says so

    @property
    def is_functional(self) -> bool:
        return "input_layers" in self.options

    @property
    def is_model(self) -> bool:
        return self.is_functional or self.kind == "Sequential"

    @property
    def is_plain_model(self) -> bool:
        """A subclass of one may leave its layers out of its configuration."""
        return self.is_model and self.kind in ("Functional", "Model", "Sequential")

    @property
    def function(self) -> str:
        """Of one that is an operation, in any version of Keras."""
        if self.kind == "TFOpLambda":
            return str(self.options.get("function")).rpartition(".")[2]
        return snake_case(self.kind) if self.is_operation else ""

    @property
    def activation(self) -> str:
        """Empty unless it is one that has a name."""
        activation = self.options.get("activation")
        return activation if isinstance(activation, str) else ""

    @property
    def input_shape(self) -> Any:
        """With its batch, and None where a size is free."""
        shape = self.options.get("batch_shape") or self.options.get("batch_input_shape") or self.built_for
        return shape.get("items") if isinstance(shape, dict) else shape

    def walk(self) -> Iterator[LayerConfig]:
        yield self
        for child in (*self.layers, *self.inner.values()):
            yield from child.walk()


def parsed(node: Any, depth: int = 0) -> LayerConfig | None:
    """None for whatever is not the configuration of an object."""
    if not isinstance(node, dict) or not isinstance(node.get("class_name"), str):
        return None
    if depth > limits.NESTING // 2:
        raise Malformed("its configuration is nested too deeply")
    options = node.get("config")
    if isinstance(options, list):  # a Sequential, before Keras 2.2.3
        options = {"layers": options}
    if not isinstance(options, dict):
        return None
    options = {_KERAS_1_OPTIONS[key]: value for key, value in options.items() if key in _KERAS_1_OPTIONS} | options
    if ordering := _ORDERINGS.get(str(options.get("dim_ordering"))):
        options["data_format"] = ordering
    kind = node["class_name"].rpartition(">")[2]
    kind = _KERAS_1_CLASSES.get(kind) or re.sub(r"^(?:Atrous)?(Separable)?Convolution(?=\dD$)", r"\1Conv", kind)
    config = LayerConfig(kind, options, _listed(node.get("inbound_nodes")))
    config.is_custom = "module" in node and not f"{node['module']}.".startswith(_OWN_MODULES)
    config.is_custom |= ">" in node["class_name"] and not node["class_name"].startswith(("Keras>", "keras>"))
    if "module" in node:
        config.is_operation = str(node["module"]).startswith("keras.src.ops")
    else:  # in an .h5, where Keras 3 still records each call as a dict
        config.is_operation = "trainable" not in options and any(
            isinstance(call, dict) and "args" in call for call in config.calls
        )
    config.supports_masking = bool(node["supports_masking"]) if "supports_masking" in node else None
    config.name = next((name for name in (node.get("name"), options.get("name")) if isinstance(name, str)), "")
    if isinstance(built := node.get("build_config"), dict):
        config.built_for = built.get("input_shape")
    children = (parsed(child, depth + 1) for child in _listed(options.get("layers", options.get("cells"))))
    config.layers = [child for child in children if child is not None]
    for key, value in options.items():
        if not key.endswith(("initializer", "regularizer", "constraint", "dtype")) and (
            child := parsed(value, depth + 1)
        ):
            config.inner[key] = child
    return config


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


@lru_cache(1024)
def snake_case(kind: str) -> str:
    """What Keras calls an object of a class by default, and its place in a list."""
    words = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", kind))
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", words).lower()


def unnumbered(name: str) -> str:
    return re.sub(r"_\d+$", "", name)
