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
from bridge.migration.layers import Layer, Settings
from bridge.migration.optimizers import Side
from bridge.migration.recipes import Recipe
from bridge.rules import slot_trees
from bridge.rules.language import Rules, Undecided, as_rule
from bridge.rules.patterns import literal, pattern
from bridge.rules.rule_record import RuleRecord


def draft(
    source: CheckpointRecord,
    target: CheckpointRecord,
    settings: Sequence[Settings],
    pairs: Mapping[str, str],
    optimizer: bool,
) -> Rules:
    return _Drafter(Side(source), Side(target), settings, optimizer).rules(pairs)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


class _Drafter:
    """Recipes are written from Keras to Flax. For the other way, they are drafted backwards and then inverted."""

    def __init__(self, source: Side, target: Side, settings: Sequence[Settings], optimizer: bool) -> None:
        self.source, self.target = source, target
        self.wants_optimizer = optimizer and target.has_optimizer
        self.moves_optimizer = self.wants_optimizer and source.has_optimizer
        self.is_backwards = target.is_tf and not source.is_tf
        self.is_across = source.is_tf != target.is_tf
        self.sources, self.targets = layers.find(source.weights, settings[0]), layers.find(target.weights, settings[1])
        self.known_fits: dict[object, bool] = {}
        self.forward: list[RuleRecord] = []
        self.undecided: list[Undecided] = []
        self.notes: list[str] = []
        self.remarks: dict[str, list[str]] = defaultdict(list)

    def _oriented(self, source: Layer, target: Layer) -> tuple[Layer, Layer]:
        return (target, source) if self.is_backwards else (source, target)

    def _recipes(self, source: Layer, target: Layer) -> list[Recipe]:
        return recipes.fitting(*self._oriented(source, target), same_framework=not self.is_across)

    def rules(self, pairs: Mapping[str, str]) -> Rules:
        self._draft_layers(pairs)
        tf, optax = (self.target, self.source) if self.is_backwards else (self.source, self.target)
        counterparts = {pattern(r.sources[0]).fill({}): [pattern(t).fill({}) for t in r.targets] for r in self.forward}
        found = optimizers.draft(tf, optax, counterparts) if self.moves_optimizer else optimizers.Draft()
        if not self.undecided:  # slots are paired through their weights
            self.undecided += [
                Undecided(doubt[1] if self.is_backwards else doubt[0], doubt[2]) for doubt in found.doubts
            ]
        if self.moves_optimizer and self.source.unlinked:
            why = "the weight of this slot cannot be told. Give the variables distinct names, or use optimizer=False"
            self.undecided += [Undecided(tensor.name, why) for tensor in self.source.unlinked]
        if self.wants_optimizer and not self.moves_optimizer:
            self.notes.append("the source has no optimizer state, so the target keeps its own")
            warn(self.notes[-1])
        changing = [rule for rule in (*self.forward, *found.rules) if rule.steps or rule.sources != rule.targets]
        drafted = Rules(
            list(map(as_rule, condensed(changing, tf.checkpoint.by_name, optax.checkpoint.by_name))),
            slots=[move for move in found.moves if move.source != move.target or move.source_root != move.target_root],
            source_only=self._left_over(tf, found, set(counterparts)),
            target_only=self._left_over(optax, found, {n for names in counterparts.values() for n in names}),
        )
        drafted = drafted.inverse() if self.is_backwards else drafted
        notes = [*(f"{_some(names)}: {remark}" for remark, names in self.remarks.items()), *found.notes, *self.notes]
        return replace(drafted, undecided=self.undecided, notes=list(dict.fromkeys(notes)))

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
