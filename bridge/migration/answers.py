"""`pairs=`: which layers its entries name, and how to pair two that no convention's form joins."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from bridge.core.checkpoint import hint_closest
from bridge.core.errors import RuleError
from bridge.core.regions import Shape
from bridge.migration.by_name.recipes import Move
from bridge.migration.conventions.forms import Layer
from bridge.rules.name_index import NameIndex
from bridge.rules.patterns import pattern
from bridge.rules.rule_record import blaming
from bridge.rules.steps import Reshape, Step, Transpose

_ARITHMETIC = re.compile(r"\{(\w+) ?([+-]) ?(\d+)\}")


class Answer(NamedTuple):
    source: Layer
    target: Layer
    variant: str


def resolved(pairs: Mapping[str, str], sources: Sequence[Layer], targets: Sequence[Layer]) -> Iterator[Answer]:
    """Literal entries come first, so that they can make exceptions to a pattern."""
    if not pairs:
        return
    ours, theirs = _by_name(sources), _by_name(targets)
    whole, every = NameIndex.of(layer.name for layer in sources), NameIndex.of(ours)
    answered: set[str] = set()
    for key in sorted(pairs, key=lambda key: key not in ours):
        choice, _, variant = pairs[key].partition(" as ")
        if key in ours:
            names = {key: choice}
        else:
            with blaming(f"the pair {key}={pairs[key]}"):
                found = whole.matching(key) or every.matching(key)
                names = {name: _filled(choice, values) for name, values in found.items()}
        if not names:
            raise RuleError(f"there is no layer {key!r} to pair{hint_closest(key, list(ours))}")
        for name, other in names.items():
            tensors = {tensor.name for tensor in ours[name].weights.values()}
            if key not in ours and not answered.isdisjoint(tensors):
                continue
            if other not in theirs:
                raise RuleError(f"there is no layer {other!r} to pair with {name}{hint_closest(other, list(theirs))}")
            answered |= tensors
            yield Answer(ours[name], theirs[other], variant)


def _by_name(layers: Sequence[Layer]) -> dict[str, Layer]:
    """A layer also answers to the names of its sublayers and, if it has one weight, to that weight's."""
    found = {layer.name: layer for layer in layers}
    for layer in layers:
        if len(layer.weights) == 1:
            (tensor,) = layer.weights.values()
            found.setdefault(tensor.name.removesuffix(":0").removesuffix("/value"), layer)
            found.setdefault(tensor.name, layer)
        for part in layer.parts:
            found.setdefault(part.name, part)
    return found


def _filled(text: str, values: Mapping[str, str]) -> str:
    def shifted(token: re.Match[str]) -> str:
        if not values.get(token[1], "").isdecimal():
            raise ValueError(f"{token[0]} needs {{{token[1]}}} to match a number, not {values.get(token[1])!r}")
        return str(int(values[token[1]]) + int(token[2] + token[3]))

    wanted = pattern(_ARITHMETIC.sub(shifted, text))
    if unknown := wanted.placeholders - values.keys():
        raise ValueError(f"its target uses {{{min(unknown)}}}, which its source does not have")
    return wanted.fill(values)


def by_shapes(source: Layer, target: Layer) -> list[Move] | None:
    """Weights pair by their role, and the others if the shapes leave only one way."""
    if len(source.weights) != len(target.weights):
        return None
    moves = []
    for role in source.weights:
        others = [role] if role in target.weights else target.weights.keys() - source.weights.keys()
        found = {other: _steps(source.shape(role), target.shape(other)) for other in others}
        fitting = [Move((role,), (other,), steps) for other, steps in found.items() if steps is not None]
        if len(fitting) != 1:
            return None
        moves += fitting
    return moves if len({move.targets for move in moves}) == len(moves) else None


def _steps(start: Shape, end: Shape) -> tuple[Step, ...] | None:
    """None, unless one shape is the other with neighbouring axes merged, or is a matrix and its transpose."""
    if start == end:
        return ()
    ours, theirs = ({1, *accumulate(shape, mul)} for shape in (start, end))
    if len(start) == 2 and start == end[::-1]:
        return (Transpose([1, 0]),)
    if max(ours) == max(theirs) and (ours <= theirs or theirs <= ours):
        return (Reshape({"from": start, "to": end}),)
    return None
