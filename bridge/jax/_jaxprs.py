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

from bridge.jax import _primitives, _private
from bridge.migration.trace.program import Does, Instruction, Program, Value, rounding_of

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
    def __init__(self, program: Program) -> None:
        self.program = program

    def inline(self, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
        inner, constants = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
        values = dict(zip(inner.invars, arguments, strict=True))
        values |= {
            name: self.program.constant(_on_one_device(c)) for name, c in zip(inner.constvars, constants, strict=True)
        }

        def value_of(atom: Any) -> Value:
            return self.program.constant(atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in inner.eqns:
            results = self._equation(equation, [value_of(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [value_of(atom) for atom in inner.outvars]

    def _equation(self, equation: Any, inputs: list[Value]) -> Sequence[Value]:
        name, parameters = equation.primitive.name, equation.params
        if name in _UNCHANGED:
            return inputs
        if name in _CALLS:
            return self.inline(next(parameters[key] for key in _BODIES if key in parameters), inputs)
        if name == "scan":
            return self._scan(parameters, inputs, [variable.aval for variable in equation.outvars])
        if name == "cond":
            return self._cond(parameters["branches"], inputs[0], inputs[1:])
        if name == "while" and (unrolled := self._while(parameters, inputs)) is not None:
            return unrolled
        outputs = [self.program.value(getattr(variable.aval, "shape", None)) for variable in equation.outvars]
        for variable in equation.outvars:
            self.program.rounding = max(self.program.rounding, rounding_of(str(getattr(variable.aval, "dtype", ""))))
        run = partial(_bind, equation.primitive, _unsharded(parameters))
        if not (name not in _primitives.DRAWS and not equation.effects and self._fold(run, inputs, outputs)):
            self.program.instructions.append(Instruction(run, inputs, outputs))
            _primitives.describe(self.program, name, parameters, inputs, outputs)
        return outputs

    def _fold(self, run: Callable[..., Sequence[Any]], inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
        """Works out a single number that no input or weight affects: a loop's counter, or an epsilon."""
        program = self.program
        if any(value not in program.constants for value in inputs) or any(
            prod(program.shapes[v] or ()) != 1 for v in outputs
        ):
            return False
        with program.engine.context():
            for value, array in zip(outputs, run(*[program.constants[value] for value in inputs]), strict=True):
                program.fix(value, array)
        return True

    def _scan(self, parameters: Any, inputs: Sequence[Value], results: Sequence[Any]) -> list[Value]:
        fixed, carried = _private.scan_counts(parameters)
        constants, carry, scanned = inputs[:fixed], list(inputs[fixed : fixed + carried]), inputs[fixed + carried :]
        steps = range(parameters["length"])
        made: dict[int, list[Value]] = {}
        for step in reversed(steps) if parameters["reverse"] else steps:
            outputs = self.inline(parameters["jaxpr"], [*constants, *carry, *(self._row(v, step) for v in scanned)])
            carry, made[step] = outputs[:carried], outputs[carried:]
        stacks = [self._stack([made[step][n] for step in steps], result) for n, result in enumerate(results[carried:])]
        return [*carry, *stacks]

    def _row(self, value: Value, position: int) -> Value:
        program = self.program
        shape = (program.shapes[value] or ())[1:]
        row = program.derive(
            Does.SLICE, [value], (1, *shape), [slice(position, position + 1), *[slice(None)] * len(shape)]
        )
        output = program.derive(Does.RESHAPE, [row], shape)
        program.instructions.append(
            Instruction(
                lambda array: [jax.lax.dynamic_index_in_dim(array, position, keepdims=False)], [value], [output]
            )
        )
        return output

    def _stack(self, rows: Sequence[Value], result: Any) -> Value:
        if not rows:
            return self.program.constant(np.zeros(result.shape, result.dtype))
        parts = [self.program.derive(Does.RESHAPE, [row], (1, *result.shape[1:])) for row in rows]
        output = self.program.derive(Does.CONCATENATE, parts, result.shape, 0)
        self.program.instructions.append(Instruction(lambda *arrays: [jnp.stack(arrays)], rows, [output]))
        return output

    def _cond(self, branches: Sequence[Any], index: Value, operands: Sequence[Value]) -> list[Value]:
        """Unless the branch is known, all are computed, so that the weights of each are seen."""
        if index in self.program.scalars:
            return self.inline(branches[int(self.program.scalars[index])], operands)
        outputs = []
        for choices in zip(*(self.inline(branch, operands) for branch in branches), strict=True):
            outputs.append(
                self.program.derive(Does.ELEMENTWISE, [index, *choices], self.program.shapes[choices[0]], "select")
            )
            self.program.instructions.append(
                Instruction(lambda at, *arrays: [arrays[int(at)]], [index, *choices], outputs[-1:])
            )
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
