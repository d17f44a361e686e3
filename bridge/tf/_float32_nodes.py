"""TF's operations in true float32, whatever the model's precision: in bfloat16 or TF32, rounding hides faults."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from bridge.migration.trace.program import rounded_counts, rounding_of

_NARROW = {dtype.as_datatype_enum: dtype for dtype in (tf.bfloat16, tf.float16)}
# These have their types built in, so they get what they expect. The values name the attribute that says what that is.
_FIXED_TYPES = {"Const": "", "Bitcast": "T", "XlaCallModule": "Tin", "EagerPyFunc": "Tin", "PyFunc": "Tin"}


@contextmanager
def without_tensor_float_32() -> Iterator[None]:
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def widened(tensor: Any) -> Any:
    return tf.cast(tensor, tf.float32) if tensor.dtype.as_datatype_enum in _NARROW else tensor


def rounding_in(node: Any) -> float:
    """The unit of rounding of a node that has a narrow type, and otherwise zero."""
    units = [0.0]
    for attribute in node.attr.values():
        units += [rounding_of(_NARROW[code].name) for code in (attribute.type, *attribute.list.type) if code in _NARROW]
    return max(units)


def widened_node(node: Any) -> Any:
    """A copy of a node, with float32 for each narrow type."""
    if node.op in _FIXED_TYPES:
        return node
    copy = type(node)()
    copy.CopyFrom(node)
    for attribute in copy.attr.values():
        if attribute.type in _NARROW:
            attribute.type = tf.float32.as_datatype_enum
        for position, code in enumerate(attribute.list.type):
            if code in _NARROW:
                attribute.list.type[position] = tf.float32.as_datatype_enum
    return copy


def on_float32(node: Any, run: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """Lets the kernel of a node that could not be widened take and give float32."""
    if not _FIXED_TYPES.get(node.op):
        return run
    declared = node.attr[_FIXED_TYPES[node.op]]
    codes = list(declared.list.type) or [declared.type]

    def run_narrow(*tensors: Any) -> Sequence[Any]:
        narrowed = [tf.cast(t, _NARROW[code]) if code in _NARROW else t for t, code in zip(tensors, codes, strict=True)]
        return [widened(result) for result in run(*narrowed)]

    return run_narrow


def rounding_counts(node: Any, run: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """`node` is as the model has it."""
    dtype = _NARROW.get(node.attr["DstT"].type) if node.op == "Cast" else None
    if dtype is None:
        return run

    def run_and_round(*tensors: Any) -> Sequence[Any]:
        (wide,) = run(*tensors)
        rounded = rounded_counts(wide.numpy(), dtype.as_numpy_dtype)
        return [wide if rounded is None else tf.constant(rounded)]

    return run_and_round
