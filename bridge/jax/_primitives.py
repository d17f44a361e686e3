"""What JAX's primitives mean."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from bridge.core.regions import Shape
from bridge.migration.trace.program import Contraction, Convolution, Does, Program, Value, Window

DRAWS = {"random_bits", "threefry2x32", "rng_bit_generator", "rng_uniform"}
_RESHAPES = {"reshape", "squeeze", "expand_dims", "convert_element_type", "reduce_precision"}
_FUNCTIONS = {
    "add": "add", "add_any": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negate",
    "rsqrt": "root", "sqrt": "root", "tanh": "tanh", "logistic": "sigmoid", "erf": "erf", "erfc": "erf",
    "exp": "exponential", "expm1": "elu", "log1p": "softplus", "min": "minimum",
}  # fmt: skip
_OTHER_ELEMENTWISE = {
    "max", "pow", "integer_pow", "square", "abs", "sign", "log", "sin", "cos", "select_n", "clamp", "eq", "ne",
    "lt", "le", "gt", "ge", "and", "or", "not", "is_finite", "floor", "ceil", "round", "rem",
}  # fmt: skip


def describe(
    program: Program, name: str, parameters: Mapping[str, Any], inputs: Sequence[Value], outputs: Sequence[Value]
) -> None:
    if name == "split":
        rank, axis = len(_shape(program, inputs[0])), parameters["axis"]
        for output, (start, stop) in zip(outputs, pairwise(accumulate(parameters["sizes"], initial=0)), strict=True):
            slices = [slice(start, stop) if n == axis else slice(None) for n in range(rank)]
            program.means(Does.SLICE, inputs, output, slices)
    elif name == "unstack":
        shape, axis = _shape(program, inputs[0]), parameters["axis"]
        for position, output in enumerate(outputs):
            slices = [slice(position, position + 1) if n == axis else slice(None) for n in range(len(shape))]
            part = program.derive(Does.SLICE, inputs, (*shape[:axis], 1, *shape[axis + 1 :]), slices)
            program.means(Does.RESHAPE, [part], output)
    elif name == "stack":
        shape, axis = _shape(program, inputs[0]), parameters["axis"]
        parts = [program.derive(Does.RESHAPE, [value], (*shape[:axis], 1, *shape[axis:])) for value in inputs]
        program.means(Does.CONCATENATE, parts, outputs[0], axis)
    elif name == "reshape" and parameters["dimensions"] is not None:
        order, shape = parameters["dimensions"], _shape(program, inputs[0])
        moved = program.derive(Does.TRANSPOSE, inputs, tuple(shape[axis] for axis in order), order)
        program.means(Does.RESHAPE, [moved], outputs[0])
    else:
        does, detail = _meaning(program, name, parameters, inputs)
        for output in outputs:
            program.means(does, inputs[:1] if does is Does.SLICE else inputs, output, detail)


def _meaning(program: Program, name: str, parameters: Mapping[str, Any], inputs: Sequence[Value]) -> tuple[Does, Any]:
    scalars = [program.scalars.get(value) for value in inputs]
    match name:
        case _ if name in _RESHAPES:
            return Does.RESHAPE, None
        case _ if name in DRAWS:
            return Does.DRAW, None
        case "max" if 0 in scalars:
            return Does.ELEMENTWISE, "relu"
        case "pow" if scalars[1] in (0.5, -0.5):
            return Does.ELEMENTWISE, "root"
        case _ if name in _FUNCTIONS or name in _OTHER_ELEMENTWISE:
            return Does.ELEMENTWISE, _FUNCTIONS.get(name, name)
        case "transpose":
            return Does.TRANSPOSE, parameters["permutation"]
        case "broadcast_in_dim":
            return Does.BROADCAST, parameters["broadcast_dimensions"]
        case "concatenate":
            return Does.CONCATENATE, parameters["dimension"]
        case "rev":
            axes = range(len(_shape(program, inputs[0])))
            return Does.SLICE, [slice(None, None, -1 if axis in parameters["dimensions"] else 1) for axis in axes]
        case "slice":
            starts, stops = parameters["start_indices"], parameters["limit_indices"]
            return Does.SLICE, list(map(slice, starts, stops, parameters["strides"] or [1] * len(starts)))
        case "dynamic_slice":
            return _dynamic_slice(_shape(program, inputs[0]), parameters["slice_sizes"], scalars[1:])
        case "gather":
            return Does.LOOK_UP, parameters["dimension_numbers"].start_index_map
        case "dot_general":
            ranks = [len(_shape(program, value)) for value in inputs]
            return Does.CONTRACT, _contraction(parameters["dimension_numbers"], ranks[0], ranks[1])
        case "conv_general_dilated":
            is_transposed = any(factor > 1 for factor in parameters["lhs_dilation"])
            data, kernel, result = parameters["dimension_numbers"]
            return Does.CONVOLVE, Convolution(
                data, kernel, result, None if is_transposed else _pairs(parameters["padding"])
            )
        case "pad":
            return Does.SLIDE, Window(name, _pairs(parameters["padding_config"]))
        case _ if name.startswith("reduce_window"):
            return Does.SLIDE, Window(name, _pairs(parameters["padding"]))
    return Does.OTHER, name


def _shape(program: Program, value: Value) -> Shape:
    return program.shapes[value] or ()


def _pairs(padding: Sequence[Sequence[int]]) -> tuple[tuple[int, int], ...]:
    return tuple((int(axis[0]), int(axis[1])) for axis in padding)


def _dynamic_slice(shape: Shape, sizes: Shape, starts: Sequence[float | None]) -> tuple[Does, Any]:
    unknown = [axis for axis, start in enumerate(starts) if start is None and sizes[axis] < shape[axis]]
    if unknown:
        return Does.LOOK_UP, unknown
    clamped = [min(max(int(start or 0), 0), dim - size) for start, dim, size in zip(starts, shape, sizes, strict=True)]
    return Does.SLICE, [slice(start, start + size) for start, size in zip(clamped, sizes, strict=True)]


def _contraction(numbers: Any, left_rank: int, right_rank: int) -> Contraction:
    (left_summed, right_summed), (left_batch, right_batch) = numbers
    shared = dict(zip([*right_summed, *right_batch], [*left_summed, *left_batch], strict=True))
    left = list(range(left_rank))
    right = [shared.get(axis, left_rank + axis) for axis in range(right_rank)]
    free = [label for label in (*left, *right) if label not in shared.values()]
    return Contraction(left, right, [*left_batch, *free])
