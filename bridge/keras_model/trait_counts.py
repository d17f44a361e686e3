"""How many of each activation, window or join the data of one function meet in a row, and in which order.

Such a count is the same in whichever order a form lists its branches, and however many of them share a layer.
"""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import reduce
from math import inf
from operator import attrgetter, or_

from bridge.core import limits
from bridge.keras_model import architecture_traits as traits
from bridge.keras_model import listed_traits, step_context
from bridge.keras_model.architecture import Architecture
from bridge.keras_model.architecture_steps import NO_TRAIT, ArchitectureStep
from bridge.keras_model.architecture_traits import ACTIVATION, ANY_START, ANYTHING, LAST_ACTIVATION, Trait, Weight
from bridge.keras_model.listed_traits import INPUTS, VARIABLES, ListedTrait
from bridge.keras_model.model_numbers import SAMPLED, Number

_SHOWN = 4  # of the values of one kind
Steps = set[ArchitectureStep]


def numbers(function: Architecture) -> list[Number]:
    inner: Steps = set()  # the products, and what leads to one
    for step in reversed(function.steps):
        if step.is_a_product or step in inner:
            inner.update((step, *step.operands))
    unseen = _unseen(function)
    doubted = {*unseen, *_doubted(function)}
    for step in function.steps:
        step.trait = step.trait.perhaps() if step.trait in doubted else step.trait
    shapes = " ".join(sorted("x".join(map(str, ["", *shape[1:]])) or "x" for shape in function.shapes))
    described = [
        ListedTrait("", Trait(INPUTS, shapes, Weight.NONE)),
        ListedTrait("", Trait(VARIABLES, "", Weight.NONE), most=function.variables),
        ListedTrait("", listed_traits.VOCABULARY),
    ]
    if function.has_a_mask and traits.LATE_MASK not in unseen:
        is_used = any(step.trait == traits.LATE_MASK for step in function.steps)
        described.append(ListedTrait("", traits.of_a_late_mask(is_used)))
    found = [*_counted(function, inner, unseen), *(_orders(function.steps, inner) if function.is_counted else ())]
    return listed_traits.numbers([*described, *found])


def _unseen(function: Architecture) -> list[Trait]:
    """What it may have, though its form would not show it. A loop joins all of its values."""
    found = [] if function.shows_loops else [traits.BACKWARDS, traits.UNMASKED_LOOP]
    if function.has_branches or not (function.shows_loops and function.shows_formulas):
        found.append(traits.LATE_MASK)
    if not function.shows_statistics:
        found += step_context.ORDERS
    if not function.is_counted:
        found += [traits.JOIN, *step_context.BY_WAYS]
    if function.has_branches or not function.shows_joins:
        found += [traits.NORM, *step_context.BY_WAYS]
    return found


def _doubted(function: Architecture) -> set[Trait]:
    """A quantized layer rounds its inputs by their greatest absolute value."""
    shown = {step.trait for step in function.steps}
    found = set() if function.has_a_mask else set(filter(traits.needs_a_mask, shown))
    if {traits.ABS, traits.ROUNDING} <= shown:
        found |= {traits.ABS, traits.ROUNDING, traits.JOIN, *step_context.BY_WAYS, *traits.of_a_minimum([127.0])}
    return found


def _counted(function: Architecture, inner: Steps, unseen: Sequence[Trait]) -> Iterator[ListedTrait]:
    batches = tuple({f"of {shape[0]} " for shape in function.shapes if shape})  # a loop may go over one
    weightiest = {trait.perhaps(): ListedTrait("", trait.perhaps()) for trait in unseen}
    for step in function.steps:
        if step.trait.value.startswith(batches):
            continue
        for trait in _as_placed(step, step in inner):
            known = weightiest.get(trait.perhaps())
            if known is None or trait.weight > known.trait.weight:
                weightiest[trait.perhaps()] = ListedTrait(step.layer, trait)
    sure = {step for step in function.steps if step.trait.weight is Weight.STEP}
    doubted = {*map(Trait.perhaps, unseen), *(step.trait.perhaps() for step in function.steps if step not in sure)}
    least, most = (_longest(function.steps, counted) for counted in (sure & inner, sure))
    for key, listed in list(weightiest.items())[:SAMPLED]:
        if key.kind == traits.UNMASKED_STEP or key == traits.LATE_MASK.perhaps():  # which may come last
            yield listed._replace(least=min(most[key], 1))
        elif function.is_counted and key != traits.MASK.perhaps():  # a graph makes one mask for all of its layers
            yield listed._replace(least=least[key], most=inf if key in doubted else most[key] or inf)
        else:
            yield listed._replace(least=min(least[key], 1))


def _as_placed(step: ArchitectureStep, is_inner: bool) -> list[Trait]:
    """A model for other inputs may start with other steps, and any may end with more."""
    trait = step.trait
    if trait is NO_TRAIT or trait.kind in ((LAST_ACTIVATION,) if is_inner else (traits.ATTENTION, traits.AXIS)):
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


def _orders(steps: Sequence[ArchitectureStep], inner: Steps) -> Iterator[ListedTrait]:
    """For each kind that is all seen, a digest of which come first, which second and so on."""
    unclear = {step.trait.kind for step in inner if step.trait.weight < Weight.OPTION}
    weights = (Weight.OPTION,) if ANYTHING.kind in unclear else (Weight.OPTION, Weight.STEP)
    ordered = {step for step in inner if step.trait.weight in weights and step.trait.kind not in unclear}
    places: dict[str, dict[tuple[int, str], ArchitectureStep]] = defaultdict(dict)
    for step, counts in _in_a_row(steps, ordered, attrgetter("kind")):
        places[step.trait.kind].setdefault((counts[step.trait.kind], step.trait.value), step)
    for kind, placed in places.items():
        order = sorted(placed)
        values = list(dict.fromkeys(value for _, value in order))
        first, length = placed[order[0]], order[-1][0]
        value = f"{', '.join(values[:_SHOWN])}, order {zlib.crc32(ascii(order).encode()):x}"
        weight = Weight.OPTION if first.trait.weight is Weight.OPTION else Weight.SIZE
        if length > 1 and (len(values) > 1 or weight is Weight.OPTION):  # steps of one value are counted already
            yield ListedTrait(first.layer, Trait(f"{kind} ({length} in a row)", value, weight))


def _longest(steps: Sequence[ArchitectureStep], counted: Steps) -> Counter[Hashable]:
    return reduce(or_, (counts for _, counts in _in_a_row(steps, counted, Trait.perhaps)), Counter())


def _in_a_row(
    steps: Sequence[ArchitectureStep], counted: Steps, key_of: Callable[[Trait], Hashable]
) -> Iterator[tuple[ArchitectureStep, Counter[Hashable]]]:
    """For each that is counted, the most of each key on any way up to it."""
    found: dict[ArchitectureStep, Counter[Hashable]] = {}
    for step in steps:
        given = {id(found[operand]): found[operand] for operand in step.operands if operand in found}
        if given or step in counted:
            found[step] = reduce(or_, given.values() or [Counter()])
        if step in counted and len(found[step]) < limits.RANK:
            found[step] = found[step] + Counter([key_of(step.trait)])
            yield step, found[step]
