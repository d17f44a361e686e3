"""The steps that each input takes on its way to the first weights, and each output on its way from the last.

Two models may have the same statistics, and apply them in other places. A step is marked by its layer's name and by its
numbers, so that a configuration and a graph have some marks in common.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import APPLIED_USES, Number, NumberUse, Standing

CURVES = ("log", "log1p", "exp", "expm1")  # a statistic is of the values before one, or after it
_MOST_ROUTES, _MOST_STEPS = 512, 128  # through one operation, and on one route. A model with more has none listed
STEP, IN, OUT = "step", "in", "out"
# These marks are on no route. They count a graph's calls, and the layers that are called.
NORMALIZES, LOOKS_UP, NORMALIZERS = "#normalizes", "#looks", "#normalizers"
ALL_COUNTED = Number("", Standing.INNER, NumberUse.ROUTE, "whole")  # of a graph that has no other steps
Steps = tuple[tuple[Hashable, str], ...]  # what tells each from another like it, and its mark


class StepRoute(NamedTuple):
    """One that is from weights has no input."""

    input: Hashable
    weights: str = ""  # the layer that it ends or starts at
    steps: Steps = ()


class RouteEnds(NamedTuple):
    """A route, as a checkpoint keeps it. A label that is not known is empty."""

    way: str
    name: str
    position: str
    weights: str
    marks: str


class Routes:
    """Takes a model's operations in order."""

    def __init__(self, inputs: Iterable[Hashable]) -> None:
        self.of: dict[Hashable, set[StepRoute]] = {key: {StepRoute(key)} for key in inputs}
        self.to_weights: set[StepRoute] = set()
        self.counts: Counter[str] = Counter()
        self.owners: dict[str, str] = {}
        self.are_known = True

    def count(self, owner: str, marks: Iterable[str]) -> None:
        for mark in marks:
            self.counts[mark] += 1
            self.owners.setdefault(mark, owner)

    def add(self, result: Hashable, operands: Iterable[Hashable], steps: Steps) -> None:
        """Where data meets what came from weights, its route ends."""
        routes = self._through(operands)
        if from_weights := {route for route in routes if route.input is None}:
            self.to_weights |= routes - from_weights
            routes = from_weights
        if steps:
            routes = {route._replace(steps=tuple(dict.fromkeys((*route.steps, *steps)))) for route in routes}
        self.are_known &= len(routes) <= _MOST_ROUTES and all(len(route.steps) <= _MOST_STEPS for route in routes)
        self.of[result] = routes if self.are_known else set()

    def add_weights(self, result: Hashable, operands: Iterable[Hashable], layer: str) -> None:
        name = model_numbers.scope_of(layer)
        self.to_weights |= {r._replace(weights=name) for r in self._through(operands) if r.input is not None}
        self.of[result] = {StepRoute(None, name)}

    def are_from_weights(self, operands: Iterable[Hashable]) -> bool:
        """A comparison of such is a threshold. Any other makes a mask, whose route is not followed."""
        return any(route.input is None for route in self._through(operands))

    def _through(self, operands: Iterable[Hashable]) -> set[StepRoute]:
        return {route for operand in operands for route in self.of.get(operand, ())}

    def numbers(
        self, names: Mapping[Hashable, str], positions: Mapping[Hashable, str], outputs: Sequence[Hashable]
    ) -> list[Number]:
        """`names` are of its inputs, and `positions` of those and of its outputs."""
        if not (self.are_known and self.counts.keys() - CURVES):
            return []
        ends = {_ends(IN, names.get(r.input, ""), positions.get(r.input, ""), r) for r in self.to_weights}
        for output in outputs:
            ends |= {_ends(OUT, "", positions.get(output, ""), r) for r in self.of.get(output, ()) if r.input is None}
        found = [Number("", Standing.INNER, NumberUse.ROUTE, "=".join(end)) for end in ends]
        for mark, count in self.counts.items():
            found.append(Number(self.owners[mark], Standing.INNER, NumberUse.ROUTE, f"{STEP}={mark}", count))
        return sorted(found)


def in_a_row(owner: str, first: Iterable[Number], last: Iterable[Number]) -> list[Number]:
    """Of a model that has only these steps before its weights, and these after them."""
    routes = Routes([IN])
    before, after = marks_of(first), marks_of(last)
    routes.count(owner, (*before, *after))
    routes.add(IN, [IN], tuple(enumerate(before)))
    routes.add_weights(OUT, [IN], "")
    routes.add(OUT, [OUT], tuple(enumerate(after)))
    return routes.numbers({}, {}, [OUT])


def _ends(way: str, name: str, position: str, route: StepRoute) -> RouteEnds:
    return RouteEnds(way, name, position, route.weights, ",".join(mark for _, mark in route.steps))


def call_of(layer: str) -> str:
    return f"#{model_numbers.scope_of(layer)}()"


def marks_of(numbers: Iterable[Number]) -> list[str]:
    """To as many digits as every form has."""
    marks = []
    for number in numbers:
        is_applied = number.owner and number.amount and not number.is_neutral
        if number.kind == (NumberUse.COLUMN, "") or number.use is NumberUse.HASH:
            marks.append(number.value)
        elif is_applied and number.use in (*APPLIED_USES, NumberUse.UNKNOWN):
            marks.append(f"{number.use}{number.amount:.5g}")
    return marks
