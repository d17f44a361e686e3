"""What a live layer is and holds, in any version of Keras and on any backend. Keras is not imported."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

OWN_MODULES = ("keras", "tf_keras", "tensorflow")
# The lists in which each version keeps a layer's own weights, in the order in which it saves them.
_KERAS_3_WEIGHTS = ("_trainable_variables", "_non_trainable_variables")
_KERAS_2_WEIGHTS = ("_trainable_weights", "_non_trainable_weights")
# Keras's registers of what a layer holds, which it does not save by.
_REGISTERS = frozenset(
    {"_layers", "_operations", "_operations_by_depth", "_functional", "_input_layers", "_output_layers",
     "_self_tracked_trackables", "_self_unconditional_dependency_names", *_KERAS_3_WEIGHTS, *_KERAS_2_WEIGHTS}
)  # fmt: skip


def is_layer(obj: Any) -> bool:
    """In Keras 2, a metric is a layer too."""
    return hasattr(type(obj), "count_params") and is_a(obj, "Layer") and not is_a(obj, "Metric")


def is_a(layer: Any, *names: str) -> bool:
    return any(base.__name__ in names and base.__module__.startswith(OWN_MODULES) for base in type(layer).__mro__)


def is_stock(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in OWN_MODULES


def own_members(obj: Any) -> dict[str, Any]:
    """The methods and attributes of those of its classes that are not stock."""
    bases = [base for base in reversed(type(obj).__mro__) if not is_stock(base)]
    return {name: value for base in bases for name, value in vars(base).items()}


def is_wired(layer: Any) -> bool:
    return is_a(layer, "Functional", "Sequential")


def is_keras_2(layer: Any) -> bool:
    return _KERAS_2_WEIGHTS[0] in vars(layer)


def may_hold_layers(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping) or is_layer(value)


def attributes(layer: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name not in _REGISTERS}


def weights_of(layer: Any) -> list[Any]:
    with suppress(ValueError):  # Keras 2 raises this for a model that is not built
        return list(layer.weights)
    return []


def own_weights(layer: Any) -> list[Any]:
    lists = _KERAS_2_WEIGHTS if is_keras_2(layer) else _KERAS_3_WEIGHTS
    return [weight for name in lists for weight in getattr(layer, name, ())]
