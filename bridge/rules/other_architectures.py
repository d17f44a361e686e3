"""Where two models with the same weights have other activations, windows or sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

from bridge.core.checkpoint import CheckpointRecord
from bridge.keras_model import listed_traits
from bridge.keras_model.architecture_traits import ANY_START, ANYTHING, NEWER_MASK, Trait, Weight
from bridge.keras_model.listed_traits import INPUTS, VARIABLES, ListedTrait
from bridge.keras_model.model_numbers import Number, NumberUse, Standing
from bridge.keras_model.object_paths import NUMBERED_LAYER
from bridge.keras_model.variables import KerasModel
from bridge.rules import selection
from bridge.rules.number_differences import ARCHITECTURE, Difference
from bridge.rules.number_sides import MOST_LISTED, ModelNumbers


def differences(ours: ModelNumbers, theirs: ModelNumbers, is_theirs_of_keras_2: bool = False) -> list[Difference]:
    """Of one model. Weights alone show no architecture, but their file may show which Keras's masks they went by."""
    patterns = [number.owner for number in (*ours.listed, *theirs.listed) if number.use is NumberUse.PATTERN]
    if not (ours.is_whole and theirs.is_whole) or ARCHITECTURE in selection.named_by(patterns, [ARCHITECTURE]):
        return []
    left, right = _Traits(ours, patterns), _Traits(theirs, patterns)
    if not (left.functions and right.functions):
        newer = left.by_trait.get(NEWER_MASK.perhaps(), {}).values() if is_theirs_of_keras_2 else ()
        return [Difference(left.named(listed), None) for listed in newer if listed.trait.weight]
    for_like_inputs = any(_are_alike(*pair) for pair in product(left.inputs, right.inputs))
    our_own, their_own = left.lacked_by(right, for_like_inputs), right.lacked_by(left, for_like_inputs)
    found = [Difference(our_own[kind], their_own[kind]) for kind in our_own if kind in their_own]
    if not found:
        found += [Difference(number, None) for number in left.beyond(right, for_like_inputs)]
        found += [Difference(None, number) for number in right.beyond(left, for_like_inputs)]
    return found[:MOST_LISTED]


def is_of_keras_2(checkpoint: CheckpointRecord) -> bool:
    if isinstance(checkpoint.native, KerasModel) and checkpoint.native.version.startswith(("1", "2")):
        return True
    return any(NUMBERED_LAYER in tensor.key for tensor in checkpoint.tensors)


class _Traits:
    """Those of all of one side's functions. The other side may have any one of those, or all of them in a row."""

    def __init__(self, side: ModelNumbers, patterns: list[str]) -> None:
        numbers = [number for number in side.listed if number.use is NumberUse.TRAIT]
        waived = selection.named_by(patterns, {name for number in numbers for name in number.names})
        self.place = numbers[0].place if numbers else ""
        self.by_trait: dict[Trait, dict[str, ListedTrait]] = defaultdict(dict)
        listed = []
        for number in numbers:
            if each := listed_traits.of(number):
                is_waived = number.standing is Standing.WAIVED or not waived.isdisjoint(number.names)
                listed.append(ListedTrait("", each.trait.perhaps(), function=each.function) if is_waived else each)
                self.by_trait[each.trait.perhaps()][each.function] = listed[-1]
        self.functions = {each.function for each in listed if each.trait.kind == INPUTS}
        self.inputs = sorted({each.trait.value for each in listed if each.trait.kind == INPUTS})[:MOST_LISTED]
        used = max((each.most for each in listed if each.trait.kind == VARIABLES), default=0)
        shows_its_code = side.sight or side.is_as_run or (side.functions and not side.unseen)
        has_all_traits = listed_traits.VOCABULARY in self.by_trait and ANYTHING not in self.by_trait
        self.is_all = bool(shows_its_code) and has_all_traits and not 0 < used < side.arrays

    def lacked_by(self, other: _Traits, for_like_inputs: bool) -> dict[str, Number]:
        """One of each kind."""
        least = Weight.SIZE if for_like_inputs else Weight.CHOICE
        alone = (found for trait, found in self.by_trait.items() if trait not in other.by_trait)
        return {n.trait.kind: self.named(n) for found in alone for n in found.values() if n.trait.weight >= least}

    def beyond(self, other: _Traits, for_like_inputs: bool) -> Iterator[Number]:
        """The steps that each of its functions takes more often than the other's can. Other inputs may take fewer."""
        has_a_like_start = for_like_inputs and ANY_START not in other.by_trait
        for trait, found in self.by_trait.items():
            if not other.is_all or found.keys() < self.functions:
                continue
            fewest = min(found.values(), key=lambda each: each.least)
            most = sum(each.most for each in other.by_trait.get(trait, {}).values())
            if fewest.least > most and (has_a_like_start or (fewest.trait.weight is Weight.STEP and not most)):
                yield self.named(fewest, "one more" if most else "the")

    def named(self, listed: ListedTrait, article: str = "the") -> Number:
        words = f"{article} {listed.trait.kind} {listed.trait.value!r}"
        return Number(listed.layer, Standing.INNER, NumberUse.TRAIT, words, place=self.place)


def _are_alike(ours: str, theirs: str) -> bool:
    """Whether some inputs fit both. 0 is any size."""
    left, right = ([shape.split("x") for shape in side.split()] for side in (ours, theirs))
    if not (left and right):
        return True
    sizes = (pair for shapes in zip(left, right, strict=False) for pair in zip(*shapes, strict=False))
    return list(map(len, left)) == list(map(len, right)) and all(a == b or "0" in (a, b) for a, b in sizes)
