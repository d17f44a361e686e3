"""Traces a live model's Python code as an export would, and keeps nothing of that in the model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from bridge.keras_model import trial_calls, trial_effects
from bridge.keras_model.reached_values import ReachedValues
from bridge.tf import _function_graphs, _private


def of_model(model: Any, reached: ReachedValues) -> list[Any]:
    """Concrete functions of a Keras model at inference."""

    def call(*inputs: Any) -> Any:
        return model(*inputs, **trial_calls.at_inference(model))

    of_pixels = ("uint8",) if "convert_image_dtype" in reached.text.words else ()  # which does nothing to floats
    attempts = trial_calls.inputs_of(model, tf.TensorSpec, (*of_pixels, *trial_calls.DTYPES))
    return _tried(lambda: tf.function(call), attempts, reached)


def of_function(function: Any, reached: ReachedValues) -> list[Any]:
    """Likewise of a `tf.function`. With no signature, it is tried on tensors of any shape."""
    attempts = [function.input_signature]
    if function.input_signature is None:
        names = _private.required_arguments(function)
        attempts = [_guessed(names, dtype) for dtype in trial_calls.DTYPES]
    return _tried(lambda: _private.untraced_copy(function), attempts, reached)


def _guessed(names: list[str], dtype: str) -> list[Any]:
    return [False if "train" in name else tf.TensorSpec(None, dtype) for name in names]


def _tried(make: Callable[[], Any], attempts: Iterable[Any], reached: ReachedValues) -> list[Any]:
    owners = (*reached.named.values(), *trial_effects.models_in(reached))
    held = [function for owner in filter(_is_trackable, owners) for function in _function_graphs.written(owner)]
    functions = {id(function): function for function in (*held, *filter(_private.is_function, owners))}

    def trace(inputs: Any) -> Any:
        with ExitStack() as stack, tf.variable_creator_scope(trial_effects.refuse_to_build):
            stack.callback(tf.get_logger().setLevel, tf.get_logger().level)
            tf.get_logger().setLevel("ERROR")  # its advice would be about a call that the user did not make
            for function in functions.values():
                stack.enter_context(_private.without_new_traces(function))
            return make().get_concrete_function(*inputs)

    return trial_calls.traces(trace, attempts, reached)


def _is_trackable(obj: Any) -> bool:
    return issubclass(type(obj), _private.Trackable)
