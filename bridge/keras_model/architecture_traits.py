"""What a step shows of its model's architecture, in the same words whether TF, StableHLO, TFLite or Keras has it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

ACTIVATION, LAST_ACTIVATION, ATTENTION, FORMULA = "activation", "last activation", "attention", "formula"
AXIS, UNMASKED_STEP, LOOP, GLOBAL_POOLING = "axis of a softmax", "unmasked", "loop", "global pooling"
_LONGEST_NAME = 40
_OVERFLOW = 448  # the greatest float of 8 bits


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


class Formula:
    """Parts of formulas. They are no traits by themselves, and `step_context` tells what they add up to."""

    PLUS, MINUS, TIMES, DIVISION, MAXIMUM = (Trait(FORMULA, name) for name in ("+", "-", "*", "/", "maximum"))
    SQUARE, ROOT, REDUCTION, CENTRING = (Trait(FORMULA, name) for name in ("square", "root", "reduction", "centring"))
    CONCATENATION, LOOP, ANY, ALL = (Trait(FORMULA, name) for name in ("concatenation", "loop", "any", "all"))
    SEVERAL = Trait(FORMULA, "masks of other inputs together")
    BOUND = Trait(FORMULA, "test of what is above some number but zero")
    BOTH = Trait(FORMULA, "what two masks both keep")
    TEST = Trait(FORMULA, "comparison")
    STATISTICS = Trait(FORMULA, "norm by stored statistics")
    UNSEEN = Trait(FORMULA, "stock formula that each form spells in another way")


ANYTHING = Trait("anything", "", Weight.NONE)  # of a step whose formula is not known
ANY_START = Trait("anything", "before the weights", Weight.NONE)
RELU, LEAKY, CAP = Trait(ACTIVATION, "relu"), Trait(ACTIVATION, "leaky relu"), Trait(ACTIVATION, "cap")
TANH, SIGMOID, GELU = Trait(ACTIVATION, "tanh"), Trait(ACTIVATION, "sigmoid"), Trait(ACTIVATION, "gelu")
ELU, SELU, SOFTPLUS = Trait(ACTIVATION, "elu"), Trait(ACTIVATION, "selu"), Trait(ACTIVATION, "softplus")
ABS, ROUNDING = Trait(ACTIVATION, "absolute value"), Trait(ACTIVATION, "rounding")
SOFTMAX = Trait(LAST_ACTIVATION, "softmax", Weight.CHOICE)
MASK = Trait("mask", "of zeros")
MASKED, UNMASKED = (Trait(ATTENTION, value, Weight.CHOICE) for value in ("with a mask", "with no mask"))
UNMASKED_LOOP, UNMASKED_MEAN, UNMASKED_ATTENTION = (
    Trait(UNMASKED_STEP, value) for value in ("recurrence", "mean", "attention")
)
LATE_MASK = Trait("mask", "of scores after a recurrence")
NEWER_MASK = Trait("mask", "by other rules than in Keras 2", Weight.OPTION)
SWISH, SQUARED = Trait("gate", "as in a swish"), Trait("square", "of the values")
PRODUCT, DIFFERENCE, GREATER, AVERAGE = (
    Trait(kind, "of two ways") for kind in ("product", "difference", "maximum", "mean")
)
THRESHOLD = Trait("threshold", "of a relu")
SHIFT = Trait("shift", "by 3, as in a hard sigmoid")
NORM = Trait("norm", "by the values' own spread")
CENTRED, UNCENTRED = (Trait("spread", value, Weight.CHOICE) for value in ("about the mean", "about zero"))
MEAN_OF_ALL, MAXIMUM_OF_ALL, SUM_OF_ALL, ONE_OF_ALL = (
    Trait(GLOBAL_POOLING, value, Weight.CHOICE) for value in ("mean", "maximum", "sum", "one position")
)
WHOLE, CROPPED = (Trait("input of a resizing", value, Weight.CHOICE) for value in ("whole", "cropped"))
BY_PADDING, BY_POSITIONS = (
    Trait("mask of attention", value, Weight.CHOICE) for value in ("of padding alone", "of positions")
)
PADDING_COUNTS, PADDING_LEFT_OUT = (
    Trait("padding of a mean", value, Weight.CHOICE) for value in ("counted", "left out")
)
JOIN = Trait("join", "of several ways, as in a residual")  # that weights are then applied to
BACKWARDS = Trait("direction", "backwards")
SAME, CAUSAL = Trait("padding", "same"), Trait("padding", "causal")
ZEROS, COPIES = (Trait("filling of edges", value, Weight.CHOICE) for value in ("with a constant", "with the data"))
EVENLY, MORE_BEFORE, MORE_AFTER = (
    Trait("edges", value, Weight.CHOICE) for value in ("even", "wider before", "wider after")
)
MARKS = (Formula.SQUARE, Formula.ROOT, Formula.REDUCTION, Formula.BOUND, ZEROS)  # which later steps go by

# What a formula may spell out with each.
OF_A_MAXIMUM = (RELU.perhaps(), LEAKY.perhaps())
OF_A_CHOICE = (*OF_A_MAXIMUM, CAP.perhaps(), ELU.perhaps(), SELU.perhaps(), THRESHOLD.perhaps())
OF_A_LENGTH = (NORM.perhaps(), SQUARED.perhaps())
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
    if padding == SAME and reaches_out and window and max(window) % 2 and max(strides, default=1) == 2:
        yield MORE_AFTER  # on an even size, where a padding by hand is often even


def of_a_pooling(kind: str, window: Sequence[int], strides: Sequence[int], is_padded: bool) -> Iterator[Trait]:
    """One that may be over a whole image may be a mean or a maximum in another model."""
    widest = max(window, default=1)
    may_be_global = widest > 2 and not is_padded and max(strides, default=1) in (1, widest)
    found = [
        *sized("pooling", window, f"{kind} of "),
        *of_a_convolution(window, strides, (), SAME if is_padded else None),
    ]
    yield from (trait._replace(weight=Weight.SIZE) if may_be_global else trait for trait in found)
    if may_be_global:
        yield (MEAN_OF_ALL if kind == "mean" else MAXIMUM_OF_ALL).perhaps()
    if kind == "mean":
        yield from (Formula.REDUCTION, PADDING_LEFT_OUT) if is_padded else [Formula.REDUCTION]


def is_a_mean_of_windows(trait: Trait) -> bool:
    return trait.kind == "pooling" and trait.value.startswith("mean")


def of_a_power(exponent: Sequence[float]) -> Iterator[Trait]:
    """`exponent` is empty unless it is a constant."""
    if list(exponent) == [2]:
        yield Formula.SQUARE
    elif len(exponent) == 1 and 0 < abs(exponent[0]) < 1:
        yield Formula.ROOT
    else:  # JAX multiplies an integer's out
        yield SQUARED.perhaps()


def of_a_shift(amounts: Sequence[float]) -> Iterator[Trait]:
    if [(amount, type(amount)) for amount in amounts] == [(3, float)]:
        yield SHIFT


def of_a_softmax(is_over_the_last: bool) -> Trait:
    return Trait(AXIS, "the last" if is_over_the_last else "an earlier one", Weight.CHOICE)


def of_a_merge(kind: str) -> Trait:
    """Of two recurrences, as in a Bidirectional."""
    return Trait("merge of recurrences", kind, Weight.CHOICE)


def needs_a_mask(trait: Trait) -> bool:
    """Whether it counts only in a function that has one."""
    return trait.kind in (UNMASKED_STEP, of_a_late_mask(True).kind) or trait in (LATE_MASK, of_a_custom_layer(False))


def of_merged_masks(keeps_any: bool) -> Trait:
    return Trait("merged mask", f"of what {'any keeps' if keeps_any else 'all keep'}", Weight.CHOICE)


def of_a_custom_layer(is_masked: bool) -> Trait:
    """Whose code may go by a mask."""
    return Trait("custom layer", "with a mask" if is_masked else "with no mask", Weight.OPTION)


def of_a_late_mask(is_used: bool) -> Trait:
    """It sets a graph against a custom layer in a file, whose code is not seen."""
    return Trait("mask after a recurrence", "in use" if is_used else "not in use", Weight.OPTION)


def of_a_position(position: object) -> Iterator[Trait]:
    """That a model takes of a sequence."""
    yield ONE_OF_ALL
    if position in (0, -1):
        yield Trait("position", "last" if position else "first", Weight.CHOICE)


def of_a_skip(kind: str, starts_with_the_earlier: bool) -> Trait:
    return Trait(
        f"order of a {kind}",
        f"with the {'earlier' if starts_with_the_earlier else 'later'} values first",
        Weight.OPTION,
    )


def of_an_order(parts: Sequence[str]) -> Trait:
    """Only the orders of the same parts are of one kind."""
    names = [re.sub(r"\W+", "_", part).strip("_")[-_LONGEST_NAME:] for part in parts]
    return Trait(f"order of {', '.join(sorted(names))}", ", ".join(names), Weight.CHOICE)


def of_a_blur(is_blurred: bool) -> Trait:
    """Of a resizing."""
    return Trait("antialiasing", "on" if is_blurred else "off", Weight.CHOICE)


def of_a_pad(amounts: Sequence[int]) -> Iterator[Trait]:
    """`amounts` has those before and after each axis, if they are known. A convolution may pad so by itself."""
    padding = of_paddings(amounts)
    yield from map(Trait.perhaps, [padding] if padding else [SAME, CAUSAL])
    yield from [edges_of(amounts)] if padding else map(Trait.perhaps, (EVENLY, MORE_BEFORE, MORE_AFTER))


def edges_of(amounts: Sequence[int]) -> Trait:
    surplus = sum(amounts[1::2]) - sum(amounts[::2])
    return MORE_AFTER if surplus > 0 else MORE_BEFORE if surplus else EVENLY


def of_paddings(amounts: Sequence[int]) -> Trait | None:
    return SAME if any(amounts[1::2]) else CAUSAL if any(amounts) else None


def of_a_minimum(bound: Sequence[float]) -> Iterator[Trait]:
    """`bound` is empty unless it is a constant. Layers in 8 or 16 bits guard against an overflow."""
    if len(bound) != 1 or type(bound[0]) is not float:
        yield CAP.perhaps()
    elif bound[0] < _OVERFLOW:
        yield from (CAP, Trait("cap", f"at {bound[0]:.2g}", Weight.CHOICE))


def of_an_elu(alpha: float | None) -> Iterator[Trait]:
    """A graph has no step for the default. JAX makes a selu of an elu."""
    if alpha is not None and (spelled := f"{alpha:.2g}") not in ("1", "1.7"):
        yield Trait("alpha of an elu", spelled)


def of_a_reshape(shape: Sequence[int]) -> Iterator[Trait]:
    """As into heads, groups or periods. The first axis may be a batch."""
    sizes = [size for size in shape[1:] if size != 1][-2:]
    if len(sizes) == 2 and min(sizes) > 1:
        yield from sized(f"split of {sizes[0] * sizes[1]}", sizes, "into ", Weight.SIZE)
    if len(shape) == 5 and shape[-2] > 1:  # of an image's channels, which need not be known
        yield of_groups(shape[-2])


def of_groups(count: int) -> Trait:
    return Trait("groups", str(count), Weight.SIZE)


def of_a_resizing(sizes: Sequence[int]) -> Iterator[Trait]:
    return sized("resizing", sizes, "to ", Weight.SIZE)


def of_a_sampling(is_nearest: bool) -> Trait:
    return Trait("sampling", "of the nearest" if is_nearest else "in between", Weight.CHOICE)


def of_a_grid(where: str = "centres") -> Trait:
    """The points that a resizing aligns."""
    return Trait("alignment", f"of {where}", Weight.CHOICE)


def of_a_sum(power: float) -> Trait:
    """As in a norm of that order."""
    return Trait("sum", f"of powers of {power:g}", Weight.CHOICE)


def of_a_ranking(count: int) -> Trait:
    return Trait("top k", str(count), Weight.CHOICE)


def of_a_loop(passes: int) -> Trait:
    return Trait(LOOP, f"of {passes} passes", Weight.SIZE)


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


MEANS = {SUM_OF_ALL: MEAN_OF_ALL, of_a_merge("sum"): of_a_merge("mean")}  # what a division makes of each sum
