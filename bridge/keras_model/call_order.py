"""The order in which a call uses like weights. Code that lists its layers otherwise still uses them as it did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import reduce
from operator import itemgetter, or_
from typing import Protocol, TypeVar

from bridge.core import limits
from bridge.core.identity import NTH_LAYER, ListOrder, WeightIdentity
from bridge.core.regions import Shape
from bridge.core.tensor import TensorRecord
from bridge.keras_model.model_config import unnumbered


class _Identified(Protocol):
    @property
    def identity(self) -> WeightIdentity | None: ...


Node = TypeVar("Node", bound=Hashable)
Weight = TypeVar("Weight", bound=_Identified)


def record(read: Iterable[TensorRecord]) -> None:
    """Sets `read_as` in the identities of the weights that a call reads, given in that order."""
    for tensor, identity, rank in _ranked(read):
        tensor.identity = identity._replace(read_as=rank)


def record_needed(needed: Iterable[TensorRecord]) -> None:
    """Likewise `needed_as`, from the order that `as_needed` gives."""
    for tensor, identity, rank in _ranked(needed):
        tensor.identity = identity._replace(needed_as=rank)


def _ranked(weights: Iterable[TensorRecord]) -> Iterator[tuple[TensorRecord, WeightIdentity, int]]:
    counts: Counter[tuple[str, Shape]] = Counter()
    for tensor in dict.fromkeys(weights):
        identity = tensor.identity
        if identity is not None and (identity.layers or identity.keys):
            kind = unnumbered(identity.variable.rpartition("/")[2]), tensor.shape
            yield tensor, identity, counts[kind]
            counts[kind] += 1


def as_needed(
    outputs: Sequence[Node], operands_of: Callable[[Node], Sequence[Node]], inputs: Sequence[Node]
) -> list[Node]:
    """What the outputs are made of besides the inputs, such as weights.

    They go by the inputs that they are applied to, and then by a walk from the outputs through each step's operands.
    """
    reached = {given: 1 << position for position, given in enumerate(inputs)}  # a set of inputs is a number's bits
    operands: dict[Node, Sequence[Node]] = {}
    steps = []
    for node in _depth_first(outputs, operands_of, operands, set(inputs)):
        if bits := reduce(or_, (reached.get(operand, 0) for operand in operands[node]), 0):
            reached[node] = bits
            steps.append(node)
    applied = [operand for step in sorted(steps, key=reached.__getitem__) for operand in operands[step]]
    return list(_depth_first([*applied, *outputs], operands.__getitem__, {}, set(reached)))


def _depth_first(
    starts: Sequence[Node],
    operands_of: Callable[[Node], Sequence[Node]],
    operands: dict[Node, Sequence[Node]],
    left_out: set[Node],
) -> Iterator[Node]:
    """Each node after its operands, which it notes in `operands`."""
    pending = [(node, False) for node in reversed(starts)]
    while pending:
        node, is_finished = pending.pop()
        if is_finished:
            yield node
        elif node not in operands and node not in left_out:
            limits.check(len(operands), limits.TENSORS, "the number of operations", "a graph")
            operands[node] = operands_of(node)
            pending += [(node, True), *((operand, False) for operand in reversed(operands[node]))]


def as_a_leaf(tensor: TensorRecord) -> None:
    """jax2tf is given a tree's leaves as its keys sort, so renaming one moves others. Its call uses them as it did."""
    holder, _, number = tensor.name.rpartition("/")
    if tensor.identity is None and tensor.role is None and number.isdecimal():
        tensor.identity = WeightIdentity("leaf", keys=(f"{holder}/{NTH_LAYER}{number}",), listed=ListOrder.BY_NAME)


def as_read(like: Sequence[Weight]) -> list[Weight] | None:
    """None unless it is known for all."""
    ranks = [weight.identity.read_as if weight.identity else None for weight in like]
    return None if None in ranks else [weight for _, weight in sorted(zip(ranks, like, strict=True), key=itemgetter(0))]
