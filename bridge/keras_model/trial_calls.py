"""Calls a live model on symbolic inputs, to see the numbers in its code, and leaves it as it was."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from bridge.keras_model import model_numbers, reached_numbers
from bridge.keras_model.live_layers import is_a, is_keras_2, weights_of
from bridge.keras_model.model_numbers import Number, NumberUse, Standing
from bridge.keras_model.reached_values import ReachedValues
from bridge.keras_model.trial_effects import PythonState, with_own_seeds

DTYPES = ("float32", "int32", "string")  # for inputs whose own were not recorded
_TRIED: WeakKeyDictionary[Any, tuple[list[Any], list[Number]]] = WeakKeyDictionary()
Traced = TypeVar("Traced")
MakeSpec = Callable[[tuple[int | None, ...], Any], Any]


def once(entry: Any, reached: ReachedValues, find: Callable[[], list[Number]]) -> list[Number]:
    """So that a training loop's saves pay for one trace, unless what the code goes by changes."""
    key = reached_numbers.fingerprint(reached)
    if entry not in _TRIED or _TRIED[entry][0] != key:
        _TRIED[entry] = key, find()
    return _TRIED[entry][1]


def traces(trace: Callable[[Any], Traced], attempts: Iterable[Any], reached: ReachedValues) -> list[Traced]:
    """One, and a second if it may differ. None if the code takes none of these inputs, or needs values or weights."""
    with warnings.catch_warnings(action="ignore"), suppress(ValueError, TypeError):  # inputs that no spec describes
        for inputs in attempts:
            state = PythonState(reached)
            try:
                with with_own_seeds(), suppress(Exception):  # the user's code may raise anything
                    first = trace(inputs)
                    return [first, trace(inputs)] if state.may_give_other_numbers() else [first]
            finally:
                state.put_back()
    return []


def steady(found: Iterable[list[Number]]) -> list[Number]:
    """What differs from one trace to the next, as noise or a warm-up does, is no statistic."""
    first, *others = list(found) or [[]]
    kept = set(first).intersection(*others)
    return [number for number in first if number in kept]


def without_sizes(numbers: Iterable[Number], model: Any, inputs: Iterable[Any]) -> list[Number]:
    """`total / x.shape[1]` has the length of whichever input came first."""
    fixed = {size for weight in weights_of(model) for size in getattr(weight, "shape", ())}  # a table has none
    sizes = {size for given in inputs for size in given.shape if size} - fixed
    by_size = {model_numbers.of_values("", Standing.HELD, "/", size).value for size in sizes}
    numbers = list(numbers)
    with_sizes = {n.owner for n in numbers if n.use is NumberUse.SCALE and n.value in by_size}
    numbers = [n for n in numbers if not (n.use is NumberUse.STEP_LIST and "*" in n.kind[1] and n.owner in with_sizes)]
    return [n.explaining() if n.use is NumberUse.SCALE and n.value in by_size else n for n in numbers]


def at_inference(model: Any) -> dict[str, bool]:
    return {"training": False} if "training" in inspect.signature(model.call).parameters else {}


def inputs_of(model: Any, make: MakeSpec, guesses: Sequence[str] = DTYPES) -> Iterator[list[Any]]:
    """The arguments that a Keras model may take. Sizes that it was only built with are first left open."""
    if is_a(model, "Functional") or (is_a(model, "Sequential") and model.built and getattr(model, "inputs", None)):
        given = model.input if is_keras_2(model) else getattr(model, "_functional", model)._inputs_struct
        yield [_specs(given, make)]
        return
    recorded = getattr(model, "_saved_model_arg_spec", None)
    shapes = getattr(model, "_build_shapes_dict", None) or {"": tuple(getattr(model, "_build_input_shape", None) or ())}
    given = list(recorded[0] if recorded else shapes.values())
    for is_open, guess in product((True, False), guesses[:1] if recorded else guesses):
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
