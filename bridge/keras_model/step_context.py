"""What a step shows by what comes before it. One product may be a gate, a square or a part of a norm."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from bridge.core import limits
from bridge.keras_model import architecture_traits as traits
from bridge.keras_model.architecture_steps import ArchitectureStep, LoopStage, StepRole, Trail
from bridge.keras_model.architecture_traits import Formula, Trait, Weight

_LONGEST_GATE = 8  # in steps
_ORDERS = {
    (StepRole.ACTIVATION, StepRole.NORM): Trait("order", "a norm after an activation"),
    (StepRole.SUM, StepRole.NORM): Trait("order", "a norm after a sum"),
    (StepRole.SUM, StepRole.ACTIVATION): Trait("order", "an activation after a sum"),
    (StepRole.NORM, StepRole.SUM): Trait("order", "a sum after a norm"),
}
_MARKED = (traits.LOOP, traits.GLOBAL_POOLING)
_IN_DOUBT = (StepRole.UNKNOWN, StepRole.LOOP)
_MERGES = {Formula.PLUS: "sum", Formula.TIMES: "product", Formula.CONCATENATION: "concatenation"}
ORDERS = tuple(_ORDERS.values())
# These go by the ways of the data, which a loop or a conditional blurs.
BY_WAYS = (*ORDERS, traits.PRODUCT, traits.DIFFERENCE, traits.GREATER, traits.AVERAGE, traits.SQUARED)


class StepInContext:
    """`data` has those of the step's operands that are no constants, as often as it takes them."""

    def __init__(self, given: Sequence[Trait], data: Sequence[ArchitectureStep], is_a_product: bool) -> None:
        self.given = given
        self.data = data
        self.is_a_product = is_a_product
        self.flowing = [operand for operand in data if operand.way and not operand.is_a_mask]
        self.masks = [operand for operand in data if operand.is_a_mask]
        self.weighted = {operand.way: operand for operand in self.flowing if operand.is_weighted}
        trails = [operand.trail for operand in self.flowing or data]
        self.latest = latest = max(trails, key=lambda trail: trail.start, default=Trail())
        self.marks = frozenset().union(*(trail.marks for trail in trails if trail.start == latest.start))
        self.is_a_meeting = len({operand.way for operand in self.flowing}) > 1

    @property
    def tested(self) -> ArchitectureStep | None:
        """Keras 3 concatenates a mask with ones, for values that have none, and then keeps all that any part keeps."""
        if self.is_a_product or (Formula.ANY in self.given and Formula.CONCATENATION in self.marks):
            return None
        if Formula.TEST in self.given and self.data:
            return self.data[0].tested or self.data[0]
        return None if self.flowing else next((mask.tested for mask in self.masks), None)

    @property
    def stage(self) -> LoopStage:
        latest = max((operand.stage for operand in self.data), default=LoopStage.BEFORE)
        if Formula.LOOP in self.given:
            return LoopStage.AFTER
        return LoopStage.SCORED if latest and self.is_a_product else latest

    def traits(self) -> Iterator[Trait]:
        for trait in self.given:
            if trait.kind != traits.FORMULA and not self._is_ruled_out(trait):
                yield trait
        yield from self._of_its_place()
        yield from self._of_a_norm()
        yield from self._of_a_meeting()
        yield from self._of_masks()
        if Formula.LOOP in self.given:  # it may go over the copies of a value
            marks = {mark for operand in self.flowing for mark in operand.trail.marks if mark.kind == traits.LOOP}
            yield from (mark._replace(weight=Weight.SIZE) for mark in sorted(marks))
        if self.is_a_product and self.weighted and self.marks & {Formula.SQUARE, Formula.REDUCTION} == {Formula.SQUARE}:
            yield traits.SQUARED
        if traits.ZEROS in self.marks and any(map(traits.is_a_mean_of_windows, self.given)):
            yield traits.PADDING_COUNTS

    def trail(self, position: int) -> Trail:
        """Of its results, if it is the step at that position."""
        if self.role is not None:
            may_be_scores = self.is_a_product and len(self.flowing) > 1
            return Trail(position, self.role, frozenset([traits.PRODUCT] if may_be_scores else []))
        marks = {trait for trait in self.given if trait in traits.MARKS or trait.kind in _MARKED}
        if Formula.MINUS in self.given and Formula.REDUCTION in self.marks:
            marks.add(Formula.CENTRING)
        if Formula.TIMES in self.given and len(self.data) == 2 and self.data[0] is self.data[1]:
            marks.add(Formula.SQUARE)
        if Formula.CONCATENATION in self.given and self.masks:
            if self._has_several_masks():
                marks.add(Formula.SEVERAL)
            elif len(self.masks) == 1:
                marks.add(Formula.CONCATENATION)
        if self.is_a_meeting:
            marks.add(traits.JOIN)
        if Formula.BOTH in self.given and len(self.data) == 1:  # the other is a constant
            marks.add(Formula.BOTH)
        for mask in self.masks:
            marks |= {traits.MASK, *(mask.trail.marks & {Formula.BOTH})}
        return self.latest._replace(marks=self.marks | marks) if len(self.marks) < limits.RANK else self.latest

    @cached_property
    def role(self) -> StepRole | None:
        """None for a step that only passes its values on, or works on them within a formula."""
        activations = [trait.weight for trait in self.given if trait.kind == traits.ACTIVATION]
        if Formula.LOOP in self.given:
            return StepRole.LOOP
        if not self.flowing and not self.is_a_product:
            return None
        if Formula.UNSEEN in self.given or traits.ANYTHING in self.given:
            return StepRole.UNKNOWN
        if self.is_a_product:
            return StepRole.OTHER
        by_statistics = any(Formula.ROOT in operand.trail.marks for operand in self.data if not operand.way)
        if by_statistics or Formula.ROOT in self.given or Formula.STATISTICS in self.given:
            return StepRole.NORM
        if activations:
            return StepRole.ACTIVATION if any(activations) else StepRole.UNKNOWN
        if self.is_a_meeting and Formula.PLUS in self.given:
            return StepRole.SUM
        return StepRole.OTHER if len(self.weighted) > 1 else None

    def _is_ruled_out(self, trait: Trait) -> bool:
        if trait == traits.UNMASKED_ATTENTION:
            return Formula.UNSEEN not in self.given and (traits.MASK in self.marks or traits.PRODUCT not in self.marks)
        if trait == traits.UNMASKED_MEAN:
            return traits.MASK in self.marks or not self.weighted or len(self.data) > 1
        if trait == traits.WHOLE:
            return self.latest.role is StepRole.UNKNOWN
        if trait == traits.UNMASKED_LOOP:
            return bool(self.masks)
        return trait == traits.RELU.perhaps() and Formula.MAXIMUM in self.given and len(self.data) > 1

    def _of_a_meeting(self) -> Iterator[Trait]:
        operands = list(dict.fromkeys(self.data))
        may_select = Formula.TIMES in self.given or traits.THRESHOLD.perhaps() in self.given
        if Formula.TIMES in self.given and len(operands) == 2 and (_gates(*operands) or _gates(*operands[::-1])):
            yield traits.SWISH
        elif may_select and len(self.data) == 2 and (_bounds(*self.data) or _bounds(*self.data[::-1])):
            yield traits.THRESHOLD
        elif len(self.data) == 1 and self.latest == Trail(self.latest.start, StepRole.SUM):
            if Formula.DIVISION in self.given:
                yield traits.AVERAGE
            elif Formula.TIMES in self.given:
                yield traits.AVERAGE.perhaps()
        elif len(self.weighted) > 1:
            if Formula.TIMES in self.given or (self.is_a_product and Formula.LOOP not in self.given):
                yield traits.PRODUCT
            if Formula.MINUS in self.given:
                yield traits.DIFFERENCE
            if Formula.MAXIMUM in self.given:  # a graph has that of three as two
                yield from (traits.GREATER, traits.GREATER.perhaps())
            if all(operand.trail.role is StepRole.LOOP for operand in self.weighted.values()):
                yield from (traits.of_a_merge(_MERGES[part]) for part in self.given if part in _MERGES)

    def _of_masks(self) -> Iterator[Trait]:
        if traits.SOFTMAX in self.given and traits.PRODUCT in self.marks:
            if traits.MASK in self.marks:
                yield traits.BY_POSITIONS if Formula.BOTH in self.marks else traits.BY_PADDING
            elif traits.MASKED in self.given and traits.JOIN not in self.marks:  # by a constant, then
                yield traits.BY_POSITIONS
        if self._has_several_masks() and not {Formula.ANY, Formula.ALL}.isdisjoint(self.given):
            yield traits.of_merged_masks(keeps_any=Formula.ANY in self.given)
        is_scored = any(operand.stage is LoopStage.SCORED for operand in self.flowing)
        if is_scored and Formula.LOOP not in self.given and any(not mask.is_weighted for mask in self.masks):
            yield traits.LATE_MASK

    def _has_several_masks(self) -> bool:
        return not self.flowing and (Formula.SEVERAL in self.marks or len({mask.tested for mask in self.masks}) > 1)

    def _of_a_norm(self) -> Iterator[Trait]:
        if Formula.ROOT in self.given and self.flowing:
            yield traits.NORM
            if Formula.CENTRING in self.marks or Formula.CENTRING in self.given:
                yield traits.CENTRED
            elif Formula.REDUCTION in self.marks or Formula.REDUCTION in self.given:
                yield traits.UNCENTRED

    def _of_its_place(self) -> Iterator[Trait]:
        roles = {operand.trail.role for operand in self.flowing} if self.is_a_meeting else {self.latest.role}
        for (before, own), order in _ORDERS.items():
            if self.role is own and before in roles:
                yield order
                if own is StepRole.SUM:  # a graph has a sum of three as two
                    yield order.perhaps()
            elif self.role in (own, *_IN_DOUBT) and not roles.isdisjoint((before, *_IN_DOUBT)):
                yield order.perhaps()


def _bounds(test: ArchitectureStep, tested: ArchitectureStep) -> bool:
    is_a_bound = test.is_a_mask and Formula.BOUND in test.trail.marks
    return is_a_bound and list(test.operands) == [tested] and tested.is_weighted


def _gates(gate: ArchitectureStep, gated: ArchitectureStep) -> bool:
    """Whether it is a sigmoid of the other, or a hard one."""
    between = [gate]
    while len(between) < _LONGEST_GATE and len(between[-1].operands) == 1 and not between[-1].is_a_product:
        if between[-1].operands[0] is gated:
            return any(step.trait in (traits.SIGMOID, traits.CAP) for step in between)
        between.append(between[-1].operands[0])
    return False
