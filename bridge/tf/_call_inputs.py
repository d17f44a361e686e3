"""The inputs of a traced call: the arrays in their nest, and how to put others in their places."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from bridge.tf import _private

_SIZE_OF_AN_OPEN_AXIS = 2  # more than one, so that the axis is not taken for a broadcast


class CallInputs:
    """`arrays` are NumPy copies, or specs with no open axis. `labels` are their paths in the nest."""

    def __init__(self, nest: Any) -> None:
        self._nest = nest
        self._leaves: list[Any] = []
        self._positions: list[int] = []
        self.labels: list[str] = []
        self.arrays: list[Any] = []
        for position, (path, leaf) in enumerate(_private.leaves_with_paths(nest)):
            self._leaves.append(leaf)
            if (array := _array_of(leaf)) is not None:
                self._positions.append(position)
                self.labels.append(label_of(path))
                self.arrays.append(array)

    @property
    def are_real(self) -> bool:
        return not any(isinstance(array, tf.TensorSpec) for array in self.arrays)

    def narrow(self) -> None:
        """NumPy's default is float64, which an eager call would convert and a traced one would refuse."""
        for position, array in enumerate(self.arrays):
            if isinstance(array, np.ndarray) and array.dtype == np.float64:
                self.arrays[position] = array.astype(np.float32)

    def nested(self, arrays: Sequence[Any]) -> Any:
        leaves = list(self._leaves)
        for position, array in zip(self._positions, arrays, strict=True):
            leaves[position] = array
        return tf.nest.pack_sequence_as(self._nest, leaves)


def label_of(path: Sequence[object]) -> str:
    return "/".join(map(str, path))


def gathered(tensor: Any) -> np.ndarray:
    if dtensor.is_dtensor(tensor):
        replicated = dtensor.Layout.replicated(dtensor.fetch_layout(tensor).mesh, tensor.shape.rank)
        tensor = dtensor.unpack(dtensor.relayout(tensor, replicated))[0]
    return np.array(tensor.numpy(), object if tensor.dtype == tf.string else None)


def _array_of(leaf: Any) -> Any:
    """None for what is no array."""
    if isinstance(leaf, tf.TensorSpec):
        return tf.TensorSpec([size or _SIZE_OF_AN_OPEN_AXIS for size in leaf.shape], leaf.dtype)
    if isinstance(leaf, tf.Tensor):
        return gathered(leaf)
    if hasattr(leaf, "__array__"):
        return np.array(leaf)
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not tf.is_tensor(leaf):  # JAX's ShapeDtypeStruct
        return tf.TensorSpec(leaf.shape, leaf.dtype)
    return None
