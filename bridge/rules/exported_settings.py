"""Where an export or a live trace gives its steps other settings than another."""

from __future__ import annotations

from collections import defaultdict
from itertools import islice
from math import inf

from bridge.keras_model.model_numbers import LEAST_EPSILON, OF_A_COMPILED_CALL, Number, NumberUse, Standing
from bridge.keras_model.number_pools import NumberPool
from bridge.rules import selection
from bridge.rules.number_sides import ARITHMETIC, MOST_LISTED, ModelNumbers


def pairs(ours: ModelNumbers, theirs: ModelNumbers) -> list[tuple[Number, Number]]:
    """Of one model."""
    left, right = ({n.value for n in side.listed if n.use is NumberUse.TRIED_ON} for side in (ours, theirs))
    have_other_sizes = left and right and left != right  # a trace has those of its model's first inputs
    if have_other_sizes or not (ours.is_whole and theirs.is_whole):
        return []
    unlike = _unlike_layers(ours, theirs)
    if unlike or not (ours.is_an_export and theirs.is_an_export):
        return unlike
    return list(zip(_amounts(ours, theirs), _amounts(theirs, ours), strict=False))


def _amounts(side: ModelNumbers, other: ModelNumbers) -> list[Number]:
    """Those that the other has nowhere. Two exporters spell one formula with other steps, scopes and shifts."""
    uses = (NumberUse.UNKNOWN, *(ARITHMETIC if side.sight is other.sight else [NumberUse.SCALE]))
    floats = NumberPool([number for number in other.numbers if number.tolerance])
    applied = (n for n in side.numbers if n.is_one_float and (n.use in uses or n.owner == OF_A_COMPILED_CALL))
    telling = (number for number in applied if LEAST_EPSILON < abs(number.amount) < inf)
    return list(islice(other.unexcused(side, filter(floats.lacks, telling)), MOST_LISTED))


def _unlike_layers(ours: ModelNumbers, theirs: ModelNumbers) -> list[tuple[Number, Number]]:
    """Either may have more layers with the same steps, as for another signature."""
    patterns = [number.owner for number in (*ours.listed, *theirs.listed) if number.use is NumberUse.PATTERN]
    their_layers = _by_steps(theirs)
    found = []
    for steps, layers in _by_steps(ours).items():
        others = their_layers.get(steps, {})
        left = [layer for settings, layer in layers.items() if settings not in others]
        right = [layer for settings, layer in others.items() if settings not in layers]
        found += [pair for pair in zip(left, right, strict=False) if not _is_waived(pair, patterns)]
    return [(_by_its_name(a), _by_its_name(b)) for a, b in found[:MOST_LISTED]]


def _by_steps(side: ModelNumbers) -> dict[str, dict[str, Number]]:
    found: dict[str, dict[str, Number]] = defaultdict(dict)
    for number in side.listed:
        if number.use is NumberUse.PROGRAM and number.standing is not Standing.WAIVED:
            found[number.kind[1]][number.spelled] = number
    return found


def _is_waived(pair: tuple[Number, Number], patterns: list[str]) -> bool:
    """A layer speaks for the scopes inside it."""
    scopes = [number._replace(owner=scope) for number in pair for scope in number.owner.split("/")]
    return bool(selection.named_by(patterns, {name for scope in scopes for name in scope.names}))


def _by_its_name(number: Number) -> Number:
    return number._replace(owner=number.owner.rpartition("/")[2])
