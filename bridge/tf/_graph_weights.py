"""The tensors of a graph's files that the graph has as constants, and that a port may well have as weights."""

from __future__ import annotations

from collections import defaultdict
from math import prod

import numpy as np

from bridge.core import dtypes, static_state
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.tensor import TensorRecord


class ConstantWeights:
    """A frozen graph's weights go by their nodes. A Normalization layer's statistics and baked tables go by values."""

    def __init__(self, checkpoint: CheckpointRecord) -> None:
        self._by_node: dict[str, TensorRecord] = {}
        self._by_size: dict[int, list[TensorRecord]] = defaultdict(list)
        for tensor in checkpoint.tensors:
            if not dtypes.is_inexact(tensor.source.dtype):
                continue
            leaves = {name.rpartition("/")[2] for name in (tensor.name, *tensor.aliases)}
            is_table = "static-constant" in leaves and sum(size > 1 for size in tensor.shape) > 1
            if tensor.is_fixed and not static_state.is_static(tensor):
                self._by_node[tensor.key] = tensor
            elif is_table or leaves & {"mean", "variance"}:
                self._by_size[prod(tensor.shape)].append(tensor)

    def held_by(self, node: str, array: np.ndarray) -> TensorRecord | None:
        """Nodes of different functions may share a name. Zeros and ones are a mask, or equal a weight by chance."""
        named = self._by_node.get(node)
        if named is not None and named.shape == array.shape and _holds(named, array):
            return named
        alike = [tensor for tensor in self._by_size.get(array.size, ()) if array.ndim and _holds(tensor, array)]
        return alike[0] if len(alike) == 1 and not np.isin(array, (0, 1)).all() else None


def _holds(tensor: TensorRecord, array: np.ndarray) -> bool:
    return tensor.dtype == array.dtype and tensor.read().tobytes() == array.tobytes()
