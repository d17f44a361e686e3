"""Calls a live model on symbolic inputs, to see the numbers in its code, and leaves it as it was."""

from __future__ import annotations

import inspect
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

from bridge.core.lazy import np
from bridge.keras_model import own_code
from bridge.keras_model.live_layers import is_a, is_keras_2, is_layer
from bridge.keras_model.live_statics import layers_of
from bridge.keras_model.model_numbers import Number
from bridge.keras_model.reached_values import ReachedValues

DTYPES = ("float32", "int32", "string")  # for inputs whose own were not recorded
_WITH_STATE = ("Tracker", "_local", "ListWrapper")  # in which Keras and TF keep more of a model
_DEEPEST = 3
_TRIED: WeakKeyDictionary[Any, tuple[list[Any], list[Number]]] = WeakKeyDictionary()
Traced = TypeVar("Traced")
MakeSpec = Callable[[tuple[int | None, ...], Any], Any]


def once(entry: Any, reached: ReachedValues, find: Callable[[], list[Number]]) -> list[Number]:
    """So that a training loop's saves pay for one trace, unless what the code goes by changes."""
    key = own_code.fingerprint(reached)
    if entry not in _TRIED or _TRIED[entry][0] != key:
        _TRIED[entry] = key, find()
    return _TRIED[entry][1]


def first_trace(trace: Callable[[Any], Traced], attempts: Iterable[Any], reached: ReachedValues) -> Traced | None:
    """None if the code takes none of these inputs, needs their values, or would have to make its weights."""
    with warnings.catch_warnings(action="ignore"), suppress(ValueError, TypeError):  # inputs that no spec describes
        for inputs in attempts:
            with _undone(reached), suppress(Exception):  # the user's code may raise anything
                return trace(inputs)
    return None


def models_in(reached: ReachedValues) -> list[Any]:
    """Its modules, optimizers, metrics and layers, with all that those layers hold."""
    found: dict[int, Any] = {}
    for obj in reached.named.values():
        if id(obj) not in found and is_a(obj, "AutoTrackable", "Layer", "BaseOptimizer", "Metric"):
            found |= {id(inner): inner for inner in (layers_of(obj) if is_layer(obj) else [obj])}
    return list(found.values())


@contextmanager
def _undone(reached: ReachedValues) -> Iterator[None]:
    """A call may count itself, keep symbolic values such as losses, or draw from a seeded run's generators."""
    of_python, of_numpy = random.getstate(), np.random.get_state(legacy=False)
    models = models_in(reached)
    before = [(held, _items(held)) for model in models for held in _containers(vars(model), 0)]
    for layer in filter(is_layer, models):
        if not layer.built and not hasattr(layer.build, "_is_default"):
            vars(layer)["build"] = refuse_to_build
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        for held, items in before:
            if list(map(id, _items(held))) != list(map(id, items)):
                _put_back(held, items)


def _containers(value: Any, depth: int) -> Iterator[Any]:
    if type(value).__name__ in _WITH_STATE:
        value = vars(value)
    if isinstance(value, list | dict | set | deque) and depth <= _DEEPEST:
        yield value
        if isinstance(value, dict):
            for inner in value.values():
                yield from _containers(inner, depth + 1)


def _items(held: Any) -> list[Any]:
    return [*held, *held.values()] if isinstance(held, dict) else list(held)


def _put_back(held: Any, items: list[Any]) -> None:
    if isinstance(held, dict):
        before = dict(zip(items, items[len(items) // 2 :], strict=False))
        for key in set(held) - set(before):
            del held[key]
        for key, value in before.items():
            if key not in held or held[key] is not value:
                held[key] = value
    elif isinstance(held, list):
        held[:] = items
    else:
        held.clear()
        (held.update if isinstance(held, set) else held.extend)(items)


def refuse_to_build(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("a trial call makes no weights")


def at_inference(model: Any) -> dict[str, bool]:
    return {"training": False} if "training" in inspect.signature(model.call).parameters else {}


def inputs_of(model: Any, make: MakeSpec) -> Iterator[list[Any]]:
    """The arguments that a Keras model may take. Sizes that it was only built with are first left open."""
    if is_a(model, "Functional") or (is_a(model, "Sequential") and model.built and getattr(model, "inputs", None)):
        given = model.input if is_keras_2(model) else getattr(model, "_functional", model)._inputs_struct
        yield [_specs(given, make)]
        return
    recorded = getattr(model, "_saved_model_arg_spec", None)
    shapes = getattr(model, "_build_shapes_dict", None) or {"": tuple(getattr(model, "_build_input_shape", None) or ())}
    given = list(recorded[0] if recorded else shapes.values())
    for is_open, guess in product((True, False), DTYPES[:1] if recorded else DTYPES):
        yield _specs(given, partial(_opened, make, is_open, guess))


def _opened(make: MakeSpec, is_open: bool, guess: str, shape: tuple[int | None, ...], dtype: Any) -> Any:
    return make(tuple(None if is_open or not axis else size for axis, size in enumerate(shape)), dtype or guess)


def _specs(given: Any, make: MakeSpec) -> Any:
    """`given` is a nest of shapes, or of things that have one."""
    if hasattr(given, "dtype"):
        return make(tuple(given.shape), given.dtype)
    if not isinstance(given, Mapping | list | tuple):
        return None
    if isinstance(given, Mapping):
        return {key: _specs(inner, make) for key, inner in given.items()}
    if all(isinstance(size, int | None) for size in given):
        return make(tuple(given), None)
    return (tuple if isinstance(given, tuple) else list)(_specs(inner, make) for inner in given)
