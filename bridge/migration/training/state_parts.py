"""What each tensor of a training state is: a weight, a slot, a moving statistic or a count."""

from __future__ import annotations

import re

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.optimizer_names import Follows
from bridge.migration.sides import Side
from bridge.rules.slot_trees import Slot

_STATISTIC = re.compile(r"(^|/)batch_stats/|(^|/)((moving|running)_)?(mean|var|variance)(_ema/\w+)?$")


class StateParts:
    """The names of each part. Metrics and random state are in none."""

    def __init__(self, state: CheckpointRecord) -> None:
        side = Side(state, {}, (), (), {}, ())
        self.slots: dict[str, Slot] = {tensor.name: slot for tensor, slot in side.slots.items()}
        self.counters = [tensor.name for tensor in side.counters]
        self.scalars = [tensor.name for tensor in side.settings]
        self.other_slots = [tensor.name for tensor in side.unlinked]  # that do not have their weights' shapes
        floats = [tensor.name for tensor in side.weights if dtypes.is_inexact(tensor.source.dtype)]
        self.statistics = [name for name in floats if _STATISTIC.search(name)]
        self.weights = [name for name in floats if not _STATISTIC.search(name)]

    def following(self, follows: Follows) -> dict[str, str]:
        """The slots that accumulate this, each with its weight."""
        return {name: slot.variable for name, slot in self.slots.items() if slot.tree.follows is follows}
