"""Which slot is which, by what the same gradients have made of both optimizers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bridge.migration.short_patterns import condensed, covering
from bridge.migration.training.fresh_runs import SAME_DECAY, FreshRun, train_both, weights_only
from bridge.migration.training.single_slots import LooseSlots, SingleSlotPairer
from bridge.migration.training.step_sizes import factor_between, size
from bridge.migration.training.trainee import Arrays, joined
from bridge.rules.application import applied, destinations
from bridge.rules.language import Rules, SlotRule, as_rule
from bridge.rules.learning_rates import LearningRate, value_of
from bridge.rules.slot_trees import SlotTree

Trees = Mapping[SlotTree, Mapping[str, str]]  # each tree's slots, by their weights
_PROBE = "moved slots"  # where the source's slots go, to be seen in the target's layouts
_UNSTEADY = "slots are multiplied by factors that may hold only while the learning rate, or a clip, stays as it is"


class SlotPairing:
    """The pairing of some of two runs' slots. `drafted` has the weights' rules."""

    def __init__(
        self, drafted: Rules, source: FreshRun, target: FreshRun, ours: Collection[str], theirs: Collection[str]
    ) -> None:
        self.drafted = drafted
        self.source = source
        self.target = target
        self.names = (ours, theirs)
        self.source_values = source.values | source.accumulated
        self.target_values = target.values | target.accumulated
        our_trees = source.side.parts.trees(ours)
        their_trees = target.side.parts.trees(theirs)
        self.moves = self._whole_trees(our_trees, their_trees)
        self.singles = SingleSlotPairer(
            LooseSlots(source, self.source_values, _outside(ours, our_trees, {move.source for move in self.moves})),
            LooseSlots(target, self.target_values, _outside(theirs, their_trees, {move.target for move in self.moves})),
            destinations(source.side.state, weights_only(drafted, source)),
        )
        self.is_complete = self.singles.pair() and bool(self.moves or self.singles.partners)

    def added_to(self, given: Rules) -> Rules:
        sources = self.source.side.state.by_name
        targets = self.target.side.state.by_name
        records = condensed(list(self.singles.rules()), sources, targets)
        moves = self._steady_moves()
        return replace(
            given,
            rules=[*given.rules, *map(as_rule, records)],
            slots=[*given.slots, *(self.moves if moves is None else moves)],
            source_only=[*given.source_only, *covering(self.singles.ours.idle, sources)],
            target_only=[*given.target_only, *covering(self.singles.theirs.idle, targets)],
            assumed=[*given.assumed, _UNSTEADY] if moves is None else given.assumed,
            accepted=given.accepted and moves is not None,
        )

    def _whole_trees(self, ours: Trees, theirs: Trees) -> list[SlotRule]:
        """Those whose slots have their weights' shapes, and so follow their weights' rules."""
        moves = []
        for tree in _like_their_weights(ours, self.source_values):
            rules = weights_only(self.drafted, self.source, but_for=ours[tree].values())
            probing = replace(rules, slots=[SlotRule(tree.prefix, _PROBE, tree.root)])
            moved = applied(self.source.side.holding(self.source_values), probing).by_name
            for other in _like_their_weights(theirs, self.target_values):
                slots = theirs[other]
                values = {w: moved[f"{_PROBE}/{w}"].read() for w in slots if f"{_PROBE}/{w}" in moved}
                wanted = joined(self.target_values, [slots[weight] for weight in values])
                if factor := factor_between(joined(values, values), wanted):
                    moves.append(SlotRule(tree.prefix, other.prefix, tree.root, other.root, factor))
        if len(_unrivalled(moves)) < len(moves):
            decays = _decays(self.source, ours), _decays(self.target, theirs)
            moves = [move for move in moves if abs(decays[0][move.source] - decays[1][move.target]) < SAME_DECAY]
        return _unrivalled(moves)

    def _factors(self) -> dict[tuple[str, str], float]:
        factors = {(move.source, move.target): move.scale for move in self.moves}
        return factors | {(partner.name, name): partner.factor for name, partner in self.singles.partners.items()}

    def _steady_moves(self) -> list[SlotRule] | None:
        """The moves, if their factors hold for other checkpoints too, perhaps by way of a rate that those hold."""
        factors = self._factors()
        if all(abs(factor) == 1 for factor in factors.values()):
            return self.moves
        if any(run.side.may_have_a_rate_elsewhere for run in (self.source, self.target)):
            return None
        source = self.source.later_and_faster()
        target = self.target.later_and_faster()
        train_both(self.drafted, source, target, seed=1)
        later = SlotPairing(self.drafted, source, target, *self.names)._factors()
        if later.keys() != factors.keys() or self._is_clipped(source):
            return None
        ratios = {pair: round(later[pair] / factors[pair], 3) for pair in factors}
        moves = []
        for move in self.moves:
            ratio = ratios.pop((move.source, move.target))
            if ratio == 0.5 and (rate := _sole_rate(self.source)):
                move = move._replace(scale=float(f"{move.scale * rate.value:.4g}"), divide_by_rate=rate)
            elif ratio == 2 and (rate := _sole_rate(self.target)):
                move = move._replace(scale=float(f"{move.scale / rate.value:.4g}"), multiply_by_rate=rate)
            elif ratio != 1:
                return None
            moves.append(move)
        return moves if set(ratios.values()) <= {1} else None

    def _is_clipped(self, other: FreshRun) -> bool:
        """Clipped gradients have one size whatever the weights are. Then a wrong clip would pass for a factor."""
        families = LooseSlots(self.source, self.source_values, self.names[0]).families
        for family in set(families.values()):
            names = [name for name in families if families[name] == family]
            first, second = (joined(run.first_update | run.accumulated, names) for run in (self.source, other))
            for measure in (size, np.sum):
                if first.any() and np.isclose(measure(first), measure(second), rtol=1e-4, atol=0):
                    return True
        return False


def _unrivalled(moves: Sequence[SlotRule]) -> list[SlotRule]:
    sources = [move.source for move in moves]
    targets = [move.target for move in moves]
    return [move for move in moves if sources.count(move.source) == targets.count(move.target) == 1]


def _decays(run: FreshRun, trees: Trees) -> dict[str, float]:
    return {tree.prefix: float(np.median([*run.decays(slots.values()).values()])) for tree, slots in trees.items()}


def _sole_rate(run: FreshRun) -> LearningRate | None:
    value = value_of(run.side.state.by_name[run.rates[0]]) if len(run.rates) == 1 else None
    return LearningRate(value, run.rates[0]) if value else None


def _outside(names: Collection[str], trees: Trees, moved: Collection[str]) -> list[str]:
    inside = {name for tree, slots in trees.items() if tree.prefix in moved for name in slots.values()}
    return [name for name in names if name not in inside]


def _like_their_weights(trees: Trees, values: Arrays) -> Iterator[SlotTree]:
    for tree, slots in trees.items():
        if all(weight in values and values[weight].shape == values[name].shape for weight, name in slots.items()):
            yield tree
