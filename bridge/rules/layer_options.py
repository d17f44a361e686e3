"""Whether a custom layer in a Keras file has the options of another model's, which need not be in a file."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from math import isnan

from bridge.keras_model import custom_options
from bridge.keras_model.model_numbers import AFTER_AN_EPSILON, Number, NumberUse, Sight, Standing
from bridge.keras_model.number_pools import NumberPool, are_alike, by_family
from bridge.rules.number_sides import ARITHMETIC, ModelNumbers

_USES = {r"^(\w+_)?mean$": (NumberUse.SHIFT,), r"^(\w+_)?std$": (NumberUse.SCALE, NumberUse.DIVISOR)}
_APPLIED = (*ARITHMETIC, NumberUse.DIVISOR)
_LEAST_PERIOD = 100  # as of a positional encoding, which an export may have only worked out. Weights of losses are less
_SWITCHES_A_STEP = re.compile("^(do_|use_|include_)?(rescal|cent(er|re)|standardi|preprocess|normali[sz]e_?(in|im|$))")


def unlike(ours: ModelNumbers, theirs: ModelNumbers, is_one_model: bool) -> Iterator[tuple[Number, Number]]:
    """Where like layers have other values under one name, and it may matter. Two models may have other heads."""
    found: dict[tuple[str, str], tuple[list[Number], list[Number]]] = defaultdict(lambda: ([], []))
    for position, side in enumerate((ours, theirs)):
        for number in side.named:
            found[number.family, number.kind[1]][position].append(number)
    for left, right in found.values():
        if not (left and right and any(number.standing is Standing.OPTION for number in (*left, *right))):
            continue
        if not (is_one_model and len(left) == len(right)):
            shared = {number.value for number in left} & {number.value for number in right}
            left, right = ([number for number in side if number.value not in shared] for side in (left, right))
        pairs = zip(left, right, strict=False)
        yield from ((a, b) for a, b in pairs if a.value != b.value and (is_one_model or not _is_of_a_head(a)))


def not_shown(file: ModelNumbers, export: ModelNumbers) -> Iterator[Number]:
    """Those that may have chosen a layer's statistics, where the export's numbers do not tell what they were."""
    if export.sight is not Sight.GRAPH or export.named:
        return
    statistics = [number for number in export.numbers if number.standing >= Standing.HELD]
    named = (number for number in file.named if number.standing is Standing.OPTION and not _is_of_a_head(number))
    for family, options in by_family(named).items():
        used = [number for number in statistics if number.family in (family, "")]  # with the elements of its lists
        steps = export.families.get(family, [])
        doubts = (
            _applied_otherwise(options, steps),
            _missed(options, steps, export),
            _left_at_a_default(options, steps, file),
        )
        yield from export.unexcused(file, chain(*doubts))
        options = [option for option in options if not (export.tables and _is_a_list_of_words(option))]
        if not any(number.owner for number in used):
            options = [option for option in options if _SWITCHES_A_STEP.search(option.kind[1])]
        yield from export.unexcused(file, _not_among(options, used))


def _applied_otherwise(options: list[Number], steps: list[Number]) -> Iterator[Number]:
    """A mean must be a shift, and a spread a scale."""
    for option in options:
        uses = next((uses for name, uses in _USES.items() if re.search(name, option.kind[1])), ())
        alike = [step for step in steps if step.use in uses and not isnan(_as_given(option).amount)]
        if alike and all(map(NumberPool([_as_given(option)]).lacks, alike)):
            yield option


def _missed(options: list[Number], steps: list[Number], export: ModelNumbers) -> Iterator[Number]:
    """Those that the export lacks, where its layer has a default in their place, or has worked a period out."""
    has_a_default = any(step.is_neutral and step.is_outer for step in steps)
    works_one_out = any(step.size > 1 or step.use is NumberUse.UNKNOWN for step in steps)
    for option in options:
        number = _as_given(option)
        is_expected = has_a_default or (works_one_out and number.amount >= _LEAST_PERIOD)
        if is_expected and not isnan(number.amount) and export.pool.lacks(number):
            yield option


def _left_at_a_default(options: list[Number], steps: list[Number], file: ModelNumbers) -> Iterator[Number]:
    """Any graph has a 0 and a 1 somewhere, so those show nothing where the layer applies another number."""
    applied = [step for step in steps if step.use in _APPLIED and (step.is_outer or len(steps) <= 2)]
    given = NumberPool([number._replace(use=NumberUse.UNKNOWN) for number in file.numbers])  # and no product of them
    if any(map(given.lacks, applied)):
        defaults = (option for option in options if _as_given(option).amount in (0, 1))
        yield from filter(lambda option: NumberPool(applied).lacks(_as_given(option)), defaults)


def _as_given(option: Number) -> Number:
    return option._replace(use=NumberUse.OPTION, value=option.spelled, tolerance=AFTER_AN_EPSILON)


def _is_a_list_of_words(option: Number) -> bool:
    """Such a one is compared with the export's tables."""
    return option.size > 1 and option.spelled.startswith("[")


def _is_of_a_head(option: Number) -> bool:
    return custom_options.names_a_count(option.kind[1]) or "activation" in option.kind[1]


def _not_among(options: list[Number], used: list[Number]) -> Iterator[Number]:
    """Numbers are compared as any are. Those that repeat or are in a dict must also come in order, if it has them."""
    lists = {f"[{number.spelled}]" for number in used}
    counts = Counter((option.owner, option.spelled) for option in options)
    in_order = iter(used)
    for option in options:
        number = _as_given(option)
        if isnan(number.amount):
            is_shown = option.spelled in lists
        else:
            stands_alone = counts[option.owner, option.spelled] == 1 and "." not in option.kind[1]
            is_used = any(are_alike(number, other) for other in used)
            is_shown = stands_alone or not is_used or any(are_alike(number, other) for other in in_order)
        if not is_shown:
            yield option
