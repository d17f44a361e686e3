"""JAX's plainest primitives in NumPy. On a small array, XLA takes far longer to compile one than to run it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

Parameters = Mapping[str, Any]
Kernel = Callable[..., Any]  # of an equation's parameters, and then its operands

MOST_ELEMENTS = 1 << 20  # of an array that is not worth a compilation
_MOST_MULTIPLICATIONS = 1 << 22


def kernel(equation: Any) -> Callable[..., Sequence[Any]] | None:
    """What runs an equation in float32 or wider. None if it is large, or if NumPy might give another result."""
    name = equation.primitive.name
    abstracts = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    if not all(map(_is_small_array, abstracts)) or len(equation.outvars) != 1:
        return None
    if name == "dot_general" and _multiplications(equation) > _MOST_MULTIPLICATIONS:
        return None
    *operand_types, result_type = [_widened(abstract.dtype) for abstract in abstracts]
    kinds = {dtype.kind for dtype in operand_types}
    compute: Kernel
    if name == "convert_element_type" and (result_type.kind in "fb" or "f" not in kinds):
        compute = _unchanged  # XLA saturates a float that no integer can hold
    elif name == "select_n" and operand_types[0].kind == "b" and len(operand_types) == 3:
        compute = _select
    elif name in _ON_FLOATS and kinds == {"f"} and result_type == operand_types[0]:
        compute = _ON_FLOATS[name]
    elif name in _ON_ANY_TYPE:
        compute = _ON_ANY_TYPE[name]
    else:
        return None
    return partial(_run, partial(compute, equation.params), operand_types, result_type)


def _is_small_array(abstract: Any) -> bool:
    dtype = getattr(abstract, "dtype", None)
    if not isinstance(dtype, np.dtype) or not (dtype.kind in "fiub" or dtype.name == "bfloat16"):
        return False
    return not dtype.name.startswith("float8") and prod(abstract.shape) <= MOST_ELEMENTS


def _multiplications(product: Any) -> int:
    (summed, _), _ = product.params["dimension_numbers"]
    return int(product.outvars[0].aval.size * prod(product.invars[0].aval.shape[axis] for axis in summed))


def _widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32) if dtype.name in ("bfloat16", "float16") else dtype


def _run(compute: Kernel, operand_types: Sequence[Any], result_type: Any, *arrays: Any) -> Sequence[Any]:
    with np.errstate(all="ignore"):
        return [np.asarray(compute(*map(np.asarray, arrays, operand_types)), result_type)]


def _plain(function: Callable[..., Any]) -> Kernel:
    return lambda parameters, *arrays: function(*arrays)


def _flushing(compute: Kernel) -> Kernel:
    """XLA gives zero for a result that is too small to be a normal float."""

    def flushed(parameters: Parameters, *arrays: np.ndarray) -> np.ndarray:
        result = np.asarray(compute(parameters, *arrays))
        result *= np.abs(result) >= np.finfo(result.dtype).tiny
        return result

    return flushed


def _unchanged(parameters: Parameters, array: np.ndarray) -> np.ndarray:
    return array


def _select(parameters: Parameters, which: np.ndarray, if_false: np.ndarray, if_true: np.ndarray) -> np.ndarray:
    return np.where(which, if_true, if_false)


def _reshape(parameters: Parameters, array: np.ndarray) -> np.ndarray:
    if parameters["dimensions"] is not None:
        array = array.transpose(parameters["dimensions"])
    return array.reshape(parameters["new_sizes"])


def _broadcast(parameters: Parameters, array: np.ndarray) -> np.ndarray:
    axes = parameters["broadcast_dimensions"]
    shape = [1] * len(parameters["shape"])
    for axis, size in zip(axes, array.shape, strict=True):
        shape[axis] = size
    return np.broadcast_to(array.transpose(np.argsort(axes)).reshape(shape), parameters["shape"])


def _iota(parameters: Parameters) -> np.ndarray:
    axis, shape = parameters["dimension"], parameters["shape"]
    return _broadcast({"shape": shape, "broadcast_dimensions": [axis]}, np.arange(shape[axis]))


def _slice(parameters: Parameters, array: np.ndarray) -> Any:
    strides = parameters["strides"] or [1] * array.ndim
    return array[tuple(map(slice, parameters["start_indices"], parameters["limit_indices"], strides))]


def _dynamic_slice(parameters: Parameters, array: np.ndarray, *starts: np.ndarray) -> Any:
    slices = []
    for start, size, whole in zip(starts, parameters["slice_sizes"], array.shape, strict=True):
        clamped = min(max(int(start), 0), whole - size)
        slices.append(slice(clamped, clamped + size))
    return array[tuple(slices)]


def _product(parameters: Parameters, left: np.ndarray, right: np.ndarray) -> Any:
    """The result's axes are the batch's, then the left's own, then the right's own."""
    (left_summed, right_summed), (left_batch, right_batch) = parameters["dimension_numbers"]
    left_own = [axis for axis in range(left.ndim) if axis not in (*left_batch, *left_summed)]
    right_own = [axis for axis in range(right.ndim) if axis not in (*right_batch, *right_summed)]
    shape = [left.shape[axis] for axis in (*left_batch, *left_own)] + [right.shape[axis] for axis in right_own]
    rows = _grouped(left, left_batch, left_own, left_summed)
    columns = _grouped(right, right_batch, right_summed, right_own)
    return np.einsum("brs,bsc->brc", rows, columns).reshape(shape)  # BLAS would leave its threads spinning


def _grouped(array: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
    """With one axis for each group of axes."""
    order = [axis for group in groups for axis in group]
    return array.transpose(order).reshape([prod(array.shape[axis] for axis in group) for group in groups])


_ON_ANY_TYPE: dict[str, Kernel] = {
    "stage": _unchanged,
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "squeeze": lambda parameters, array: array.squeeze(tuple(parameters["dimensions"])),
    "transpose": lambda parameters, array: array.transpose(parameters["permutation"]),
    "rev": lambda parameters, array: np.flip(array, tuple(parameters["dimensions"])),
    "concatenate": lambda parameters, *arrays: np.concatenate(arrays, parameters["dimension"]),
    "add": _plain(np.add),
    "add_any": _plain(np.add),
    "sub": _plain(np.subtract),
    "neg": _plain(np.negative),
    "abs": _plain(np.abs),
    "max": _plain(np.maximum),
    "min": _plain(np.minimum),
    "eq": _plain(np.equal),
    "ne": _plain(np.not_equal),
    "lt": _plain(np.less),
    "le": _plain(np.less_equal),
    "gt": _plain(np.greater),
    "ge": _plain(np.greater_equal),
    "and": _plain(np.bitwise_and),
    "or": _plain(np.bitwise_or),
    "not": _plain(np.invert),
}
_ON_FLOATS: dict[str, Kernel] = {
    "mul": _flushing(_plain(np.multiply)),
    "div": _flushing(_plain(np.divide)),
    "square": _flushing(_plain(np.square)),
    "pow": _flushing(_plain(np.power)),
    "integer_pow": _flushing(lambda parameters, array: array ** parameters["y"]),
    "exp": _flushing(_plain(np.exp)),
    "logistic": _flushing(lambda parameters, array: 1 / (1 + np.exp(-array))),
    "expm1": _plain(np.expm1),
    "log": _plain(np.log),
    "log1p": _plain(np.log1p),
    "sqrt": _plain(np.sqrt),
    "rsqrt": lambda parameters, array: 1 / np.sqrt(array),
    "tanh": _plain(np.tanh),
    "sin": _plain(np.sin),
    "cos": _plain(np.cos),
    "dot_general": _product,
    # Along any axis but the last, NumPy adds in order, and its rounding would pile up.
    "reduce_sum": lambda parameters, array: array.sum(tuple(parameters["axes"]), np.float64),
    "reduce_max": lambda parameters, array: array.max(tuple(parameters["axes"]), initial=-np.inf),
}
