"""Whether two models apply the statistics that both have in the same places."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from itertools import groupby
from operator import attrgetter

from bridge.keras_model.model_numbers import Number, NumberUse, Sight
from bridge.keras_model.step_routes import CURVES, IN, OUT, STEP, RouteEnds
from bridge.rules.number_sides import ModelNumbers

Labelled = set[tuple[str, tuple[str, ...]]]  # an end of each route, and the marks of its steps


def pairs(ours: ModelNumbers, theirs: ModelNumbers) -> list[tuple[Number, Number]]:
    """The steps that are in other places. Only those count that both have as often."""
    if any(len({number.place for number in side.routes}) != 1 or not side.is_whole for side in (ours, theirs)):
        return []
    our_steps, their_steps = _steps(ours, theirs), _steps(theirs, ours)
    shared = {mark for mark, step in our_steps.items() if mark in their_steps and their_steps[mark].size == step.size}
    # Otherwise one may show more: code in a configuration may take an input just for its shape.
    sights = {ours.sight, theirs.sight}
    show_the_same = len(sights) == 1 or sights == {Sight.LAYERS, Sight.GRAPH}
    show_the_same |= ours.wiring.is_listed and theirs.wiring.is_listed
    moved = set()
    for way in (IN, OUT):
        for left, right in _labelled_alike(_ends(ours.routes, way), _ends(theirs.routes, way), shared):
            if show_the_same or (left - right and right - left):
                moved |= {mark for _, marks in left ^ right for mark in marks} or _all_marks(left, right)
    return [(our_steps[mark], their_steps[mark]) for mark in sorted(moved.difference(CURVES))]


def _all_marks(left: Labelled, right: Labelled) -> set[str]:
    """Where one also has a route that takes no step."""
    labels = {label for label, _ in left ^ right}
    return {mark for label, marks in left if label in labels for mark in marks}


def _steps(side: ModelNumbers, other: ModelNumbers) -> dict[str, Number]:
    steps = (number for number in side.routes if number.kind[1] == STEP)
    return {step.spelled: step for step in other.unexcused(side, steps)}


def _ends(routes: Iterable[Number], way: str) -> list[RouteEnds]:
    spelled = (number.value.split("=") for number in routes)
    return [RouteEnds(*fields) for fields in spelled if len(fields) == len(RouteEnds._fields) and fields[0] == way]


def _labelled_alike(
    ours: list[RouteEnds], theirs: list[RouteEnds], shared: Container[str]
) -> Iterator[tuple[Labelled, Labelled]]:
    """In each way that gives both the same labels. Inputs that have the same names may be in another order."""
    for field in ("way", "weights", "name", "position"):
        left, right = (_labelled(side, attrgetter(field), shared) for side in (ours, theirs))
        labels = {label for label, _ in left}
        if labels == {label for label, _ in right} and all(labels):
            yield left, right
            if field == "name":
                return


def _labelled(ends: list[RouteEnds], label_of: attrgetter[str], shared: Container[str]) -> Labelled:
    return {(label_of(end), _in_one_order(mark for mark in end.marks.split(",") if mark in shared)) for end in ends}


def _in_one_order(marks: Iterable[str]) -> tuple[str, ...]:
    """Each form has the bounds of a clip in its own."""
    runs = groupby(marks, lambda mark: mark.startswith(NumberUse.UNKNOWN))
    return tuple(mark for are_bounds, run in runs for mark in (sorted(run) if are_bounds else run))
