"""The lines in which a checkpoint keeps its model's architecture: one for each trait of each function."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple

from bridge.keras_model.architecture_traits import Trait, Weight
from bridge.keras_model.model_numbers import Number, NumberUse, Standing

INPUTS, VARIABLES = "inputs", "variables"  # the kinds that only describe a function
# A store lacks the traits that came after it was written. So whoever adds one of `Weight.STEP` must count this up.
VOCABULARY = Trait("vocabulary", "2", Weight.NONE)
_SPELLED = re.compile(r"([0-9a-f]+):([^=]+)=([^=]*):([0-4]),([0-9]{1,9}),([0-9]{1,9}|inf)")


class ListedTrait(NamedTuple):
    """A function has it between `least` and `most` times in a row. Only `most` counts those after its last weights."""

    layer: str
    trait: Trait
    least: int = 0
    most: float = inf
    function: str = ""  # a digest of all of its traits


def numbers(listed: Sequence[ListedTrait]) -> list[Number]:
    """Of one function."""
    spelled = [
        f"{each.trait.kind}={each.trait.value}:{each.trait.weight:d},{each.least},{each.most}" for each in listed
    ]
    function = zlib.crc32(ascii(spelled).encode())
    values = (f"{function:x}:{value}".replace(" ", "~") for value in spelled)
    return [
        Number(each.layer, Standing.INNER, NumberUse.TRAIT, value) for each, value in zip(listed, values, strict=True)
    ]


def of(number: Number) -> ListedTrait | None:
    if number.use is not NumberUse.TRAIT or not (match := _SPELLED.fullmatch(number.value.replace("~", " "))):
        return None
    function, kind, value, weight, least, most = match.groups()
    return ListedTrait(number.owner, Trait(kind, value, Weight(int(weight))), int(least), float(most), function)


def with_options_alone(found: Iterable[Number]) -> list[Number]:
    """Those of a configuration, where a trace shows the rest of its architecture."""
    return [number for number in found if not (listed := of(number)) or listed.trait.weight is Weight.OPTION]
