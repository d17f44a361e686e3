"""The weights of a frozen graph, which are its constants."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.core import dtypes, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.composites import MINIMUM, SCALE, Quantization
from bridge.core.errors import FormatError
from bridge.core.lazy import np
from bridge.core.sources import Source
from bridge.core.tensor import TensorRecord
from bridge.formats import exported_weights
from bridge.formats.tensorflow import flat_graph, graph_constants, graph_file, protobufs
from bridge.formats.tensorflow.flat_graph import FlatGraph, GraphOp
from bridge.storage.location import Location

_ONCE_A_VARIABLE = ("/read", "ReadVariableOp", "/resource")  # how freezing leaves a constant or its reader named


def read(file: Location, format: str) -> CheckpointRecord:
    graph = FlatGraph.of_graph(file, graph_file.read(file, graph_file.GraphDef).message)
    for op in graph.ops:
        dtype = graph_file.attribute(op.node, "dtype").type if op.kind in flat_graph.VARIABLES else 0
        if dtypes.is_inexact(protobufs.DTYPES.get(dtype, "")):
            raise FormatError(
                f"{file} is a graph that was not frozen: it names the variable {op.name!r}, and has no values for it. "
                "Open the checkpoint that was saved with it"
            )
    tensors = records([op for op in graph.ops if op.kind == "Const"], graph.ops, file)
    if not tensors:
        raise FormatError(f"{file} is a graph with no weights among its constants. Open the model's checkpoint")
    return CheckpointRecord(format, str(file), tensors, tree.arrange(tensors, file))


def records(constants: Sequence[GraphOp], ops: Sequence[GraphOp], file: Location) -> list[TensorRecord]:
    """Each under its node's name. Shapes, axes and the scalars that were never variables are part of the program."""
    were_variables = {op.origin(0) for op in ops if op.name.endswith(_ONCE_A_VARIABLE)}
    dequantizers = {op.origin(0): op for op in ops if op.kind == "Dequantize"}
    weights: dict[tuple[str, bytes], tuple[GraphOp, Source]] = {}
    for constant in constants:
        source = graph_constants.source_of(constant.node, file)
        was_variable = constant in were_variables or constant.name.endswith(_ONCE_A_VARIABLE)
        if exported_weights.looks_like_one(source) or (was_variable and dtypes.is_inexact(source.dtype)):
            # A function that is called with other arguments has the same nodes.
            weights.setdefault((constant.name, constant.node.SerializeToString()), (constant, source))
    tensors = []
    names = tree.distinct(name for name, _ in weights)
    for name, (constant, source) in zip(names, weights.values(), strict=True):
        tensors.append(TensorRecord(name, source, tree.split(name), name, is_fixed=True))
        if source.dtype in dtypes.QUANTIZED:
            parts = _scale_and_minimum(tensors[-1], dequantizers.get(constant), file)
            tensors[-1].quantization = None if parts else Quantization(source)
            tensors += exported_weights.quantization_parts(name, parts)
    exported_weights.check_total(tensors, file.size() or 0, file)
    return tensors


def _scale_and_minimum(codes: TensorRecord, op: GraphOp | None, file: Location) -> dict[str, float]:
    """As TF's Dequantize has them. Nothing, for a way of quantizing that TF's tools for frozen graphs do not use."""
    if op is None:
        return {}
    mode = flat_graph.text_attribute(op, "mode") or "MIN_COMBINED"
    ends = [graph_constants.source_of(end.node, file) for end in op.origins()[1:] if end.kind == "Const"]
    if mode not in ("MIN_COMBINED", "MIN_FIRST") or [(end.shape, end.dtype) for end in ends] != [((), "float32")] * 2:
        return {}
    low, high = (float(end.read()) for end in ends)
    allowed = np.iinfo(codes.dtype)
    scale = (high - low) / (allowed.max - allowed.min)
    if mode == "MIN_FIRST" and scale:  # which keeps zero exact
        low = float(np.trunc(low / scale + np.copysign(0.5, low / scale))) * scale
    return {SCALE: scale, MINIMUM: low - allowed.min * scale}
