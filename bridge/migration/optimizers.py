"""Drafts the rules between a TF optimizer's state and an Optax chain's, always from TF's side."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import DamagedError
from bridge.core.tensor import Kind, Purpose, TensorRecord
from bridge.formats.tensorflow.native import is_name_based
from bridge.rules import slot_trees
from bridge.rules.language import SlotRule
from bridge.rules.patterns import literal
from bridge.rules.rule_record import RuleRecord
from bridge.rules.slot_trees import SlotTree

_COUNTERS = ("_iterations", "iterations", "iter", "global_step", "count", "step")
_POWERS = ("beta1_power", "beta2_power")
_SCHEDULED = (
    "Keras keeps momentum times the learning rate, and here a schedule sets that rate. "
    "Add a [[slot]] whose scale is -1 / rate"
)
_SETTINGS = {
    "adam": "Keras adds Adam's epsilon before bias correction and Optax after; AdamW's decay is in neither's state. "
    "docs/migration.md shows how to match them",
    "rmsprop": "RMSprop's epsilon (Keras 1e-7, Optax 1e-8) is in neither's state; set them alike",
}


def _leaf(name: str) -> str:
    return name.removesuffix("/value").rpartition("/")[2]


class Side:
    """A checkpoint, sorted into weights, slots, step counters and the rest."""

    def __init__(self, checkpoint: CheckpointRecord, known: Collection[str], covered: Collection[str]) -> None:
        self.checkpoint = checkpoint
        slots = {t: slot for t, slot in slot_trees.find(checkpoint).items() if t.name not in known}
        self.slots = {t: slot for t, slot in slots.items() if t.name not in covered}
        self.trees: dict[SlotTree, dict[str, TensorRecord]] = defaultdict(dict)
        for tensor, slot in self.slots.items():
            self.trees[slot.tree][slot.variable] = tensor
        self.weights: list[TensorRecord] = []
        self.counters: list[TensorRecord] = []
        self.settings: list[TensorRecord] = []  # an optimizer's scalars
        self.incidental: list[TensorRecord] = []  # metrics and random state, which do not carry over
        self.unlinked: list[TensorRecord] = []  # slots whose weight cannot be told
        for tensor in checkpoint.tensors:
            is_settled = tensor.name in known or tensor.name in covered
            if not (is_settled or tensor in slots or tensor.is_for(Purpose.BOOKKEEPING)):
                self._group_of(tensor).append(tensor)
        if self.trees:
            self.is_tf = not any(_leaf(tree.prefix) in slot_trees.OPTAX_SLOTS for tree in self.trees)
        else:
            self.is_tf = any(_leaf(tensor.name) not in ("count", "step") for tensor in self.counters)

    def _group_of(self, tensor: TensorRecord) -> list[TensorRecord]:
        if tensor.is_for(Purpose.METRIC) or tensor.kind is Kind.PRNG_KEY or re.search(r"(^|/)_?rngs/", tensor.name):
            return self.incidental
        if not tensor.shape and _leaf(tensor.name) in _COUNTERS and dtypes.integer_range(tensor.source.dtype):
            return self.counters
        if slot_trees.is_optimizer_state(tensor):
            return self.unlinked if tensor.shape else self.settings
        return self.weights if tensor.kind is Kind.ARRAY else self.incidental

    @property
    def has_optimizer(self) -> bool:
        return bool(
            self.trees or self.settings or self.unlinked or any(map(slot_trees.is_optimizer_state, self.counters))
        )

    def value(self, optimizer: str, leaf: str) -> float | None:
        for tensor in self.settings:
            if tensor.name in (f"{optimizer}/{leaf}", f"{optimizer}/_{leaf}"):
                try:
                    return float(str(tensor.read()[()]))  # 0.01, where float() would give 0.009999999776
                except DamagedError:
                    return None
        return None


@dataclass
class Draft:
    rules: list[RuleRecord] = field(default_factory=list)
    moves: list[SlotRule] = field(default_factory=list)
    doubts: list[tuple[str, str, str]] = field(default_factory=list)  # a name on TF's side, one on the other, and why
    notes: list[str] = field(default_factory=list)
    used: set[TensorRecord] = field(default_factory=set)


def _kind(names: set[str]) -> str:
    if {"m", "v"} <= names:
        return "adam"
    return "rmsprop" if names & {"velocity", "rms"} else "adagrad" if "accumulator" in names else "sgd"


_OPTAX_NAMES = {
    "adam": {"m": "mu", "v": "nu", "vhat": "nu_max"},
    "rmsprop": {"velocity": "nu", "rms": "nu", "momentum": "trace", "average_gradient": "mu", "mg": "mu"},
    "adagrad": {"accumulator": "sum_of_squares"},
    "sgd": {"m": "trace", "momentum": "trace"},
}


def draft(tf: Side, optax: Side, counterparts: Mapping[str, Sequence[str]]) -> Draft:
    """`counterparts` has the names that each of TF's weights goes to. Two states of one framework pair by name."""
    found = Draft()
    optimizers: dict[str, dict[str, SlotTree]] = defaultdict(dict)
    for tree in tf.trees:
        optimizer, _, slot = tree.prefix.rpartition("/")
        optimizers[optimizer][slot] = tree
    partners: dict[str, list[str]] = defaultdict(list)
    for optimizer, trees in optimizers.items():
        kind = _kind(set(trees))
        reached = {
            name for tree in trees.values() for weight in tf.trees[tree] for name in counterparts.get(weight, ())
        }
        theirs = [tree for tree, members in optax.trees.items() if not reached.isdisjoint(members)]
        is_across = tf.is_tf != optax.is_tf
        wanted = {slot: _OPTAX_NAMES[kind].get(slot) if is_across else slot for slot in trees}
        wanted = {
            slot: name for slot, name in wanted.items() if slot != "average"
        }  # Keras's EMA is not the optimizer's
        if sorted(map(str, wanted.values())) != sorted(_leaf(tree.prefix) for tree in theirs):
            has = ", ".join(tree.prefix for tree in theirs) or "none for these weights"
            why = f"the optimizers differ: one has the slots {', '.join(trees)}, the other {has}. Try optimizer=False"
            found.doubts.append((optimizer, theirs[0].prefix if theirs else optimizer, why))
            continue
        for slot, name in wanted.items():
            tree, other = trees[slot], next(tree for tree in theirs if _leaf(tree.prefix) == name)
            scale = _scale(tf, optimizer, kind, found) if is_across and name == "trace" else 1.0
            if scale is None:
                found.doubts.append((tree.prefix, other.prefix, _SCHEDULED))
            else:
                found.moves.append(SlotRule(tree.prefix, other.prefix, tree.root, other.root, scale))
                partners[optimizer].append(other.prefix)
                for weight, tensor in tf.trees[tree].items():
                    theirs_too = [optax.trees[other].get(name) for name in counterparts.get(weight, ())]
                    if theirs_too and None not in theirs_too:
                        found.used.update(
                            [tensor, *(found_slot for found_slot in theirs_too if found_slot is not None)]
                        )
        if is_across and kind in _SETTINGS:
            found.notes.append(_SETTINGS[kind])
    unmatched = [t.prefix for t in optax.trees if all(t.prefix != move.target for move in found.moves)]
    if not tf.trees and unmatched:
        why = f"only one side has slots ({', '.join(unmatched)}). Build TF's optimizer first, or try optimizer=False"
        found.doubts.append(("optimizer", unmatched[0], why))
    _draft_scalars(tf, optax, partners, found)
    return found


def _scale(tf: Side, optimizer: str, kind: str, found: Draft) -> float | None:
    """Optax's trace sums gradients in SGD, and finished updates in RMSprop. Keras's sums updates in both."""
    if kind == "rmsprop":
        return -1.0
    if is_name_based(tf.checkpoint) and optimizer == "optimizer":
        return 1.0  # tf.train's MomentumOptimizer sums gradients
    rate = tf.value(optimizer, "learning_rate")
    if rate:
        found.notes.append(f"{optimizer}: momentum is rescaled for the learning rate {rate:g}; redraft if that changes")
    return -1 / rate if rate else None


def _draft_scalars(tf: Side, optax: Side, partners: Mapping[str, list[str]], found: Draft) -> None:
    def link(sources: Sequence[TensorRecord], targets: Sequence[TensorRecord], **steps: object) -> None:
        if sources and targets:
            copies = {"copy": True} if len(targets) > 1 else {}
            names = [[literal(tensor.name) for tensor in tensors] for tensors in (sources, targets)]
            found.rules.append(RuleRecord.parse({"from": names[0], "to": names[1], **steps, **copies}))
            found.used.update((*sources, *targets))

    for ours in (*tf.counters, *tf.settings):
        if ours.name in optax.checkpoint.by_name:
            link([ours], [optax.checkpoint[ours.name]])
    counters = [tensor for tensor in tf.counters if tensor not in found.used]
    counts = [tensor for tensor in optax.counters if tensor not in found.used]
    powers = [t for leaf in _POWERS for t in tf.settings if _leaf(t.name) == leaf and t not in found.used]
    if len(powers) == 2:
        adams = {tree.prefix.rpartition("/")[0] for tree in optax.trees}
        of_adam = [t for t in counts if not counters or t.name.removesuffix("/value").rpartition("/")[0] in adams]
        link(powers, of_adam, count_from_powers=[0.9, 0.999])
        counts = [tensor for tensor in counts if tensor not in found.used]
    counters = [tensor for tensor in counters if tensor.is_for(Purpose.OPTIMIZER)] or counters
    counters = [t for t in counters if t.name.rpartition("/")[0] in partners] or counters  # not a wrapper's own
    for counter, theirs in _assigned(counters, counts, partners, found):
        link([counter], theirs)
    rates = [
        [t for t in side.settings if _leaf(t.name).endswith("learning_rate") and t not in found.used]
        for side in (tf, optax)
    ]
    if len(rates[0]) == len(rates[1]) == 1:
        link(*rates)


def _assigned(
    counters: Sequence[TensorRecord], counts: Sequence[TensorRecord], partners: Mapping[str, list[str]], found: Draft
) -> Iterator[tuple[TensorRecord, list[TensorRecord]]]:
    """With several optimizers, a count goes with the slots that it sits nearest to."""

    def nearness(counter: TensorRecord, count: TensorRecord) -> int:
        parts = count.name.split("/")
        prefixes = partners.get(counter.name.rpartition("/")[0], ())
        return max((n for n in range(len(parts)) for p in prefixes if p.split("/")[:n] == parts[:n]), default=0)

    owners: dict[TensorRecord, list[TensorRecord]] = defaultdict(list)
    for count in counts if counters else ():
        ranked = sorted(counters, key=lambda counter: -nearness(counter, count))
        if ranked[1:] and nearness(ranked[0], count) == nearness(ranked[1], count):
            found.doubts.append((ranked[0].name, count.name, f"{count.name} could be the step of several optimizers"))
        else:
            owners[ranked[0]].append(count)
    return iter(owners.items())
