"""A correspondence that is built one pair of layers at a time, by the recipes of their conventions."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.migration.by_name import layers, recipes
from bridge.migration.by_name.layers import SPARE
from bridge.migration.by_name.recipes import Move, RecipeChoice, Recipes
from bridge.migration.conventions.forms import Layer
from bridge.migration.correspondence import Correspondence, TensorNames
from bridge.migration.sides import Side
from bridge.rules.language import Undecided

_LAYOUTS = (
    "its weights fit more than one kind or layout of layer, and the files do not say which this is. "
    "'as conv' and 'as dense' leave a kernel as it is"
)


class LayerPairs:
    """`found` has the pairs so far. They leave alone what `earlier` evidence has settled or asked about."""

    def __init__(self, source: Side, target: Side, recipes: Recipes, earlier: Correspondence) -> None:
        self.source = source
        self.target = target
        self.recipes = recipes
        self.earlier = earlier
        self.found = Correspondence()

    def sources_left(self, among: Sequence[Layer] | None = None) -> list[Layer]:
        taken = {*self.earlier.sent, *self.earlier.source_asked, *self.found.sent, *self.found.source_asked}
        return list(layers.without(self.source.layers if among is None else among, taken))

    def targets_left(self, among: Sequence[Layer] | None = None) -> list[Layer]:
        taken = {*self.earlier.filled, *self.earlier.target_asked, *self.found.filled, *self.found.target_asked}
        return list(layers.without(self.target.layers if among is None else among, taken))

    def is_free(self, sources: Sequence[str], targets: Sequence[str]) -> bool:
        for found in (self.earlier, self.found):
            is_asked = not (found.source_asked.isdisjoint(sources) and found.target_asked.isdisjoint(targets))
            if is_asked or not found.is_open(sources, targets):
                return False
        return True

    def take(self, source: Layer, target: Layer, choice: RecipeChoice) -> None:
        recipe = choice.recipes[0]
        if len(choice.recipes) > 1:
            self.ask(source, target, _LAYOUTS, [f"{target.name} as {each.name}" for each in choice.recipes])
        elif refusal := recipes.loss(recipe, source):
            self.ask(source, target, f"it cannot go into {target.name}: {refusal}")
        else:
            self.move(source, target, recipe.moves)
            self.found.layers.append((source, target))
            for guess in choice.guesses:
                self.assume(guess, source, target)
            ours, theirs = (reading.form.note for reading in recipe.ways[0])
            if ours != theirs:
                self.found.note(ours or theirs, source.name)

    def move(self, source: Layer, target: Layer, moves: Sequence[Move]) -> None:
        for move in moves:
            ours = [source.weights[role].name for role in move.sources]
            theirs = [target.weights[role].name for role in move.targets]
            if self.is_free(ours, theirs):
                self.found.settle(ours, theirs, move.rule(source, target))

    def ask(self, source: Layer, target: Layer | None, why: str, candidates: Sequence[str] = ()) -> None:
        self.found.undecided.append(Undecided(source.name, why, tuple(candidates)))
        self.found.source_asked.update(source.tensor_names)
        if target is not None:
            self.found.target_asked.update(target.tensor_names)

    def assume(self, text: str, source: Layer, target: Layer) -> None:
        self.found.assume(text, pair_label(source, target), about=weights_of(source, target))


def pair_label(source: Layer, target: Layer) -> str:
    return f"{source.name or '(the top level)'} = {target.name or '(the top level)'}"


def weights_of(source: Layer, target: Layer) -> TensorNames:
    """Those that outputs can depend on."""
    ours = [tensor.name for role, tensor in source.weights.items() if role not in SPARE]
    theirs = [tensor.name for role, tensor in target.weights.items() if role not in SPARE]
    return TensorNames(ours, theirs)
