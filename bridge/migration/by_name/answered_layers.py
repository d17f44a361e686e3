"""The correspondence that `pairs=` gives, for the layers that no trace has shown."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from bridge.core.checkpoint import hint_closest
from bridge.core.errors import RuleError
from bridge.core.regions import Shape
from bridge.migration.answers import Answer, literal_first
from bridge.migration.by_name.layer_pairs import LayerPairs
from bridge.migration.by_name.recipes import Move, RecipeChoice, Recipes
from bridge.migration.conventions.forms import Layer
from bridge.migration.correspondence import Correspondence
from bridge.rules.name_index import NameIndex
from bridge.rules.steps import Reshape, Step, Transpose


class TracedAnswers(NamedTuple):
    """The answers that named traced layers, and the source's tensors that dataflow paired on their word."""

    answers: Collection[Answer] = ()
    tensors: Collection[str] = ()


def correspondence(answers: Sequence[Answer], pairs: LayerPairs, traced: TracedAnswers) -> Correspondence:
    if answers:
        for source, target, variant in _resolved(answers, pairs.sources_left(), pairs.targets_left(), traced):
            _pair(source, target, variant, pairs)
    return pairs.found


def _resolved(
    answers: Sequence[Answer], sources: Sequence[Layer], targets: Sequence[Layer], traced: TracedAnswers
) -> Iterator[tuple[Layer, Layer, str]]:
    ours = _by_name(sources)
    theirs = _by_name(targets)
    whole_layers = NameIndex.of(layer.name for layer in sources)
    every_name = NameIndex.of(ours)
    answered = set(traced.tensors)
    for answer in literal_first(answers, ours):
        is_literal = answer.source in ours
        if is_literal:
            names = {} if answer in traced.answers else {answer.source: answer.target}
        else:
            names = answer.pairs_among(whole_layers) or answer.pairs_among(every_name)
        if not names and answer not in traced.answers:
            raise RuleError(f"there is no layer {answer.source!r} to pair{hint_closest(answer.source, list(ours))}")
        for name, other in names.items():
            if not is_literal and not answered.isdisjoint(ours[name].tensor_names):
                continue
            if other not in theirs:
                raise RuleError(f"there is no layer {other!r} to pair with {name}{hint_closest(other, list(theirs))}")
            answered.update(ours[name].tensor_names)
            yield ours[name], theirs[other], answer.variant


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


def _pair(source: Layer, target: Layer, variant: str, pairs: LayerPairs) -> None:
    if not pairs.found.is_open(source.tensor_names, target.tensor_names):
        raise RuleError(f"{source.name} cannot be paired with {target.name}: another pair has taken one of them")
    choice = _as_variant(source, target, variant, pairs.recipes) if variant else pairs.recipes.choose(source, target)
    if choice.recipes:
        pairs.take(source, target, choice)
    elif moves := _by_shapes(source, target):
        pairs.move(source, target, moves)
        pairs.assume("no known layer joins these, so their weights go by shape, axes unchanged", source, target)
    else:
        raise RuleError(
            f"{source.name} cannot be paired with {target.name}: they do not fit. One has {_shapes(source)}, and the "
            f"other {_shapes(target)}. Write rules for their weights"
        )


def _shapes(layer: Layer) -> dict[str, list[int]]:
    return {role: list(tensor.shape) for role, tensor in layer.weights.items()}


def _as_variant(source: Layer, target: Layer, variant: str, recipes: Recipes) -> RecipeChoice:
    every = recipes.between(recipes.read_source(source), recipes.read_target(target))
    named = [recipe for recipe in every if recipe.name == variant]
    named = named or [recipe for recipe in every if any(way.variant == variant for way in recipe.ways)]
    if not named:
        allowed = ", ".join(recipe.name for recipe in every) or "none"
        raise RuleError(
            f"{source.name} cannot be paired with {target.name} as {variant}. Their shapes allow: {allowed}"
        )
    return RecipeChoice(named[:1])


def _by_shapes(source: Layer, target: Layer) -> list[Move] | None:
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
    if len(start) == 2 and start == end[::-1]:
        return (Transpose([1, 0]),)
    ours = {1, *accumulate(start, mul)}
    theirs = {1, *accumulate(end, mul)}
    if max(ours) == max(theirs) and (ours <= theirs or theirs <= ours):
        return (Reshape({"from": start, "to": end}),)
    return None
