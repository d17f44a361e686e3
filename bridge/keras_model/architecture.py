"""One function of a model as the steps that show its architecture. What shows none is left out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from bridge.keras_model import architecture_traits as traits
from bridge.keras_model.architecture_steps import CONSTANT, INPUT, NO_TRAIT, VARIABLE, ArchitectureStep, DataWay
from bridge.keras_model.architecture_traits import Formula, Trait, Weight
from bridge.keras_model.model_numbers import SAMPLED
from bridge.keras_model.part_orders import PartOrders
from bridge.keras_model.step_context import StepInContext

_AUGMENTS = re.compile("random_(flip|rotation|zoom|crop|translation|shear|height|width)")  # as Keras names them


class Architecture:
    """Gathers the steps, each after its operands."""

    def __init__(self, shapes: Iterable[Sequence[int]]) -> None:
        """`shapes` has those of its inputs that are known. A size that is open is 0 or less."""
        self.shapes = [[max(size, 0) for size in shape] for shape in shapes][:SAMPLED]
        self.steps: list[ArchitectureStep] = []
        self.is_counted = True  # unless it has a loop, or the ways of its data are not all known
        self.shows_loops = False  # and their directions, as unrolled steps do not
        self.shows_joins = True  # unless what is made of a shape is not told from data
        self.shows_statistics = False  # that a norm goes by, as a frozen graph does not
        self.shows_formulas = True  # as the stock layers of a configuration do not
        self.has_a_mask = False
        self.has_branches = False  # of which one may be for training
        self.may_take_settings = False  # among its inputs, such as a rate of dropout
        self.variables = 0  # that it uses, if that is known
        self._orders = PartOrders()

    def add(
        self, operands: Sequence[ArchitectureStep], layer: str, given: Iterable[Trait], is_a_product: bool = False
    ) -> ArchitectureStep:
        """A converter may fold what is done to constants. Some exports augment their inputs as in training."""
        data = [operand for operand in operands if operand.is_data]
        operands, given = list(dict.fromkeys(data)), list(given)
        self.shows_statistics |= VARIABLE in operands
        self.has_a_mask |= traits.MASK in given
        if len(operands) < 2 and not (given or is_a_product):
            return operands[0] if operands else CONSTANT
        context = StepInContext(given, data, is_a_product)
        own = [*context.traits(), *self._orders.of(given, context.flowing)]
        trail = context.trail(len(self.steps))
        if not operands:
            own = [trait.perhaps() if trait.weight is Weight.STEP else trait for trait in own if trait.weight]
        elif _AUGMENTS.search(layer):
            own = [trait if trait.weight is Weight.OPTION else trait.perhaps() for trait in own]
        elif Formula.DIVISION in given or (Formula.TIMES in given and len(data) == 1):
            own += _as_a_mean(operands[0], is_sure=Formula.DIVISION in given)
        is_as_before = not operands or (operands[0].trail, operands[0].tested) == (trail, context.tested)
        if len(operands) < 2 and is_as_before and not (own or is_a_product):
            return operands[0] if operands else CONSTANT
        ways = {operand.way for operand in operands if operand.way}
        way = DataWay(len(self.steps), self._join_of(ways)) if len(ways) > 1 else next(iter(ways), None)
        if way and len(ways) == 1 and is_a_product and traits.ANYTHING not in own:
            own += [way.join] if way.join else []
            way = DataWay(len(self.steps), layer=layer)
        is_weighted = is_a_product or any(operand.is_weighted for operand in operands)
        state = (is_a_product, bool(operands), is_weighted, context.tested, context.stage, way, trail)
        for trait in own or [NO_TRAIT]:  # another form may have an operation for each
            self.steps.append(ArchitectureStep(operands, layer, trait, *state))
            operands = self.steps[-1:]
        return self.steps[-1]

    def add_a_loop(self, operands: Sequence[ArchitectureStep], layer: str, given: Iterable[Trait]) -> ArchitectureStep:
        """Of all that it takes and all that a pass gives."""
        self.is_counted = False
        self.shows_loops = True
        return self.add(operands, layer, [*given, Formula.LOOP], True)

    def _join_of(self, ways: set[DataWay]) -> Trait:
        """Many may be the steps of a sequence, which another form takes at once."""
        is_in_doubt = len(ways) > 2 or not self.shows_joins or (INPUT.way in ways and self.may_take_settings)
        return traits.JOIN.perhaps() if is_in_doubt else traits.JOIN


def _as_a_mean(summed: ArchitectureStep, is_sure: bool) -> list[Trait]:
    """A sum that is then divided is a mean, and one that is scaled may be."""
    mean = traits.MEANS.get(summed.trait)
    if mean and is_sure:
        summed.trait = mean
    return [mean.perhaps()] if mean else []
