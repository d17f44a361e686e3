"""One function of a model as the steps that show its architecture. What shows none is left out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bridge.keras_model import architecture_traits as traits
from bridge.keras_model.architecture_traits import Trait, Weight
from bridge.keras_model.model_numbers import SAMPLED

NO_TRAIT = Trait("", "", Weight.NONE)
_AUGMENTS = re.compile("random_(flip|rotation|zoom|crop|translation|shear|height|width)")  # as Keras names them
_LONGEST_GATE = 8  # in steps


class _DataWay(NamedTuple):
    """The inputs, the results of one product, or several of those together."""

    start: int
    join: Trait | None = None


@dataclass(eq=False)
class ArchitectureStep:
    """A trait, a product, or where several values meet."""

    operands: Sequence[ArchitectureStep] = ()
    layer: str = ""
    trait: Trait = NO_TRAIT
    is_a_product: bool = False  # it may apply weights
    is_data: bool = False  # it depends on an input or a variable
    is_weighted: bool = False  # it is a product, or follows one
    way: _DataWay | None = None  # that its values came, if they depend on an input


CONSTANT, VARIABLE = ArchitectureStep(), ArchitectureStep(is_data=True)
INPUT = ArchitectureStep(is_data=True, way=_DataWay(-1))


class Architecture:
    """Gathers the steps, each after its operands."""

    def __init__(self, shapes: Iterable[Sequence[int]]) -> None:
        """`shapes` has those of its inputs that are known. A size that is open is 0 or less."""
        self.shapes = [[max(size, 0) for size in shape] for shape in shapes][:SAMPLED]
        self.steps: list[ArchitectureStep] = []
        self.is_counted = True  # unless it has a loop, or the ways of its data are not all known
        self.shows_directions = False  # as a loop does, and unrolled steps do not
        self.shows_joins = True  # unless what is made of a shape is not told from data
        self.may_take_settings = False  # among its inputs, such as a rate of dropout
        self.variables = 0  # that it uses, if that is known

    def add(
        self, operands: Sequence[ArchitectureStep], layer: str, given: Iterable[Trait], is_a_product: bool = False
    ) -> ArchitectureStep:
        """A converter may fold what is done to constants. Some exports augment their inputs as in training."""
        operands = list(dict.fromkeys(operand for operand in operands if operand.is_data))
        own = list(given)
        if traits.TIMES in own:
            own.remove(traits.TIMES)
            own += [traits.SWISH] if _is_a_gate(operands) else []
        if not operands:
            own = [trait.perhaps() if trait.weight is Weight.STEP else trait for trait in own if trait.weight]
        elif _AUGMENTS.search(layer):
            own = list(map(Trait.perhaps, own))
        if len(operands) < 2 and not (own or is_a_product):
            return operands[0] if operands else CONSTANT
        ways = {operand.way for operand in operands if operand.way}
        way = _DataWay(len(self.steps), self._join_of(ways)) if len(ways) > 1 else next(iter(ways), None)
        if way and len(ways) == 1 and is_a_product and traits.ANYTHING not in own:
            own += [way.join] if way.join else []
            way = _DataWay(len(self.steps))
        is_data = bool(operands)
        is_weighted = is_a_product or any(operand.is_weighted for operand in operands)
        for trait in own or [NO_TRAIT]:  # another form may have an operation for each
            self.steps.append(ArchitectureStep(operands, layer, trait, is_a_product, is_data, is_weighted, way))
            operands = self.steps[-1:]
        return self.steps[-1]

    def _join_of(self, ways: set[_DataWay]) -> Trait:
        """Many may be the steps of a sequence, which another form takes at once."""
        is_in_doubt = len(ways) > 2 or not self.shows_joins or (INPUT.way in ways and self.may_take_settings)
        return traits.JOIN.perhaps() if is_in_doubt else traits.JOIN

    def add_a_loop(self) -> None:
        self.is_counted = False
        self.shows_directions = True


def _is_a_gate(factors: Sequence[ArchitectureStep]) -> bool:
    return len(factors) == 2 and (_gates(*factors) or _gates(*factors[::-1]))


def _gates(gate: ArchitectureStep, gated: ArchitectureStep) -> bool:
    """Whether it is a sigmoid of the other, or a hard one."""
    between = [gate]
    while len(between) < _LONGEST_GATE and len(between[-1].operands) == 1 and not between[-1].is_a_product:
        if between[-1].operands[0] is gated:
            return any(step.trait in (traits.SIGMOID, traits.CAP) for step in between)
        between.append(between[-1].operands[0])
    return False
