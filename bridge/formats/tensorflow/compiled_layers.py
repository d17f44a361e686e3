"""The operations of a call that JAX compiled, named as a graph's are. Since 3.8, Keras gives each layer a scope."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import cast

from bridge.core.sources import Source
from bridge.formats.tensorflow import graph_file
from bridge.formats.tensorflow.compiled_program import CompiledProgram, CompiledValue
from bridge.formats.tensorflow.flat_graph import GraphOp

INPUT = "Placeholder"
# What JAX makes of Keras's activations: an operation, or one and that which feeds it.
_ACTIVATIONS = {"maximum": "relu", "exponential negate": "sigmoid", "exponential subtract": "softmax"}


def operations(call: GraphOp) -> list[GraphOp]:
    """In order, after one for each input. They take the call's variables as the graph's own would."""
    program = program_of(call)
    origins = map(call.origin, range(len(call.inputs)))
    given = [op if op and op.kind in ("VarHandleOp", "Const") else GraphOp(INPUT, "") for op in origins]
    ops = program.given(given)
    for value in program.made:
        kind = _kind(value)
        ops[value] = GraphOp(kind, "/".join((*value.scope, kind)), inputs=[ops.get(each) for each in value.operands])
    return [*(op for op in given if op.kind == INPUT), *(ops[value] for value in program.made)]


def scaled_products(call: GraphOp) -> Iterator[tuple[Sequence[GraphOp | None], Source]]:
    """For each `base + scale * (a @ b)`, those three of the call's inputs, and the scale."""
    program = program_of(call)
    given = program.given([call.origin(position) for position in range(len(call.inputs))])
    for value in program.made:
        step = value.operands[1].step() if value.kind == "add" and len(value.operands) == 2 else None
        if step and step[1] == "*" and step[0].kind == "dot_general" and len(step[0].operands) == 2:
            yield list(map(given.get, (value.operands[0], *step[0].operands))), step[2]


def described(call: GraphOp) -> list[object]:
    """Each operation's kind, operands and sizes, which are the same wherever its code was exported from."""
    program = program_of(call)
    numbers = {value: number for number, value in enumerate((*program.arguments, *program.made))}
    return [(value.kind, list(map(numbers.get, value.operands)), program.settings(value)) for value in program.made]


def program_of(call: GraphOp) -> CompiledProgram:
    if call.program is None:
        call.program = CompiledProgram(graph_file.attribute(call.node, "module").s, with_layers=True)
    return cast(CompiledProgram, call.program)


def plain_program_of(call: GraphOp) -> CompiledProgram:
    if call.plain_program is None:
        call.plain_program = CompiledProgram(graph_file.attribute(call.node, "module").s)
    return cast(CompiledProgram, call.plain_program)


def _kind(value: CompiledValue) -> str:
    fed_by = [operand.kind for operand in value.operands] or [""]
    if "reduce" in fed_by:  # a softmax has a maximum too
        return value.kind
    return _ACTIVATIONS.get(value.kind) or _ACTIVATIONS.get(f"{value.kind} {fed_by[0]}", value.kind)
