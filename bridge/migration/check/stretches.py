"""What a model does between two kernels, as its trace shows it, and the sure differences between two such stretches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import isclose, isfinite

from bridge.migration.check import thresholds
from bridge.migration.check.distances import SMALLEST_MASK, short
from bridge.migration.check.thresholds import before_reshapes, scalars_of
from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.layer_nodes import Node
from bridge.migration.trace.operations import ElementwiseOp, Op, Pointwise, Value, applies

_CUBIC_OF_GELU = 0.044715
_LARGEST_EPSILON = 0.5
_HARMLESS_EPSILON = 5e-7  # a smaller one only keeps zeros from being divided by, wherever it is added
_MOST_LEADS = 4


class Stretch:
    """All the operations between some values and the kernels before them."""

    def __init__(self, graph: LayerGraph, ends: Sequence[Value | None]) -> None:
        self.graph = graph
        self.program = graph.program
        self.ends = [value for value in ends if value is not None]
        found = {op.output: op for end in self.ends for op in self._ops_before(end)}
        self.ops = sorted(found.values(), key=_when_made)

    @classmethod
    def before(cls, graph: LayerGraph, kernel: Node) -> Stretch:
        """A recurrent cell's second call shows what it does with its state."""
        return cls(graph, [kernel.piece] if kernel.piece else [call.data for call in kernel.calls[:2]])

    def _ops_before(self, end: Value) -> list[Op]:
        """A skip connection leads further back, to what belongs to an earlier kernel's stretch."""
        graph = self.graph
        parents = graph.frontiers.get(end, frozenset())
        due = [end]
        ops: dict[Value, Op] = {}
        while due:
            op = self.program.op_of.get(due.pop())
            if op is None or op.output in ops or any(node.is_kernel for node in graph.starting_at(op.output)):
                continue
            frontier = graph.frontiers[op.output]
            if frontier and frontier.isdisjoint(parents):
                continue
            ops[op.output] = op
            is_join = bool(parents) and applies(op, Pointwise.ADD)
            for value in op.inputs:
                is_before_every_kernel = graph.has_data(value) and not graph.frontiers.get(value)
                if not (is_join and is_before_every_kernel):
                    due.append(value)
        return list(ops.values())

    @cached_property
    def operands(self) -> set[Value]:
        return {value for op in self.ops for value in op.inputs}

    @property
    def layers(self) -> list[Node]:
        return [node for op in self.ops for node in self.graph.starting_at(op.output)]

    @property
    def epsilons(self) -> list[float]:
        """The small numbers that are added before a square root."""
        found = []
        for op in self.ops:
            if applies(op, Pointwise.ROOT):
                added = self.program.op_of.get(before_reshapes(self.program, op.inputs[0]))
                if added is not None and applies(added, Pointwise.ADD):
                    found += [number for number in scalars_of(self.program, [added]) if 0 <= number < _LARGEST_EPSILON]
        return sorted(found)

    @property
    def epsilons_after_roots(self) -> list[float]:
        found = []
        for op in self.ops:
            operands = [self.program.op_of.get(before_reshapes(self.program, value)) for value in op.inputs]
            if applies(op, Pointwise.ADD) and any(applies(operand, Pointwise.ROOT) for operand in operands):
                found += scalars_of(self.program, [op])
        return found

    @property
    def clips_on_weights(self) -> set[float]:
        return {limit for op in self.ops for limit in thresholds.limits_on_weights(self.graph, op)}

    @property
    def gelu(self) -> str:
        if any(applies(op, Pointwise.TANH) for op in self.ops):
            cubics = (_CUBIC_OF_GELU, _CUBIC_OF_GELU * 0.79788)  # the second is with the square root multiplied in
            if any(isclose(number, cubic, rel_tol=0.01) for number in self.constants for cubic in cubics):
                return "the tanh approximation"
        return "exact" if any(applies(op, Pointwise.ERF) for op in self.ops) else ""

    @cached_property
    def constants(self) -> set[float]:
        arithmetic = [op for op in self.ops if isinstance(op, ElementwiseOp)]
        numbers = filter(isfinite, scalars_of(self.program, arithmetic))
        return {float(f"{number:.4g}") for number in numbers} - {0, 1, -1}

    @property
    def capacity(self) -> str:
        """The number that a running count is compared with, as that of an expert's rows is. Empty if none is."""
        counts: set[Value] = set()
        for op in self.ops:
            if applies(op, Pointwise.COMPARE) and not counts.isdisjoint(op.inputs):
                return ", ".join(f"{limit:g}" for limit in scalars_of(self.program, [op]))
            if thresholds.is_running_count(op) or not counts.isdisjoint(op.inputs):
                counts.add(op.output)
        return ""

    @property
    def clips(self) -> set[float]:
        ops = [op for op in self.ops if not applies(op, Pointwise.COMPARE)]
        return {float(f"{limit:.4g}") for op in ops for limit in thresholds.limits_of(self.graph, op)}


def _when_made(op: Op) -> tuple[int, bool]:
    """Values are numbered in order, but a framework's operation is numbered before the steps that we split it into."""
    latest = max((op.output, *op.inputs))
    return latest, latest != op.output


def settings_differences(a: Stretch, b: Stretch, sides: Sequence[str]) -> Iterator[str]:
    """Those that may move the numbers by little more than rounding does, but are no less sure."""
    epsilons = (a.epsilons, b.epsilons)
    if len(epsilons[0]) == len(epsilons[1]):
        for ours, theirs in zip(*epsilons, strict=True):
            if not isclose(ours, theirs, rel_tol=0.02, abs_tol=1e-20) and not _is_for_a_sum(ours, theirs, a, b):
                yield f"epsilon is {short(ours, 3)} in {sides[0]} and {short(theirs, 3)} in {sides[1]}"
    for one, another, (name, other) in ((a, b, sides), (b, a, sides[::-1])):
        moved = set(one.epsilons).intersection(another.epsilons_after_roots).difference(another.epsilons)
        if max(moved, default=0) > _HARMLESS_EPSILON:
            yield f"epsilon is added to the variance in {name}, and to its square root in {other}"
        if one.clips_on_weights and not any(applies(op, *thresholds.BOUNDING) for op in another.ops):
            yield f"{name} clips a weight at {_listed(one.clips_on_weights)}, and {other} does not"
    if a.gelu and b.gelu and a.gelu != b.gelu:
        yield f"GELU is {a.gelu} in {sides[0]} and {b.gelu} in {sides[1]}"


def _is_for_a_sum(ours: float, theirs: float, a: Stretch, b: Stretch) -> bool:
    """A norm may add n times the epsilon to a sum of n squares, and multiply by the root of n afterwards."""
    larger, smaller = (a, b) if ours > theirs else (b, a)
    root = (max(ours, theirs) / max(min(ours, theirs), 1e-30)) ** 0.5
    return any(isclose(number, root, rel_tol=1e-3) for number in larger.constants - smaller.constants)


def clip_difference(a: Stretch, b: Stretch, sides: Sequence[str]) -> str:
    """Empty unless all else is written alike: a hard sigmoid clips at 6 in one spelling, and at 1 in another."""
    if a.clips == b.clips:
        return ""
    if a.clips and b.clips:
        if a.constants - a.clips != b.constants - b.clips:
            return ""
        return f"values are clipped at {_listed(a.clips)} in {sides[0]} and at {_listed(b.clips)} in {sides[1]}"
    clipped, plain = (a, b) if a.clips else (b, a)
    has, lacks = sides if a.clips else sides[::-1]
    if any(thresholds.limits_of(plain.graph, op) for op in plain.ops):
        return ""  # it may do the same with a comparison
    if clipped.clips == {6} and any(applies(op, Pointwise.RELU) for op in plain.ops):
        return f"the activation is ReLU6 in {has} and ReLU in {lacks}"
    return f"{has} clips values at {_listed(clipped.clips)}, and {lacks} does not"


def lone_constants(a: Stretch, b: Stretch, sides: Sequence[str]) -> str:
    """Equal functions are often written with other constants, so these are only a lead."""
    masks = {number for number in a.constants | b.constants if abs(number) >= SMALLEST_MASK}
    lone = a.constants - b.constants - masks, b.constants - a.constants - masks
    if not all(lone) or len(lone[0] | lone[1]) > _MOST_LEADS:
        return ""
    return f"only {sides[0]} uses {_listed(lone[0])} and only {sides[1]} uses {_listed(lone[1])}"


def _listed(numbers: set[float]) -> str:
    return ", ".join(short(number, 4) for number in sorted(numbers)[:6])
