"""What each tensor of a training state is: a weight, a slot, a moving statistic or a number."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.optimizer_names import ACCUMULATORS, Follows
from bridge.core.tensor import Purpose
from bridge.migration.sides import Side, is_random
from bridge.rules.name_index import ancestors
from bridge.rules.slot_trees import Slot, SlotTree

_STATISTIC = re.compile(r"(^|/)batch_stats/|(^|/)((moving|running)_)?(mean|var|variance)(_ema/\w+)?$")
_METRIC = re.compile(r"(^|/)metrics?/")


class StateParts:
    """The names of each part. Metrics and random state are in none. `used` are those that the traced call reads."""

    def __init__(self, state: CheckpointRecord, used: Collection[str]) -> None:
        side = Side(state, {}, (), (), {}, ())
        self.slots: dict[str, Slot] = {tensor.name: slot for tensor, slot in side.slots.items()}
        self.counters = [tensor.name for tensor in side.counters]
        self.other_slots = [tensor.name for tensor in side.unlinked]  # an optimizer's, that are in no known tree
        self.statistics: list[str] = []
        self.weights: list[str] = []
        self.unknown: list[str] = []  # that only training reads: the slots of a user's own optimizer, or a teacher
        of_the_model = {*used, *(slot.variable for slot in self.slots.values())}
        for tensor in side.weights:
            if not dtypes.is_inexact(tensor.source.dtype):
                continue
            if _STATISTIC.search(tensor.name):
                self.statistics.append(tensor.name)
            elif tensor.name in of_the_model:
                self.weights.append(tensor.name)
            elif tensor.shape:
                self.unknown.append(tensor.name)
        self.numbers: list[str] = []  # counts, rates and a loss scale
        for tensor in state.tensors:
            is_scalar = not tensor.shape and any(kind in tensor.source.dtype for kind in ("int", "float"))
            if not is_scalar or tensor.name in of_the_model or tensor.name in self.slots or is_random(tensor):
                continue
            is_metric = tensor.is_for(Purpose.METRIC, Purpose.BOOKKEEPING) or _METRIC.search(tensor.name)
            if not is_metric and not _STATISTIC.search(tensor.name):
                self.numbers.append(tensor.name)

    @property
    def rates(self) -> list[str]:
        return [name for name in self.numbers if name.endswith("learning_rate")]

    @property
    def all_slots(self) -> list[str]:
        return [*self.slots, *self.other_slots, *self.unknown]

    def following(self, follows: Follows) -> dict[str, str]:
        """The slots that accumulate this, each with its weight."""
        return {name: slot.variable for name, slot in self.slots.items() if slot.tree.follows is follows}

    def is_accumulator(self, name: str) -> bool:
        return name in self.slots and self.slots[name].tree.slot in ACCUMULATORS

    def trees(self, names: Collection[str]) -> dict[SlotTree, dict[str, str]]:
        """Those of some slots that are in a known tree, or whose names end as the weights' do, by their weights."""
        weights = set(self.weights)
        places = [set(ancestors(weight)[:-1]) for weight in weights]
        roots = [*sorted(set.intersection(*places), key=len), ""] if places else []
        trees: dict[SlotTree, dict[str, str]] = defaultdict(dict)
        for name in names:
            if slot := self.slots.get(name) or _by_ending(name, roots, weights):
                trees[slot.tree][slot.variable] = name
        return dict(trees)


def _by_ending(name: str, roots: Collection[str], weights: Collection[str]) -> Slot | None:
    for prefix in ancestors(name)[:-1]:
        for root in roots:
            tree = SlotTree(prefix, root)
            weight = tree.weight_of(name)
            if weight is not None and weight in weights:
                return Slot(tree, weight)
    return None
