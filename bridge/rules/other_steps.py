"""Where two models take as many like steps outside their weights, with other numbers or in another order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product
from math import isclose, isnan

from bridge.keras_model.listed_steps import ROOT
from bridge.keras_model.model_numbers import ROUNDING, Number, Sight, Standing
from bridge.keras_model.step_lists import FIELDS, PICKS
from bridge.rules.number_sides import MOST_LISTED, ModelNumbers


def pairs(ours: ModelNumbers, theirs: ModelNumbers) -> Iterator[tuple[Number, Number]]:
    waived = {_rough(way) for number in (*ours.waived, *theirs.waived) for way in _ways(number.spelled)}
    left, right = (list(_alone(a, b, waived)) for a, b in ((ours, theirs), (theirs, ours)))
    return islice((pair for pair in product(left, right) if _are_of_one_layer(*pair)), MOST_LISTED)


def curves_alone(side: ModelNumbers, other: ModelNumbers) -> list[Number]:
    """Those on its inputs that the other is seen to have nowhere. A stock layer may hide a root."""
    is_a_graph = other.is_an_export or bool(side.functions & other.functions)
    if other.unseen or other.methods or not (is_a_graph or other.sight is Sight.LAYERS):
        return []
    theirs = {number.value for number in other.curves} | (set() if is_a_graph else {ROOT})
    alone = (curve for curve in side.curves if curve.standing > Standing.INNER and curve.value not in theirs)
    return list(other.unexcused(side, alone))


def with_fields_shown(file: ModelNumbers, export: ModelNumbers) -> set[tuple[str, int]]:
    """The family and the length of each option that has the sizes of its layer's fields in the export."""
    ours, theirs = ([n for n in side.step_lists if n.kind[1].startswith(FIELDS)] for side in (file, export))
    shown = (a for a, b in product(ours, theirs) if _are_of_one_layer(a, b) and _agree(a, b, set()))
    return {(option.family, option.spelled.count(",") + 2) for option in shown}


def _alone(side: ModelNumbers, other: ModelNumbers, waived: set[str]) -> Iterator[Number]:
    by_kind = defaultdict(list)
    for number in other.step_lists:
        by_kind[number.kind].append(number)
    owned = (number for number in side.step_lists if number.owner and number.kind in by_kind)
    alone = (a for a in owned if not any(_agree(a, b, waived) for b in by_kind[a.kind]))
    return islice(other.unexcused(side, alone), MOST_LISTED)


def _are_of_one_layer(a: Number, b: Number) -> bool:
    """Exporters have other names for their scopes. An option only goes with what its own layer is seen to do."""
    is_of_options = a.kind[1].startswith((PICKS, FIELDS))
    return a.kind == b.kind and not (is_of_options and (a.family != b.family or a.standing is b.standing))


def _agree(a: Number, b: Number, waived: set[str]) -> bool:
    tolerance = max(a.tolerance, b.tolerance)
    for ours, theirs in zip(map(_ways, a.spelled.split(",")), map(_ways, b.spelled.split(",")), strict=False):
        are_alike = any(_is_close(*pair, tolerance) for pair in product(ours, theirs))
        if not are_alike and waived.isdisjoint(map(_rough, (*ours, *theirs))):
            return False
    return True


def _is_close(a: float, b: float, tolerance: float) -> bool:
    are_ids = a.is_integer() and b.is_integer() and tolerance <= ROUNDING
    return isclose(a, b, rel_tol=0 if are_ids else tolerance) or (isnan(a) and isnan(b))


def _rough(number: float) -> str:
    return f"{abs(number):.5g}"


def _ways(spelled: str) -> list[float]:
    with suppress(ValueError):
        return list(map(float, spelled.split("|")))
    return []
