"""Whether two models apply the statistics that both have in the same places."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from itertools import chain, groupby
from operator import attrgetter

from bridge.keras_model import step_routes
from bridge.keras_model.layer_kinds import Shown
from bridge.keras_model.model_numbers import Number, NumberUse, Sight, scope_of
from bridge.keras_model.step_routes import ALL_COUNTED, CURVES, IN, OUT, STEP, RouteEnds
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
        our_ends, their_ends = _ends(ours.routes, way), _ends(theirs.routes, way)
        has_as_many = len({end[1:3] for end in our_ends}) == len({end[1:3] for end in their_ends})
        # Among the outputs, a graph has those of activations too.
        shows_curves = sights <= {Sight.LAYERS, Sight.GRAPH} and (way == IN or len(sights) == 1)
        shows_curves &= not (ours.may_have_folded or theirs.may_have_folded)
        for left, right in _labelled_alike(our_ends, their_ends, shared.union(CURVES if shows_curves else ())):
            if (show_the_same and has_as_many) or (left - right and right - left):
                moved |= {mark for _, marks in left ^ right for mark in marks} or _all_marks(left, right)
    return [(our_steps[mark], their_steps[mark]) for mark in sorted(moved.difference(CURVES))]


def called_more_often(side: ModelNumbers, other: ModelNumbers) -> Iterator[Number]:
    """The preprocessing layers that both hold, where one calls them more often."""
    ours = _steps(side, other)
    counts = {n.spelled: n.size for n in other.listed if n.kind == (NumberUse.ROUTE, STEP)}
    with_code = {step_routes.call_of(layer.owner) for each in (side, other) for layer in each.wiring.with_code}
    are_all_counted = all(_has_counted(each) for each in (side, other))
    marks = (with_code & counts.keys() if are_all_counted else set()) | _stock_marks(side, other)
    yield from (ours[mark] for mark in sorted(marks & ours.keys()) if ours[mark].size > counts.get(mark, 0))


def _stock_marks(side: ModelNumbers, other: ModelNumbers) -> set[str]:
    """Those that both count."""
    if not (_counts_its_calls(side) and _counts_its_calls(other)):
        return set()
    if side.wiring.is_listed or other.wiring.is_listed:
        return {step_routes.NORMALIZES}
    if side.is_of_jax != other.is_of_jax:
        return set()
    held = (n for each in (side, other) for n in each.numbers if scope_of(n.owner) in each.wiring.named[Shown.HELD])
    marks = {step_routes.NORMALIZES, step_routes.NORMALIZERS, *step_routes.marks_of(held)}
    return marks | {step_routes.LOOKS_UP} if len(side.tables) == len(other.tables) else marks


def _counts_its_calls(side: ModelNumbers) -> bool:
    shows_all = side.sight in ((Sight.LAYERS,) if side.wiring.is_listed else (Sight.GRAPH, Sight.TRACE))
    return shows_all and _has_counted(side)


def _has_counted(side: ModelNumbers) -> bool:
    return any(number.value == ALL_COUNTED.value for number in side.routes)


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
    return {(label_of(end), _in_one_order(filter(shared.__contains__, end.marks.split(",")))) for end in ends}


def _in_one_order(marks: Iterable[str]) -> tuple[str, ...]:
    """Each form has the bounds of a clip in its own."""
    runs = groupby(marks, lambda mark: mark.startswith(NumberUse.UNKNOWN))
    return tuple(chain.from_iterable(sorted(run) if are_bounds else run for are_bounds, run in runs))
