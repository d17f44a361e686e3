"""What the graph in TF's files shows of each kernel's layer, where no configuration does. It is only parsed."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, parsing
from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow import flat_graph, graph_file
from bridge.formats.tensorflow.flat_graph import GraphOp, Reach
from bridge.formats.tensorflow.graph_state import ServedGraph
from bridge.formats.tensorflow.tf_formats import FrozenGraph, SavedModel
from bridge.migration.by_name.layers import Settings
from bridge.migration.trace import stored_graphs

_CLASSES = {
    "Conv2D": "Conv2D", "Conv2DBackpropInput": "Conv2DTranspose", "DepthwiseConv2dNative": "DepthwiseConv2D",
    "Conv3D": "Conv3D", "Conv3DBackpropInputV2": "Conv3DTranspose",
}  # fmt: skip
_PART = re.compile(r"/part_[0-9]+$")
PARTITIONS = "partitions"
_OUTPUTS_FIRST = "ab,cb->ac"


def settings(checkpoint: CheckpointRecord) -> Settings:
    """Of the layers that use their kernels in only one way. They are hints, so a graph that does not parse has none."""
    uses = defaultdict(list)
    with suppress(BridgeError), parsing(checkpoint.path):
        for kernel, use in _uses(checkpoint):
            uses[kernel.name if PARTITIONS in use else kernel.name.rpartition("/")[0]].append(use)
    return {layer: found[0] for layer, found in uses.items() if all(use == found[0] for use in found)}


def _uses(checkpoint: CheckpointRecord) -> Iterator[tuple[TensorRecord, dict[str, Any]]]:
    served = _served_graph(checkpoint)
    if served is None:
        return
    for op in served.graph.served:
        looks_up = "Gather" in op.kind
        if not (looks_up or op.kind == "MatMul" or op.kind in _CLASSES) or "gradients" in op.name:
            continue
        given = op.origin(0 if looks_up else 1)
        is_transposed = given is not None and given.kind == "Transpose"
        given = given.origin(0) if given and is_transposed else given
        if given is None:
            continue
        whole = _PART.sub("", given.name)
        if whole != given.name and looks_up and whole in served.by_key:
            yield served.by_key[whole], {PARTITIONS: _strategy(op)}
        elif kernel := served.by_key.get(given.name) if given.kind == "Const" else served.variable(given):
            yield kernel, _shown_by(op, is_transposed, len(kernel.shape))


def _strategy(lookup: GraphOp) -> str:
    """How TF1 spreads ids over the parts of a table."""
    partition = lookup.origin(1)
    part = partition.origin(1) if partition and partition.kind == "DynamicPartition" else None
    return "mod" if part and part.kind in ("FloorMod", "Mod") else "div"


def _shown_by(op: GraphOp, is_transposed: bool, rank: int) -> dict[str, Any]:
    if op.kind == "MatMul" and rank == 2 and is_transposed != graph_file.attribute(op.node, "transpose_b").b:
        return {"equation": _OUTPUTS_FIRST}
    if op.kind not in _CLASSES or is_transposed:
        return {}
    has_channels_first = flat_graph.text_attribute(op, "data_format").startswith("NC")
    # With them last, the image may still be transposed before it is flattened.
    return {"class": _CLASSES[op.kind]} | ({"data_format": "channels_first"} if has_channels_first else {})


def _served_graph(checkpoint: CheckpointRecord) -> ServedGraph | None:
    if checkpoint.convention or (file := stored_graphs.file_of(checkpoint)) is None:
        return None
    if checkpoint.format == FrozenGraph.name:
        stored = graph_file.read(file, graph_file.GraphDef)
        metas = [graph_file.MetaGraphDef(graph_def=stored.message)]
    elif checkpoint.format == SavedModel.name:
        stored = graph_file.read(file, graph_file.SavedModelDef)
        metas = stored.message.meta_graphs
    else:
        stored = graph_file.read(file, graph_file.MetaGraphDef)
        metas = [stored.message]
    return ServedGraph(stored, metas[0], checkpoint, Reach.ENTRIES) if metas else None
