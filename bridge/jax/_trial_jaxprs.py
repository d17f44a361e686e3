"""The numbers in the code of a Keras model on the JAX backend, from a trial call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from bridge.jax._keras_variables import keras
from bridge.keras_model import model_numbers, own_code, trial_calls
from bridge.keras_model.model_numbers import Number, NumberUse, Standing
from bridge.keras_model.own_code import OwnScopes
from bridge.keras_model.reached_values import ReachedValues

_ANY_SIZE = 3
_COPIES = ("broadcast_in_dim", "convert_element_type", "reshape", "device_put")


def numbers(model: Any, reached: ReachedValues) -> list[Number]:
    """JAX spells most operations otherwise than TF does, so these do not say what is done with each."""

    def call(values: list[Any], inputs: list[Any]) -> Any:
        with keras().StatelessScope(state_mapping=zip(model.variables, values, strict=True)):
            return model(*inputs, **trial_calls.at_inference(model))

    values = [_spec(variable.shape, variable.dtype) for variable in model.variables]
    traced = trial_calls.first_trace(
        lambda inputs: jax.make_jaxpr(call)(values, inputs), trial_calls.inputs_of(model, _spec), reached
    )
    if traced is None:
        return []
    scopes = OwnScopes(model)
    found = [model_numbers.mark(name, NumberUse.UNSEEN) for name in scopes.names]
    for scope, constant in _constants(traced.jaxpr, traced.consts, ""):
        if scope and f"{scope}/" in scopes and "float" in constant.dtype.name:
            found.append(model_numbers.of_values(model.name, Standing.INNER, NumberUse.IN_REACH, constant))
        found += own_code.explanation(constant)
    return found


def _spec(shape: tuple[int | None, ...], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(tuple(_ANY_SIZE if size is None else size for size in shape), dtype)


def _constants(jaxpr: Any, consts: list[Any], outer: str) -> Iterator[tuple[str, np.ndarray]]:
    """With the scopes that use them. A size, such as the one that a mean divides by, is none."""
    known = dict(zip(jaxpr.constvars, consts, strict=False))
    sizes = {size for step in jaxpr.eqns for given in step.invars for size in getattr(given.aval, "shape", ())}
    for step in jaxpr.eqns:
        scope = f"{outer}/{step.source_info.name_stack}"
        given = [operand.val if isinstance(operand, core.Literal) else known.get(operand) for operand in step.invars]
        if step.primitive.name in _COPIES and given[0] is not None:
            known[step.outvars[0]] = given[0]
            continue
        for values in map(np.asarray, filter(_is_real, given)):
            is_a_size = not values.ndim and values.item() in sizes
            yield "" if is_a_size else scope, values
        for inner in core.jaxprs_in_params(step.params):
            yield from _constants(inner, [], scope)


def _is_real(value: Any) -> bool:
    """Not a key, a mask or a complex number."""
    kind = str(getattr(value, "dtype", type(value).__name__))
    return ("float" in kind or "int" in kind) and bool(np.size(value))
