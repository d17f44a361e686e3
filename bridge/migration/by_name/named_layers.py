"""The correspondence that names and shapes give, for the weights that nothing surer has settled."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.migration.by_name.layer_pairs import LayerPairs, pair_label, weights_of
from bridge.migration.by_name.layers import SPARE
from bridge.migration.by_name.name_pairs import Pairer, Tie
from bridge.migration.conventions.forms import Layer, Odds
from bridge.migration.correspondence import Correspondence


def correspondence(pairs: LayerPairs) -> Correspondence:
    _complete_layers(pairs)
    if pairs.sources_left() and pairs.targets_left():
        _pair_by_names(pairs)
    return pairs.found


def _complete_layers(pairs: LayerPairs) -> None:
    """Where some weights of a layer are settled, the others go the same way: a norm's statistics, for one."""
    sent = pairs.earlier.sent
    owners = {name: layer for layer in pairs.target.layers for name in layer.tensor_names}
    for source in pairs.source.layers:
        reached = {owners.get(other) for name in source.tensor_names for other in sent.get(name, ())}
        target = reached.pop() if len(reached) == 1 else None
        if target is None or not any(pairs.is_free([name], []) for name in source.tensor_names):
            continue
        choice = pairs.recipes.choose(source, target)
        if len(choice.recipes) != 1:
            continue
        if any(len(tensor.shape) > 1 and tensor.name not in sent for tensor in source.weights.values()):
            for guess in choice.guesses:
                pairs.assume(guess, source, target)
        pairs.move(source, target, choice.recipes[0].moves)


def _pair_by_names(pairs: LayerPairs) -> None:
    """Likely readings first. Layers with none are taken apart, and unlikely readings come last."""
    pairer = Pairer(pairs.recipes, pairs.source.layers, pairs.target.layers)
    sources = _needed(pairs.sources_left())
    targets = _needed(pairs.targets_left())
    for _ in range(2):  # attention's sublayers may fall apart in their turn
        sources, targets = _whole_or_in_parts(sources, targets, pairer)
    for odds in (Odds.LIKELY, Odds.POSSIBLE):
        paired = pairer.pair(sources, targets, odds)
        for source in sources:
            if target := paired.by_name.get(source):
                pairs.take(source, target, pairs.recipes.choose(source, target))
            elif target := paired.by_elimination.get(source):
                _take_the_only_one(source, target, odds, pairs)
            elif source in paired.tied:
                _ask_which(source, paired.tied[source], pairs)
        for source in paired.by_part_of_name:
            pairs.assume("paired by names that agree only in part", source, paired.by_name[source])
        for target in paired.contested:
            pairs.found.target_asked.update(target.tensor_names)
        sources = _needed(pairs.sources_left(sources))
        targets = _needed(pairs.targets_left(targets))


def _needed(layers: Sequence[Layer]) -> list[Layer]:
    return [layer for layer in layers if layer.weights.keys() - SPARE]


def _whole_or_in_parts(sources: list[Layer], targets: list[Layer], pairer: Pairer) -> tuple[list[Layer], list[Layer]]:
    """A layer that fits nothing as a whole may fit in parts, as attention does."""
    fitting = pairer.fitting(sources, targets, Odds.POSSIBLE)
    reached = {theirs for found in fitting.values() for theirs in found}
    ours: list[Layer] = []
    for source in sources:
        fits = bool(fitting[pairer.recipes.read_source(source)])
        ours += [source] if fits or not source.parts else source.parts
    theirs: list[Layer] = []
    for target in targets:
        fits = pairer.recipes.read_target(target) in reached
        theirs += [target] if fits or not target.parts else target.parts
    return ours, theirs


def _take_the_only_one(source: Layer, target: Layer, odds: Odds, pairs: LayerPairs) -> None:
    choice = pairs.recipes.choose(source, target)
    if odds is Odds.LIKELY or all(recipe.only_renames for recipe in choice.recipes):
        guess = f"{pair_label(source, target)}: paired as the only ones of their kind and shape"
        pairs.found.assume(guess, about=weights_of(source, target))
        pairs.take(source, target, choice)
    else:
        why = "only one layer is left for it, and that fits only if it has an unusual layout"
        pairs.ask(source, target, why, [f"{target.name} as {recipe.name}" for recipe in choice.recipes])


def _ask_which(source: Layer, tie: Tie, pairs: LayerPairs) -> None:
    why = "layers of one kind and shape, which their names do not tell apart"
    if tie.may_be_offset:
        why = "numbered layers of one shape, which the two models may count from different starts"
    if tie.total > len(tie.candidates):
        why += f". These are {len(tie.candidates)} of {tie.total:,}"
    pairs.ask(source, None, why, [target.name for target in tie.candidates])
