"""The columns, ids, thresholds and factors that a model has outside its weights, as a list for each kind of step.

A list is in the order in which the outputs need its steps, which every form of a model has in common.
"""

from __future__ import annotations

import zlib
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
FIRST, LAST, AMONG = "first", "last", "among"  # where a step is: before any weight, after the last, or neither
ROLL, TAKE, ROOT, CURVE = "roll", "take", "root", "curve"
# By the names that TF, StableHLO and Keras have, in lower case and without marks.
_SIGNS = {
    **dict.fromkeys(("add", "addv2", "biasadd"), "+"),
    **dict.fromkeys(("sub", "subtract"), "-"),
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
    **dict.fromkeys(("clip", "clipbyvalue"), "clip"),
}
_WITH_IDS = ("if", "==", "<")
_MOVES = {
    "roll": ROLL,
    "slice": "from",
    **dict.fromkeys(("take", "gather", "gatherv2"), TAKE),
    **dict.fromkeys(("pad", "padv2", "mirrorpad", "zeropadding1d"), "pad"),
}
_CURVES = {
    **dict.fromkeys(("log", "log2", "log10"), "log"),
    **dict.fromkeys(("log1p", "logplusone"), "log1p"),
    **dict.fromkeys(("sqrt", "rsqrt", "l2normalization", "fusedbatchnormv3"), ROOT),
    **dict.fromkeys(("sin", "sine"), "sin"),
    **dict.fromkeys(("cos", "cosine"), "cos"),
}


class ListedStep(NamedTuple):
    """A slice, a curve, or an operation with one number."""

    sign: str
    ways: Sequence[float]  # in which that number may have been written
    tolerance: float = 0
    is_one_column: bool = False
    first_ids: Sequence[int] = ()  # of the fields that share a table
    curve: str = ""
    filled_in: float | None = None  # by a padding


def of_slice(axes: Sequence[Taken]) -> ListedStep | None:
    moved = [axis for axis in axes if axis.start] or axes
    ways = [way for axis in moved for way in axis.ways(axis.start)]
    return ListedStep("[", ways, 0, all(axis.stop == axis.start + 1 for axis in moved)) if axes else None


def of_a_move(operation: str, integers: Sequence[int], filled_in: float | None = None) -> ListedStep | None:
    """A lag is made with a roll, a padding of one axis, a `take` or a `tf.slice`."""
    sign = _MOVES.get(_plain(operation))
    if sign == "pad":
        integers = [before for before, after in zip(integers[::2], integers[1::2], strict=False) if before or after]
    elif sign == "from":
        integers = [start for start in integers if start] or integers[:1]
    return ListedStep(sign, integers, filled_in=filled_in) if sign and len(integers) == 1 else None


def takes_ids(operation: str) -> bool:
    return _SIGNS.get(_plain(operation)) in _WITH_IDS


def is_a_move(operation: str) -> bool:
    return _plain(operation) in _MOVES


def of_a_curve(operation: str) -> ListedStep | None:
    """One that features are made with."""
    curve = _CURVES.get(_plain(operation))
    return ListedStep(CURVE, [zlib.crc32(curve.encode())], curve=curve.removesuffix("1p")) if curve else None


def of_integers(operation: str, integers: Sequence[int]) -> ListedStep | None:
    if len(integers) == 1:
        return of_operation(operation, integers[0], 0)
    return ListedStep("+", (), first_ids=integers) if operator_of(operation) in ("+", "-") else None


def operator_of(operation: str) -> str | None:
    """`?` for one that applies a number, and neither shifts nor scales."""
    sign = _SIGNS.get(_plain(operation))
    return sign if sign in (None, "+", "-", "*", "/") else "?"


def of_operation(operation: str, constant: float, tolerance: float = ROUNDING) -> ListedStep | None:
    """`x - 2` is a shift by -2, and `x / 2` a scale by 0.5. Each form finds negative positions in its own way."""
    sign = _SIGNS.get(_plain(operation), "")
    if not sign or (sign in ("<", "/") and not constant):
        return None
    if sign == "/":
        return ListedStep("*", [1 / constant], tolerance or ROUNDING)
    return ListedStep("+", [-constant], tolerance) if sign == "-" else ListedStep(sign, [constant], tolerance)


def _plain(operation: str) -> str:
    return operation.lower().replace("_", "")


class PlacedStep(NamedTuple):
    step: ListedStep
    owner: str
    place: str


def in_order(
    results: Sequence[Node], operands_of: Callable[[Node], Sequence[Node]], steps: Mapping[Node, PlacedStep]
) -> Iterator[Number]:
    """A list is of a kind with the others that have as many such steps, at the same end of their models."""
    lists: dict[tuple[str, str], list[ListedStep]] = defaultdict(list)
    for node, operands in need_order.depth_first(results if steps else (), operands_of, set()):
        if node not in steps:
            continue
        step, owner, place = steps[node]
        if step.sign in _WITH_IDS and not step.tolerance:
            yield _listed(owner, f"any{step.sign}", [step.ways])
        if step.filled_in is not None:
            yield _listed(owner, "filled", [[step.filled_in]], ROUNDING)
        if step.curve:
            yield Number(owner, Standing.HELD if place == FIRST else Standing.INNER, NumberUse.CURVE, step.curve)
        if place == AMONG or (step.curve and place == LAST):  # formulas differ too much for a list
            heads = [steps[given].step for given in operands if given in steps and steps[given].step.is_one_column]
            if len(heads) == 1 and step.tolerance:  # its share in a blend
                yield _listed(owner, f"head{step.sign}", [heads[0].ways, step.ways], step.tolerance)
        elif step.first_ids:
            yield _listed(owner, FIELDS, [(first, after - first) for first, after in pairwise(step.first_ids)])
        else:
            lists[owner, place + step.sign].append(step)
    for (owner, kind), own in lists.items():
        ways = [tuple(step.ways) for step in own]
        yield _listed(owner, kind, ways, max(step.tolerance for step in own))
        if kind.endswith("[") and len(set(ways)) < len(ways):  # a converter takes a slice only once
            yield _listed(owner, kind, list(dict.fromkeys(ways)))
        columns = [step.ways for step in own if step.is_one_column and kind.startswith(FIRST)]
        if len(columns) > 1:  # a lag counts back from the end
            yield _listed(owner, PICKS, [{*ways, *map(abs, ways)} for ways in columns])


def of_an_option(owner: str, integers: Sequence[int], may_be_columns: bool) -> Iterator[Number]:
    """An export does not show the size of the last field."""
    ways = [[integer] for integer in integers]
    if len(ways) > 1:
        yield _listed(owner, FIELDS, ways[:-1])._replace(standing=Standing.OPTION)
    if len(set(integers)) == len(ways) > 1 and may_be_columns:
        yield _listed(owner, PICKS, ways)._replace(standing=Standing.OPTION)


def of_a_range(owner: str, step: float, codes_of_zero: Iterable[float]) -> Number:
    """That of quantized results, wherever they are."""
    return _listed(owner, "range", [[step], codes_of_zero], 8 * ROUNDING)


def _listed(owner: str, kind: str, steps: Sequence[Iterable[float]], tolerance: float = 0) -> Number:
    spelled = ",".join("|".join(map(str, sorted(ways))) for ways in steps[:SAMPLED])
    return Number(owner, Standing.HELD, NumberUse.STEP_LIST, f"{kind}.{len(steps)}={spelled}", 1, tolerance)
