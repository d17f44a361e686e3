"""The kinds of value that the options of rule steps take."""

from __future__ import annotations

from collections.abc import Callable
from math import isfinite
from typing import Any, NamedTuple

from bridge.core import dtypes


class Option(NamedTuple):
    """The values that one option of a step takes."""

    accepts: Callable[[Any], bool]
    described: str


def _list_of(item: Option, described: str) -> Option:
    return Option(lambda value: isinstance(value, list) and all(map(item.accepts, value)), described)


INTEGER = Option(lambda value: type(value) is int, "an integer")
INTEGERS = _list_of(INTEGER, "a list of integers")
COUNT = Option(lambda value: type(value) is int and value > 0, "a positive integer")
NUMBER = Option(lambda value: type(value) in (int, float) and isfinite(value), "a number")
AMOUNTS = Option(
    lambda value: NUMBER.accepts(value) or _list_of(NUMBER, "").accepts(value), "a number, or one for each part"
)
FACTOR = Option(lambda value: NUMBER.accepts(value) and value != 0, "a number other than zero")
DTYPE = Option(
    lambda value: isinstance(value, str) and value in dtypes.ITEMSIZE.keys() - dtypes.OPAQUE, "a dtype's name"
)
PLACEHOLDER = Option(lambda value: isinstance(value, str), "a placeholder's name")
GROUPS = _list_of(Option(lambda group: bool(group) and INTEGERS.accepts(group), ""), "a list of lists of integers")
BETAS = _list_of(Option(lambda beta: isinstance(beta, float) and 0 < beta < 1, ""), "a list of numbers below 1")
UNITS = _list_of(
    Option(lambda unit: unit in ("batches", "updates", "pending", "calls"), ""),
    'a list of "batches", "updates", "pending" or "calls"',
)
TRUE = Option(lambda value: value is True, "true")
