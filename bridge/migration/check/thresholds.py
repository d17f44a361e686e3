"""The numbers in a trace past which a model behaves otherwise: bounds on values, lengths, and ids that mean padding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from bridge.migration.check.distances import SMALLEST_MASK
from bridge.migration.trace.input_kinds import upstream
from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.layer_nodes import Node
from bridge.migration.trace.operations import (
    BroadcastOp,
    GatherOp,
    Op,
    OpaqueOp,
    Pointwise,
    RankingOp,
    ReshapeOp,
    Value,
    applies,
)
from bridge.migration.trace.program import Program
from bridge.migration.trace.weight_use import WeightRole

_BOUNDING = (Pointwise.MINIMUM, Pointwise.MAXIMUM, Pointwise.CLAMP, Pointwise.COMPARE)


class Bound(NamedTuple):
    """A number that a value is clipped at or compared with, and that only a large value reaches."""

    value: Value
    limit: float

    def is_passed_by(self, extremes: tuple[float, float]) -> bool:
        return extremes[1] > self.limit if self.limit > 0 else extremes[0] < self.limit


def scalar_at(program: Program, value: Value) -> float | None:
    """The one number that a value holds, even if it is broadcast."""
    return program.scalars.get(before_reshapes(program, value))


def scalars_of(program: Program, ops: Iterable[Op]) -> list[float]:
    numbers = (scalar_at(program, value) for op in ops for value in op.inputs)
    return [number for number in numbers if number is not None]


def before_reshapes(program: Program, value: Value) -> Value:
    while isinstance(op := program.op_of.get(value), ReshapeOp | BroadcastOp):
        value = op.inputs[0]
    return value


def limits_of(graph: LayerGraph, op: Op) -> list[float]:
    """The bounds of one operation. One that keeps a value away from zero, as before a division, is none."""
    if not applies(op, *_BOUNDING) or not graph.has_data(op.output):
        return []
    limits = [limit for limit in scalars_of(graph.program, [op]) if 0 < abs(limit) < 1e30]
    if applies(op, Pointwise.MINIMUM):
        return [limit for limit in limits if limit > 0]
    if applies(op, Pointwise.MAXIMUM):
        return [limit for limit in limits if -SMALLEST_MASK < limit < 0]  # a larger one keeps a mask finite
    return limits


def bounds(graph: LayerGraph) -> list[Bound]:
    """All but those on indices, which frameworks add to every lookup."""
    program = graph.program
    real = {value for instruction in program.instructions for value in (*instruction.inputs, *instruction.outputs)}
    computed = upstream(program, [port.value for port in program.outputs], (GatherOp,))
    found = []
    for op in program.ops:
        if op.output not in computed:
            continue
        for limit in limits_of(graph, op):
            value = next(value for value in op.inputs if graph.has_data(value))
            while value not in real and value in program.op_of:  # one of the framework's operations is several of ours
                value = program.op_of[value].inputs[0]
            found.append(Bound(value, limit))
    return found


def nearest_factors(graph: LayerGraph, value: Value) -> list[Node]:
    """The kernels, tables and scales that a value grows with. None if it comes straight from the inputs."""
    found: list[Node] = []
    due, seen = [value], {value}
    while due:
        value = due.pop()
        nodes = [
            node
            for node in graph.starting_at(value)
            if node.role in (WeightRole.SCALE, WeightRole.TABLE, WeightRole.KERNEL)
        ]
        found += nodes
        if not nodes and value in graph.program.op_of:
            due += [operand for operand in graph.program.op_of[value].inputs if operand not in seen]
            seen.update(due)
    return found


def lengths(graphs: Sequence[LayerGraph]) -> list[int]:
    """Whole numbers that may be a window or a capacity, in order. The sizes of axes are left out."""
    numbers: set[float] = set()
    sizes: set[int] = set()
    for graph in graphs:
        numbers.update(map(abs, _numbers_about_positions(graph)))
        for shape in graph.program.shapes:
            sizes.update(shape or ())
    return sorted(int(number) for number in numbers - sizes if 1 < number < SMALLEST_MASK and number.is_integer())


def _numbers_about_positions(graph: LayerGraph) -> Iterator[float]:
    """Those that do not meet the data, or only in a comparison. TF works out the first kind as it is traced."""
    program = graph.program
    in_arithmetic: set[Value] = set()
    for op in program.ops:
        if graph.has_data(op.output) and not applies(op, Pointwise.COMPARE) and not isinstance(op, OpaqueOp):
            in_arithmetic.update(before_reshapes(program, value) for value in op.inputs)
    return (number for value, number in program.scalars.items() if value not in in_arithmetic)


def compared_with(graph: LayerGraph, position: int) -> list[float]:
    """The numbers that an input is compared with to make a mask, such as the id that means padding."""
    program = graph.program
    computed = upstream(program, [port.value for port in program.outputs], (GatherOp,))
    found = []
    for op in program.ops:
        if applies(op, Pointwise.COMPARE) and op.output in computed:
            operands = {before_reshapes(program, value) for value in op.inputs}
            if program.inputs[position].value in operands:
                found += scalars_of(program, [op])
    return found


def is_only_looked_up(graph: LayerGraph, position: int) -> bool:
    """Whether a model treats all the ids in an input alike, so that none of them masks anything."""
    program = graph.program
    return program.inputs[position].value not in upstream(program, [p.value for p in program.outputs], (GatherOp,))


def has_mask_constant(program: Program) -> bool:
    return any(abs(number) >= SMALLEST_MASK * 0.99 for number in scalars_of(program, program.ops))


def routes(program: Program) -> bool:
    """Whether a model ranks or counts its rows, as one with experts does."""
    return any(isinstance(op, RankingOp) or is_running_count(op) for op in program.ops)


def is_running_count(op: Op) -> bool:
    return isinstance(op, OpaqueOp) and op.name.lower() == "cumsum"
