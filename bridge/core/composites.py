"""Weights that are stored in several tensors: quantized ones, and those with LoRA's factors beside them."""

from __future__ import annotations

from typing import NamedTuple

from bridge.core import dtypes
from bridge.core.regions import Shape
from bridge.core.sources import Source

NARROW_INTEGERS = frozenset({"int8", "uint8", "int4", "uint4", "int2", "uint2", *dtypes.QUANTIZED})
# A tensor's name with this and a part's name after it, as in `kernel_quantization_scale`, is that part of it.
PART_INFIX = "_quantization_"
SCALE, ZERO_POINT, MINIMUM, GROUPS = "scale", "zero_point", "minimum", "groups"


class Scheme(NamedTuple):
    """How integer codes stand for real values: `(code - zero_point) * scale + minimum`."""

    parts: tuple[str, ...]  # which of SCALE, ZERO_POINT, MINIMUM and GROUPS there are
    shape: Shape  # of the real values
    axes: tuple[int, ...] = ()  # that the scale's own axes run along, leaving out those of size 1
    divides: bool = False  # by the scale
    packed_axis: int | None = None  # along which a byte holds two 4-bit codes, the first in its low half
    group_axis: int | None = None  # along which GROUPS says which scale each position has


class Quantization(NamedTuple):
    """What makes a tensor of integers quantized. With neither `scheme` nor `moved`, its real values are unknown."""

    codes: Source
    parts: tuple[Source, ...] = ()  # in the scheme's order
    scheme: Scheme | None = None
    moved: Source | None = None  # the real values, where rules have rearranged the codes


class Lora(NamedTuple):
    """The factors of a weight, which computes as `base + scale * a @ b`."""

    base: Source
    factors: tuple[Source, ...]
    scale: float | None = None  # None if it is not known, or rules have rearranged the base
    moved: Source | None = None  # the sum, where they have
