"""What a convention is made of.

The canonical form of a layer is one tensor for each role:

    dense       kernel (in, out), bias
    conv        kernel (*window, in / groups, out), bias. A depthwise convolution is a grouped one
    conv_transpose  the same, and not flipped: the kernel of a convolution over the dilated input
    attention   query, key, value and out, each a dense layer with the heads merged
    rnn, lstm   kernel (in, gates * units), recurrent_kernel, bias. The gates are i, f, g, o
    gru         the same with the gates z, r, n, and a bias of two rows: for the input, and for the state
    embedding   embedding (count, width)
    norm        scale, bias, mean, var
    prelu       alpha

An optimizer's slots are as Optax has them, except that momentum is the last update, which was added to the weights.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.regions import Shape
from bridge.core.tensor import TensorRecord
from bridge.rules.slot_trees import SlotTree

Steps = Mapping[str, Sequence[Mapping[str, Any]]]  # for a canonical role, rule steps from what is stored

KERAS_STEPS = ("_iterations", "iterations", "iteration", "iter")  # what its optimizers call their count
SECOND = "~2"  # the ending of a name that a file has twice

_CLASS = re.compile(r"(Depthwise)?Conv([123][Dd])?(Transpose([123]d)?)?")
_DEFAULT_NAME = re.compile(r"(depthwise_)?conv[123]_?d(_transpose)?(_\d+)?|Conv(Transpose)?_\d+")


@dataclass(eq=False)
class Layer:
    """`weights` is by role, such as "kernel" or, in a layer that has sublayers, "query/kernel"."""

    name: str
    weights: dict[str, TensorRecord]
    settings: Mapping[str, Any] = field(default_factory=dict)
    parts: Sequence[Layer] = ()  # what it falls into where the other model has nothing like it

    @property
    def own_name(self) -> str:
        return re.sub(r"(/\d+)+$", "", self.name).rpartition("/")[2]

    @property
    def tensor_names(self) -> list[str]:
        return [tensor.name for tensor in self.weights.values()]

    def shape(self, role: str) -> Shape:
        return self.weights[role].shape


class Odds(IntEnum):
    """How likely it is that a layer has a form, surest first."""

    SHOWN = 0
    LIKELY = 1
    POSSIBLE = 2
    RULED_OUT = 3


@dataclass(frozen=True, eq=False)
class Form:
    """One way in which a library stores one kind of layer."""

    kind: str
    weights: Mapping[str, str]  # each canonical role's stored roles, with spaces between. A layer must have the first
    steps: Callable[[Layer], Steps] = lambda layer: {}
    when: Callable[[Layer], bool] = lambda layer: True
    odds: Callable[[Layer], Odds] = lambda layer: Odds.LIKELY
    variant: str = ""  # what a question calls it, where that is not its kind
    title: str = ""  # and whose it says it is, where that is not its convention's
    joins_kernels: bool = False  # a cell whose kernel has the recurrent kernel's rows after its own
    is_divisible: bool = False  # its sublayers are ordinary layers too
    differs: str = ""  # how it computes something else than the canonical layer. It pairs only with its like
    lacks: str = ""  # what to say of values that it has no place for
    note: str = ""  # for when the other side has not the same note
    guess: str = ""  # what taking a layer for this form assumes


@dataclass(eq=False)
class State:
    """One optimizer's state in a checkpoint."""

    checkpoint: CheckpointRecord
    trees: list[SlotTree]
    weights: frozenset[str]
    label: str  # what TF called the optimizer, in lower case
    settings: Mapping[str, Any]  # of a live optimizer

    @property
    def name(self) -> str:
        return self.trees[0].owner or self.trees[0].prefix

    def scalar(self, *leaves: str) -> TensorRecord | None:
        """The first of these that lies beside its slots."""
        for tree, leaf, box in product(self.trees, leaves, (SECOND, "", "/value")):
            if tensor := self.checkpoint.by_name.get(f"{tree.owner}/{leaf}{box}"):
                return tensor
        return None


class Rate(NamedTuple):
    """An optimizer's learning rate at one step."""

    value: float
    is_constant: bool
    tensor: str = ""  # that holds it as it is


@dataclass(frozen=True, eq=False)
class Update:
    """One way in which a library stores one kind of optimizer."""

    kind: str
    slots: Mapping[str, str]  # each canonical slot's names, with spaces between. One that ends in "?" may be absent
    when: Callable[[State], bool] = lambda state: True
    labels: tuple[str, ...] = ()  # which tell it from others with the same slots
    sign: float = 1.0  # canonical momentum is the stored one times this,
    is_by_rate: bool = False  # and times the learning rate
    scalars: tuple[str, ...] = ()  # state beside the slots, other than the step, that it cannot resume without
    differs: str = ""
    note: str = ""
    guess: str = ""

    def canonical(self, state: State) -> dict[str, SlotTree] | None:
        """The state's trees by their canonical names, if it has this form."""
        names = {stored: name.rstrip("?") for name, spellings in self.slots.items() for stored in spellings.split()}
        found = {names[tree.slot]: tree for tree in state.trees if tree.slot in names}
        needed = {name for name in self.slots if not name.endswith("?")}
        return found if len(found) == len(state.trees) and needed <= found.keys() and self.when(state) else None


@dataclass(frozen=True, eq=False)
class Convention:
    """How one library names and lays out its layers and optimizers."""

    title: str
    layers: Sequence[Form] = ()
    spellings: Mapping[str, str] = field(default_factory=dict)  # the end of a weight's name, and the role that it has
    collections: Mapping[str, str] = field(default_factory=dict)  # where statistics are kept, and where the weights are
    spare: tuple[str, ...] = ()  # roles that outputs do not depend on, and that other libraries lack
    divide: Callable[[Layer], Sequence[Layer]] = lambda layer: [layer]  # one that is several canonical layers
    packages: tuple[str, ...] = ()  # a live layer of one of these proves the convention
    signs: str = ""  # a regular expression for names that no other library gives
    hints: str = ""  # and one for names that suggest it
    is_tf: bool = False
    channels_first: bool = False
    epsilons: tuple[float, float] | None = None  # the defaults of a layer norm and of a batch norm
    optimizers: Sequence[Update] = ()
    is_chained: bool = False  # an optimizer is a chain of states, each of which may count the steps
    rate: Callable[[State, int | None], Rate | None] = lambda state, step: None  # the learning rate at a step

    @property
    def name(self) -> str:
        return self.title.lower()

    @cached_property
    def slot_names(self) -> set[str]:
        names: set[str] = set()
        for update in self.optimizers:
            names.update(" ".join(update.slots.values()).split())
        return names


def reshape(start: Sequence[int], end: Sequence[int]) -> dict[str, Any]:
    return {"reshape": {"from": list(start), "to": list(end)}}


def join(parts: int, axis: int = -1) -> dict[str, Any]:
    return {"concatenate": {"axis": axis, "parts": parts}}


def cut(parts: int, axis: int = -1) -> dict[str, Any]:
    return {"split": {"axis": axis, "parts": parts}}


def gates(role: str, count: int, axis: int = 1) -> Callable[[Layer], bool]:
    """Whether a cell's recurrent kernel has this many gates along an axis."""
    return lambda layer: len(shape := layer.shape(role)) == 2 and shape[axis] == count * shape[1 - axis]


def convolution_odds(*variants: str) -> Callable[[Layer], Odds]:
    """A square kernel has one shape in a convolution and in its transpose. A class tells, or a default name."""

    def variant_of(name: str) -> str:
        return "conv_transpose" if "ranspose" in name else "depthwise" if "epthwise" in name else "conv"

    def odds(layer: Layer) -> Odds:
        if _CLASS.fullmatch(name := layer.settings.get("class", "")):
            return Odds.SHOWN if variant_of(name) in variants else Odds.RULED_OUT
        if _DEFAULT_NAME.fullmatch(layer.own_name):
            return Odds.SHOWN if variant_of(layer.own_name) in variants else Odds.POSSIBLE
        return Odds.LIKELY

    return odds
