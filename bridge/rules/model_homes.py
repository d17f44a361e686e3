"""Tells which model of a checkpoint is which of its target's, by the weights that go from one to the other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.tensor import TensorRecord
from bridge.keras_model.weight_places import WeightsByPlace

Found = Mapping[TensorRecord, Sequence[TensorRecord]]  # the source's tensors for each of the target's leaves
Home = frozenset[TensorRecord]


class Homes:
    """A place's home is the source's weights that go there or come from there, or else to or from the one around it."""

    def __init__(self, source: CheckpointRecord, found: Found) -> None:
        self._found = found
        self._leaves = WeightsByPlace(found)
        self._tensors = WeightsByPlace(source.tensors)
        self.going_to = cache(self._going_to)
        self.coming_from = cache(self._coming_from)

    def _going_to(self, place: str) -> Home:
        leaves = self._leaves.under.get(place)
        if not leaves and place:
            return self.going_to(self._leaves.around(place))
        return frozenset(tensor for leaf in leaves or () for tensor in self._found[leaf])

    def _coming_from(self, place: str) -> Home:
        tensors = self._tensors.under.get(place)
        if not tensors and place:
            return self.coming_from(self._tensors.around(place))
        return self.going_to("").intersection(tensors or ())

    def fills(self, place: str) -> bool:
        return all(self._found[leaf] for leaf in self._leaves.under.get(place, ()))

    def empties(self, place: str) -> bool:
        return self._tensors.under.get(place, set()) <= self.going_to("")
