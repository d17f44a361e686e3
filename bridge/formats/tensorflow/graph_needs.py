"""The variables that a function's outputs need, found through the functions and compiled calls that it calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bridge.formats.tensorflow import compiled_layers
from bridge.formats.tensorflow.compiled_program import CompiledValue
from bridge.formats.tensorflow.flat_graph import COMPILED_CALL, VARIABLES, Body, GraphOp
from bridge.keras_model import call_order

_OF_SHAPES = ("Shape", "Size", "Rank", "get_dimension_size")  # whose results do not depend on any values


@dataclass(eq=False)
class _Invocation:
    """One call of a function, with what each of its arguments is."""

    arguments: Mapping[Any, _Result | None]


class _Result(NamedTuple):
    step: GraphOp | CompiledValue | str  # an input of the outermost function is its name
    call: _Invocation | None = None


def variables(body: Body) -> list[GraphOp]:
    """In the order of `call_order.as_needed`."""
    inputs = [_Result(name) for name in body.inputs]
    needed = call_order.as_needed(_results_of(body, inputs), _operands, inputs)
    return list(dict.fromkeys(step for step, _ in needed if isinstance(step, GraphOp) and step.kind in VARIABLES))


def _results_of(body: Body, given: Sequence[_Result | None]) -> list[_Result]:
    call = _Invocation(dict(zip(body.inputs, given, strict=False)))
    ops = {op.name: op for op in body.ops}
    names = (name.partition(":")[0] for name in body.results)
    return _known([_result(name, ops.get(name), call) for name in names])


def _result(name: str, op: GraphOp | None, call: _Invocation) -> _Result | None:
    if name in call.arguments or op is None:
        return call.arguments.get(name)
    return _Result(op, None if op.kind in VARIABLES else call)


def _operands(result: _Result) -> list[_Result]:
    step, call = result
    if isinstance(step, str) or call is None or step.kind in _OF_SHAPES:
        return []
    if isinstance(step, CompiledValue):
        return _known([call.arguments.get(operand, _Result(operand, call)) for operand in step.operands])
    if not step.inputs:
        return []
    given = [_result(name, op, call) for name, op in zip(step.node.input, step.inputs, strict=False)]
    if step.kind == COMPILED_CALL and (program := compiled_layers.program_of(step)).outputs:
        inner = _Invocation(dict(zip(program.arguments[::-1], given[::-1], strict=False)))
        return _known([inner.arguments.get(output, _Result(output, inner)) for output in program.outputs])
    if step.kind.endswith("PartitionedCall") and len(step.bodies) == 1:
        return _results_of(step.bodies[0], given)
    return _known(given)


def _known(results: Sequence[_Result | None]) -> list[_Result]:
    return [result for result in results if result is not None]
