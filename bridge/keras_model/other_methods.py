"""The numbers in the methods that users call for outputs, as they do an agent's `act`. These are never run."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from bridge.keras_model import code_text, custom_options, model_numbers, own_code, reached_numbers
from bridge.keras_model.custom_options import names_a_statistic
from bridge.keras_model.live_layers import is_a, is_layer, is_stock, is_wired, own_members
from bridge.keras_model.model_numbers import Number, NumberUse, Standing
from bridge.keras_model.reached_values import ReachedValues

_MODEL_LIBRARIES = ("transformers.", "huggingface_hub.", "keras_hub.", "keras_nlp.")
_OF_LOSSES = re.compile(
    "(^|_)(alpha|beta|gamma|lam|lambda|tau|kl|coef+|weight|discount|margin|clip|entropy|temperature)s?($|[_0-9])",
    re.IGNORECASE,
)


def numbers(obj: Any) -> Iterator[Number]:
    """Without those that its call has. A method stands higher if it uses weights, and there is no call."""
    methods = _plain_methods(obj)
    if not methods:
        return
    by_its_call = ReachedValues(obj)
    of_its_call = {number._replace(owner="") for number in reached_numbers.numbers("", by_its_call)}
    has_a_call = bool(own_code.of(obj)) or is_wired(obj)
    for name, method in methods.items():
        if (name, id(method)) in by_its_call.named:
            continue
        reached = ReachedValues(obj, method)
        uses_weights = _uses_weights(obj, reached)
        if own_code.trains(reached) or not (uses_weights or _takes_data(name, method, obj)):
            continue
        owner = f"{type(obj).__name__}.{name}"
        may_only_train = custom_options.names_a_helper_of_training(name)
        if may_only_train:
            reached.named = {
                key: value for key, value in reached.named.items() if not _weighs_a_loss(key[0], value, reached)
            }
        standing = Standing.OPTION if uses_weights and not (has_a_call or may_only_train) else Standing.INNER
        yield model_numbers.mark(owner, NumberUse.METHOD, standing)
        yield from (n for n in reached_numbers.numbers(owner, reached) if n._replace(owner="") not in of_its_call)


def of_uncalled(layers: Iterable[Any], traced: Iterable[Number]) -> Iterator[Number]:
    """The steps of those layers that their model's call does not get to, as it may not to a decoder."""
    called = {scope for number in traced if number.use is NumberUse.SCOPE for scope in number.value.split(",")}
    for layer in layers:
        is_idle = custom_options.is_idle_at_inference(type(layer).__name__)
        if called and model_numbers.scope_of(layer.name) not in called and not is_idle:
            owner = f"{layer.name}.{model_numbers.UNCALLED}"
            yield model_numbers.mark(owner, NumberUse.METHOD)
            yield from (n for n in reached_numbers.numbers(owner, ReachedValues(layer)) if n.use is NumberUse.APPLIED)


def _weighs_a_loss(name: str, value: Any, reached: ReachedValues) -> bool:
    """As in `self.beta * kl`, and not in `x - self.beta`."""
    is_named_so = bool(_OF_LOSSES.search(name)) and not names_a_statistic(name)
    return isinstance(value, int | float) and is_named_so and name not in reached.text.operands


def _plain_methods(obj: Any) -> dict[str, Any]:
    """Any function that it holds is one too. What a `tf.function` wraps is traced instead."""
    members = own_members(obj) | vars(obj)
    traced = [own_code.function_of(f) for f in members.values() if hasattr(type(f), "python_function")]
    found = {}
    for name, member in members.items():
        function = own_code.function_of(member)
        is_plain = function not in traced and type(member) is not property
        if function is not None and is_plain and _may_give_outputs(name, function, obj):
            found[name] = member
    return found


def _may_give_outputs(name: str, function: FunctionType, obj: Any) -> bool:
    if name.startswith("_") or name in own_code.CALLS or custom_options.names_training(name):
        return False
    is_an_override = any(hasattr(base, name) for base in type(obj).__mro__ if is_stock(base))  # as `get_config` is
    if is_an_override or str(function.__module__).startswith(_MODEL_LIBRARIES):
        return name.startswith("predict")
    return code_text.returns_a_value(function.__code__)


def _uses_weights(obj: Any, reached: ReachedValues) -> bool:
    named = (value for (name, _), value in reached.named.items() if name and value is not obj)
    return any(is_layer(value) or is_a(value, "Variable", "Module") for value in named)


def _takes_data(name: str, method: Any, obj: Any) -> bool:
    function = own_code.function_of(method)
    has_a_receiver = not (isinstance(method, staticmethod) or name in vars(obj))
    return function is not None and len(inspect.signature(function).parameters) > has_a_receiver
