"""The variables that a live model computes with, and that are not among those being saved or restored.

No restore can change them, so they are compared as its constants are. A trace is kept for long and their values
change, so it only refers to them, and `with_values` then reads them.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

from bridge.core.sources import Source
from bridge.core.static_state import CONSTANT
from bridge.core.tensor import TensorRecord
from bridge.keras_model import call_order, static_digests
from bridge.keras_model.live_layers import is_a, is_layer, weights_of
from bridge.keras_model.model_numbers import Number, NumberUse, Standing
from bridge.keras_model.reached_values import ReachedValues

_OF_A_GENERATOR = re.compile("seed_generator|StateVar")
_REFERRED_TO: WeakValueDictionary[str, Any] = WeakValueDictionary()


def references(variables: Iterable[Any]) -> Iterator[Number]:
    for variable in variables:
        name = str(getattr(variable, "path", variable.name) or "table").partition(":")[0]
        if not _OF_A_GENERATOR.search(name):
            _REFERRED_TO[str(id(variable))] = variable
            yield Number(name, Standing.HELD, NumberUse.VARIABLE, str(id(variable)))


def record_order(numbers: Iterable[Number], leaves: Mapping[int, TensorRecord]) -> None:
    """Of the weights that models' traces refer to, unless two share some. `leaves` has them by their variables' ids."""
    used = [number for number in numbers if number.use is NumberUse.VARIABLE]
    if len({(number.place, number.value) for number in used}) == len({number.value for number in used}):
        call_order.record_needed(filter(None, (leaves.get(int(number.value)) for number in used)))


def is_a_table(value: Any) -> bool:
    """A mutable one, which counts as a variable."""
    return is_a(value, "MutableHashTable", "DenseHashTable")


def tables_within(reached: ReachedValues) -> list[Any]:
    return [value for name, value in reached.given() if is_a_table(value) and reached.text.may_be_served(name)]


def within(reached: ReachedValues) -> list[Any]:
    """Any that code may use at inference."""
    found: dict[int, Any] = {}
    for name, value in reached.given():
        if reached.text.may_be_served(name):
            held = weights_of(value) if is_layer(value) else [value]  # tf-keras lists a vocabulary among its weights
            found |= {id(variable): variable for variable in held if is_a(variable, "Variable", "KerasVariable")}
    return list(found.values())


def with_values(numbers: Iterable[Number], untracked: Callable[[Any], Source | None]) -> Iterator[Number]:
    """`untracked` gives a variable's values, or None if it is one of the root's own."""
    listed: dict[str, set[str]] = defaultdict(set)
    for number in numbers:
        if number.use is not NumberUse.VARIABLE:
            yield number
            continue
        known = listed[number.place]
        variable = None if number.value in known else _REFERRED_TO.get(number.value)
        if variable is not None and (source := untracked(variable)) is not None:
            known.add(number.value)
            digest = static_digests.of_layer({CONSTANT: source})[CONSTANT]
            yield number._replace(value=f"{digest}:{len(known)}")  # with its position, in case two are exchanged
