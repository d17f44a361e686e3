"""A use of a weight: which of its elements meet the data, where, and in what role."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from bridge.migration.trace.operations import Value


class WeightRole(IntEnum):
    """What a weight does. Of two that it seems to have, the later counts: a norm's scale also multiplies its mean."""

    OTHER = 0
    BIAS = 1
    MEAN = 2
    SCALE = 3
    VARIANCE = 4
    TABLE = 5
    KERNEL = 6


class Call(NamedTuple):
    """One operation in which a weight meets the data. A recurrent cell's weights have one for each step."""

    data: Value | None  # what the weight meets
    result: Value
    input_axes: Sequence[int] = ()  # of the data, that a kernel sums over
    output_axes: Sequence[int] = ()  # of the result, that hold the weight's outputs


@dataclass(eq=False)
class Use:
    """Some elements of the weights, which are numbered as if all lay end to end.

    A kernel's are in the order `window`, `inputs`, `outputs`, and a table's rows are its `inputs`. Any other weight
    has only `outputs`.
    """

    role: WeightRole
    offset: int
    window: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray
    calls: list[Call] = field(default_factory=list)
    # Where the data's own axes could be followed: the order that puts them spatial first and features last.
    data_order: np.ndarray | None = None
    behind: str = ""  # an unknown layer that those axes were followed through
    flattened_after: str = ""  # or one that may have transposed what it takes
    shift: float = 0.0  # a constant that is added to it, as in 1 + scale
    is_taken_whole: bool = False
    # Otherwise, the groups of outputs that go separate ways, as a fused layer's do.
    portions: dict[bytes, np.ndarray] = field(default_factory=dict)
    first_portions: dict[bytes, np.ndarray] = field(default_factory=dict)  # as first cut, before any further cut
    partners: np.ndarray | None = None  # for each output, the one that a rotary embedding mixes it with, or itself
    input_sizes: Sequence[int] = ()  # of the axes that a product sums over
    stack_size: int = 1  # of the first axis of its outputs, if they have several: its experts, or its heads
    reads_by_expert: bool = False  # each expert has rows of the data to itself
    is_routed: bool = False  # each row of the data meets just one expert
    has_guessed_experts: bool = False  # either of two axes could be theirs
    lacks_adapter: bool = False  # in its results, where the other model's kernel has it added in


class OutputSubset(NamedTuple):
    """Some of the outputs of a use."""

    use: Use
    outputs: np.ndarray


class Sum(NamedTuple):
    """Kernels' results and biases that are added up before anything else is done with them."""

    summands: Sequence[OutputSubset]
    shift: float  # a constant, in the units of a bias. NaN if an unknown layer comes next, which may add one


class Attention(NamedTuple):
    """The three values that one attention takes."""

    query: Value
    key: Value
    value: Value
