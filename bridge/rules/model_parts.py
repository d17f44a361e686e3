"""Keeps a checkpoint's static state and numbers with their own models, when some weights are dropped or renamed."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from itertools import takewhile
from math import prod

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.static_state import is_static
from bridge.core.tensor import TensorRecord
from bridge.keras_model import model_numbers, static_digests
from bridge.keras_model.model_numbers import Number
from bridge.keras_model.weight_places import WeightsByPlace
from bridge.rules import static_pairs

_WHAT_RULES_DID = re.compile(r"( and [0-9]+ more)?( \(.*\))?$")


def follow(before: CheckpointRecord, after: CheckpointRecord) -> None:
    """What was left out is set aside, and still compared, unless it is another model's."""
    kept = {tensor.source for tensor in after.tensors if is_static(tensor)}
    after.set_aside += tuple(t for t in before.tensors if is_static(t) and t.source not in kept)
    if adapted := static_digests.of_adapted(before.tensors):
        used = {_WHAT_RULES_DID.sub("", tensor.origin or tensor.name) for tensor in after.tensors}
        after.set_aside += tuple(copy for tensor, copy in adapted.items() if (tensor.origin or tensor.name) not in used)
    if len(after.set_aside) > 1 or model_numbers.has_places(after.numbers):
        places = _Places(before, after)
        after.numbers = model_numbers.edited(after.numbers, places.of_number)
        after.set_aside = places.of_static_state(after.set_aside)
    if _is_a_part(after, before):
        after.numbers = model_numbers.marked(after.numbers, model_numbers.PART)


def _is_a_part(after: CheckpointRecord, before: CheckpointRecord) -> bool:
    """To drop a mean or a bias is not to take a part of a model that has matrices."""
    kept, given = ([t for t in checkpoint.tensors if t.role is None] for checkpoint in (after, before))
    if _bytes(kept) >= _bytes(given):
        return False
    matrices = _bytes(filter(_is_a_matrix, given))
    return not matrices or _bytes(filter(_is_a_matrix, kept)) < matrices


def _is_a_matrix(tensor: TensorRecord) -> bool:
    """One row is a mean that is broadcast, while one column is the kernel of a single output."""
    return prod(tensor.shape[:-1]) > 1


def _bytes(tensors: Iterable[TensorRecord]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


class _Places:
    """Where the weights under each place of a checkpoint went."""

    def __init__(self, before: CheckpointRecord, after: CheckpointRecord) -> None:
        self.before = before
        self.weights = WeightsByPlace(before.tensors)
        self.results = {_WHAT_RULES_DID.sub("", tensor.origin or tensor.name): tensor for tensor in after.tensors}
        self.moved = cache(self._moved)

    def _moved(self, place: str) -> str | None:
        """None if they were all dropped."""
        given = self.weights.under[place]
        results = list(filter(None, (self.results.get(t.origin or t.name) for t in given)))
        if given and not results:
            return None
        if not place or {tensor.key for tensor in results} <= {tensor.key for tensor in given}:
            return place
        levels = zip(*(tensor.name.split("/")[:-1] for tensor in results), strict=False)
        return "/".join(steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, levels))

    def of_number(self, number: Number) -> Number | None:
        place = number.place and self.moved(number.place)
        if place is None:
            return None
        return number._replace(place=place, owner=place if place and number.owner == number.place else number.owner)

    def of_static_state(self, aside: tuple[TensorRecord, ...]) -> tuple[TensorRecord, ...]:
        """A dropped model's stays if no other has any of its kind, since it may be for them all."""
        layers = static_pairs.by_layer((*self.before.tensors, *aside))
        homes = {layer: self.weights.around(layer.owner) for layer in layers}
        kinds = {layer.kind for layer in layers if self.moved(homes[layer]) is not None}
        names: dict[str, str] = {}
        for layer, home in homes.items():
            for tensor in layer.parts.values():
                if (moved := self.moved(home)) and home:
                    names[tensor.name] = moved + tensor.name.removeprefix(home)
                elif moved is not None or layer.kind not in kinds:
                    names[tensor.name] = tensor.name
        if len(set(names.values())) < len(names):  # as where the weights of several are stacked
            names = {name: name for name in names}
        return tuple(replace(tensor, name=names[tensor.name]) for tensor in aside if tensor.name in names)
