"""Whether two models apply the statistics that both have in the same places."""

from __future__ import annotations

from collections.abc import Container, Iterable

from bridge.keras_model.model_numbers import Number, Sight
from bridge.keras_model.step_routes import IN, OUT, STEP
from bridge.rules.number_sides import ModelNumbers

Ends = set[tuple[str, tuple[str, ...]]]  # an input or an output, and the marks of the steps on one of its routes


def first(ours: ModelNumbers, theirs: ModelNumbers) -> tuple[Number, Number] | None:
    """A step that is in another place. Only those count that both have as often."""
    if any(len({number.place for number in side.routes}) != 1 or not side.is_whole for side in (ours, theirs)):
        return None
    our_steps, their_steps = _steps(ours, theirs), _steps(theirs, ours)
    shared = {mark for mark, step in our_steps.items() if mark in their_steps and their_steps[mark].size == step.size}
    # Against a graph, the code that a configuration does not show may use an input just for its shape.
    sights = {side.sight for side in (ours, theirs)}
    are_alike = ours.wiring.is_listed == theirs.wiring.is_listed or sights == {Sight.LAYERS, Sight.GRAPH}
    for way in (IN, OUT):
        left, right = _labelled_alike(ours.routes, theirs.routes, way, shared)
        if left and right and (left != right if are_alike else left - right and right - left):
            moved = [mark for _, marks in sorted(left ^ right) for mark in marks]
            mark = min(moved or (mark for _, marks in sorted(left) for mark in marks), key=str.isalpha, default=None)
            if mark is not None:
                return our_steps[mark], their_steps[mark]
    return None


def _steps(side: ModelNumbers, other: ModelNumbers) -> dict[str, Number]:
    steps = (number for number in side.routes if number.kind[1] == STEP)
    return {step.spelled: step for step in other.unexcused(side, steps)}


def _labelled_alike(ours: list[Number], theirs: list[Number], way: str, shared: Container[str]) -> tuple[Ends, Ends]:
    """By their names if both have the same, or else by their positions, or else by neither."""
    for field in (1, 2):
        left, right = (_ends(routes, way, field, shared) for routes in (ours, theirs))
        labels = {label for label, _ in left}
        if all(labels) and labels == {label for label, _ in right}:
            return left, right
    return {("", marks) for _, marks in left}, {("", marks) for _, marks in right}


def _ends(routes: Iterable[Number], way: str, field: int, shared: Container[str]) -> Ends:
    spelled = (fields for number in routes if len(fields := number.value.split("=")) == 4 and fields[0] == way)
    return {(fields[field], tuple(mark for mark in fields[3].split(",") if mark in shared)) for fields in spelled}
