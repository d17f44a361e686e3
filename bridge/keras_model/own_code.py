"""The Python code that a user wrote into a model, and the numbers that it may have where it cannot be traced."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from bridge.core.lazy import np
from bridge.keras_model import custom_options, given_arrays, model_numbers
from bridge.keras_model.live_layers import is_a, is_layer, is_stock
from bridge.keras_model.live_statics import layers_of
from bridge.keras_model.model_numbers import Number, NumberUse, Standing
from bridge.keras_model.reached_values import ReachedValues, is_of_a_library

CALLS = ("call", "__call__")
_GIVEN_FUNCTIONS = ("function", "activation", "recurrent_activation", "_standardize", "_split")


def of(obj: Any) -> list[Any]:
    """The methods by which a layer or a module is called, and the functions that it was given, unless stock."""
    bases = [vars(base) for base in type(obj).__mro__ if not is_stock(base)]
    methods = [base[name] for base in bases for name in CALLS if name in base]
    if not is_layer(obj):
        return methods
    if is_a(obj, "Lambda"):
        return [*methods, obj.function, *(obj.arguments or {}).values()]
    given = filter(callable, map(vars(obj).get, _GIVEN_FUNCTIONS))
    return methods + [code for code in given if not (isinstance(code, FunctionType) and is_of_a_library(code))]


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


def reached_by(objects: Iterable[Any]) -> ReachedValues:
    return ReachedValues(*(start for obj in objects for start in (obj, *of(obj))))


def numbers(owner: str, reached: ReachedValues) -> Iterator[Number]:
    """Any that may be a statistic. Code has many integers, so those count only in arithmetic."""
    for name, value in _values(reached):
        if statistics := custom_options.among({name: value}, any_name=False):
            yield from custom_options.numbers(owner, statistics, "")
        elif not custom_options.is_a_setting(name):
            if name:
                lists = custom_options.numbers(owner, {name: value}, "")
                yield from (number for number in lists if number.use is NumberUse.TOKENS)
            values = given_arrays.numeric(value)
            if values is not None and (values.dtype.kind == "f" or _is_an_operand(name, value, reached)):
                yield model_numbers.of_values(owner, Standing.INNER, NumberUse.IN_REACH, values)
    yield from explanations(reached)


def _is_an_operand(name: str, value: Any, reached: ReachedValues) -> bool:
    return isinstance(name or value, int | str) and (name or value) in reached.text.operands


def explanations(reached: ReachedValues) -> Iterator[Number]:
    """All of them, with no owner, so that they only account for another model's."""
    for _, value in _values(reached):
        if (values := given_arrays.numeric(value)) is not None:
            yield from explanation(values)


def explanation(values: np.ndarray) -> list[Number]:
    return [model_numbers.of_values("", Standing.HELD, NumberUse.UNKNOWN, values), *model_numbers.of_elements(values)]


def fingerprint(reached: ReachedValues) -> list[Any]:
    """It changes when the code might trace to other numbers."""
    plain = [value for _, value in _values(reached) if isinstance(value, bool | str)]
    code = [id(value) for value in reached.named.values() if isinstance(value, FunctionType)]
    return [*plain, *code, *numbers("", reached)]


def _values(reached: ReachedValues) -> Iterator[tuple[str, Any]]:
    for literal in sorted(reached.text.literals, key=repr):
        yield "", list(literal) if isinstance(literal, tuple) else literal
    yield from reached.given()
