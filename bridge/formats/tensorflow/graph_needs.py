"""The variables that a function's outputs need, found through the functions and compiled calls that it calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from bridge.formats.tensorflow import compiled_layers
from bridge.formats.tensorflow.compiled_program import CompiledProgram, CompiledValue
from bridge.formats.tensorflow.flat_graph import COMPILED_CALL, VARIABLES, Body, GraphOp
from bridge.keras_model.need_order import WEIGHT, Needs

_OF_SHAPES = ("Shape", "Size", "Rank", "get_dimension_size")  # whose results do not depend on any values


@dataclass(eq=False)
class _Invocation:
    """One call of a function, with what each of its arguments is."""

    arguments: Mapping[Any, _Result | None]
    program: CompiledProgram | None = None
    passed_on: dict[GraphOp, list[_Result | None]] = field(default_factory=dict)


class _Result(NamedTuple):
    step: GraphOp | CompiledValue | str  # an input of the outermost function is its name
    call: _Invocation | None = None
    port: int = 0


class FunctionNeeds:
    """`variables` has them in the order of `Needs`."""

    def __init__(self, body: Body) -> None:
        inputs = [_Result(name) for name in body.inputs]
        self._needs = Needs(_known(_results_of(body, inputs)), inputs, _operands, _kind)
        self.variables = [step for step, *_ in self._needs.weights() if isinstance(step, GraphOp)]

    def undecided(self, describe: Callable[[GraphOp], object]) -> dict[GraphOp, int]:
        found = self._needs.undecided(partial(_settings, describe))
        return {step: digest for (step, *_), digest in found.items() if isinstance(step, GraphOp)}


def _kind(result: _Result) -> str:
    kind = "" if isinstance(result.step, str) else result.step.kind
    return WEIGHT if kind in VARIABLES else kind.lower()


def _settings(describe: Callable[[GraphOp], object], result: _Result) -> object:
    """Without the names of functions, which each layer has its own of."""
    step, call, port = result
    if isinstance(step, str):
        return None
    if isinstance(step, CompiledValue):
        return call and call.program and call.program.settings(step)
    if step.kind in VARIABLES:
        return describe(step)
    attributes = step.node.attr if step.node is not None and not step.bodies and step.kind != COMPILED_CALL else ()
    return port, sorted(
        (each.key, each.value.SerializeToString()) for each in attributes if not each.key.startswith("_")
    )


def _results_of(body: Body, given: Sequence[_Result | None]) -> list[_Result | None]:
    call = _Invocation(dict(zip(body.inputs, given, strict=False)))
    ops = {op.name: op for op in body.ops}
    return [_result(name, ops.get(name.partition(":")[0]), call) for name in body.results]


def _result(name: str, op: GraphOp | None, call: _Invocation) -> _Result | None:
    """`name` is a tensor's, which ends in its number among its operation's results."""
    own, *ports = name.split(":")
    if own in call.arguments or op is None:
        return call.arguments.get(own)
    if op.kind in VARIABLES:
        return _Result(op)
    return _Result(op, call, int(ports[-1][:9]) if ports and ports[-1].isdecimal() else 0)


def _operands(result: _Result) -> list[_Result]:
    step, call, port = result
    if isinstance(step, str) or call is None or step.kind in _OF_SHAPES:
        return []
    if isinstance(step, CompiledValue):
        return _known([call.arguments.get(operand, _Result(operand, call)) for operand in step.operands])
    if not step.inputs:
        return []
    given = [_result(name, op, call) for name, op in zip(step.node.input, step.inputs, strict=False)]
    if step not in call.passed_on:
        call.passed_on[step] = _passed_on(step, given)
    return _known(call.passed_on[step][port : port + 1] or given)


def _passed_on(op: GraphOp, given: list[_Result | None]) -> list[_Result | None]:
    """Each result of an operation that only calls or copies. A custom gradient copies every variable."""
    if op.kind == COMPILED_CALL:
        program = compiled_layers.program_of(op)
        inner = _Invocation(program.given(given), program)
        return [inner.arguments.get(output, _Result(output, inner)) for output in program.outputs]
    if op.kind.endswith("PartitionedCall") and len(op.bodies) == 1:
        return _results_of(op.bodies[0], given)
    return given if op.kind == "IdentityN" else []


def _known(results: Sequence[_Result | None]) -> list[_Result]:
    return [result for result in results if result is not None]
