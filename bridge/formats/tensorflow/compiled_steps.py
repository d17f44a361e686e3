"""How a call that JAX compiled shifts and scales its inputs and its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bridge.core import dtypes, limits
from bridge.core.sources import Source
from bridge.formats.tensorflow.compiled_program import CompiledProgram, CompiledValue

Steps = list[tuple[str, Source]]  # each operator and its constant
_MOST_BEHIND = 8
_RESULTS = ("dot_general", "bitcast_convert")  # a layer's, and a random draw's. What follows is on no weight
_BRANCHES = ("case", "if")  # which may use any weight


class OuterSteps(NamedTuple):
    on_inputs: Steps
    on_outputs: Steps
    scored_against: list[Source]  # the constants that it multiplies by as matrices, after its last weights
    with_weights: list[Source]  # those that meet a weight itself
    before_weights: list[Source]  # and those that meet an input before any weight has
    are_in_a_row: bool = False  # it has one input and one output, and no steps side by side


def outer_steps(module: bytes, are_inputs: Sequence[bool], is_last: bool) -> OuterSteps:
    """`are_inputs` has the arguments that no weight has touched yet."""
    found = OuterSteps([], [], [], [], [])
    program = CompiledProgram(module)
    arguments, outputs = program.arguments, program.outputs
    pending = [value for value, is_input in zip(arguments[::-1], are_inputs[::-1], strict=False) if is_input][::-1]
    for value in pending:
        pending += program.steps_on[value]
        if step := value.step():
            found.on_inputs.append(step[1:])
        found.on_inputs.extend(("?", bound) for bound in program.bounds_on[value])
    of_inputs = set(pending)
    _add_constants(found, program.made, set(arguments) - of_inputs)
    if not is_last:
        return found._replace(scored_against=[])
    for value in outputs:
        steps = []
        while (step := value.step()) and not _ends_a_formula(*step) and value not in of_inputs:
            steps.append(step[1:])
            value = step[0]
        found.on_outputs.extend(reversed(steps))
    has_one_way = sum(are_inputs) == len(outputs) == 1 and all(len(program.steps_on[value]) < 2 for value in pending)
    return found._replace(are_in_a_row=has_one_way)


def _add_constants(found: OuterSteps, made: Sequence[CompiledValue], weights: set[CompiledValue]) -> None:
    behind: dict[CompiledValue, list[Source]] = {}  # of each value that is made from constants alone
    of_weights_alone, weighted = set(weights), set(weights)
    for value in made:
        data = [given for given in value.operands if given.kind != "constant" and given not in behind]
        constants = [given.constant for given in value.operands if given.constant is not None]
        constants += [constant for given in value.operands for constant in behind.get(given, ())]
        if not data or value.kind == "get_dimension_size":
            behind[value] = sorted(constants, key=lambda constant: len(constant.shape) < 2)[:_MOST_BEHIND]
            continue
        if not weights.isdisjoint(data):
            found.scored_against.clear()
        elif value.kind == "dot_general":
            found.scored_against.extend([constant for constant in constants if len(constant.shape) > 1][:1])
        if of_weights_alone.issuperset(data) and not any(given.kind in _RESULTS for given in data):
            of_weights_alone.add(value)
            found.with_weights.extend(constants)
        if not weighted.isdisjoint(data) or value.kind in _BRANCHES:
            weighted.add(value)
        else:  # a number for each id may be the length of its embedding
            found.before_weights.extend(c for c in constants if len(c.shape) > 1 or not value.kind.endswith("gather"))


def _ends_a_formula(operand: CompiledValue, operator: str, constant: Source) -> bool:
    """As in a mean, an average of a few outputs, a logarithm's base and some activations."""
    if operand.kind == "add" and operator == "/" and not constant.shape:
        return float(constant.read().view(dtypes.to_numpy(constant.dtype))) in range(limits.RANK)
    return operand.kind in ("reduce", "reduce_window", "log", "select", "minimum", "clamp")
