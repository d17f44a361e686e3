"""The values that Python code can reach, found without running it."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import filterfalse, islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from bridge.core import limits
from bridge.core.lazy import np
from bridge.keras_model import code_text
from bridge.keras_model.code_text import CodeText
from bridge.keras_model.custom_options import names_a_statistic
from bridge.keras_model.live_layers import OWN_MODULES, is_a, is_layer, is_stock, own_members
from bridge.keras_model.live_statics import layers_of

_GIVEN_FUNCTIONS = ("function", "activation", "recurrent_activation", "_standardize", "_split")
_OF_A_STEP = re.compile("state|hidden|memory|noise|prev|last|cache|buffer|frames|total|^_?(h|c|x|obs)$")
_LIBRARIES = {*OWN_MODULES, "numpy", "pandas", "jax", "sonnet", *sys.stdlib_module_names}


class ReachedValues:
    """`named` has what the code of `starts` refers to, and the code that this calls. `text` is of all that code."""

    def __init__(self, *starts: Any) -> None:
        self.named: dict[tuple[str, int], Any] = {("", id(start)): start for start in starts}
        self.text = CodeText(words=frozenset({"__call__", "call"}))
        self._read: set[CodeType] = set()
        self._layers: set[int] = set()
        self._keys: set[str] = set()
        done = 0
        for _ in range(limits.NESTING):
            known = (self.text.words, self.text.literals, self._keys)
            pending = list(self.named.values())[done:]
            if not pending:
                break
            for obj in pending:
                self.named |= {(name, id(value)): value for name, value in self._inside(obj) if not _is_lazy(value)}
            self._keys = {value for value in self.named.values() if type(value) is str}
            names_more = known != (self.text.words, self.text.literals, self._keys)  # of the old objects too
            done = 0 if names_more else done + len(pending)

    def given(self) -> Iterator[tuple[str, Any]]:
        """The named values, but for the code's own records, such as a counter or a log. A running mean is given."""
        own = self.text.assigned | (self.text.filled - self.text.read)
        named = ((name, value) for (name, _), value in self.named.items())
        return ((name, value) for name, value in named if name not in own or self._is_running(name, value))

    def _is_running(self, name: str, value: Any) -> bool:
        is_an_array = type(value).__name__ == "ndarray" and value.dtype.kind == "f" and not _OF_A_STEP.search(name)
        return name in self.text.updated and (is_an_array or names_a_statistic(name))

    def _inside(self, obj: Any) -> Iterator[tuple[str, Any]]:
        kind = type(obj)
        if kind is MethodType:
            yield from (("", obj.__self__), ("", obj.__func__))
        elif kind is partial:
            yield from (("", obj.func), *(("", value) for value in obj.args), *obj.keywords.items())
        elif kind in (staticmethod, classmethod, property):
            yield "", obj.fget if kind is property else obj.__func__
        elif kind is cached_property:
            self.text = self.text.joined(CodeText(assigned=frozenset([obj.attrname])))
            yield "", obj.func
        elif is_layer(obj):
            yield from (*self._attributes(obj), *self._of_layer(obj))
        elif hasattr(kind, "python_function"):  # a tf.function
            yield "", obj.python_function
        elif callable(obj) and inspect.getattr_static(obj, "__wrapped__", None) is not None:
            yield "", obj.__wrapped__
        elif kind is FunctionType:
            if not is_of_a_library(obj):
                yield from self._of_function(obj)
        elif isinstance(obj, dict):
            yield from self._entries(obj)
        elif isinstance(obj, list | tuple) and not hasattr(obj, "_fields"):
            if obj and _may_have_code(obj[0]):
                yield from (("", item) for item in list(obj))
        elif kind is not ModuleType or not is_of_a_library(obj):
            yield from self._attributes(obj)

    def _entries(self, held: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
        """Those that it may use. A large dict of plain values, as a vocabulary is, is not gone through."""
        named = self.text.literals | self.text.words | self._keys
        if len(held) > len(named) and not any(map(_may_have_code, list(islice(held.values(), limits.RANK)))):
            held = {key: held[key] for key in sorted(named & held.keys(), key=repr)}
        return ((str(key), value) for key, value in list(held.items()) if key in named or _may_have_code(value))

    def _of_layer(self, outer: Any) -> Iterator[tuple[str, Any]]:
        """Stock code calls the layers inside it, and the functions that they were given."""
        if id(outer) in self._layers:
            return
        for layer in layers_of(outer):
            self._layers.add(id(layer))
            yield from (("", code) for code in given_code(layer))
            if not is_stock(type(layer)):
                yield "", layer

    def _attributes(self, obj: Any) -> Iterator[tuple[str, Any]]:
        holders: list[Any] = [getattr(obj, "__dict__", {})]
        if isinstance(obj, tuple):
            holders = [dict(zip(getattr(obj, "_fields", ()), obj, strict=False))]
        elif "super" in self.text.words:
            holders += map(vars, filterfalse(is_stock, type(obj).__mro__))
        else:
            holders.append(own_members(obj))
        for attributes in holders:
            yield from ((name, attributes[name]) for name in sorted(self.text.words.intersection(attributes)))

    def _of_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        text = code_text.of(code)
        if code not in self._read:
            self._read.add(code)
            self.text = self.text.joined(text)
        yield from ((name, function.__globals__.get(name)) for name in sorted(text.globals))
        with_random = [function.__globals__.get(name) for name, inner in text.dotted if inner == "random"]
        if any(module is sys.modules.get("numpy", np) for module in with_random):
            yield "", np.random
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that has no value yet
                yield name, cell.cell_contents
        yield from zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        yield from (function.__kwdefaults__ or {}).items()


def given_code(layer: Any) -> list[Any]:
    """The functions that it was given, unless stock, and what a Lambda passes to its own."""
    if is_a(layer, "Lambda"):
        return [layer.function, *(layer.arguments or {}).values()]
    given = filter(callable, map(vars(layer).get, _GIVEN_FUNCTIONS))
    return [code for code in given if not (isinstance(code, FunctionType) and is_of_a_library(code))]


def _is_lazy(value: Any) -> bool:
    """A dict that makes its entries when it is asked, as transformers' registries import their models."""
    kind = type(value)
    return issubclass(kind, dict) and inspect.isfunction(kind.items) and inspect.isfunction(kind.__getitem__)


def _may_have_code(value: Any) -> bool:
    """As a tokenizer or a table does."""
    return callable(value) or (hasattr(value, "__dict__") and not hasattr(type(value), "shape"))


def is_of_a_library(code: FunctionType | ModuleType) -> bool:
    name = code.__name__ if isinstance(code, ModuleType) else code.__globals__.get("__name__")
    return str(name).partition(".")[0] in _LIBRARIES
