"""The order in which a model's outputs need its weights, which its code's order of statements does not change."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import chain
from operator import or_
from typing import Generic, NamedTuple, TypeVar

from bridge.core import limits

Node = TypeVar("Node", bound=Hashable)
WEIGHT = "weight"  # the kind of a node that is one. The others are as TF, JAX or StableHLO has them, in lower case
_SUMS = ("add", "addv2", "addn")
_COMMUTATIVE = (*_SUMS, "mul", "multiply", "max", "maximum", "min", "minimum")
# Those that all three make an activation of, each class with a bit.
_CURVES = {
    "tanh": 1,
    **dict.fromkeys(("sigmoid", "logistic", "softmax", "exp", "exponential", "erf", "erfc"), 2),
    **dict.fromkeys(("relu", "relu6", "max", "maximum"), 4),
}
_MOST_TERMS = 256


class _MadeOf(NamedTuple):
    """Each set is the bits of a number."""

    inputs: int = 0
    weights: int = 0
    curves: int = 0  # since it was last given weights


class Needs(Generic[Node]):
    """A walk from the outputs through each step's operands. Those of a sum or a product go by their activations."""

    def __init__(
        self,
        outputs: Sequence[Node],
        inputs: Sequence[Node],
        operands_of: Callable[[Node], Sequence[Node]],
        kind_of: Callable[[Node], str],
    ) -> None:
        self._outputs = outputs
        self._kind_of = kind_of
        self._made_of = {given: _MadeOf(inputs=1 << position) for position, given in enumerate(inputs)}
        self._operands: dict[Node, Sequence[Node]] = {}
        self._terms: dict[Node, list[Node]] = {}  # of each step that could take them in any order
        self._with_weights: set[Node] = set()  # the steps that apply some
        self._settings: dict[Node, int] = {}
        self._weight_count = 0
        for node, operands in depth_first(outputs, operands_of, set(inputs)):
            self._add(node, operands)

    def _add(self, node: Node, operands: Sequence[Node]) -> None:
        kind = self._kind_of(node)
        parts = [self._made_of.get(operand, _MadeOf()) for operand in operands]
        made = _MadeOf(*(reduce(or_, bits) for bits in zip(_MadeOf(), *parts, strict=True)))
        if kind == WEIGHT:
            made = _MadeOf(weights=1 << self._weight_count)
            self._weight_count += 1
        elif any(part.weights and not part.inputs for part in parts):
            made = made._replace(curves=0)
            self._with_weights.add(node)
        elif made.inputs:
            made = made._replace(curves=made.curves | _CURVES.get(kind, 0))
            if kind in _COMMUTATIVE:
                operands = self._terms[node] = self._sorted_terms(operands, kind in _SUMS)
        self._made_of[node] = made
        self._operands[node] = operands

    def _sorted_terms(self, operands: Sequence[Node], is_a_sum: bool) -> list[Node]:
        terms = []
        for operand in operands:
            inner = self._terms.get(operand, []) if is_a_sum and self._kind_of(operand) in _SUMS else []
            terms += inner if 0 < len(inner) < _MOST_TERMS else [operand]
        known = [term for term in terms if term in self._made_of]
        return sorted(known, key=lambda term: self._made_of[term].curves)

    def weights(self) -> list[Node]:
        """By the inputs that they are applied to, and then as the walk meets those steps."""
        of_data = {node for node, made in self._made_of.items() if made.inputs}
        walk = depth_first(self._outputs, lambda node: self._operands.get(node, ()), set())
        steps = sorted((step for step in walk if step[0] in of_data), key=lambda step: self._made_of[step[0]].inputs)
        applied = [operand for _, operands in steps for operand in operands]
        rest = depth_first([*applied, *self._outputs], lambda node: self._operands.get(node, ()), of_data)
        return [node for node, _ in rest if self._kind_of(node) == WEIGHT]

    def undecided(self, describe: Callable[[Node], object]) -> dict[Node, int]:
        """The weights of terms that compute different things, and that this order would not tell apart.

        Each has a digest of its term. `describe` gives a step's settings, and a weight's kind.
        """
        level = dict.fromkeys(chain.from_iterable(map(self._level_pairs, self._terms.values())))
        digests = self._digests(describe) if level else {}
        found: dict[Node, int] = {}
        for one, other in level:
            if digests[one] == digests[other]:
                continue
            ours, our_digest = self._own_part(one, other, digests)
            theirs, their_digest = self._own_part(other, one, digests)
            are_alike = sorted(digests[weight] for weight in ours) == sorted(digests[weight] for weight in theirs)
            if are_alike and our_digest != their_digest:
                found |= dict.fromkeys(ours, our_digest) | dict.fromkeys(theirs, their_digest)
        return found

    def _level_pairs(self, terms: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
        """Each term with the next that has its inputs, its activations and as many weights, though others."""
        last: dict[Hashable, Node] = {}
        for term in terms:
            made = self._made_of[term]
            key = made.inputs, made.curves, made.weights.bit_count()
            if key in last and self._made_of[last[key]].weights != made.weights:
                yield last[key], term
            last[key] = term

    def _digests(self, describe: Callable[[Node], object]) -> dict[Node, int]:
        """Of how each node is worked out."""
        found = {node: made.inputs for node, made in self._made_of.items()}
        for node, operands in self._operands.items():
            self._settings[node] = _digest((self._kind_of(node), describe(node)))
            found[node] = _digest((self._settings[node], [found.get(operand) for operand in operands]))
        return found

    def _own_part(self, term: Node, other: Node, digests: Mapping[Node, int]) -> tuple[list[Node], int]:
        """The weights that only it has, and a digest of their way. An expert's share of a gate is left out."""
        own = self._made_of[term].weights & ~self._made_of[other].weights

        def on_the_way(node: Node) -> list[Node]:
            return [given for given in self._operands[node] if self._made_of.get(given, _MadeOf()).weights & own]

        weights = []
        described = []
        for node, followed in depth_first([term], on_the_way, set()):
            others = [given for given in self._operands[node] if given not in followed and given in digests]
            if node not in self._with_weights:
                others = [given for given in others if not self._made_of[given].weights]
            described.append((self._settings[node], [digests[given] for given in others]))
            if self._kind_of(node) == WEIGHT:
                weights.append(node)
        return weights, _digest(described)


def _digest(described: object) -> int:
    return zlib.crc32(ascii(described).encode())


def depth_first(
    starts: Sequence[Node], operands_of: Callable[[Node], Sequence[Node]], left_out: set[Node]
) -> Iterator[tuple[Node, Sequence[Node]]]:
    """Each node with its operands, after them."""
    operands: dict[Node, Sequence[Node]] = {}
    pending = [(node, False) for node in reversed(starts)]
    while pending:
        node, is_finished = pending.pop()
        if is_finished:
            yield node, operands[node]
        elif node not in operands and node not in left_out:
            limits.check(len(operands), limits.TENSORS, "the number of operations", "a graph")
            operands[node] = operands_of(node)
            pending += [(node, True), *((operand, False) for operand in reversed(operands[node]))]
