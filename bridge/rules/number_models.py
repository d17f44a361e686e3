"""Where a checkpoint or its target has several models, the numbers of each pair that shares its weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.static_state import is_static
from bridge.core.tensor import TensorRecord
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import Number, NumberUse
from bridge.rules.model_homes import Found, Home, Homes
from bridge.rules.number_sides import ModelNumbers


class SidesOfAModel(NamedTuple):
    ours: ModelNumbers
    theirs: ModelNumbers
    is_whole: bool  # each of its weights pairs, whatever those of other models do


def pairs(target: CheckpointRecord, source: CheckpointRecord, found: Found) -> Iterator[SidesOfAModel]:
    """A model that gives or gets no weights is left out. Unless both have places, all the others count as one."""
    has_places = [model_numbers.has_places(side.numbers) for side in (target, source)]
    if not any(has_places):
        yield SidesOfAModel(ModelNumbers.of(target), ModelNumbers.of(source), False)
        return
    homes = Homes(source, found)
    our_models = _Models(target, homes.going_to, all(has_places))
    their_models = _Models(source, homes.coming_from, all(has_places))
    if all(has_places) and our_models.beside(their_models) & their_models.beside(our_models):  # places do not agree
        our_models, their_models = _Models(target, homes.going_to, False), _Models(source, homes.coming_from, False)
    for home in dict.fromkeys((*our_models.numbers, *their_models.numbers)):
        is_whole = all(map(homes.fills, our_models.places(home))) and all(map(homes.empties, their_models.places(home)))
        yield SidesOfAModel(our_models.at(home), their_models.at(home), is_whole)


class _Models:
    """One side's numbers, by the source's weights that they go with."""

    def __init__(self, checkpoint: CheckpointRecord, home_of: Callable[[str], Home], are_apart: bool) -> None:
        self.marks = model_numbers.marks_in(checkpoint.numbers)
        self.static = list(filter(is_static, (*checkpoint.tensors, *checkpoint.set_aside)))
        self.numbers: dict[Home | None, list[Number]] = defaultdict(list)
        self.patterns = []
        for number in model_numbers.parsed(checkpoint.numbers):
            if number.use is NumberUse.PATTERN:
                self.patterns.append(number)
            elif home_of(number.place) or not number.place:
                self.numbers[home_of(number.place) if are_apart else None].append(number)

    def beside(self, other: _Models) -> set[TensorRecord]:
        """The weights of its models that are none of the other's."""
        return {tensor for home in self.numbers if home not in other.numbers for tensor in home or ()}

    def places(self, home: Home | None) -> set[str]:
        return {number.place for number in self.numbers.get(home, ())} or {""}

    def at(self, home: Home | None) -> ModelNumbers:
        return ModelNumbers([*self.numbers.get(home, ()), *self.patterns], self.marks, self.static)
