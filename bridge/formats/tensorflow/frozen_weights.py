"""The weights of a frozen graph, which are its constants."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.core import dtypes, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.composites import MINIMUM, SCALE, Quantization
from bridge.core.errors import FormatError, some
from bridge.core.lazy import np
from bridge.core.sources import Source
from bridge.core.static_state import Group
from bridge.core.tensor import TensorRecord
from bridge.formats import exported_weights
from bridge.formats.tensorflow import flat_graph, graph_constants, graph_file, graph_numbers, keras_operations
from bridge.formats.tensorflow.flat_graph import FlatGraph, GraphOp
from bridge.keras_model import model_numbers
from bridge.storage.location import Location

_ONCE_A_VARIABLE = ("/read", "ReadVariableOp", "/resource")  # how freezing leaves a constant or its reader named


def read(file: Location, format: str) -> CheckpointRecord:
    graph = FlatGraph.of_graph(file, graph_file.read(file, graph_file.GraphDef).message)
    constants = [op for op in graph.ops if op.kind == "Const"]
    tensors = records(constants, graph.ops, file)
    variables = [op.name for op in graph.ops if op.kind in flat_graph.VARIABLES and _holds_floats(op)]
    if variables and not any(_was_a_variable(constants, graph.ops)):
        raise FormatError(
            f"{file} is a graph that was not frozen: it names the variable {variables[0]!r}, and has no values for it. "
            "Open the checkpoint that was saved with it"
        )
    if not tensors or _is_stripped(graph):
        raise FormatError(
            f"{file} is a graph with no weights among its constants. Open the model's checkpoint, or the frozen graph "
            "or the manifest of weights that came with it"
        )
    found = CheckpointRecord(format, str(file), tensors, tree.arrange(tensors, file), numbers=numbers(graph, file))
    if variables:  # as the state of a recurrent layer is
        found.left_behind = (f"the variables that were not frozen, and have no values here: {some(variables)}",)
    return found


def numbers(graph: FlatGraph, file: Location) -> tuple[str, ...]:
    """Its weights become variables again, so that what is outside them can be told. Ask for its records first."""
    weights = _weights([op for op in graph.ops if op.kind == "Const"], graph.ops, file)
    were_variables = _was_a_variable([constant for constant, _ in weights], graph.ops)
    tells_which = any(were_variables)
    for (constant, source), was_variable in zip(weights, were_variables, strict=True):
        may_be_a_statistic = tells_which and not was_variable and sum(size > 1 for size in source.shape) < 2
        if not may_be_a_statistic:
            constant.kind = "Variable"
    layers: list[Group] = [(norm.layer, {}) for norm in keras_operations.statistics(graph.served)]
    found = graph_numbers.flattened(graph_numbers.uses(graph, file, layers, is_keras=True))
    return model_numbers.lines(found, graph_numbers.marks_of(found))


def _weights(constants: Sequence[GraphOp], ops: Sequence[GraphOp], file: Location) -> list[tuple[GraphOp, Source]]:
    """Shapes, axes and the scalars that were never variables are part of the program."""
    found = []
    for constant, was_variable in zip(constants, _was_a_variable(constants, ops), strict=True):
        source = graph_constants.source_of(constant.node, file)
        if exported_weights.looks_like_one(source) or (was_variable and dtypes.is_inexact(source.dtype)):
            found.append((constant, source))
    return found


def _holds_floats(variable: GraphOp) -> bool:
    return dtypes.is_inexact(graph_constants.type_attribute(variable.node, "dtype"))


def _was_a_variable(constants: Sequence[GraphOp], ops: Sequence[GraphOp]) -> list[bool]:
    read = {op.origin(0) for op in ops if op.name.endswith(_ONCE_A_VARIABLE)}
    return [constant in read or constant.name.endswith(_ONCE_A_VARIABLE) for constant in constants]


def _is_stripped(graph: FlatGraph) -> bool:
    """OpenCV's tools take the weights' nodes out. TensorFlow.js once took their values, which leaves zeros."""
    tensors = [graph_file.attribute(op.node, "value").tensor for op in graph.ops if op.kind == "Const"]
    floats = [tensor for tensor in tensors if dtypes.is_inexact(graph_constants.dtype_of(tensor))]
    matrices = [tensor for tensor in floats if sum(dim.size > 1 for dim in tensor.tensor_shape.dim) > 1]
    lacks_nodes = any(None in op.inputs for op in graph.top.values())
    has_values = not all(map(graph_constants.repeats_one_value, matrices))
    return not has_values and (lacks_nodes or not all(tensor.float_val for tensor in matrices))


def records(constants: Sequence[GraphOp], ops: Sequence[GraphOp], file: Location) -> list[TensorRecord]:
    """Each under its node's name."""
    dequantizers = {op.origin(0): op for op in ops if op.kind == "Dequantize"}
    # A function that is called with other arguments has the same nodes.
    weights = {(op.name, op.node.SerializeToString()): (op, source) for op, source in _weights(constants, ops, file)}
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
    """As TF's Dequantize has them. Nothing for a range that is computed, or that each channel has by itself."""
    if op is None:
        return {}
    mode = flat_graph.text_attribute(op, "mode") or "MIN_COMBINED"
    ends = [graph_constants.source_of(end.node, file) for end in op.origins()[1:] if end.kind == "Const"]
    if [(end.shape, end.dtype) for end in ends] != [((), "float32")] * 2:
        return {}
    low, high = (float(end.read()) for end in ends)
    allowed = np.iinfo(codes.dtype)
    if mode == "SCALED":
        least = allowed.min + graph_file.attribute(op.node, "narrow_range").b
        return {SCALE: max(low / least, high / allowed.max) if allowed.min else high / allowed.max}
    scale = (high - low) / (allowed.max - allowed.min)
    if mode == "MIN_FIRST" and scale:  # which keeps zero exact
        low = float(np.trunc(low / scale + np.copysign(0.5, low / scale))) * scale
    return {SCALE: scale, MINIMUM: low - allowed.min * scale}
