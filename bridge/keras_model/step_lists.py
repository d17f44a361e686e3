"""The columns, ids, thresholds and factors that a model has outside its weights, as a list for each kind of step.

A list is in the order in which the outputs need its steps, which every form of a model has in common.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from bridge.keras_model import need_order
from bridge.keras_model.model_numbers import ROUNDING, SAMPLED, Number, NumberUse, Standing
from bridge.keras_model.need_order import Node
from bridge.keras_model.taken_positions import Taken

# How the kinds of the lists start that a custom layer may have as an option: single columns, and its fields' sizes.
PICKS, FIELDS = "picks", "fields"
# By the names that TF, StableHLO and Keras have, in lower case and without marks.
_SIGNS = {
    **dict.fromkeys(("add", "addv2", "sub", "subtract"), "+"),
    **dict.fromkeys(("mul", "multiply"), "*"),
    **dict.fromkeys(("realdiv", "divide", "truediv", "truedivide"), "/"),
    **dict.fromkeys(("mod", "floormod", "remainder"), "%"),
    **dict.fromkeys(("floordiv", "floordivide"), "//"),
    **dict.fromkeys(("equal", "eq", "notequal", "ne"), "=="),
    **dict.fromkeys(("less", "lessequal", "greater", "greaterequal"), "<"),
    **dict.fromkeys(("select", "selectv2", "where"), "if"),
    "minimum": "min",
    "maximum": "max",
    **dict.fromkeys(("pow", "power"), "^"),
}


class ListedStep(NamedTuple):
    """A slice, or an operation with one number."""

    sign: str
    ways: Sequence[float]  # in which that number may have been written
    tolerance: float = 0
    is_one_column: bool = False
    first_ids: Sequence[int] = ()  # of the fields that share a table


def of_slice(axes: Sequence[Taken]) -> ListedStep | None:
    moved = [axis for axis in axes if axis.start] or axes
    ways = [way for axis in moved for way in axis.ways(axis.start)]
    return ListedStep("[", ways, 0, all(axis.stop == axis.start + 1 for axis in moved)) if axes else None


def of_integers(operation: str, integers: Sequence[int]) -> ListedStep | None:
    if len(integers) == 1:
        return of_operation(operation, integers[0], 0)
    return ListedStep("+", (), first_ids=integers) if _SIGNS.get(_plain(operation)) == "+" else None


def has_a_sign(operation: str) -> bool:
    return _plain(operation) in _SIGNS


def of_operation(operation: str, constant: float, tolerance: float = ROUNDING) -> ListedStep | None:
    """`x - 2` is a shift by -2, and `x / 2` a scale by 0.5. Each form finds negative positions in its own way."""
    sign = _SIGNS.get(_plain(operation), "")
    if not sign or (sign in ("<", "/") and not constant):
        return None
    if sign == "/":
        return ListedStep("*", [1 / constant], tolerance or ROUNDING)
    return ListedStep(sign, [-constant if _plain(operation).startswith("sub") else constant], tolerance)


def _plain(operation: str) -> str:
    return operation.lower().replace("_", "")


class PlacedStep(NamedTuple):
    """One before any weight, or after the last."""

    step: ListedStep
    owner: str
    is_last: bool


def in_order(
    results: Sequence[Node], operands_of: Callable[[Node], Sequence[Node]], steps: Mapping[Node, PlacedStep]
) -> Iterator[Number]:
    """A list is of a kind with the others that have as many such steps, at the same end of their models."""
    lists: dict[tuple[str, str], list[ListedStep]] = defaultdict(list)
    for node, _ in need_order.depth_first(results if steps else (), operands_of, set()):
        if node not in steps:
            continue
        step, owner, is_last = steps[node]
        if step.first_ids:
            yield _listed(owner, FIELDS, [(first, after - first) for first, after in pairwise(step.first_ids)])
        else:
            lists[owner, ("last" if is_last else "first") + step.sign].append(step)
    for (owner, kind), own in lists.items():
        ways = [tuple(step.ways) for step in own]
        yield _listed(owner, kind, ways, max(step.tolerance for step in own))
        if kind.endswith("[") and len(set(ways)) < len(ways):  # a converter takes a slice only once
            yield _listed(owner, kind, list(dict.fromkeys(ways)))
        columns = [step.ways for step in own if step.is_one_column and kind.startswith("first")]
        if len(columns) > 1:  # a lag counts back from the end
            yield _listed(owner, PICKS, [{*ways, *map(abs, ways)} for ways in columns])


def of_an_option(owner: str, integers: Sequence[int], may_be_columns: bool) -> Iterator[Number]:
    """An export does not show the size of the last field."""
    ways = [[integer] for integer in integers]
    if len(ways) > 1:
        yield _listed(owner, FIELDS, ways[:-1])._replace(standing=Standing.OPTION)
    if len(set(integers)) == len(ways) > 1 and may_be_columns:
        yield _listed(owner, PICKS, ways)._replace(standing=Standing.OPTION)


def _listed(owner: str, kind: str, steps: Sequence[Iterable[float]], tolerance: float = 0) -> Number:
    spelled = ",".join("|".join(map(str, sorted(ways))) for ways in steps[:SAMPLED])
    return Number(owner, Standing.HELD, NumberUse.STEP_LIST, f"{kind}.{len(steps)}={spelled}", 1, tolerance)
