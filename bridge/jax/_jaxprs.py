"""Flattens a jaxpr into a program: calls are inlined, and loops unrolled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from bridge.jax import _float32_equations, _host_equations, _primitives, _private
from bridge.migration.trace.op_readers import FrameworkOp
from bridge.migration.trace.operations import ElementwiseOp, Pointwise, Value
from bridge.migration.trace.program import Instruction, Program

_CALLS = {
    "jit", "pjit", "closed_call", "core_call", "remat", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call",
    "custom_vjp_call_jaxpr", "custom_vmap_call",
}  # fmt: skip
_BODIES = ("jaxpr", "call_jaxpr", "fun_jaxpr", "call")
# A program runs on one device.
_UNCHANGED = {
    "sharding_constraint", "reshard", "mesh_cast", "device_put", "layout_constraint", "name", "copy", "stop_gradient",
    "optimization_barrier",
}  # fmt: skip
_SHARDING_PARAMETERS = ("sharding", "out_sharding")
_MOST_ITERATIONS = 100_000


class JaxprLowering:
    """A builder that adds the equations of jaxprs to a program."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def inline(self, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
        inner, constants = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
        values = dict(zip(inner.invars, arguments, strict=True))
        for variable, constant in zip(inner.constvars, constants, strict=True):
            values[variable] = _float32_equations.add_constant(self.program, _on_one_device(constant), variable.aval)

        def value_of(atom: Any) -> Value:
            if isinstance(atom, Literal):
                return _float32_equations.add_constant(self.program, atom.val, atom.aval)
            return values[atom]

        for equation in inner.eqns:
            results = self._equation(equation, [value_of(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [value_of(atom) for atom in inner.outvars]

    def _equation(self, equation: Any, inputs: list[Value]) -> Sequence[Value]:
        name, parameters = equation.primitive.name, equation.params
        if name in _UNCHANGED:
            return inputs
        if name == "select_n" and len(set(inputs[1:])) == 1:  # a mapped `cond` does this to each weight
            return inputs[1:2]
        if name in _CALLS:
            return self.inline(next(parameters[key] for key in _BODIES if key in parameters), inputs)
        if name == "call_hi_primitive":  # the newer remat and custom derivatives
            return self.inline(_private.expanded(equation), inputs)
        if name == "scan":
            return self._scan(parameters, inputs, [variable.aval for variable in equation.outvars])
        if name == "cond":
            return self._cond(parameters["branches"], inputs[0], inputs[1:])
        if name == "while" and (unrolled := self._while(parameters, inputs)) is not None:
            return unrolled
        outputs = [self.program.value(getattr(variable.aval, "shape", None)) for variable in equation.outvars]
        rounding = max((_float32_equations.rounding_in(variable.aval) for variable in equation.outvars), default=0.0)
        self.program.rounding = max(self.program.rounding, rounding)
        run: Callable[..., Sequence[Any]]
        if _float32_equations.has_fixed_types(equation):
            run = _float32_equations.on_float32(equation, partial(_bind, equation.primitive, _unsharded(parameters)))
            self.program.rounded |= dict.fromkeys(outputs, rounding)
        elif on_host := _host_equations.kernel(equation):
            run = on_host
        else:
            run = partial(_bind, equation.primitive, _unsharded(_float32_equations.widened_parameters(equation)))
        run = _float32_equations.rounding_counts(equation, run)
        is_pure = name not in _primitives.RANDOM and not equation.effects
        if is_pure and self._fold(run, inputs, outputs):
            return outputs
        self.program.instructions.append(Instruction(run, inputs, outputs))
        _primitives.READERS.describe(FrameworkOp(self.program, name, parameters, inputs, outputs))
        return outputs

    def _fold(self, run: Callable[..., Sequence[Any]], inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
        """Works out a single number that no input or weight affects: a loop's counter, or an epsilon."""
        program = self.program
        if any(value not in program.constants for value in inputs):
            return False
        if any(prod(program.shapes[value] or ()) != 1 for value in outputs):
            return False
        with program.engine.context():
            for value, array in zip(outputs, run(*[program.constants[value] for value in inputs]), strict=True):
                program.fix(value, array)
        program.pass_on_rounding(inputs, outputs)
        return True

    def _scan(self, parameters: Any, inputs: Sequence[Value], results: Sequence[Any]) -> list[Value]:
        fixed, carried = _private.scan_counts(parameters)
        constants = inputs[:fixed]
        carry = list(inputs[fixed : fixed + carried])
        scanned = inputs[fixed + carried :]
        steps = range(parameters["length"])
        order = steps[::-1] if parameters["reverse"] else steps
        made: dict[int, list[Value]] = {}
        for step in order:
            rows = [self._row(value, step) for value in scanned]
            outputs = self.inline(parameters["jaxpr"], [*constants, *carry, *rows])
            carry = outputs[:carried]
            made[step] = outputs[carried:]
        stacks = []
        for position, result in enumerate(results[carried:]):
            stacks.append(self._stack([made[step][position] for step in steps], result))
        return [*carry, *stacks]

    def _row(self, value: Value, position: int) -> Value:
        def run(array: Any) -> list[Any]:
            if isinstance(array, np.ndarray):
                return [array[position]]
            return [jax.lax.dynamic_index_in_dim(array, position, keepdims=False)]

        row = self.program.value((self.program.shapes[value] or ())[1:])
        self.program.add_item(value, 0, position, row)
        self.program.instructions.append(Instruction(run, [value], [row]))
        return row

    def _stack(self, rows: Sequence[Value], result: Any) -> Value:
        if not rows:
            return self.program.constant(np.zeros(result.shape, result.dtype))
        output = self.program.value(result.shape)
        self.program.add_stack(rows, 0, output)
        self.program.instructions.append(Instruction(lambda *arrays: [jnp.stack(arrays)], rows, [output]))
        return output

    def _cond(self, branches: Sequence[Any], index: Value, operands: Sequence[Value]) -> list[Value]:
        """Unless the branch is known, all are computed, so that the weights of each are seen."""
        program = self.program
        if index in program.scalars:
            return self.inline(branches[int(program.scalars[index])], operands)
        outputs = []
        for choices in zip(*(self.inline(branch, operands) for branch in branches), strict=True):
            inputs = [index, *choices]
            output = program.derive(ElementwiseOp, inputs, program.shapes[choices[0]], Pointwise.SELECT)
            program.instructions.append(Instruction(lambda at, *arrays: [arrays[int(at)]], inputs, [output]))
            outputs.append(output)
        return outputs

    def _while(self, parameters: Any, inputs: Sequence[Value]) -> list[Value] | None:
        """None if the number of iterations depends on the data. Such a loop is run as one operation."""
        first, second = parameters["cond_nconsts"], parameters["cond_nconsts"] + parameters["body_nconsts"]
        carry = list(inputs[second:])
        for _ in range(_MOST_ITERATIONS):
            (goes_on,) = self.inline(parameters["cond_jaxpr"], [*inputs[:first], *carry])
            if goes_on not in self.program.scalars:
                break
            if not self.program.scalars[goes_on]:
                return carry
            carry = self.inline(parameters["body_jaxpr"], [*inputs[first:second], *carry])
        return None


def _unsharded(parameters: dict[str, Any]) -> dict[str, Any]:
    return {name: None if name in _SHARDING_PARAMETERS else value for name, value in parameters.items()}


def _on_one_device(constant: Any) -> Any:
    is_spread = isinstance(constant, jax.Array) and constant.sharding.num_devices > 1
    return jax.device_put(constant, jax.local_devices()[0]) if is_spread else constant


def _bind(primitive: Any, parameters: dict[str, Any], *arrays: Any) -> Sequence[Any]:
    results = _private.bind(primitive, parameters, *arrays)
    return results if primitive.multiple_results else [results]
