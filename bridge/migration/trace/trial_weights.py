"""Seeded random weights on which a model computes something lively. A fresh one's zeros and ones hide mistakes."""

from __future__ import annotations

from collections.abc import Collection
from math import prod, sqrt

import numpy as np

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.sources import InMemory
from bridge.core.tensor import TensorRecord
from bridge.migration.trace.layer_graph import LayerGraph, Node
from bridge.migration.trace.traces import Weights
from bridge.migration.trace.weight_use import WeightRole

_RANGES = {
    WeightRole.TABLE: (-1.5, 1.5),
    WeightRole.BIAS: (-0.3, 0.3),
    WeightRole.MEAN: (-0.3, 0.3),
    WeightRole.SCALE: (0.6, 1.2),
    WeightRole.VARIANCE: (0.7, 1.3),
    WeightRole.OTHER: (0.2, 0.8),
}


def random_values(node: Node, size: int, *seed: int) -> np.ndarray:
    """A kernel keeps the size of what goes through it."""
    if node.is_kernel:
        high = sqrt(3 * node.width / node.place.size)
        low = -high
    elif node.role is WeightRole.OTHER and len(node.place.shape) > 1:
        # It may be a kernel inside an opaque call, and positive values would saturate all that follows it.
        high = sqrt(3 * node.place.shape[-1] / max(1, node.place.size))
        low = -high
    else:
        low, high = _RANGES[node.role]
    values = np.random.default_rng(seed).random(size, np.float32)
    values *= high - low
    values += low
    return values


def random_weights(graph: LayerGraph, state: CheckpointRecord, hides_roles: bool = False) -> Weights:
    """For each tensor of floats that acts as a layer. Where a call hides what a vector is, its signs must tell."""
    weights = {}
    for number, node in enumerate(graph.nodes):
        tensor = state[node.place.tensor]
        if tensor.name not in weights and dtypes.is_inexact(tensor.source.dtype):
            if hides_roles and len(tensor.shape) == 1:
                own = values_of(tensor)
                role = WeightRole.VARIANCE if own.any() and (own >= 0).all() else WeightRole.BIAS
                values = np.random.default_rng(number).uniform(*_RANGES[role], tensor.shape)
            else:
                values = random_values(node, prod(tensor.shape), number)
            weights[tensor.name] = values.reshape(tensor.shape).astype(tensor.dtype, copy=False)
    return weights


def completed(weights: Weights, names: Collection[str], state: CheckpointRecord) -> Weights:
    """With the model's own values for the rest."""
    return {name: weights[name] if name in weights else values_of(state[name]) for name in names}


def values_of(tensor: TensorRecord) -> np.ndarray:
    """Not to be changed: values that are in memory are not copied."""
    if isinstance(tensor.source, InMemory):
        return tensor.source.decode().view(tensor.dtype)
    return tensor.read()
