"""How a call that JAX compiled shifts and scales its inputs and its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bridge.core import dtypes, limits
from bridge.core.sources import Source
from bridge.formats.tensorflow.compiled_program import CompiledProgram, CompiledValue

Steps = list[tuple[str, Source]]  # each operator and its constant


class OuterSteps(NamedTuple):
    on_inputs: Steps
    on_outputs: Steps
    are_in_a_row: bool = False  # it has one input and one output, and no steps side by side


def outer_steps(program: CompiledProgram, inputs: Sequence[CompiledValue], is_last: bool) -> OuterSteps:
    """`inputs` has the arguments that no weight has touched yet."""
    found = OuterSteps([], [])
    pending = list(inputs)
    for value in pending:
        pending += program.steps_on[value]
        if step := value.step():
            found.on_inputs.append(step[1:])
        found.on_inputs.extend(("?", bound) for bound in program.bounds_on[value])
    if not is_last:
        return found
    of_inputs = set(pending)
    for value in program.outputs:
        steps = []
        while (step := value.step()) and not _ends_a_formula(*step) and value not in of_inputs:
            steps.append(step[1:])
            value = step[0]
        found.on_outputs.extend(reversed(steps))
    forks = any(len(program.steps_on[value]) > 1 for value in pending)
    return found._replace(are_in_a_row=len(inputs) == len(program.outputs) == 1 and not forks)


def _ends_a_formula(operand: CompiledValue, operator: str, constant: Source) -> bool:
    """As in a mean, an average of a few outputs, a logarithm's base and some activations."""
    if operand.kind == "add" and operator == "/" and not constant.shape:
        return float(constant.read().view(dtypes.to_numpy(constant.dtype))) in range(limits.RANK)
    return operand.kind in ("reduce", "reduce_window", "log", "select", "minimum", "clamp")
