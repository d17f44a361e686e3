"""JAX's primitives in true float32, whatever the model's precision: in bfloat16, rounding hides faults."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from bridge.jax import _host_equations
from bridge.migration.trace.operations import Value
from bridge.migration.trace.program import Program, rounded_counts, rounding_of

_WITH_PRECISION = ("dot_general", "conv_general_dilated", "ragged_dot", "ragged_dot_general")
_DTYPE_PARAMETERS = ("dtype", "new_dtype", "preferred_element_type")


def rounding_in(holder: Any) -> float:
    """The unit of rounding of an array or an abstract one, if its type is narrow, and otherwise zero."""
    dtype = getattr(holder, "dtype", None)
    return rounding_of(dtype.name) if isinstance(dtype, np.dtype) and dtype.itemsize == 2 else 0.0


def widened(array: Any) -> Any:
    return array.astype(np.float32) if rounding_in(array) else array


def put(array: np.ndarray) -> Any:
    """A small array stays on the host, where most that is done with it is done."""
    return widened(array) if array.size <= _host_equations.MOST_ELEMENTS else jax.device_put(widened(array))


def add_constant(program: Program, array: Any, abstract: Any) -> Value:
    if not rounding_in(abstract):
        return program.constant(array)
    value = program.constant(np.asarray(array).astype(np.float32))
    program.rounded[value] = rounding_in(abstract)
    return value


def has_fixed_types(equation: Any) -> bool:
    """Whether an equation reads bits, or holds code that was traced for its narrow types."""
    if not any(rounding_in(atom.aval) for atom in (*equation.invars, *equation.outvars)):
        return False
    holds_code = any(hasattr(parameter, "eqns") for parameter in equation.params.values())
    return holds_code or any(word in equation.primitive.name for word in ("bitcast", "call", "attention"))


def widened_parameters(equation: Any) -> dict[str, Any]:
    parameters = dict(equation.params)
    if equation.primitive.name in _WITH_PRECISION:
        parameters["precision"] = (jax.lax.Precision.HIGHEST, jax.lax.Precision.HIGHEST)
    if equation.primitive.name == "reduce_precision" and parameters["mantissa_bits"] >= 7:
        parameters |= {"exponent_bits": 8, "mantissa_bits": 23}
    for name in _DTYPE_PARAMETERS:
        if parameters.get(name) in (jax.numpy.bfloat16, np.float16):
            parameters[name] = np.dtype(np.float32)
    return parameters


def on_float32(equation: Any, run: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """Lets an equation with fixed types take and give float32."""
    operands = [atom.aval for atom in equation.invars]

    def run_narrow(*arrays: Any) -> Sequence[Any]:
        narrowed = []
        for array, operand in zip(arrays, operands, strict=True):
            narrowed.append(array.astype(operand.dtype) if rounding_in(operand) else array)
        return [widened(result) for result in run(*narrowed)]

    return run_narrow


def rounding_counts(equation: Any, run: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    result = equation.outvars[0].aval if equation.primitive.name in ("convert_element_type", "iota") else None
    if result is None or not rounding_in(result):
        return run

    def run_and_round(*arrays: Any) -> Sequence[Any]:
        (wide,) = run(*arrays)
        rounded = rounded_counts(np.asarray(wide), result.dtype)
        return [wide if rounded is None else rounded]

    return run_and_round
