"""Drafts the rules from one checkpoint to another: layers first, then optimizer state, then what is left over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord, hint_closest
from bridge.core.errors import RuleError
from bridge.core.tensor import TensorRecord
from bridge.core.warning import warn
from bridge.migration import layers, name_evidence, optimizers, recipes
from bridge.migration.condensing import condensed
from bridge.migration.correspondence import Correspondence
from bridge.migration.layers import Layer, Settings
from bridge.migration.optimizers import Side
from bridge.migration.recipes import Recipe
from bridge.rules import slot_trees
from bridge.rules.applying import AnyOf, destinations
from bridge.rules.language import Rules, Undecided, as_rule, records_of
from bridge.rules.patterns import literal, pattern
from bridge.rules.rule_record import RuleRecord
from bridge.rules.selecting import selected


def draft(
    source: CheckpointRecord,
    target: CheckpointRecord,
    settings: Sequence[Settings],
    pairs: Mapping[str, str],
    optimizer: bool,
    given: Rules | None = None,
    traced: Correspondence | None = None,
    ema: bool = False,
) -> Rules:
    """`given` is kept and comes first, then what `traced` has settled. Names pair the rest."""
    return _Drafter(source, target, settings, optimizer, given or Rules(), traced or Correspondence()).rules(pairs)


def leaving_out(rules: Rules, source: CheckpointRecord, include: Sequence[str], exclude: Sequence[str]) -> Rules:
    """The rules, with what a selection leaves out, and the slots of that, as `source_only`."""
    if not include and not exclude:
        return rules
    kept, slots = selected(source, include, exclude, optimizer=True).by_name, slot_trees.find(source)
    left = [t for t in source.tensors if t.name not in kept or (t in slots and slots[t].variable not in kept)]
    return replace(rules, source_only=[*rules.source_only, *_covering(left, source)])


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


class _Drafter:
    """Recipes are written from Keras to Flax. For the other way, they are drafted backwards and then inverted."""

    def __init__(
        self,
        whole_source: CheckpointRecord,
        whole_target: CheckpointRecord,
        settings: Sequence[Settings],
        optimizer: bool,
        given: Rules,
        traced: Correspondence,
    ) -> None:
        self.given, self.traced = given, traced
        self.sent = destinations(whole_source, given)
        spared = AnyOf(given.target_only)
        filled = {name for names in self.sent.values() for name in names}
        filled |= {tensor.name for tensor in whole_target.tensors if spared(tensor)}
        self.groups = [
            g for g in traced.groups if self.sent.keys().isdisjoint(g.sources) and filled.isdisjoint(g.targets)
        ]
        self.source = source = Side(
            whole_source, traced.source_asked.union(*(g.sources for g in self.groups)), self.sent
        )
        self.target = target = Side(whole_target, traced.target_asked.union(*(g.targets for g in self.groups)), filled)
        self.wants_optimizer = optimizer and target.has_optimizer
        self.moves_optimizer = self.wants_optimizer and source.has_optimizer
        from_tf, to_tf = layers.is_laid_out_for_tf(whole_source), layers.is_laid_out_for_tf(whole_target)
        self.is_backwards, self.is_across = to_tf and not from_tf, from_tf != to_tf
        self.sources, self.targets = layers.find(source.weights, settings[0]), layers.find(target.weights, settings[1])
        self.known_fits: dict[object, bool] = {}
        self.forward: list[RuleRecord] = []
        self.undecided = list(traced.undecided)
        self.notes: list[str] = []
        self.remarks: dict[str, list[str]] = defaultdict(list)

    def _oriented(self, source: Layer, target: Layer) -> tuple[Layer, Layer]:
        return (target, source) if self.is_backwards else (source, target)

    def _recipes(self, source: Layer, target: Layer) -> list[Recipe]:
        return recipes.fitting(*self._oriented(source, target), same_framework=not self.is_across)

    def rules(self, pairs: Mapping[str, str]) -> Rules:
        self._draft_layers(pairs)
        forward = [rule.inverse() if self.is_backwards else rule for rule in self.forward]
        counterparts = {name: names for name, names in self.sent.items() if names}
        for rule in forward:
            counterparts |= {pattern(s).fill({}): [pattern(t).fill({}) for t in rule.targets] for s in rule.sources}
        counterparts |= {name: list(group.targets) for group in self.groups for name in group.sources}
        origins: dict[str, list[str]] = defaultdict(list)
        for name, names in counterparts.items():
            for other in names:
                origins[other].append(name)
        to_tf = self.target.is_tf and not self.source.is_tf
        tf, optax = (self.target, self.source) if to_tf else (self.source, self.target)
        found = optimizers.Draft()
        if self.moves_optimizer:
            found = optimizers.draft(tf, optax, origins if to_tf else counterparts)
        if not self.undecided:  # slots are paired through their weights
            self.undecided += [Undecided(doubt[1] if to_tf else doubt[0], doubt[2]) for doubt in found.doubts]
        if self.moves_optimizer and self.source.unlinked:
            why = "the weight of this slot cannot be told. Give the variables distinct names, or use optimizer=False"
            self.undecided += [Undecided(tensor.name, why) for tensor in self.source.unlinked]
        if self.wants_optimizer and not self.moves_optimizer:
            self.notes.append("the source has no optimizer state, so the target keeps its own")
            warn(self.notes[-1])
        state = Rules(list(map(as_rule, found.rules)), slots=found.moves)
        state = state.inverse() if to_tf else state
        every = (*(group.rule for group in self.groups), *forward, *records_of(state))
        changing = [rule for rule in every if rule.steps or rule.sources != rule.targets]
        short = condensed(changing, self.source.checkpoint.by_name, self.target.checkpoint.by_name)
        moves = [move for move in state.slots if move.source != move.target or move.source_root != move.target_root]
        given = self.given
        source_only = self._left_over(self.source, found, set(counterparts))
        target_only = self._left_over(self.target, found, set(origins))
        notes = [*(f"{_some(names)}: {remark}" for remark, names in self.remarks.items()), *found.notes, *self.notes]
        return Rules(
            [*given.rules, *map(as_rule, short)],
            slots=[*given.slots, *moves],
            source_only=[*given.source_only, *source_only],
            target_only=[*given.target_only, *target_only],
            mesh=given.mesh,
            undecided=self.undecided,
            notes=list(dict.fromkeys([*given.notes, *self.traced.notes, *notes])),
            assumed=list(dict.fromkeys([*given.assumed, *self.traced.assumed])),
        )

    def _draft_layers(self, pairs: Mapping[str, str]) -> None:
        given: dict[Layer, Layer] = {}
        for source_name, choice in pairs.items():
            target_name, _, variant = choice.partition(" as ")
            source, target = _layer(self.sources, source_name), _layer(self.targets, target_name)
            found = recipes.fitting(*self._oriented(source, target), not self.is_across, variant)
            if not found or target in given.values():
                raise RuleError(f"{source_name} cannot be paired with {choice}: they do not fit, or it is taken")
            given[source] = target
            self._take(source, target, found)
        free = [target for target in self.targets if target not in given.values()]
        fitting = {source: self._fitting(source, free) for source in self.sources if source not in given}
        paired = name_evidence.pair(self.sources, self.targets, fitting)
        for source in self.sources:
            if partner := paired.by_name.get(source) or paired.by_elimination.get(source):
                self._take(source, partner, self._recipes(source, partner))
            elif source in paired.tied:
                names = tuple(target.name for target in paired.tied[source])
                self._doubt(source, "layers of one kind and shape, which their names do not tell apart", names)
        if guessed := [f"{source.name} = {target.name}" for source, target in paired.by_elimination.items()]:
            self.notes.append(f"paired as the only ones of their kind and shape: {'; '.join(guessed)}")
        placed = {*given, *given.values(), *paired.tied, *(t for targets in paired.tied.values() for t in targets)}
        placed |= {layer for found_pairs in paired[:2] for both in found_pairs.items() for layer in both}
        for side, all_layers in (("source", self.sources), ("target", self.targets)):
            if alone := [layer.name for layer in all_layers if layer not in placed]:
                self.notes.append(f"nothing fits the {side}'s {_some(alone)}: add rules, or restore with partial=True")

    def _fitting(self, source: Layer, targets: Iterable[Layer]) -> list[Layer]:
        """Models repeat a few shapes, so each pair of shapes is tried once."""
        known = self.known_fits
        ours = _signature(source)
        fits = []
        for target in targets:
            key = (ours, _signature(target))
            if key not in known:
                known[key] = bool(self._recipes(source, target))
            if known[key]:
                fits.append(target)
        return fits

    def _take(self, source: Layer, target: Layer, found: Sequence[Recipe]) -> None:
        keras, flax = self._oriented(source, target)
        if len(found) > 1:
            why = "the kernel fits more than one kind of convolution, and the files do not say which this is"
            self._doubt(source, why, tuple(f"{target.name} as {recipe.variant}" for recipe in found))
        elif refusal := found[0].refusal or (self.is_across and not self.is_backwards and recipes.loss(keras, flax)):
            self._doubt(source, f"it cannot go into {target.name}: {refusal}", ())
        else:
            self.forward += found[0].rules(keras, flax)
            self.notes += found[0].notes
            for remark, name in recipes.settings_notes(keras, flax) if self.is_across else ():
                self.remarks[remark].append(name)

    def _doubt(self, source: Layer, why: str, candidates: tuple[str, ...]) -> None:
        self.undecided.append(Undecided(source.name, why, candidates))

    def _left_over(self, side: Side, found: optimizers.Draft, paired: set[str]) -> list[str]:
        """What has no counterpart and is no weight. A frozen weight, for one, has slots on one side only."""
        is_alone = not self.moves_optimizer
        in_doubt = bool(self.undecided) and not is_alone
        scalars = [t for t in (*side.counters, *side.settings) if t not in found.used and not in_doubt]
        spare = [tensor for tensor in side.slots if tensor not in found.used]
        spare = [t for t in spare if is_alone or (side.slots[t].variable in paired and not in_doubt)]
        other = self.target if side is self.source else self.source
        incidental = [t for t in side.incidental if t.name not in other.checkpoint.by_name]
        if side is self.source and not is_alone:
            values = [f"{t.name} = {t.read()!s}" for t in scalars if t in side.settings]
            self.notes += [f"left behind, so set them in the target's optimizer: {', '.join(values)}"] if values else []
        if spare and not is_alone:
            self.notes.append(f"slots that only one side has: {_some([tensor.name for tensor in spare])}")
        return _covering([*scalars, *spare, *incidental, *(side.unlinked if is_alone else ())], side.checkpoint)


def _signature(layer: Layer) -> tuple[object, ...]:
    return (layer.kind, *((role, tensor.shape) for role, tensor in layer.weights.items()))


def _layer(candidates: Sequence[Layer], name: str) -> Layer:
    for layer in candidates:
        if layer.name == name:
            return layer
    raise RuleError(f"there is no layer {name!r} to pair{hint_closest(name, [layer.name for layer in candidates])}")


def _covering(tensors: Sequence[TensorRecord], checkpoint: CheckpointRecord) -> list[str]:
    """Few patterns for exactly these tensors: the largest subtrees that hold nothing else."""
    names = {tensor.name for tensor in tensors}
    others = (name.split("/") for name in checkpoint if name not in names)
    mixed = {"/".join(parts[:n]) for parts in others for n in range(len(parts) + 1)}
    patterns = []
    for tensor in tensors:
        parts = tensor.name.split("/")
        subtree = next((p for n in range(1, len(parts)) if (p := "/".join(parts[:n])) not in mixed), None)
        patterns.append(literal(tensor.name) if subtree is None else slot_trees.under(literal(subtree), "{rest*}"))
    return list(dict.fromkeys(patterns))
