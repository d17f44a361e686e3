"""What a trial call may change in Python, and how that is put back.

Other threads and signal handlers go on meanwhile. So a change is the trial's only if its code assigns to that name, if
it left a symbolic value there, or if it is in Keras's own records of a call.
"""

from __future__ import annotations

import random
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any, NoReturn

from bridge.core.lazy import np
from bridge.keras_model.live_layers import OWN_MODULES, is_a, is_layer, is_stock
from bridge.keras_model.live_statics import layers_of
from bridge.keras_model.reached_values import ReachedValues, is_of_a_library

_OF_A_CALL = re.compile(
    r"build|built|_(called|build_\w+|losses\w*|loss_ids|thread_local|tracker|layers|metrics|seed_generators|self_\w+)"
    r"|_((in|out)bound_nodes\w*|obj_reference_counts_dict|saved_model_\w+|(parent_)?path)"
)
_WITH_STATE = ("Tracker", "_local", "ListWrapper")  # in which Keras and TF keep more of a model
_DEEPEST = 3
_ONE_TRIAL = threading.RLock()
Undo = Callable[[], object]


class PythonState:
    """All that some code can reach. It may count its calls, keep symbolic values, or draw from a seeded generator."""

    def __init__(self, reached: ReachedValues) -> None:
        self._reached = reached
        self._assigned = reached.text.assigned
        models = models_in(reached)
        self._undos = [undo for model in models for undo in self._of_model(model)]
        self._undos += [undo for obj in reached.named.values() for undo in self._of_reached(obj)]
        self._generators = list(filter(None, map(_generator, reached.named.values())))
        self._drawn = [get() for get, _ in self._generators]
        for layer in filter(is_layer, models):
            if not layer.built and not hasattr(layer.build, "_is_default"):
                vars(layer)["build"] = refuse_to_build

    def may_give_other_numbers(self) -> bool:
        """At another call, since it has drawn or counted."""
        if repr([get() for get, _ in self._generators]) != repr(self._drawn):
            return True
        named = self._reached.named.items()
        return any(name in self._assigned and type(value) in (int, float) for (name, _), value in named)

    def put_back(self) -> None:
        for (_, put), state in zip(self._generators, self._drawn, strict=True):
            put(state)
        for undo in self._undos:
            undo()

    def _of_model(self, model: Any) -> Iterator[Undo]:
        yield _of_entries(vars(model), lambda name: name in self._assigned or bool(_OF_A_CALL.fullmatch(name)))
        for name, value in list(vars(model).items()):
            if _OF_A_CALL.fullmatch(name):  # TF's lists of what it tracks lead on to the user's own containers
                yield from _of_containers(value, True, _DEEPEST if name.startswith("_self_") else 0)

    def _of_reached(self, obj: Any) -> Iterator[Undo]:
        kind = type(obj)
        is_assigned = self._assigned.__contains__
        yield from _of_containers(obj, False, 1)
        if kind is FunctionType:
            if not is_of_a_library(obj):
                yield _of_entries(obj.__globals__, is_assigned)
                cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
                yield from (partial(_fill, cell, _contents(cell)) for name, cell in cells if is_assigned(name))
        elif hasattr(kind, "cache_clear"):
            misses = obj.cache_info().misses
            yield lambda: obj.cache_info().misses == misses or obj.cache_clear()
        elif issubclass(kind, type):
            yield _of_entries(vars(obj), is_assigned, obj)
        elif hasattr(obj, "__dict__") and not is_stock(kind):
            yield _of_entries(vars(obj), is_assigned)
            yield _of_entries(vars(kind), is_assigned, kind)


def models_in(reached: ReachedValues) -> list[Any]:
    """Its modules, optimizers, metrics and layers, with all that those layers hold."""
    found: dict[int, Any] = {}
    for obj in reached.named.values():
        if id(obj) not in found and is_a(obj, "AutoTrackable", "Layer", "BaseOptimizer", "Metric"):
            found |= {id(inner): inner for inner in (layers_of(obj) if is_layer(obj) else [obj])}
    return list(found.values())


@contextmanager
def with_own_seeds() -> Iterator[None]:
    """Keras draws seeds from the global generators, which cannot be rewound under an input pipeline that uses them."""
    trial = threading.current_thread()

    def seed_or(randint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_for_keras = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0] in OWN_MODULES
        return 1 if is_for_keras and threading.current_thread() is trial else randint(*args, **kwargs)

    with _ONE_TRIAL, ExitStack() as stack:
        for module in (random, np.random):
            stack.callback(setattr, module, "randint", module.randint)
            vars(module)["randint"] = partial(seed_or, module.randint)
        yield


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


def _of_containers(value: Any, is_the_trials: bool, depth: int) -> Iterator[Undo]:
    if depth > _DEEPEST:
        return
    if type(value).__name__ in _WITH_STATE:
        value = vars(value)
    if isinstance(value, dict):
        yield _of_entries(value, lambda key: is_the_trials)
        for inner in list(value.values()):
            yield from _of_containers(inner, is_the_trials, depth + 1)
    elif isinstance(value, list | set | deque):
        yield partial(_refill, value, list(value), is_the_trials)


def _of_entries(held: Any, is_the_trials: Callable[[Any], bool], kind: type | None = None) -> Undo:
    """`kind` is the class whose attributes they are."""
    before = dict(held)
    put = partial(setattr, kind) if kind else held.__setitem__
    remove = partial(delattr, kind) if kind else held.__delitem__

    def undo() -> None:
        now = dict(held)
        for key in now.keys() - before.keys():
            if is_the_trials(key) or _is_symbolic(now[key], 0):
                remove(key)
        for key, value in before.items():
            if (key not in now or now[key] is not value) and (is_the_trials(key) or _is_symbolic(now.get(key), 0)):
                put(key, value)

    return undo


def _refill(held: Any, before: list[Any], is_the_trials: bool) -> None:
    now = list(held)
    known = set(map(id, before))
    new = [item for item in now if id(item) not in known]
    if (is_the_trials and (new or len(now) != len(before))) or _is_symbolic(new, 0):
        kind: Any = next(kind for kind in (list, set, deque) if isinstance(held, kind))  # and not Keras's subclass
        kind.clear(held)
        (set.update if kind is set else kind.extend)(held, before)


def _is_symbolic(value: Any, depth: int) -> bool:
    """Or holds a value that is."""
    if type(value).__name__.endswith(("SymbolicTensor", "Tracer")):
        return True
    if isinstance(value, dict):
        inner = list(value.values())
    elif isinstance(value, list | tuple | set | deque):
        inner = list(value)
    else:
        inner = list(getattr(value, "__dict__", {}).values())
    return depth < _DEEPEST and any(_is_symbolic(item, depth + 1) for item in inner)


def _contents(cell: CellType) -> list[Any]:
    with suppress(ValueError):  # a variable that has no value yet
        return [cell.cell_contents]
    return []


def _fill(cell: CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]
    else:
        del cell.cell_contents
