"""The stacks of experts that one model computes in one product, and the other in another way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from bridge.migration.trace.layer_graph import LayerGraph


def summed(graph: LayerGraph, other: LayerGraph) -> dict[int, int]:
    """By offset, the products that also sum over their experts where the other model's do not, with how many."""
    surplus = _surplus(graph, other)
    counts = {}
    for node in graph.kernels:
        size, width = node.signature
        if surplus[node.signature] < 0 and len(node.use.input_sizes) == 2:
            for count in node.use.input_sizes:
                if surplus[size // count, width] >= count or surplus[size, width * count] > 0:
                    counts[node.use.offset] = count
    return counts


def listed(graph: LayerGraph, other: LayerGraph) -> Collection[int]:
    """The offsets of the stacks, with their biases, of which the other model has each slice as a layer."""
    surplus = _surplus(graph, other)
    offsets: set[int] = set()
    for node in graph.kernels:
        size, width = node.signature
        count = node.use.stack_size
        if count > 1 and surplus[node.signature] < 0 and surplus[size // count, width // count] >= count:
            biases = [bias for bias in node.attached if bias.summed_with and bias.use.stack_size == count]
            offsets.update(member.use.offset for member in (node, *biases))
    return offsets


def _surplus(graph: LayerGraph, other: LayerGraph) -> Counter[tuple[int, int]]:
    """How many more kernels of each size the other model has."""
    surplus = Counter(node.signature for node in other.kernels)
    surplus.subtract(node.signature for node in graph.kernels)
    return surplus
