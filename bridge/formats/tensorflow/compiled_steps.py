"""How a call that JAX compiled shifts and scales its inputs and its outputs, and how data flows through it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from bridge.core import dtypes, limits
from bridge.core.errors import Malformed
from bridge.core.sources import Source
from bridge.formats.tensorflow import stablehlo
from bridge.formats.tensorflow.mlir_bytecode import MAGIC, Bytecode, MlirBlock
from bridge.keras_model.model_numbers import ON_THE_LEFT
from bridge.keras_model.weight_flow import FlowStep

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_COPIES = ("broadcast_in_dim", "dynamic_broadcast_in_dim", "convert", "reshape", "dynamic_reshape", "transpose")
_OF_SHARDING = ("custom_call", "sharding_constraint", "unrealized_conversion_cast")
_ACTIVATIONS = {"relu": "maximum", "tanh": "tanh", "sigmoid": "exponential negate", "softmax": "exponential subtract"}
_NAME_OF_A_FUNCTION = 3  # among its attributes


@dataclass(eq=False)
class _Value:
    """The result of an operation, or an argument. A copy is the value that it copies."""

    kind: str
    operands: Sequence[_Value] = ()
    constant: Source | None = None
    integers: Source | None = None  # which count only as bounds, since most are sizes and positions

    def step(self) -> tuple[_Value, str, Source] | None:
        """Its operand, its operator and its constant, if that is all that it is."""
        if self.kind in _OPERATORS and len(self.operands) == 2:
            left, right = self.operands
            if right.constant is not None and left.constant is None:
                return left, _OPERATORS[self.kind], right.constant
            if left.constant is not None and right.constant is None and self.kind != "divide":
                return right, ON_THE_LEFT[_OPERATORS[self.kind]], left.constant
        return None


Steps = list[tuple[str, Source]]  # each operator and its constant


class OuterSteps(NamedTuple):
    on_inputs: Steps
    on_outputs: Steps
    scored_against: list[Source]  # the constants that it multiplies by as matrices, after its last weights
    are_in_a_row: bool = False  # it has one input and one output, and no steps side by side


def outer_steps(module: bytes, are_inputs: Sequence[bool], is_last: bool) -> OuterSteps:
    """`are_inputs` has the arguments that no weight has touched yet."""
    found = OuterSteps([], [], [])
    if not module.startswith(MAGIC) or (program := _OpenedModule(Bytecode(module))).main is None:
        return found
    arguments = [_Value("") for _ in program.main.arguments]
    outputs = program.results_of(program.main, arguments, 0)
    pending = [value for value, is_input in zip(arguments[::-1], are_inputs[::-1], strict=False) if is_input][::-1]
    for value in pending:
        pending += program.steps_on[value]
        if step := value.step():
            found.on_inputs.append(step[1:])
        found.on_inputs.extend(("?", bound) for bound in program.bounds_on[value])
    if not is_last:
        return found
    of_inputs = set(pending)
    found.scored_against.extend(_scored_against(program.made, set(arguments) - of_inputs))
    for value in outputs:
        steps = []
        while (step := value.step()) and not _ends_a_formula(*step) and value not in of_inputs:
            steps.append(step[1:])
            value = step[0]
        found.on_outputs.extend(reversed(steps))
    has_one_way = sum(are_inputs) == len(outputs) == 1 and all(len(program.steps_on[value]) < 2 for value in pending)
    return found._replace(are_in_a_row=has_one_way)


def _scored_against(made: Sequence[_Value], weights: set[_Value]) -> list[Source]:
    behind: dict[_Value, list[Source]] = {}  # of each value that is made from constants alone
    found: list[Source] = []
    for value in made:
        fixed = [[given.constant] if given.constant is not None else behind.get(given) for given in value.operands]
        constants = [constant for listed in fixed for constant in listed or () if len(constant.shape) > 1]
        if not weights.isdisjoint(value.operands):
            found = []
        elif None not in fixed:
            behind[value] = constants[:1]
        elif value.kind == "dot_general":
            found += constants
    return found


def flow_steps(module: bytes) -> list[FlowStep]:
    """Its operations, in order. An argument is its position from the end, since it may be given a platform first."""
    if not module.startswith(MAGIC) or (program := _OpenedModule(Bytecode(module))).main is None:
        return []
    arguments = {_Value(""): position for position in range(-len(program.main.arguments), 0)}
    program.results_of(program.main, list(arguments), 0)
    return [
        FlowStep(value, [arguments.get(operand, operand) for operand in value.operands], None, _activations(value))
        for value in program.made
    ]


def _activations(value: _Value) -> frozenset[str]:
    """By what JAX makes of Keras's."""
    first = value.operands[0].kind if value.operands else ""
    if value.kind == "maximum" and any(operand.kind == "reduce" for operand in value.operands):
        return frozenset()  # a softmax's
    return frozenset(name for name, kinds in _ACTIVATIONS.items() if kinds in (value.kind, f"{value.kind} {first}"))


def _ends_a_formula(operand: _Value, operator: str, constant: Source) -> bool:
    """As in a mean, an average of a few outputs, a logarithm's base and some activations."""
    if operand.kind == "add" and operator == "/" and not constant.shape:
        return float(constant.read().view(dtypes.to_numpy(constant.dtype))) in range(limits.RANK)
    return operand.kind in ("reduce", "reduce_window", "log", "select", "minimum", "clamp")


class _OpenedModule:
    """A module, with the calls between its functions opened up."""

    def __init__(self, code: Bytecode) -> None:
        self.code = code
        blocks = [block for module in code.top().operations for block in module.blocks]
        inside = [op for block in blocks for op in block.operations]
        functions = [
            op for op in inside if op.name == "func_v1" and op.blocks and len(op.attributes) > _NAME_OF_A_FUNCTION
        ]
        self.functions = {op.attributes[_NAME_OF_A_FUNCTION]: op.blocks[0] for op in functions}
        self.main = next((body for name, body in self.functions.items() if stablehlo.text(code, name) == "main"), None)
        self.steps_on: dict[_Value, list[_Value]] = defaultdict(list)
        self.bounds_on: dict[_Value, list[Source]] = defaultdict(list)
        self.made: list[_Value] = []
        self._count = 0

    def results_of(self, function: MlirBlock, arguments: Sequence[_Value], depth: int) -> Sequence[_Value]:
        self._count += len(function.operations)
        if depth > limits.NESTING or self._count > limits.TENSORS:
            raise Malformed("its compiled call has too many operations, with its functions opened up")
        values = dict(zip(function.arguments, arguments, strict=False))
        for op in function.operations:
            kind = re.sub(r"_v[0-9]+$", "", op.name)
            operands = [values.get(operand) or _Value("") for operand in op.operands]
            results: Sequence[_Value] = [_Value(kind, operands)] * len(op.results)
            if kind == "return":
                return operands
            if kind == "call" and op.attributes and op.attributes[0] in self.functions:
                results = self.results_of(self.functions[op.attributes[0]], operands, depth + 1)
            elif kind == "constant" and op.attributes:
                read = partial(stablehlo.array, self.code, op.attributes[0])
                results = [_Value(kind, constant=read(stablehlo.FLOATS), integers=read(stablehlo.INTEGERS))]
            elif kind in _COPIES or (kind in _OF_SHARDING and len(operands) == len(results) == 1):
                results = operands[:1]
            elif results:
                self.made.append(results[0])
                if step := results[0].step():
                    self.steps_on[step[0]].append(results[0])
                elif kind in ("minimum", "maximum", "clamp"):
                    self._add_bounds(operands)
            values |= zip(op.results, results, strict=False)
        return []

    def _add_bounds(self, operands: Sequence[_Value]) -> None:
        """A clip is two such operations, so both go by what it was given. A relu's 0 does not count."""
        constants = (operand.constant or operand.integers for operand in operands)
        bounds = [bound for bound in constants if bound is not None and not bound.shape and bound.read().any()]
        for value in (operand for operand in operands if operand.kind != "constant"):
            if value.kind in ("minimum", "maximum"):
                value = next((operand for operand in value.operands if operand.kind != "constant"), value)
            self.bounds_on[value] += bounds
