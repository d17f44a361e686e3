"""The operations of a program: what it computes, in terms that both frameworks share.

They are analysed and never run, so their values need not exist in the framework.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

Value = int  # the number of an array in a program
Padding = tuple[tuple[int, int], ...]  # before and after, for each axis
Labels = Sequence[object]  # one for each axis, as in einsum


class Pointwise(Enum):
    """A function that is applied to each element."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    NEGATE = auto()
    ROOT = auto()  # the square root, or one over it
    POWER = auto()
    EXP = auto()  # also stands for a softmax
    LOG = auto()
    SIN = auto()
    COS = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    CLAMP = auto()  # its operands are the data and the bounds, in the framework's order
    COMPARE = auto()
    SELECT = auto()  # the first operand chooses among the others
    RELU = auto()
    LEAKY_RELU = auto()  # the second operand is the slope
    ELU = auto()
    SOFTPLUS = auto()
    SIGMOID = auto()
    TANH = auto()
    ERF = auto()
    COMPLEX = auto()  # of a real and an imaginary part
    OTHER = auto()


class WindowKind(Enum):
    """What a `WindowOp` does along its axes."""

    PAD = auto()
    MAX_POOL = auto()
    AVERAGE_POOL = auto()  # or the sum that JAX divides afterwards
    RESIZE_NEAREST = auto()
    RESIZE_LINEAR = auto()
    OTHER = auto()


@dataclass(eq=False, slots=True)
class Op:
    """An operation, which makes one value from some others."""

    inputs: Sequence[Value]
    output: Value


@dataclass(eq=False, slots=True)
class ReshapeOp(Op):
    """A reshape or a cast: the same elements, in the same order."""


@dataclass(eq=False, slots=True)
class TransposeOp(Op):
    """A permutation of the axes."""

    order: Sequence[int]


@dataclass(eq=False, slots=True)
class BroadcastOp(Op):
    """A repetition along new axes, or along axes of size one."""

    axes: Sequence[int] | None = None  # the output's axis for each of the input's. By default, as in NumPy


@dataclass(eq=False, slots=True)
class SliceOp(Op):
    """A part of an array, or its mirror image."""

    slices: Sequence[slice]  # one for each axis


@dataclass(eq=False, slots=True)
class ConcatenateOp(Op):
    """Arrays joined along an axis."""

    axis: int


@dataclass(eq=False, slots=True)
class ContractionOp(Op):
    """A matrix product, or any einsum of two operands."""

    left: Labels
    right: Labels
    result: Labels
    # Of the right operand. Each row of the left meets just one position along these: that of its expert.
    group_axes: Sequence[int] = ()

    def labels(self, side: int) -> Labels:
        return self.right if side else self.left

    def summed(self, side: int) -> Labels:
        """The labels that both operands have and the result lacks, in the order of the operand that is not this one."""
        return [label for label in self.labels(1 - side) if label in self.labels(side) and label not in self.result]


@dataclass(eq=False, slots=True)
class ConvolutionOp(Op):
    """A convolution of its first operand with its second."""

    data_axes: Sequence[int]  # batch, feature, then the spatial ones
    kernel_axes: Sequence[int]  # output feature, input feature, then the spatial ones
    result_axes: Sequence[int]  # batch, feature, then the spatial ones
    padding: Padding | None  # None where it is not known, as for a transposed convolution
    strides: Sequence[int] = ()  # for each spatial axis; empty for a transposed convolution
    dilations: Sequence[int] = ()


@dataclass(eq=False, slots=True)
class GatherOp(Op):
    """A lookup in its first operand, at the indices in the others."""

    indexed_axes: Sequence[int]


@dataclass(eq=False, slots=True)
class ElementwiseOp(Op):
    """A function of each element, with operands that broadcast as in NumPy."""

    function: Pointwise


@dataclass(eq=False, slots=True)
class WindowOp(Op):
    """Pooling, padding or resizing: the axes keep their meaning, and may change their size."""

    kind: WindowKind
    padding: Padding | None  # None where it is not known
    window: Sequence[int] = ()  # of a pooling. JAX lists every axis, and the others only the spatial ones
    strides: Sequence[int] = ()


@dataclass(eq=False, slots=True)
class RandomOp(Op):
    """A draw of random numbers."""


@dataclass(eq=False, slots=True)
class OpaqueOp(Op):
    """An operation that runs, but whose meaning is not modelled. Data still flows through it."""

    name: str  # the framework's own


@dataclass(eq=False, slots=True)
class RankingOp(OpaqueOp):
    """A sort, an argmax or a top-k."""


@dataclass(eq=False, slots=True)
class UnknownLayerOp(OpaqueOp):
    """A layer of a Keras file whose code is not at hand. It cannot run."""


def applies(op: Op | None, *functions: Pointwise) -> bool:
    """Whether an operation is one of these elementwise functions."""
    return isinstance(op, ElementwiseOp) and op.function in functions
