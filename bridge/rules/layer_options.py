"""Whether a custom layer in a Keras file has the options of another model's, which need not be in a file."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import chain
from math import isfinite, isnan

from bridge.keras_model import custom_options
from bridge.keras_model.model_numbers import (
    AFTER_AN_EPSILON,
    APPLIED_USES,
    OF_JAX_FORMULAS,
    Number,
    NumberUse,
    Standing,
)
from bridge.keras_model.number_pools import NumberPool, are_alike, by_family
from bridge.rules import other_steps
from bridge.rules.number_sides import ModelNumbers

_USES = {r"^(\w+_)?mean$": (NumberUse.SHIFT,), r"^(\w+_)?std$": (NumberUse.SCALE, NumberUse.DIVISOR)}
_LEAST_PERIOD = 100  # as of a positional encoding, which an export may have only worked out. Weights of losses are less
_SWITCHES_A_STEP = re.compile("^(do_|use_|include_)?(rescal|cent(er|re)|standardi|preprocess|normali[sz]e_?(in|im|$))")


def unlike(ours: ModelNumbers, theirs: ModelNumbers, is_one_model: bool) -> Iterator[tuple[Number, Number]]:
    """Where like layers have other values under one name, and it may matter. Two models may have other heads."""
    found: dict[tuple[str, str], tuple[list[Number], list[Number]]] = defaultdict(lambda: ([], []))
    for position, side in enumerate((ours, theirs)):
        for number in side.named:
            found[number.family, number.kind[1]][position].append(number)
    for left, right in found.values():
        may_matter = chain((_matters(n, ours, theirs) for n in left), (_matters(n, theirs, ours) for n in right))
        if not (left and right and any(may_matter)):
            continue
        if not (is_one_model and len(left) == len(right)):
            shared = {number.value for number in left} & {number.value for number in right}
            left, right = ([number for number in side if number.value not in shared] for side in (left, right))
        pairs = zip(left, right, strict=False)
        yield from ((a, b) for a, b in pairs if a.value != b.value and (is_one_model or not _is_of_a_head(a)))


def _matters(option: Number, side: ModelNumbers, other: ModelNumbers) -> bool:
    """One that is named like a setting of training does if a trace serves it, or if only files have its outer layer."""
    if option.standing is Standing.OPTION:
        return True
    if not _is_a_fraction(_as_given(option)):
        return False
    if not (side.wiring.is_live or other.wiring.is_live):
        return _is_of_an_outer_layer(option, side)
    steps = [n for n in _ExportedLayer(option.family, side).steps if n.use in (*APPLIED_USES, NumberUse.UNKNOWN)]
    return option.family in side.layers and not NumberPool(steps).lacks(_as_given(option))


def _is_of_an_outer_layer(option: Number, side: ModelNumbers) -> bool:
    return any(layer.owner == option.owner and layer.is_outer for layer in side.wiring.with_code)


def not_shown(file: ModelNumbers, export: ModelNumbers) -> Iterator[Number]:
    """Those that may have chosen a layer's statistics, where the export's numbers do not tell what they were."""
    if not export.is_an_export or export.named:
        return
    named = (number for number in file.named if number.standing is Standing.OPTION and not _is_of_a_head(number))
    shown = other_steps.with_fields_shown(file, export)
    for family, options in by_family(n for n in named if (n.family, n.size) not in shown).items():
        layer = _ExportedLayer(family, export)
        numeric = [option for option in options if not isnan(_as_given(option).amount)]
        words = [option for option in options if isnan(_as_given(option).amount)]
        doubts = chain(
            filter(layer.applies_otherwise, numeric),
            layer.in_place_of(numeric),
            layer.not_worked_from(numeric),
            layer.out_of_order(numeric),
            filter(layer.may_have_chosen_by, words),
        )
        yield from export.unexcused(file, doubts)
    yield from export.unexcused(file, _lone_fractions(file, export))


def _lone_fractions(file: ModelNumbers, export: ModelNumbers) -> Iterator[Number]:
    """A layer's only one, where the export has another. Outside the weights, it may be named like one of training."""
    fractions = (n for n in file.named if n.family not in file.layers and _is_a_fraction(_as_given(n)))
    for family, (option, *others) in by_family(fractions).items():
        layer = _ExportedLayer(family, export)
        may_matter = (option.standing is Standing.OPTION or _is_of_an_outer_layer(option, file)) and not others
        if may_matter and layer.lacks(option) and any(map(_is_a_fraction, layer.steps)):
            yield option


class _ExportedLayer:
    """What an export shows of the layers of one family."""

    def __init__(self, family: str, export: ModelNumbers) -> None:
        self.export = export
        self.steps = [n for name in (family, OF_JAX_FORMULAS.format(family)) for n in export.families.get(name, ())]
        self.applied = [n for n in self.steps if n.use in APPLIED_USES and (n.is_outer or len(self.steps) <= 2)]
        # With the elements of lists, which have no owner.
        self.statistics = [n for n in export.numbers if n.standing >= Standing.HELD and n.family in (family, "")]
        self.has_statistics = any(number.owner for number in self.statistics)

    def lacks(self, option: Number) -> bool:
        return self.export.pool.lacks(_as_given(option))

    def applies_otherwise(self, option: Number) -> bool:
        """A mean must be a shift, and a spread a scale."""
        uses = next((uses for name, uses in _USES.items() if re.search(name, option.kind[1])), ())
        alike = [step for step in self.steps if step.use in uses]
        return bool(alike) and all(map(NumberPool([_as_given(option)]).lacks, alike))

    def in_place_of(self, options: list[Number]) -> Iterator[Number]:
        """Where it applies a number that no option gives, or a default. Any graph has a 0 and a 1 somewhere."""
        single = [option for option in options if option.size == 1]
        given = NumberPool([_as_given(option)._replace(use=NumberUse.UNKNOWN) for option in options])
        has_another = any(map(given.lacks, self.applied)) and len(single) == len(options)
        has_a_default = any(step.is_neutral and step.is_outer for step in self.steps)
        works_one_out = any(step.size > 1 or step.use is NumberUse.UNKNOWN for step in self.steps)
        integers = [
            step for step in self.steps if not step.tolerance and step.amount > 1 and step.standing > Standing.INNER
        ]
        if any(map(given.lacks, integers)):  # an option may equal one of the code's own numbers by chance
            yield from (option for option in single if _as_given(option).amount.is_integer())
        for option in single:
            amount = _as_given(option).amount
            if amount in (0, 1):
                is_missed = has_another and NumberPool(self.applied).lacks(_as_given(option))
            else:
                is_expected = has_a_default or (works_one_out and amount >= _LEAST_PERIOD)
                is_missed = (is_expected or (has_another and len(options) == 1)) and self.lacks(option)
            if is_missed:
                yield option

    def not_worked_from(self, options: list[Number]) -> Iterator[Number]:
        """The arrays that it lacks, where it applies others, and none is made of them as `high - low` is."""
        arrays = [option for option in options if option.size > 1 and "var" not in option.kind[1]]
        if any(step.size > 1 for step in self.applied):
            made = NumberPool([number._replace(size=1) for number in map(_as_given, arrays)]).combined
            pairs = ((a, b) for a in made for b in self.applied if b.size > 1 or a.use is not NumberUse.OPTION)
            if not any(are_alike(a, b._replace(size=1)) for a, b in pairs):
                yield from filter(self.lacks, arrays)

    def out_of_order(self, options: list[Number]) -> Iterator[Number]:
        """Those that repeat, or are in a dict, must come in order if it has them."""
        counts = Counter((option.owner, option.spelled) for option in options)
        in_order = iter(self.statistics)
        for option in options:
            is_alike = partial(are_alike, _as_given(option))
            is_one_of_several = counts[option.owner, option.spelled] > 1 or "." in option.kind[1]
            is_used = self.has_statistics and any(map(is_alike, self.statistics))
            if is_one_of_several and is_used and not any(map(is_alike, in_order)):
                yield option

    def may_have_chosen_by(self, option: Number) -> bool:
        """`option` is a flag or some words."""
        if self.export.tables and _is_a_list_of_words(option):
            return False
        is_shown = any(option.spelled == f"[{number.spelled}]" for number in self.statistics)
        return not is_shown and (self.has_statistics or bool(_SWITCHES_A_STEP.search(option.kind[1])))


def _as_given(option: Number) -> Number:
    return option._replace(use=NumberUse.OPTION, value=option.spelled, tolerance=AFTER_AN_EPSILON)


def _is_a_fraction(number: Number) -> bool:
    return number.size == 1 and isfinite(number.amount) and not number.amount.is_integer()


def _is_a_list_of_words(option: Number) -> bool:
    """Such a one is compared with the export's tables."""
    return option.size > 1 and option.spelled.startswith("[")


def _is_of_a_head(option: Number) -> bool:
    return custom_options.names_a_count(option.kind[1]) or "activation" in option.kind[1]
