"""One side of a migration, sorted into weights, their averages, optimizer state and the rest."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.optimizer_names import AVERAGE, TREE_SLOTS, Follows
from bridge.core.tensor import Kind, Purpose, TensorRecord
from bridge.migration import loss_scale
from bridge.migration.by_name import layers
from bridge.migration.by_name.layers import Settings
from bridge.migration.conventions import convention_table
from bridge.migration.conventions.convention_table import CONVENTIONS
from bridge.migration.conventions.forms import KERAS_STEPS, SECOND
from bridge.rules import slot_trees
from bridge.rules.slot_trees import Slot, SlotTree

_COUNTERS = (*KERAS_STEPS, "global_step", "count", "step")
_CHAINED_SLOTS = TREE_SLOTS.union(*(c.slot_names for c in CONVENTIONS if c.is_chained))
_RANDOM = re.compile(r"(^|/)_?rngs/|/_state_var$")
_RAW_KEY = re.compile(r"rng|key", re.IGNORECASE)
_TF1_AVERAGES = SlotTree("*/ExponentialMovingAverage", "")


def leaf(name: str) -> str:
    return name.removesuffix(":0").removesuffix("/value").removesuffix(SECOND).rpartition("/")[2]


def parent(name: str) -> str:
    return name.removesuffix("/value").rpartition("/")[0]


def counts_updates(count: TensorRecord) -> bool:
    """Whether a count is an optimizer's. Those of Optax are in a chain, whatever the state that holds it is called."""
    is_in_a_chain = leaf(count.name) == "count" and leaf(parent(count.name)).isdecimal()
    return is_in_a_chain or slot_trees.is_optimizer_state(count)


def is_random(tensor: TensorRecord) -> bool:
    """Whether it is the state of a random generator."""
    if tensor.kind is Kind.PRNG_KEY or _RANDOM.search(tensor.name):
        return True
    return tensor.source.dtype == "uint32" and tensor.shape in ((2,), (4,)) and bool(_RAW_KEY.search(tensor.name))


class Side:
    """The source or the target of a draft, with its tensors sorted by what they are for.

    `known` are weights whatever they look like. `named` are in `pairs=`.
    `covered` has the tensors that the user's rules take, each with its counterparts: none, if it stays behind.
    """

    def __init__(
        self,
        checkpoint: CheckpointRecord,
        settings: Settings,
        declared: Sequence[SlotTree],
        known: Collection[str],
        covered: Mapping[str, Sequence[str]],
        named: Collection[str],
    ) -> None:
        self.checkpoint = checkpoint
        self.known_settings = settings
        self.covered = covered
        wrapper = loss_scale.wrapper_state(checkpoint)
        self.may_skip_steps = loss_scale.by_names(checkpoint) is not None
        self.belief = convention_table.belief(checkpoint)
        slots = slot_trees.find(checkpoint, declared, _CHAINED_SLOTS)
        self.slots = {
            tensor: slot for tensor, slot in slots.items() if tensor.name not in known and tensor not in wrapper
        }
        self.weights: list[TensorRecord] = []
        self.counters: list[TensorRecord] = []
        self.settings: list[TensorRecord] = []  # an optimizer's scalars
        self.incidental: list[TensorRecord] = []  # metrics, options and random state, which do not carry over
        self.unlinked: list[TensorRecord] = []  # slots whose weight cannot be told
        for tensor in checkpoint.tensors:
            if tensor.name in known:
                self.weights.append(tensor)
            elif tensor in wrapper:
                self.incidental += [] if tensor.name in covered else [tensor]
            elif tensor not in self.slots and not tensor.is_for(Purpose.BOOKKEEPING):
                group = self._group_of(tensor)
                if group is self.weights or tensor.name not in covered:
                    group.append(tensor)
        self.slots |= _averages(self.weights, known, covered, named)
        self.weights = [tensor for tensor in self.weights if tensor not in self.slots]
        self.layers = layers.find(self.weights, settings, self.belief)
        self.trees: dict[SlotTree, dict[str, TensorRecord]] = defaultdict(dict)
        for tensor, slot in self.slots.items():
            self.trees[slot.tree][slot.variable] = tensor
        live = [tree for tree, members in self.trees.items() if any(t.name not in covered for t in members.values())]
        self.averages = [tree for tree in live if tree.follows is Follows.WEIGHT]
        self.optimizer_trees = [tree for tree in live if tree.follows is not Follows.WEIGHT]

    def _group_of(self, tensor: TensorRecord) -> list[TensorRecord]:
        name = tensor.name
        if tensor.is_for(Purpose.METRIC) or is_random(tensor):
            return self.incidental
        if not tensor.shape and leaf(name) in _COUNTERS and dtypes.integer_range(tensor.source.dtype):
            counts_samples = leaf(name) == "count" and "variance".join(name.rsplit("count", 1)) in self.checkpoint
            return self.incidental if counts_samples else self.counters  # as in Keras's Normalization
        if not tensor.shape and leaf(name) == "iterations" and tensor.is_for(Purpose.OPTIMIZER):
            return self.counters  # Keras once counted in floats
        if slot_trees.is_optimizer_state(tensor):
            return self.unlinked if tensor.shape else self.settings
        if leaf(parent(name)) == "hyperparams" and f"{parent(parent(name))}/count" in self.checkpoint:
            return self.settings  # Optax's `inject_hyperparams`, under any name
        return self.weights if tensor.kind is Kind.ARRAY else self.incidental

    @property
    def has_optimizer(self) -> bool:
        """Even one that keeps nothing, as Optax's plain SGD does."""
        return self.has_optimizer_state or any("opt_state" in path for path in self.checkpoint.containers)

    @property
    def has_optimizer_state(self) -> bool:
        counts_steps = any(map(counts_updates, self.counters))
        return bool(self.optimizer_trees or self.settings or self.unlinked or counts_steps)


def _averages(
    tensors: Sequence[TensorRecord],
    known: Collection[str],
    covered: Mapping[str, Sequence[str]],
    named: Collection[str],
) -> Mapping[TensorRecord, Slot]:
    """Trees that are called a moving average and mirror the weights, unless the user takes them for weights."""

    def is_left(name: str) -> bool:
        return name in covered and not covered[name]

    weights: dict[str, TensorRecord] = {}
    likely: dict[str, dict[str, TensorRecord]] = defaultdict(dict)
    found: dict[TensorRecord, Slot] = {}
    for tensor in tensors:
        parts = tensor.name.split("/")
        at = max((at for at, part in enumerate(parts[:-1]) if AVERAGE.fullmatch(part)), default=None)
        if at is not None:
            likely["/".join(parts[: at + 1])]["/".join(parts[at + 1 :])] = tensor
        else:
            weights[tensor.name] = tensor
    for prefix, members in likely.items():
        is_chosen = any(name.startswith(f"{prefix}/") for name in named)
        is_chosen |= any(tensor.name in known or covered.get(tensor.name) for tensor in members.values())
        root = None if is_chosen else slot_trees.root_of(prefix, members, weights)
        if root is not None and not all(is_left(slot_trees.under(root, rest)) for rest in members):
            tree = SlotTree(prefix, root)
            found |= {tensor: Slot(tree, slot_trees.under(root, rest)) for rest, tensor in members.items()}
    if not any(_TF1_AVERAGES.weight_of(name) for name in named):
        for name, tensor in weights.items():
            weight = _TF1_AVERAGES.weight_of(name)
            if weight and weight in weights and not (name in known or covered.get(name)):
                found[tensor] = Slot(_TF1_AVERAGES, weight)
    return found
