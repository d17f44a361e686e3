"""The activations, windows and sizes of one function of a model, and how many of each its data meet in a row.

Such a count is the same in whichever order a form lists its branches, and however many of them share a layer.
"""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf
from operator import attrgetter, or_

from bridge.core import limits
from bridge.keras_model import listed_traits
from bridge.keras_model.architecture_traits import ACTIVATION, ANY_START, ANYTHING, LAST_ACTIVATION, Trait, Weight
from bridge.keras_model.listed_traits import INPUTS, VARIABLES, ListedTrait
from bridge.keras_model.model_numbers import SAMPLED, Number

_NO_TRAIT = Trait("", "", Weight.NONE)
_SHOWN = 4  # of the values of one kind


@dataclass(eq=False)
class ArchitectureStep:
    operands: Sequence[ArchitectureStep] = ()
    layer: str = ""
    trait: Trait = _NO_TRAIT
    is_a_product: bool = False  # it may apply weights
    is_data: bool = False  # it depends on an input or a variable
    is_weighted: bool = False  # it is a product, or follows one


class Architecture:
    """Gathers one function's steps, each after its operands."""

    def __init__(self, shapes: Iterable[Sequence[int]]) -> None:
        """`shapes` has those of its inputs that are known. A size that is open is 0 or less."""
        self.shapes = [[max(size, 0) for size in shape] for shape in shapes][:SAMPLED]
        self.steps: list[ArchitectureStep] = []
        self.is_counted = True  # unless it has a loop, or the way of its data is not known
        self.variables = 0  # that it uses, if that is known

    def add(
        self, operands: Sequence[ArchitectureStep], layer: str, traits: Iterable[Trait], is_a_product: bool = False
    ) -> ArchitectureStep:
        """A converter may fold what is done to constants. Some exports augment their inputs as in training."""
        is_data = any(operand.is_data for operand in operands)
        own = [] if "random" in layer and not is_a_product else list(traits)
        if not is_data:
            own = [trait.perhaps() if trait.weight is Weight.STEP else trait for trait in own if trait.weight]
        if len(operands) == 1 and not (own or is_a_product):
            return operands[0]
        is_weighted = is_a_product or any(operand.is_weighted for operand in operands)
        for trait in own or [_NO_TRAIT]:  # another form may have an operation for each
            self.steps.append(ArchitectureStep(operands, layer, trait, is_a_product, is_data, is_weighted))
            operands = self.steps[-1:]
        return self.steps[-1]

    def numbers(self) -> list[Number]:
        inner: set[ArchitectureStep] = set()  # the products, and what leads to one
        for step in reversed(self.steps):
            if step.is_a_product or step in inner:
                inner.update((step, *step.operands))
        shapes = " ".join(sorted("x".join(map(str, ["", *shape[1:]])) or "x" for shape in self.shapes))
        described = [
            ListedTrait("", Trait(INPUTS, shapes, Weight.NONE)),
            ListedTrait("", Trait(VARIABLES, "", Weight.NONE), most=self.variables),
        ]
        return listed_traits.numbers([*described, *self._counted(inner), *self._orders(inner)])

    def _counted(self, inner: set[ArchitectureStep]) -> Iterator[ListedTrait]:
        weightiest: dict[Trait, ListedTrait] = {}
        for step in self.steps:
            for trait in self._as_placed(step, step in inner):
                known = weightiest.get(trait.perhaps())
                if known is None or trait.weight > known.trait.weight:
                    weightiest[trait.perhaps()] = ListedTrait(step.layer, trait)
        sure = {step for step in self.steps if step.trait.weight is Weight.STEP}
        doubted = {step.trait.perhaps() for step in self.steps if step not in sure}
        least, most = self._longest(sure & inner), self._longest(sure)
        for key, listed in list(weightiest.items())[:SAMPLED]:
            if not self.is_counted:
                yield listed._replace(least=min(least[key], 1))
            else:
                yield listed._replace(least=least[key], most=inf if key in doubted else most[key] or inf)

    def _as_placed(self, step: ArchitectureStep, is_inner: bool) -> list[Trait]:
        """A model for other inputs may start with other steps, and any may end with more."""
        trait = step.trait
        is_over_a_batch = any(trait.value.startswith(f"of {shape[0]} ") for shape in self.shapes if shape)
        if trait is _NO_TRAIT or is_over_a_batch or (trait.kind == LAST_ACTIVATION and is_inner):
            return []
        if trait == ANYTHING:
            return [trait if step.is_weighted else ANY_START] if is_inner else []
        if trait.kind == ACTIVATION and trait.weight and not is_inner:
            return [Trait(LAST_ACTIVATION, trait.value, Weight.CHOICE), trait.perhaps()]
        if step.is_weighted or not step.is_data:
            return [trait]
        if trait.kind == ACTIVATION and not trait.weight:
            return [ANY_START]
        return [trait._replace(weight=Weight.SIZE) if trait.weight is Weight.STEP else trait]

    def _orders(self, inner: set[ArchitectureStep]) -> Iterator[ListedTrait]:
        """For each kind that is all seen, a digest of which come first, which second and so on."""
        unclear = {step.trait.kind for step in inner if step.trait.weight < Weight.OPTION}
        least = Weight.OPTION if self.is_counted else inf
        ordered = {step for step in inner if step.trait.weight >= least and step.trait.kind not in unclear}
        if ANYTHING.kind in unclear:
            ordered = {step for step in ordered if step.trait.weight is Weight.OPTION}
        places: dict[str, dict[tuple[int, str], ArchitectureStep]] = defaultdict(dict)
        for step, counts in self._in_a_row(ordered, attrgetter("kind")):
            places[step.trait.kind].setdefault((counts[step.trait.kind], step.trait.value), step)
        for kind, steps in places.items():
            order = sorted(steps)
            values = list(dict.fromkeys(value for _, value in order))
            first, length = steps[order[0]], order[-1][0]
            value = f"{', '.join(values[:_SHOWN])}, order {zlib.crc32(ascii(order).encode()):x}"
            weight = Weight.OPTION if first.trait.weight is Weight.OPTION else Weight.SIZE
            if length > 1:
                yield ListedTrait(first.layer, Trait(f"{kind} ({length} in a row)", value, weight))

    def _longest(self, counted: set[ArchitectureStep]) -> Counter[Hashable]:
        return reduce(or_, (counts for _, counts in self._in_a_row(counted, Trait.perhaps)), Counter())

    def _in_a_row(
        self, counted: set[ArchitectureStep], key_of: Callable[[Trait], Hashable]
    ) -> Iterator[tuple[ArchitectureStep, Counter[Hashable]]]:
        """For each of those steps, the most of each key on any way up to it."""
        found: dict[ArchitectureStep, Counter[Hashable]] = {}
        for step in self.steps:
            given = {id(found[operand]): found[operand] for operand in step.operands if operand in found}
            if given or step in counted:
                found[step] = reduce(or_, given.values() or [Counter()])
            if step in counted and len(found[step]) < limits.RANK:
                found[step] = found[step] + Counter([key_of(step.trait)])
                yield step, found[step]
