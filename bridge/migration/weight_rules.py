"""Drafts the weights' rules: the user's pairs first, then what tracing settled, then what names show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bridge.core import dtypes
from bridge.core.errors import RuleError, some
from bridge.migration import answers
from bridge.migration.by_name import layers, recipes, settings_notes
from bridge.migration.by_name.layers import SPARE
from bridge.migration.by_name.name_pairs import Pairer, Tie
from bridge.migration.by_name.recipes import Move, RecipeChoice, Recipes
from bridge.migration.conventions.forms import Layer, Odds
from bridge.migration.correspondence import Correspondence
from bridge.migration.findings import Findings
from bridge.migration.sides import Side
from bridge.rules.language import Undecided

_LAYOUTS = (
    "its weights fit more than one kind or layout of layer, and the files do not say which this is. "
    "'as conv' and 'as dense' leave a kernel as it is"
)


def _names(layer: Layer) -> list[str]:
    return [tensor.name for tensor in layer.weights.values()]


class LayerDrafter:
    def __init__(self, source: Side, target: Side, found: Findings) -> None:
        self.source, self.target, self.found = source, target, found
        self.recipes = Recipes(source.belief, target.belief)
        self.asked: tuple[set[str], set[str]] = (set(), set())
        self.taken: list[tuple[Layer, Layer]] = []

    def draft(self, pairs: Mapping[str, str], traced: Correspondence) -> None:
        found = self.found
        for answer in answers.resolved(pairs, *self._left()):
            self._answer(*answer)
        answered = {source.name for source, _ in self.taken}
        for group in traced.groups:
            if found.is_open(group.sources, group.targets):
                found.settle(group.sources, group.targets, group.rule)
        found.undecided += [entry for entry in traced.undecided if entry.source not in answered]
        self.asked[0].update(traced.source_asked)
        self.asked[1].update(traced.target_asked)
        self._complete_layers()
        self._pair_by_names()
        self._leave_displaced()
        if traced.groups:
            self._leave_counts()
        self._report_the_rest()
        settings_notes.add(self.taken, self.source.belief.presumed, self.target.belief.presumed, found)

    def _leave_displaced(self) -> None:
        """A weight with no partner would keep its name, and collide with the one that now has that name."""
        displaced = [name for layer in self._left()[0] for name in _names(layer) if name in self.found.filled]
        self.found.sent.update(dict.fromkeys(displaced, ()))
        self.found.source_only.update(displaced)
        if displaced:
            self.found.notes.add("left behind, since nothing fits it and another weight takes its name", *displaced)

    def _leave_counts(self) -> None:
        """Flags and counters, as in Equinox's BatchNorm. The check shows whether the outputs need them."""
        found = self.found
        for left, settled, kept in zip(
            self._left(), (found.sent, found.filled), (found.source_only, found.target_only), strict=True
        ):
            tensors = [tensor for layer in left for tensor in layer.weights.values()]
            counts = [t.name for t in tensors if not t.shape and not dtypes.is_inexact(t.source.dtype)]
            settled.update(dict.fromkeys(counts, ()))
            kept.update(counts)
            if counts:
                found.notes.add("a flag or counter that only one side has; set it before training further", *counts)

    def _report_the_rest(self) -> None:
        found = self.found
        for side, left, kept in zip(
            ("source", "target"), self._left(), (found.source_only, found.target_only), strict=True
        ):
            spare = [tensor.name for layer in left for role, tensor in layer.weights.items() if role in SPARE]
            kept.update(spare)
            if spare and side == "target":
                found.notes.add("these sums behind a norm's averages start afresh, if it trains further", *spare)
            if alone := [layer.name or _names(layer)[0] for layer in left if layer.weights.keys() - SPARE]:
                found.notes.add(f"nothing fits the {side}'s {some(alone)}: add rules, or restore with partial=True")

    def _left(self) -> tuple[list[Layer], list[Layer]]:
        return (
            list(layers.without(self.source.layers, self.asked[0].union(self.found.sent))),
            list(layers.without(self.target.layers, self.asked[1].union(self.found.filled))),
        )

    def _answer(self, source: Layer, target: Layer, variant: str) -> None:
        if not self.found.is_open(_names(source), _names(target)):
            raise RuleError(f"{source.name} cannot be paired with {target.name}: another pair has taken one of them")
        choice = self.recipes.choose(source, target)
        if variant:
            every = self.recipes.between(self.recipes.read_source(source), self.recipes.read_target(target))
            named = [recipe for recipe in every if recipe.name == variant]
            named = named or [recipe for recipe in every if any(way.variant == variant for way in recipe.ways)]
            if not named:
                allowed = ", ".join(recipe.name for recipe in every) or "none"
                raise RuleError(
                    f"{source.name} cannot be paired with {target.name} as {variant}. Their shapes allow: {allowed}"
                )
            choice = RecipeChoice(named[:1])
        if choice.recipes:
            self._take(source, target, choice)
        elif moves := answers.by_shapes(source, target):
            self._move(source, target, moves)
            self.found.assumed.add("no known layer joins these, so their weights go by shape", _both(source, target))
        else:
            ours, theirs = ({role: list(t.shape) for role, t in layer.weights.items()} for layer in (source, target))
            raise RuleError(
                f"{source.name} cannot be paired with {target.name}: they do not fit. One has {ours}, and the other "
                f"{theirs}. Write rules for their weights"
            )

    def _complete_layers(self) -> None:
        """Where some weights of a layer are settled, the others go the same way: a norm's statistics, for one."""
        owners = {name: layer for layer in self.target.layers for name in _names(layer)}
        for source in self.source.layers:
            reached = {owners.get(other) for name in _names(source) for other in self.found.sent.get(name, ())}
            target = reached.pop() if len(reached) == 1 else None
            if target is None or all(name in self.found.sent or name in self.asked[0] for name in _names(source)):
                continue
            choice = self.recipes.choose(source, target)
            if len(choice.recipes) == 1:
                kernels = [tensor.name for tensor in source.weights.values() if len(tensor.shape) > 1]
                for guess in choice.guesses if not all(name in self.found.sent for name in kernels) else ():
                    self.found.assumed.add(guess, _both(source, target))
                self._move(source, target, choice.recipes[0].moves)

    def _pair_by_names(self) -> None:
        """Likely readings first. Layers with none are taken apart, and unlikely readings come last."""
        if not all(self._left()):
            return
        pairer = Pairer(self.recipes, self.source.layers, self.target.layers)
        sources, targets = self._left()
        sources, targets = ([layer for layer in side if layer.weights.keys() - SPARE] for side in (sources, targets))
        for _ in range(2):  # attention's sublayers may fall apart in their turn
            fitting = pairer.fitting(sources, targets, Odds.POSSIBLE)
            reached = {theirs for found in fitting.values() for theirs in found}
            sources = [p for s in sources for p in ([s] if fitting[self.recipes.read_source(s)] else s.parts or [s])]
            targets = [p for t in targets for p in ([t] if self.recipes.read_target(t) in reached else t.parts or [t])]
        for odds in (Odds.LIKELY, Odds.POSSIBLE):
            paired = pairer.pair(sources, targets, odds)
            for source in sources:
                if target := paired.by_name.get(source):
                    self._take(source, target, self.recipes.choose(source, target))
                elif target := paired.by_elimination.get(source):
                    self._take_the_only_one(source, target, odds)
                elif source in paired.tied:
                    self._ask_which(source, paired.tied[source])
            if partly := [_both(source, paired.by_name[source]) for source in paired.by_part_of_name]:
                self.found.assumed.add("paired by names that agree only in part", *partly)
            self.asked[1].update(name for target in paired.contested for name in _names(target))
            sources = list(layers.without(sources, self.asked[0].union(self.found.sent)))
            targets = list(layers.without(targets, self.asked[1].union(self.found.filled)))
            sources, targets = ([each for each in side if each.weights.keys() - SPARE] for side in (sources, targets))

    def _take_the_only_one(self, source: Layer, target: Layer, odds: Odds) -> None:
        choice = self.recipes.choose(source, target)
        if odds is Odds.LIKELY or all(recipe.only_renames for recipe in choice.recipes):
            self.found.assumed.add(f"{_both(source, target)}: paired as the only ones of their kind and shape")
            self._take(source, target, choice)
        else:
            why = "only one layer is left for it, and that fits only if it has an unusual layout"
            self._ask(source, target, why, [f"{target.name} as {recipe.name}" for recipe in choice.recipes])

    def _ask_which(self, source: Layer, tie: Tie) -> None:
        why = "layers of one kind and shape, which their names do not tell apart"
        if tie.may_be_offset:
            why = "numbered layers of one shape, which the two models may count from different starts"
        if tie.total > len(tie.candidates):
            why += f". These are {len(tie.candidates)} of {tie.total:,}"
        self._ask(source, None, why, [target.name for target in tie.candidates])

    def _ask(self, source: Layer, target: Layer | None, why: str, candidates: Sequence[str] = ()) -> None:
        self.found.undecided.append(Undecided(source.name, why, tuple(candidates)))
        self.asked[0].update(_names(source))
        self.asked[1].update(_names(target) if target else ())

    def _take(self, source: Layer, target: Layer, choice: RecipeChoice) -> None:
        recipe = choice.recipes[0]
        if len(choice.recipes) > 1:
            self._ask(source, target, _LAYOUTS, [f"{target.name} as {each.name}" for each in choice.recipes])
        elif refusal := recipes.loss(recipe, source):
            self._ask(source, target, f"it cannot go into {target.name}: {refusal}")
        else:
            self._move(source, target, recipe.moves)
            self.taken.append((source, target))
            for guess in choice.guesses:
                self.found.assumed.add(guess, _both(source, target))
            ours, theirs = (reading.form.note for reading in recipe.ways[0])
            if ours != theirs:
                self.found.notes.add(ours or theirs, source.name)

    def _move(self, source: Layer, target: Layer, moves: Sequence[Move]) -> None:
        for move in moves:
            ours = [source.weights[role].name for role in move.sources]
            theirs = [target.weights[role].name for role in move.targets]
            is_asked = not (self.asked[0].isdisjoint(ours) and self.asked[1].isdisjoint(theirs))
            if self.found.is_open(ours, theirs) and not is_asked:
                self.found.settle(ours, theirs, move.rule(source, target))


def _both(source: Layer, target: Layer) -> str:
    return f"{source.name or '(the top level)'} = {target.name or '(the top level)'}"
