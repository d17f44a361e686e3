"""The numbers in a trace past which a model behaves otherwise: bounds on values, lengths, and ids that mean padding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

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
from bridge.migration.trace.program import EXACT_IN_BFLOAT16, Program, rounding_of
from bridge.migration.trace.weight_use import WeightRole

BOUNDING = (Pointwise.MINIMUM, Pointwise.MAXIMUM, Pointwise.CLAMP, Pointwise.COMPARE)
LARGEST_BOUND = 1e30  # a larger one only keeps a value finite
_MOST_AXES = 5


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
    limits = _limits(graph.program, op) if graph.has_data(op.output) else []
    return [] if limits and _bounds_a_choice(graph.program, op) else limits


def _bounds_a_choice(program: Program, op: Op) -> bool:
    """Whether it only keeps an index among the choices that there are, as `lax.switch` does."""
    if any(isinstance(program.op_of.get(before_reshapes(program, value)), RankingOp) for value in op.inputs):
        return True
    if not applies(op, Pointwise.CLAMP):
        return False
    return any(applies(other, Pointwise.SELECT) and other.inputs[0] == op.output for other in program.ops)


def limits_on_weights(graph: LayerGraph, op: Op) -> list[float]:
    """The bounds that an operation puts on weights before they meet the data, as on a learned temperature."""
    program = graph.program
    if graph.has_data(op.output) or applies(op, Pointwise.COMPARE) or not (limits := _limits(program, op)):
        return []
    return [] if upstream(program, op.inputs).isdisjoint(program.weights.values()) else limits


def _limits(program: Program, op: Op) -> list[float]:
    if not applies(op, *BOUNDING):
        return []
    limits = [limit for limit in scalars_of(program, [op]) if 0 < abs(limit) < LARGEST_BOUND]
    if applies(op, Pointwise.MINIMUM):
        return [limit for limit in limits if limit > 0]
    if applies(op, Pointwise.MAXIMUM):
        return [limit for limit in limits if -SMALLEST_MASK < limit < 0]  # a larger one keeps a mask finite
    return limits


def bounds(graph: LayerGraph) -> list[Bound]:
    """All but those on indices, which frameworks add to every lookup, and those that make a mask of an input."""
    program = graph.program
    real = {value for instruction in program.instructions for value in (*instruction.inputs, *instruction.outputs)}
    computed = upstream(program, [port.value for port in program.outputs], (GatherOp,))
    for position in range(len(program.inputs)):
        computed -= {op.output for op in masks_of(graph, position)}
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
    if program.rounding == rounding_of("bfloat16"):
        yield float(EXACT_IN_BFLOAT16)
    in_arithmetic: set[Value] = set()
    for op in program.ops:
        if graph.has_data(op.output) and not applies(op, Pointwise.COMPARE) and not isinstance(op, OpaqueOp):
            in_arithmetic.update(before_reshapes(program, value) for value in op.inputs)
    yield from (number for value, number in program.scalars.items() if value not in in_arithmetic)
    for value, array in program.constants.items():  # the ends of TF's slices, as in ids[:, :512]
        shape = program.shapes[value] or ()
        if len(shape) == 1 and shape[0] <= _MOST_AXES and "int" in str(array.dtype):
            yield from np.asarray(array, float).tolist()


def front_of(graph: LayerGraph, position: int) -> list[Op]:
    """What a model does to an input before it meets a kernel or a table."""
    made = {graph.program.inputs[position].value}
    found = []
    for op in graph.program.ops:
        is_layer = any(node.role >= WeightRole.TABLE for node in graph.starting_at(op.output))
        if not made.isdisjoint(op.inputs) and not is_layer and not graph.frontiers[op.output]:
            made.add(op.output)
            found.append(op)
    return found


def masks_of(graph: LayerGraph, position: int) -> list[Op]:
    """The comparisons of an input with a number, or of the sum of its features with zero, that make a mask."""
    program = graph.program
    value = program.inputs[position].value
    counts = [op.output for op in program.ops if is_running_count(op)]  # positions may skip the padding
    computed = upstream(program, [*counts, *(port.value for port in program.outputs)], (GatherOp,))
    found = []
    for op in front_of(graph, position):
        if applies(op, Pointwise.COMPARE) and op.output in computed and (numbers := scalars_of(program, [op])):
            shape = program.shapes[value] or ()
            is_of_steps = len(shape) > 2 and prod(program.shapes[op.output] or ()) == prod(shape[:2]) and numbers == [0]
            if is_of_steps or any(before_reshapes(program, operand) == value for operand in op.inputs):
                found.append(op)
    return found


def compared_with(graph: LayerGraph, position: int) -> list[float]:
    """The numbers that an input is compared with to make a mask, such as the id that means padding."""
    return scalars_of(graph.program, masks_of(graph, position))


def is_only_looked_up(graph: LayerGraph, position: int) -> bool:
    """Whether a model treats all the ids in an input alike, so that none of them masks anything."""
    program = graph.program
    picks = [op.inputs[-1] for op in program.ops if isinstance(op, GatherOp) and graph.has_data(op.inputs[0])]
    ends = [*(port.value for port in program.outputs), *picks]  # a recurrence may pick its state by its length
    return program.inputs[position].value not in upstream(program, ends, (GatherOp,))


def has_mask_constant(program: Program) -> bool:
    return any(abs(number) >= SMALLEST_MASK * 0.99 for number in scalars_of(program, program.ops))


def routes(program: Program) -> bool:
    """Whether a model ranks or counts its rows, as one with experts does."""
    return any(isinstance(op, RankingOp) or is_running_count(op) for op in program.ops)


def is_running_count(op: Op) -> bool:
    return isinstance(op, OpaqueOp) and op.name.lower() == "cumsum"
