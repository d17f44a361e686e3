"""How one layer's weights become another's: to the canonical form by one convention, and from it by the other."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bridge.core.errors import DamagedError
from bridge.migration.by_name.canonical_layers import CanonicalLayer, LayerReader, Readings
from bridge.migration.by_name.layers import SPARE, stored_roles
from bridge.migration.conventions.convention_table import Belief
from bridge.migration.conventions.forms import Layer, Odds
from bridge.migration.conventions.unknown_convention import UNKNOWN
from bridge.rules.patterns import literal
from bridge.rules.rule_record import RuleRecord
from bridge.rules.steps import Part, Reshape, Step, StepContext, run

_TRANSPOSED_NAME = re.compile(r"transpose|(?<![a-z])(de_?conv|t_?conv)|conv_?t(?![a-z])")
_DEPTHWISE_NAME = re.compile(r"depthwise|(?<![a-z])dw(?![a-z])|dwconv")
_MAY_UPSAMPLE = re.compile(r"(?<![a-z])(up|dec|gen)")


class Move(NamedTuple):
    """Roles of the source, the roles of the target that they fill, and the steps between."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    steps: tuple[Step, ...] = ()

    def rule(self, source: Layer, target: Layer) -> RuleRecord:
        sources = tuple(literal(source.weights[role].name) for role in self.sources)
        return RuleRecord(sources, tuple(literal(target.weights[role].name) for role in self.targets), self.steps)


class Way(NamedTuple):
    source: CanonicalLayer
    target: CanonicalLayer

    @property
    def variant(self) -> str:
        return self.source.form.variant or self.target.form.variant or self.source.form.kind


@dataclass(eq=False)
class Recipe:
    """Several ways of reading two layers may come to the same moves."""

    moves: Sequence[Move]
    name: str = ""  # what an answer calls it
    refusal: str = ""
    ways: list[Way] = field(default_factory=list)

    @property
    def only_renames(self) -> bool:
        return not any(move.steps for move in self.moves)


class RecipeChoice(NamedTuple):
    """With several recipes, it is a question."""

    recipes: Sequence[Recipe]
    guesses: Sequence[str] = ()


class Recipes:
    """The recipes from the layers of one checkpoint to those of another, and the choice among them."""

    def __init__(self, source: Belief, target: Belief) -> None:
        self.beliefs = source, target
        self.read_source, self.read_target = LayerReader(source), LayerReader(target)
        ours, theirs = ({c for c in belief.rivals if not c.is_tf} or {belief.presumed} for belief in self.beliefs)
        self._may_be_one = not ours.isdisjoint(theirs)
        self._known: dict[tuple[Readings, Readings], list[Recipe]] = {}

    def between(self, ours: Readings, theirs: Readings) -> list[Recipe]:
        """Every recipe that the shapes allow, however unlikely."""
        if (ours, theirs) not in self._known:
            recipes: dict[str, Recipe] = {}
            ways = [Way(a, b) for a in ours for b in theirs if a.key == b.key]
            for way in sorted(ways, key=lambda way: way.variant != "conv"):
                if recipe := _composed(way):
                    if (text := _text(recipe)) not in recipes:
                        is_first = all(other.name != way.variant for other in recipes.values())
                        a, b = (reading.form.title or reading.convention.title for reading in way)
                        recipe.name = way.variant if is_first else f"{way.variant} from {a} to {b}"
                    recipes.setdefault(text, recipe).ways.append(way)
            self._known[ours, theirs] = list(recipes.values())
        return self._known[ours, theirs]

    def odds(self, way: Way, is_unsure: bool = False) -> Odds:
        """Where we are unsure, a convention that is only possible counts as much as the presumed one."""
        a, b = way
        is_same_storage = a.convention is b.convention and _roles(a) == _roles(b) and a.form.kind != "dense"
        is_same_storage &= a.form.title == b.form.title  # CuDNN's cells have Keras's names, and their shapes show them
        if a.form is not b.form and (is_same_storage or a.form.guess == b.form.guess != ""):
            # Within one library, layers of two forms pair only where both are known to have them.
            return Odds.LIKELY if a.odds == b.odds == Odds.SHOWN else Odds.RULED_OUT
        odds = max(a.odds, b.odds, Odds.LIKELY)
        # Without a sign to the contrary, what looks alike on both sides is laid out alike.
        if UNKNOWN in (a.convention, b.convention) and _roles(a) == _roles(b) and a.form.steps is not b.form.steps:
            odds = max(odds, Odds.POSSIBLE)
        if self._may_be_one and a.convention is not b.convention and way.variant == "conv_transpose" and not is_unsure:
            odds = max(odds, Odds.POSSIBLE)
        for reading, belief in zip(way, self.beliefs, strict=True):
            is_presumed = reading.convention is belief.presumed or reading.convention not in belief.possible
            is_hinted = reading.convention in belief.rivals and not reading.convention.is_tf
            if not (is_presumed or is_hinted or is_unsure or _is_only_form(reading, belief)):
                odds = max(odds, Odds.POSSIBLE)
        return odds

    def best_odds(self, recipe: Recipe) -> Odds:
        return min(map(self.odds, recipe.ways))

    def choose(self, source: Layer, target: Layer) -> RecipeChoice:
        found = self.between(self.read_source(source), self.read_target(target))
        if len(found) <= 1:
            return RecipeChoice(found, self._guesses(found[0], found[0].ways) if found else ())
        own_names = [_snake(f"{layer.own_name} {layer.settings.get('class', '')}") for layer in (source, target)]
        named = _named_variant(" ".join(own_names))
        may_upsample = named == "conv_transpose" or bool(_MAY_UPSAMPLE.search(_snake(f"{source.name} {target.name}")))
        is_alike = self.beliefs[0].presumed is self.beliefs[1].presumed
        is_hinted = self.beliefs[0].rivals != self.beliefs[1].rivals
        # Differently named transposed convolutions may be from different libraries, whatever their files say.
        is_renamed = named == "conv_transpose" and source.own_name != target.own_name
        is_unsure = is_alike and (is_renamed or (is_hinted and may_upsample))
        odds = {way: self.odds(way, is_unsure) for recipe in found for way in recipe.ways}
        best = min(odds.values())
        ways = [way for way in odds if odds[way] == best]
        was_open = sum(not set(ways).isdisjoint(recipe.ways) for recipe in found) > 1
        is_one_framework = self.beliefs[0].presumed.is_tf == self.beliefs[1].presumed.is_tf
        is_plain = not may_upsample and (is_one_framework or "conv" in " ".join(own_names))
        if named:
            ways = [way for way in ways if way.variant == named] or ways
        elif is_plain:
            ways = [way for way in ways if way.variant != "conv_transpose"] or ways
        chosen = [recipe for recipe in found if not set(ways).isdisjoint(recipe.ways)]
        if len(chosen) > 1:
            return RecipeChoice(chosen)
        variants = {way.variant for way in ways}
        others = [
            recipe.name
            for recipe in found
            if recipe is not chosen[0]
            and any(
                odds[way] == best or (odds[way] < Odds.RULED_OUT and way.variant in variants) for way in recipe.ways
            )
        ]
        guesses = self._guesses(chosen[0], ways)
        if others and (may_upsample or not is_alike):
            basis = "by its name" if was_open else "in its library's usual layout, which the files do not prove"
            answers = " or ".join(f"'as {name}'" for name in others)
            guesses.append(f"read as {min(variants)}, {basis}. If it is not, pair it {answers}")
        return RecipeChoice(chosen, guesses)

    def _guesses(self, recipe: Recipe, ways: Sequence[Way]) -> list[str]:
        way = min(ways, key=self.odds)
        guesses = [
            reading.form.guess for reading in way if reading.form.guess and way.source.form is not way.target.form
        ]
        is_by_shape = not recipe.only_renames and Odds.SHOWN not in (way.source.odds, way.target.odds)
        if self.odds(way) > Odds.LIKELY or (is_by_shape and way.variant == "conv_transpose"):
            guesses.append(f"read as {way.variant}, which its shapes allow")
        return guesses


def loss(recipe: Recipe, source: Layer) -> str:
    """Why these values cannot go into the target, if they cannot."""
    if recipe.refusal or not recipe.ways or not (lacks := recipe.ways[0].target.form.lacks):
        return recipe.refusal
    for move in recipe.moves:
        try:
            run(
                move.steps, [Part(source.weights[role].source) for role in move.sources], StepContext(len(move.targets))
            )
        except ValueError:
            return lacks
        except DamagedError:  # there are no values yet, and the rule looks at them when there are
            continue
    return ""


def _roles(reading: CanonicalLayer) -> set[str]:
    return {role for line in reading.lines.values() for role in line.roles}


def _is_only_form(reading: CanonicalLayer, belief: Belief) -> bool:
    """Whether its weights' names are such as the presumed library never gives."""
    theirs = {role for form in belief.presumed.layers for role in stored_roles(form)}
    return next(iter(reading.lines.values())).roles[0] not in theirs


def _composed(way: Way) -> Recipe | None:
    ours = way.source.with_kernels_joined() if way.target.form.joins_kernels else way.source.lines
    theirs = way.target.with_kernels_joined() if way.source.form.joins_kernels else way.target.lines
    if ours.keys() - SPARE != theirs.keys() - SPARE:
        return None
    if way.source.form.differs != way.target.form.differs:
        return Recipe((), refusal=way.source.form.differs or way.target.form.differs)
    moves = []
    for role, line in ours.items():
        if role in SPARE and (role not in theirs or line.shape != theirs[role].shape):
            continue
        steps = _shortened([*line.steps, *(step.inverse() for step in reversed(theirs[role].steps))])
        if line.shape != theirs[role].shape or steps is None:
            return None
        if steps:
            moves.append(Move(line.roles, theirs[role].roles, steps))
        else:
            moves += [Move((a,), (b,)) for a, b in zip(line.roles, theirs[role].roles, strict=True)]
    return Recipe(moves)


def _shortened(steps: Sequence[Step]) -> tuple[Step, ...] | None:
    """Without the steps that undo each other. None where two layers split one axis differently, as into heads."""
    kept: list[Step] = []
    for step in steps:
        undo = kept[-1].inverse() if kept else None
        if undo is not None and (undo.name, undo.options) == (step.name, step.options):
            kept.pop()
        elif undo is not None and undo.name == step.name == "reshape":
            start, end = undo.options["to"], step.options["to"]
            if [n for n in start if n != 1] != [n for n in end if n != 1]:
                return None
            kept[-1] = Reshape({"from": start, "to": end})
        else:
            kept.append(step)
    return tuple(kept)


def _text(recipe: Recipe) -> str:
    def lines() -> Iterator[object]:
        for move in sorted(recipe.moves, key=lambda move: move.sources):
            yield move.sources, move.targets, [(step.name, step.options) for step in move.steps]

    return f"{recipe.refusal}{list(lines())}"


def _snake(text: str) -> str:
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", text).lower()


def _named_variant(text: str) -> str | None:
    return "conv_transpose" if _TRANSPOSED_NAME.search(text) else "depthwise" if _DEPTHWISE_NAME.search(text) else None
