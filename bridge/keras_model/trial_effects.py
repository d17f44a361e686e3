"""What a trial call may change in Python, and how that is put back."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

from bridge.core.lazy import np
from bridge.keras_model.live_layers import is_a, is_layer, is_stock
from bridge.keras_model.live_statics import layers_of
from bridge.keras_model.reached_values import ReachedValues, is_of_a_library

_WITH_STATE = ("Tracker", "_local", "ListWrapper")  # in which Keras and TF keep more of a model
_DEEPEST = 3


class _Undoable(NamedTuple):
    """Some state. It is as it was while `read` gives the same objects."""

    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], object]


class PythonState:
    """All that some code can reach. It may count its calls, keep symbolic values, or draw from a seeded generator."""

    def __init__(self, reached: ReachedValues) -> None:
        models = models_in(reached)
        places = [place for model in models for place in _containers(vars(model), 0)]
        places += [place for obj in reached.named.values() for place in _places(obj, reached)]
        self._before = [(place, place.read()) for place in places]
        self._reached = reached
        self._generators = list(filter(None, map(_generator, (random, np.random, *reached.named.values()))))
        self._drawn = [get() for get, _ in self._generators]
        for layer in filter(is_layer, models):
            if not layer.built and not hasattr(layer.build, "_is_default"):
                vars(layer)["build"] = refuse_to_build

    def may_give_other_numbers(self) -> bool:
        """At another call, since it has drawn or counted."""
        if repr([get() for get, _ in self._generators]) != repr(self._drawn):
            return True
        named = self._reached.named.items()
        return any(name in self._reached.text.assigned and type(value) in (int, float) for (name, _), value in named)

    def put_back(self) -> None:
        for (_, put), state in zip(self._generators, self._drawn, strict=True):
            put(state)
        for place, items in self._before:
            if list(map(id, place.read())) != list(map(id, items)):
                place.write(items)


def models_in(reached: ReachedValues) -> list[Any]:
    """Its modules, optimizers, metrics and layers, with all that those layers hold."""
    found: dict[int, Any] = {}
    for obj in reached.named.values():
        if id(obj) not in found and is_a(obj, "AutoTrackable", "Layer", "BaseOptimizer", "Metric"):
            found |= {id(inner): inner for inner in (layers_of(obj) if is_layer(obj) else [obj])}
    return list(found.values())


def refuse_to_build(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("a trial call makes no weights")


def _generator(obj: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    if obj is random or type(obj) is random.Random:
        return obj.getstate, obj.setstate
    if obj is np.random or type(obj) is np.random.RandomState:
        return partial(obj.get_state, legacy=False), obj.set_state
    if type(obj) is np.random.Generator:
        return partial(getattr, obj.bit_generator, "state"), partial(setattr, obj.bit_generator, "state")
    return None


def _places(obj: Any, reached: ReachedValues) -> Iterator[_Undoable]:
    """Only those that the code names, since other threads may be using the rest."""
    kind = type(obj)
    yield from _containers(obj, _DEEPEST - 1)
    if kind is FunctionType:
        if not is_of_a_library(obj):
            yield _entries(obj.__globals__, reached.text.assigned)
            yield from (_Undoable(partial(_contents, cell), partial(_fill, cell)) for cell in obj.__closure__ or ())
    elif hasattr(kind, "cache_clear"):
        entries = obj.cache_info().misses
        yield _Undoable(lambda: [obj.cache_info().misses == entries], lambda _: obj.cache_clear())
    elif issubclass(kind, type):
        yield _of_class(obj, reached.text.assigned)
    elif hasattr(obj, "__dict__") and not is_stock(kind):
        yield _entries(vars(obj), reached.text.assigned if kind is ModuleType else reached.text.words)
        yield _of_class(kind, reached.text.assigned)


def _entries(held: Any, names: Collection[str]) -> _Undoable:
    return _named(held, names, held.__setitem__, held.__delitem__)


def _of_class(kind: type, names: Collection[str]) -> _Undoable:
    return _named(vars(kind), names, partial(setattr, kind), partial(delattr, kind))


def _named(
    held: Any, names: Collection[Any] | None, put: Callable[..., None], remove: Callable[..., None]
) -> _Undoable:
    def read() -> list[Any]:
        keys = [key for key in held if names is None or key in names]
        return [*keys, *(held[key] for key in keys)]

    def write(items: list[Any]) -> None:
        before = dict(zip(items, items[len(items) // 2 :], strict=False))
        for key in [key for key in held if key not in before and (names is None or key in names)]:
            remove(key)
        for key, value in before.items():
            if key not in held or held[key] is not value:
                put(key, value)

    return _Undoable(read, write)


def _contents(cell: Any) -> list[Any]:
    with suppress(ValueError):  # a variable that has no value yet
        return [cell.cell_contents]
    return []


def _fill(cell: Any, items: list[Any]) -> None:
    if items:
        cell.cell_contents = items[0]
    else:
        del cell.cell_contents


def _containers(value: Any, depth: int) -> Iterator[_Undoable]:
    if type(value).__name__ in _WITH_STATE:
        value = vars(value)
    if depth > _DEEPEST:
        return
    if isinstance(value, dict):
        yield _named(value, None, value.__setitem__, value.__delitem__)
        for inner in value.values():
            yield from _containers(inner, depth + 1)
    elif isinstance(value, list | set | deque):
        yield _Undoable(partial(list, value), partial(_refill, value))


def _refill(held: Any, items: list[Any]) -> None:
    if isinstance(held, list):
        held[:] = items
    else:
        held.clear()
        (held.update if isinstance(held, set) else held.extend)(items)
