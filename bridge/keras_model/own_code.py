"""The Python code that a user wrote into a model."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import filterfalse
from types import FunctionType, MethodType
from typing import Any

from bridge.keras_model import code_text, custom_options, model_numbers
from bridge.keras_model.code_text import CodeText
from bridge.keras_model.live_layers import is_layer, is_stock, own_members
from bridge.keras_model.live_statics import layers_of
from bridge.keras_model.reached_values import ReachedValues, given_code, is_of_a_library

CALLS = ("call", "__call__")
_OF_TRAINING = {"apply_gradients", "minimize", "train_step", "train_on_batch"}


def of(obj: Any) -> list[Any]:
    """The methods by which a layer or a module is called, and the functions that it was given, unless stock."""
    methods = [method for name, method in own_members(obj).items() if name in CALLS]
    return methods + given_code(obj) if is_layer(obj) else methods


def trains(reached: ReachedValues) -> bool:
    return bool(_OF_TRAINING & reached.text.words) or {"gradient", "apply"} <= reached.text.words


def attributes(obj: Any, is_target: bool) -> dict[str, Any]:
    """Those that may stand for options. Any may be left from the last call, so a save goes by their names."""
    return custom_options.among(without_idle(obj, vars(obj)), is_target)


def without_idle(obj: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that its class's code uses for training, and for nothing else."""
    kind: type = type(obj)
    idle = _used_only_to_train(kind)
    return {name: value for name, value in options.items() if name not in idle}


@lru_cache(maxsize=256)
def _used_only_to_train(kind: type) -> frozenset[str]:
    texts = _texts_of(kind)
    called = {word for name, text in texts if not custom_options.names_a_helper_of_training(name) for word in text.read}
    served: set[str] = set()
    trained: set[str] = set()
    for name, text in texts:
        trained |= text.in_training & text.words
        is_for_training = custom_options.names_a_helper_of_training(name) and name not in called
        (trained if is_for_training else served).update(text.read)
    drops = any({"dropout", "Dropout"} & text.words for _, text in texts)
    of_a_dropout = {"rate"} if drops and not any("rate" in text.applied for _, text in texts) else set()
    return frozenset(filterfalse(custom_options.names_a_statistic, (trained - served) | of_a_dropout))


def applied_settings(layer: Any) -> dict[str, Any]:
    """The attributes that would pass for sizes or settings of training, were they not in its call's arithmetic."""
    found = {}
    kind: type = type(layer)
    calls = [text for method, text in _texts_of(kind) if method in CALLS]
    for text in calls:
        for name in sorted(text.applied & vars(layer).keys()):
            is_a_setting = partial(custom_options.is_a_setting, name, vars(layer)[name])
            if is_a_setting() and not is_a_setting(True, name in text.divisors):
                found[name] = vars(layer)[name]
    return found


@lru_cache(maxsize=256)
def _texts_of(kind: type) -> list[tuple[str, CodeText]]:
    members = (member for base in filterfalse(is_stock, kind.__mro__) for member in vars(base).items())
    functions = ((name, function_of(member)) for name, member in members if name != "get_config")
    return [(name, code_text.of(function.__code__)) for name, function in functions if function]


def function_of(member: Any) -> FunctionType | None:
    """The user's function behind a method, however it is decorated."""
    member = member.python_function if hasattr(type(member), "python_function") else member
    member = member.fget if type(member) is property else member
    member = member.func if type(member) is partial else member
    member = member.__func__ if type(member) in (staticmethod, classmethod, MethodType) else member
    function = inspect.unwrap(member) if type(member) is FunctionType else None
    return function if isinstance(function, FunctionType) and not is_of_a_library(function) else None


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
