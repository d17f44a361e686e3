"""Pairs the optimizers of two checkpoints through their weights, and drafts the moves of their slots."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from bridge.core.optimizer_names import ACCUMULATORS, TREE_SLOTS
from bridge.core.user_warnings import warn
from bridge.formats.tensorflow.tf_keys import tf_keys_of
from bridge.migration.conventions.convention_table import CONVENTIONS
from bridge.migration.conventions.forms import KERAS_STEPS, Convention, Rate, State, Update
from bridge.migration.conventions.optax_convention import precedes_a_schedule
from bridge.migration.correspondence import Correspondence
from bridge.migration.optimizer import counters
from bridge.migration.short_patterns import covering
from bridge.migration.sides import Side
from bridge.rules.language import SlotRule, Undecided
from bridge.rules.learning_rates import LearningRate, value_of
from bridge.rules.slot_trees import SlotTree

_WITH_OPTIMIZERS = [convention for convention in CONVENTIONS if convention.optimizers]
_WAY_OUT = "Answer with a [[slot]], or draft with optimizer=False"
_UNLINKED = (
    "the weight of this slot cannot be told, or has another shape. With train= on both traces, it pairs if both "
    "optimizers compute it. Or give it a rule, or use optimizer=False"
)
_NO_RATE = (
    "one side keeps momentum times the learning rate, and no file holds the rate that its schedule has reached. "
    "Draft from the live Keras optimizer, or add a [[slot]] whose scale is -1 / rate (-rate, towards Keras)"
)
_DRIFTS = (
    "the learning rate changes, and Keras applies it before momentum where optax.sgd does after, so training drifts. "
    "optax.chain(optax.scale_by_learning_rate(schedule), optax.trace(momentum)) does exactly what Keras does"
)
_ONE_SIDED = "only the {} has slots for this, so it may be frozen on one side and trained on the other"
_UNNAMED = "the file does not name its optimizer, which is taken for Adam, though Adamax and others have two slots too"
_FROZEN = "it is frozen in Keras, and nothing shows that the other side's optimizer leaves it alone"


class _SlotMove(NamedTuple):
    """One tree of slots, where it goes, and what it is multiplied by."""

    source: SlotTree
    target: SlotTree
    scale: float = 1.0
    divide_by_rate: LearningRate | None = None
    multiply_by_rate: LearningRate | None = None


class _RecognisedUpdate(NamedTuple):
    """A kind of optimizer that a state could be, and the state's trees by their canonical names."""

    update: Update
    trees: Mapping[str, SlotTree]


def draft(source: Side, target: Side, given: Sequence[SlotRule], is_wanted: bool, found: Correspondence) -> None:
    if is_wanted and source.has_optimizer and target.has_optimizer:
        drafter = OptimizerDrafter(source, target, given, found)
        drafter.draft()
        drafter.leave_spare_slots()
        _doubt_frozen_layers(source, target, found)
        _doubt_unnamed_optimizers([*_states(source), *_states(target)], found)
        _note_settings(source, target, found)
        return
    if is_wanted:
        counters.link_step_alone(source, target, found)
    found.source_only.update(_state_apart_from(source, {move.source for move in given}) - found.sent.keys())
    kept = _state_apart_from(target, {move.target for move in given}) - found.filled.keys()
    found.target_only.update(kept)
    are_slots_filled = bool(given) or any(slot.name in found.filled for slot in target.slots)
    if is_wanted and kept and target.has_optimizer_state and not are_slots_filled:
        remark = "the source has no optimizer state, so the target keeps its own"
        found.note(remark)
        warn(remark)


def _state_apart_from(side: Side, moved: Collection[str]) -> set[str]:
    """The optimizer's tensors, without the trees that the user's own rules move."""
    state = [*side.counters, *side.settings, *side.unlinked]
    for tree in side.optimizer_trees:
        if tree.prefix not in moved:
            state += side.trees[tree].values()
    return {tensor.name for tensor in state}


def _doubt_frozen_layers(source: Side, target: Side, found: Correspondence) -> None:
    """Plain SGD has no slots to show what it trains. Optax can freeze only inside a mask, which has an inner state."""
    for side, other, settled in ((source, target, found.sent), (target, source, found.filled)):
        is_masked = any("inner_state" in path for path in other.checkpoint.containers)
        if other.optimizer_trees or is_masked or other.checkpoint.native is not None:
            continue
        for layer in side.layers:
            if layer.settings.get("trainable") is False and any(map(settled.get, layer.tensor_names)):
                found.assume_until_trained(_FROZEN, layer.name)


def _doubt_unnamed_optimizers(states: Sequence[State], found: Correspondence) -> None:
    """A file that records no names has none for its optimizer either. Its slots are called after Adam's."""
    for state in states:
        weights = (state.checkpoint.by_name.get(name) for name in state.weights)
        is_nameless = any(weight and weight.identity and not weight.identity.is_named for weight in weights)
        if is_nameless and not state.label and {tree.slot for tree in state.trees} == {"m", "v"}:
            found.assume(_UNNAMED, state.trees[0].owner)


def _note_settings(source: Side, target: Side, found: Correspondence) -> None:
    for side in (source, target):
        for name, settings in side.known_settings.items():
            if known := settings.get("hyperparameters"):
                listed = ", ".join(f"{setting} = {value}" for setting, value in known.items())
                found.note(f"give the other optimizer the same settings: {listed}", name)


def convention_of(tree: SlotTree) -> Convention:
    """An optimizer's convention shows in its own slots: any library's layers may be trained by it."""
    is_chained = tree.slot in TREE_SLOTS
    by_name = (convention for convention in _WITH_OPTIMIZERS if tree.slot in convention.slot_names)
    return next(by_name, None) or next(c for c in _WITH_OPTIMIZERS if c.is_chained == is_chained)


def _states(side: Side, apart: Collection[str] = ()) -> list[State]:
    groups: dict[tuple[str, frozenset[str]], list[SlotTree]] = defaultdict(list)
    for tree in side.optimizer_trees:
        if tree.prefix in apart:
            continue
        groups["" if convention_of(tree).is_chained else tree.owner, frozenset(side.trees[tree])].append(tree)
    keys = tf_keys_of(side.checkpoint)
    states = []
    for (owner, weights), trees in groups.items():
        first = next(iter(side.trees[trees[0]].values()))
        scope = keys.variable_names.get(first.key, "").partition("/")[0] if keys else ""
        settings = side.known_settings.get(owner, {})
        label = re.sub(r"_\d+$", "", scope).lower() or settings.get("optimizer", "")
        states.append(State(side.checkpoint, trees, weights, label, settings))
    return states


def _is_accumulator(prefix: str) -> bool:
    return prefix.rpartition("/")[2] in ACCUMULATORS


def _readings(state: State) -> list[_RecognisedUpdate]:
    updates = convention_of(state.trees[0]).optimizers
    found = [_RecognisedUpdate(update, trees) for update in updates if (trees := update.canonical(state))]
    return [reading for reading in found if state.label in reading.update.labels] or found


class OptimizerDrafter:
    """The pairing of two sides' optimizers. `given` are the user's own moves, which answer for their trees."""

    def __init__(self, source: Side, target: Side, given: Sequence[SlotRule], found: Correspondence) -> None:
        self.source = source
        self.target = target
        self.given = given
        self.found = found
        self.in_doubt: set[SlotTree] = set()
        self.moves: list[_SlotMove] = []

    def draft(self) -> None:
        accumulators = [move for move in self.given if _is_accumulator(move.source) or _is_accumulator(move.target)]
        ours = _states(self.source, apart=[move.source for move in accumulators])
        theirs = _states(self.target, apart=[move.target for move in accumulators])
        partners = []
        for state in ours:
            reached = {name for weight in state.weights for name in self.found.sent.get(weight, ())}
            partners += [(state, other) for other in theirs if not reached.isdisjoint(other.weights)]
        if self.found.undecided and 1 in (len(ours), len(theirs)):  # the answers will join them
            partners = [(state, other) for state in ours for other in theirs]
        for state, other in partners:
            self._pair(state, other)
        self._ask_of_the_single(ours, theirs, {state for both in partners for state in both})
        self._add_moves()
        self.found.undecided += [Undecided(tensor.name, _UNLINKED) for tensor in self.source.unlinked]
        readings = [reading for state in theirs for reading in _readings(state)]
        needed = {leaf for reading in readings for leaf in reading.update.scalars}
        counters.draft(self.source, self.target, partners, needed, self.found)

    def _pair(self, state: State, other: State) -> None:
        ours, theirs = _readings(state), _readings(other)
        alike = [(a, b) for a in ours for b in theirs if a.update.kind == b.update.kind]
        alike = [(a, b) for a, b in alike if a.trees.keys() == b.trees.keys()]
        slots = [[tree.slot for tree in each.trees] for each in (state, other)]
        if not (ours or theirs) and sorted(slots[0]) == sorted(slots[1]):  # one that we do not know, on both sides
            trees = (sorted(each.trees, key=lambda tree: (tree.slot, tree.prefix)) for each in (state, other))
            self.moves += [_SlotMove(a, b) for a, b in zip(*trees, strict=True)]
        elif not alike:
            has = f"{_described(state, ours)}, the other {_described(other, theirs)}"
            self._ask(state, other, f"the optimizers differ: one has {has}. {_WAY_OUT}")
        elif alike[0][0].update.differs != alike[0][1].update.differs:
            a, b = alike[0]
            why = f"{a.update.differs or b.update.differs}, so training would not go on as it was. {_WAY_OUT}"
            self._ask(state, other, why, {tree: b.trees[slot].prefix for slot, tree in a.trees.items()})
        else:
            a, b = alike[0]
            self._move(state, other, a, b)
            for each, readings, chosen in ((state, ours, a), (other, theirs, b)):
                kinds = list(dict.fromkeys(reading.update.kind for reading in readings))
                is_unlabelled = len(kinds) > 1 and bool(chosen.update.labels)
                if a.update is not b.update and (is_unlabelled or chosen.update.kind != kinds[0]):
                    remark = f"taken for {chosen.update.kind}, although {' and '.join(kinds)} have the same slots"
                    self.found.assume_until_trained(remark, each.name)
                if a.update is not b.update and chosen.update.guess:
                    self.found.assume_until_trained(chosen.update.guess, each.name)

    def _move(self, state: State, other: State, ours: _RecognisedUpdate, theirs: _RecognisedUpdate) -> None:
        a, b = ours.update, theirs.update
        is_across = convention_of(state.trees[0]) is not convention_of(other.trees[0])
        if a.note != b.note and is_across:
            self.found.note(a.note or b.note)
        for slot, tree in ours.trees.items():
            scale = a.sign / b.sign if slot == "momentum" else 1.0
            move = _SlotMove(tree, theirs.trees[slot], scale)
            if slot == "momentum" and a.is_by_rate != b.is_by_rate and not self._is_given(tree):
                rate = self._learning_rate(state, other, a.is_by_rate)
                if rate is None:
                    self._ask(state, other, _NO_RATE, {tree: move.target.prefix})
                    continue
                move = move._replace(multiply_by_rate=rate) if a.is_by_rate else move._replace(divide_by_rate=rate)
            self.moves.append(move)

    def _learning_rate(self, state: State, other: State, only_target_has_it: bool) -> LearningRate | None:
        """At the source's step. The source's own comes first, since it is copied to a target that keeps one."""
        clock = state.scalar(*KERAS_STEPS) or next(iter(self.source.counters), None)
        value = value_of(clock)
        step = None if value is None else int(value)
        ours = convention_of(state.trees[0]).rate(state, step)
        theirs = convention_of(other.trees[0]).rate(other, step)
        rate = _chosen_rate(ours, theirs, only_target_has_it)
        if rate is None:
            return None
        changes = any(not known.is_constant for known in (ours, theirs) if known)
        if changes or precedes_a_schedule(state) or precedes_a_schedule(other):
            self.found.assume(_DRIFTS, state.name)
        if rate.is_constant and (rate is ours or only_target_has_it):
            return LearningRate(rate.value, rate.tensor)
        if clock is None or step is None:
            return LearningRate(rate.value, rate.tensor) if rate is ours else None
        return LearningRate(rate.value, rate.tensor if rate is ours else "", clock.name, step)

    def _is_given(self, tree: SlotTree) -> bool:
        return any(move.source == tree.prefix for move in self.given)

    def _ask(self, state: State, other: State | None, why: str, targets: Mapping[SlotTree, str] | None = None) -> None:
        trees = state.trees if targets is None else list(targets)
        for tree in trees:
            if tree not in self.in_doubt and not self._is_given(tree):
                candidates = [targets[tree]] if targets else [each.prefix for each in (other.trees if other else ())]
                self.found.undecided.append(Undecided(tree.prefix, why, tuple(candidates)))
                self.in_doubt.update([tree, *(other.trees if other else ())])

    def _ask_of_the_single(self, ours: Sequence[State], theirs: Sequence[State], paired: set[State]) -> None:
        """A chain may well train weights that the other side keeps frozen."""
        for states, others, settled in ((ours, theirs, self.found.sent), (theirs, ours, self.found.filled)):
            for state in states:
                is_reached = any(settled.get(weight) for weight in state.weights) or bool(self.found.undecided)
                if state in paired or not is_reached:
                    continue
                slots = ", ".join(tree.prefix for tree in state.trees)
                if not others:
                    why = (
                        f"only one side has slots ({slots}). Build TF's optimizer first, or give both the same kind, "
                        "or draft with optimizer=False"
                    )
                    self._ask(state, None, f"the optimizers differ: {why}")
                elif not convention_of(state.trees[0]).is_chained:
                    self._ask(state, None, f"the optimizers differ: one has {slots}, the other none for these weights")

    def _add_moves(self) -> None:
        moves = [move for move in self.moves if not self._is_given(move.source)]
        splits = Counter(move.source for move in moves)
        joins = Counter(move.target for move in moves)
        for tree, other, scale, divisor, factor in moves:
            ours = _weights(self.source, tree) if joins[other] > 1 else ()
            theirs = _weights(self.target, other) if splits[tree] > 1 else ()
            rule = SlotRule(tree.prefix, other.prefix, tree.root, other.root, scale, ours, theirs)
            self.found.moves.append(rule._replace(divide_by_rate=divisor, multiply_by_rate=factor))

    def leave_spare_slots(self) -> None:
        """A frozen weight, for one, has slots on one side only."""
        found = self.found
        routes = {(move.source, move.target) for move in (*self.given, *found.moves)}
        ours = self._spare(self.source, self.target, routes, found.sent)
        theirs = self._spare(self.target, self.source, {(b, a) for a, b in routes}, found.filled)
        found.source_only.update(ours)
        found.target_only.update(theirs)
        for side, spare, settled in (("source", ours, found.sent), ("target", theirs, found.filled)):
            for weight in spare.values():
                if settled[weight]:  # else the weight itself does not cross
                    found.assume_until_trained(_ONE_SIDED.format(side), weight)

    def _spare(
        self, side: Side, other: Side, routes: set[tuple[str, str]], settled: Mapping[str, Sequence[str]]
    ) -> dict[str, str]:
        """The slots that have no counterpart, each with its weight."""
        spare = {}
        for tree in side.optimizer_trees:
            ends = [each for each in other.trees if (tree.prefix, each.prefix) in routes]
            held = {weight for each in ends for weight in other.trees[each]}
            for weight, slot in side.trees[tree].items():
                is_open = weight in settled and slot.name not in settled and tree not in self.in_doubt
                if is_open and not (settled[weight] and held.issuperset(settled[weight])):
                    spare[slot.name] = weight
        return spare


def _chosen_rate(ours: Rate | None, theirs: Rate | None, only_target_has_it: bool) -> Rate | None:
    if only_target_has_it and theirs is not None and not theirs.is_constant:
        return theirs
    if ours is not None:
        return ours
    return theirs if theirs is not None and (only_target_has_it or theirs.is_constant) else None


def _weights(side: Side, tree: SlotTree) -> tuple[str, ...]:
    return tuple(covering(side.trees[tree], [tensor.name for tensor in side.weights]))


def _described(state: State, readings: Sequence[_RecognisedUpdate]) -> str:
    kinds = " or ".join(dict.fromkeys(reading.update.kind for reading in readings))
    slots = ", ".join(tree.prefix for tree in state.trees)
    return f"{slots} ({kinds})" if kinds else slots
