"""The values that a Python function can reach, found without running it, since tracing it could change its model."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from bridge.keras_model.live_layers import OWN_MODULES, is_stock
from bridge.tf import _private

_MOST = 1000  # objects, in case it leads into some large library
_LIBRARIES = (*OWN_MODULES, "numpy", "math")


class ReachedValues:
    """`named` has what its code refers to, and the code that this calls. `spelled` has the numbers in that code."""

    def __init__(self, function: Any, owner: Any) -> None:
        self.named: dict[tuple[str, int], Any] = {("", id(function)): function, ("", id(owner)): owner}
        self.spelled: set[float] = set()
        self._words = {"__call__"}
        self._keys: set[str] = set()
        counts = None
        while counts != (len(self.named), len(self._words), len(self._keys)):  # new code names more of old objects
            counts = (len(self.named), len(self._words), len(self._keys))
            for obj in list(self.named.values())[:_MOST]:
                self.named |= {(name, id(value)): value for name, value in self._inside(obj)}

    def _inside(self, obj: Any) -> Iterator[tuple[str, Any]]:
        kind = type(obj)
        if _private.is_function(obj):
            yield "", inspect.unwrap(obj.python_function)
        elif kind is MethodType:
            yield from (("", obj.__self__), ("", obj.__func__))
        elif kind is partial:
            yield from (("", obj.func), *(("", value) for value in obj.args), *obj.keywords.items())
        elif kind is FunctionType:
            yield "", inspect.unwrap(obj)
            yield from () if _is_of_a_library(obj.__globals__) else self._of_function(obj)
        elif isinstance(obj, dict):
            yield from ((key, obj[key]) for key in sorted(self._keys.intersection(obj)))
        elif kind is not ModuleType or not _is_of_a_library(vars(obj)):
            holders = [getattr(held, "__dict__", {}) for held in (obj, *filterfalse(is_stock, kind.__mro__))]
            for attributes in holders:
                yield from ((name, attributes[name]) for name in sorted(self._words.intersection(attributes)))

    def _of_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        for inner in _with_nested(code):
            self._words.update(inner.co_names)
            self._keys.update(value for value in inner.co_consts if isinstance(value, str))
            self.spelled.update(value for value in inner.co_consts if isinstance(value, int | float))
            names = (step.argval for step in dis.get_instructions(inner) if step.opname == "LOAD_GLOBAL")
            yield from ((name, function.__globals__.get(name)) for name in names)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that has no value yet
                yield name, cell.cell_contents
        yield from zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        yield from (function.__kwdefaults__ or {}).items()


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _is_of_a_library(namespace: dict[str, Any]) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] in _LIBRARIES
