"""What a step shows of its model's architecture, in the same words whether TF, StableHLO, TFLite or Keras has it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

ACTIVATION, LAST_ACTIVATION = "activation", "last activation"
_OVERFLOW = 6e4
_WIDEST_LOCAL = 4  # a wider pooling with no padding may be a global one, which another model has as a mean


class Weight(IntEnum):
    """What it takes for a trait to set two models apart."""

    NONE = 0  # the step may be a way to write it, so it only accounts for the other model's
    SIZE = 1  # each has one of that kind that the other lacks, for inputs of the same shapes
    CHOICE = 2  # likewise, for any inputs
    OPTION = 3  # likewise, or they are in another order
    STEP = 4  # likewise, or only one has it


class Trait(NamedTuple):
    kind: str
    value: str
    weight: Weight = Weight.STEP

    def perhaps(self) -> Trait:
        return self._replace(weight=Weight.NONE)


ANYTHING = Trait("anything", "", Weight.NONE)  # of a step whose formula is not known
ANY_START = Trait("anything", "before the weights", Weight.NONE)
RELU, LEAKY, CAP = Trait(ACTIVATION, "relu"), Trait(ACTIVATION, "leaky relu"), Trait(ACTIVATION, "cap")
TANH, SIGMOID, GELU = Trait(ACTIVATION, "tanh"), Trait(ACTIVATION, "sigmoid"), Trait(ACTIVATION, "gelu")
ELU, SELU, SOFTPLUS = Trait(ACTIVATION, "elu"), Trait(ACTIVATION, "selu"), Trait(ACTIVATION, "softplus")
ABS, ROUNDING = Trait(ACTIVATION, "absolute value"), Trait(ACTIVATION, "rounding")
SOFTMAX = Trait(LAST_ACTIVATION, "softmax", Weight.CHOICE)
MASK = Trait("mask", "of zeros")
TO_THE_PAST, TO_ALL = (Trait("attention", value, Weight.CHOICE) for value in ("to the past", "to all"))
BACKWARDS = Trait("direction", "backwards")
SAME, CAUSAL = Trait("padding", "same"), Trait("padding", "causal")

# What a formula may spell out with each.
OF_A_MAXIMUM = (RELU.perhaps(), LEAKY.perhaps())
OF_A_CHOICE = (*OF_A_MAXIMUM, CAP.perhaps(), ELU.perhaps(), SELU.perhaps())
OF_AN_EXPONENTIAL = (SIGMOID.perhaps(), SOFTPLUS.perhaps(), ELU.perhaps(), SELU.perhaps())


def of_a_convolution(
    window: Sequence[int], strides: Sequence[int], dilations: Sequence[int], padding: Trait | None
) -> Iterator[Trait]:
    """`window` is empty if it is not known. Forms differ in how often they repeat a stride for its axes."""
    yield from sized("stride", list(dict.fromkeys(strides)))
    reaches_out = max(window, default=0) != 1
    for dilation in sized("dilation", list(dict.fromkeys(dilations))):
        yield dilation if reaches_out else dilation.perhaps()
    if padding and reaches_out:  # a stride may leave nothing to pad
        yield padding if window and max(strides, default=1) == 1 else padding.perhaps()


def of_a_pooling(kind: str, window: Sequence[int], strides: Sequence[int], is_padded: bool) -> Iterator[Trait]:
    may_be_global = max(window, default=1) > _WIDEST_LOCAL and not is_padded
    found = [
        *sized("pooling", window, f"{kind} of "),
        *of_a_convolution(window, strides, (), SAME if is_padded else None),
    ]
    return (trait._replace(weight=Weight.SIZE) if may_be_global else trait for trait in found)


def of_paddings(pairs: Sequence[Sequence[int]]) -> Trait | None:
    """Before and after each axis."""
    return SAME if any(after for _, after in pairs) else CAUSAL if any(before for before, _ in pairs) else None


def of_a_minimum(bound: Sequence[float]) -> Iterator[Trait]:
    """`bound` is empty unless it is a constant. Norms in 16 bits guard against an overflow."""
    if len(bound) != 1 or type(bound[0]) is not float:
        yield CAP.perhaps()
    elif bound[0] < _OVERFLOW:
        yield CAP


def of_a_reshape(shape: Sequence[int]) -> Iterator[Trait]:
    """As into heads, groups or periods. The first axis may be a batch."""
    sizes = [size for size in shape[1:] if size != 1][-2:]
    if len(sizes) == 2 and min(sizes) > 1:
        yield from sized(f"split of {sizes[0] * sizes[1]}", sizes, "into ", Weight.SIZE)


def of_a_resizing(sizes: Sequence[int]) -> Iterator[Trait]:
    return sized("resizing", sizes, "to ", Weight.SIZE)


def of_a_sampling(is_nearest: bool) -> Trait:
    return Trait("sampling", "of the nearest" if is_nearest else "in between", Weight.CHOICE)


def of_a_sum(power: float) -> Trait:
    """As in a norm of that order."""
    return Trait("sum", f"of powers of {power:g}", Weight.CHOICE)


def of_a_ranking(count: int) -> Trait:
    return Trait("top k", str(count), Weight.CHOICE)


def of_a_loop(passes: int) -> Trait:
    return Trait("loop", f"of {passes} passes", Weight.SIZE)


def of_a_repetition(count: int) -> Trait:
    return Trait("repetition", f"of {count} copies", Weight.SIZE)


def of_frames(hop: int) -> Trait:
    return Trait("hop", str(hop), Weight.CHOICE)


def of_a_choice(test: str, branches: Sequence[float | None]) -> Iterator[Trait]:
    """Each branch has the number that it applies, if it has one."""
    numbers = ["none" if number is None else f"{number:.3g}" for number in branches]
    if len(set(numbers)) == 2:
        yield Trait(
            f"choice by {test} among {' and '.join(sorted(numbers))}", f"with {numbers[0]} first", Weight.CHOICE
        )


def sized(kind: str, sizes: Sequence[int], prefix: str = "", weight: Weight = Weight.STEP) -> Iterator[Trait]:
    if spelled := "x".join(str(size) for size in sizes if size > 1):
        yield Trait(kind, prefix + spelled, weight)
