"""One step of a model, in the same words whether TF, StableHLO, TFLite or Keras has it."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from bridge.keras_model.model_numbers import ROUNDING
from bridge.keras_model.taken_positions import Taken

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
WITH_IDS = ("if", "==", "<")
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
    return _SIGNS.get(_plain(operation)) in WITH_IDS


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
