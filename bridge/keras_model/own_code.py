"""The Python code that a user wrote into a model."""

from __future__ import annotations

from typing import Any

from bridge.keras_model import model_numbers
from bridge.keras_model.live_layers import is_layer, own_members
from bridge.keras_model.live_statics import layers_of
from bridge.keras_model.reached_values import ReachedValues, given_code

CALLS = ("call", "__call__")
_OF_TRAINING = {"apply_gradients", "minimize", "train_step", "train_on_batch"}


def of(obj: Any) -> list[Any]:
    """The methods by which a layer or a module is called, and the functions that it was given, unless stock."""
    methods = [method for name, method in own_members(obj).items() if name in CALLS]
    return methods + given_code(obj) if is_layer(obj) else methods


def trains(reached: ReachedValues) -> bool:
    return bool(_OF_TRAINING & reached.text.words) or {"gradient", "apply"} <= reached.text.words


def layers_in(model: Any) -> list[Any]:
    return [layer for layer in layers_of(model) if is_layer(layer) and of(layer)]


class OwnScopes:
    """Has the names of those operations of a model's trace that come from its own code, and from no stock layer."""

    def __init__(self, model: Any) -> None:
        self.names = [layer.name for layer in layers_in(model)]
        self._is_own = dict.fromkeys((model_numbers.family_of(layer.name) for layer in layers_of(model)), False)
        self._is_own |= dict.fromkeys(map(model_numbers.family_of, self.names), True)

    def __contains__(self, operation: str) -> bool:
        scopes = map(model_numbers.family_of, operation.split("/")[-2::-1])
        return next((self._is_own[scope] for scope in scopes if scope in self._is_own), bool(operation))
