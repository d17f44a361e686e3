"""Low-rank adapters that only one model has. The other has them in its kernels, or not yet."""

from __future__ import annotations

from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.layer_nodes import Node
from bridge.migration.trace.weight_use import WeightRole


def offsets(graph: LayerGraph, other: LayerGraph) -> set[int]:
    """Of both factors of each: two narrow layers in a row, of sizes that the other model lacks, beside a third."""
    known = {node.signature for node in other.nodes}
    beside_a_kernel = set()
    for summands, _ in graph.uses.sums:
        kernels = {summand.use for summand in summands if summand.use.role is WeightRole.KERNEL}
        if len(kernels) > 1:
            beside_a_kernel |= kernels
    found = set()
    for up in graph.kernels:
        down = _only_source(up)
        if down is None or not known.isdisjoint([up.signature, down.signature]) or up.width <= len(up.use.inputs):
            continue
        if up.use in beside_a_kernel or down.role is WeightRole.TABLE:
            found |= {down.use.offset, up.use.offset}
    return found


def _only_source(kernel: Node) -> Node | None:
    """The kernel or the table whose results are all that this one reads."""
    if len(kernel.parents) == 1:
        (parent,) = kernel.parents
        return parent if all(child.use is kernel.use for child in parent.children) else None
    tables = [node for node in kernel.attached if node.role is WeightRole.TABLE and kernel in node.children]
    return tables[0] if len(tables) == 1 and not kernel.parents else None
