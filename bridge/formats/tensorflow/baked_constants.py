"""The arrays that a graph computes with beside its variables, such as a frozen embedding or a list of labels."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from math import prod
from typing import Any

from bridge.core import limits
from bridge.core.sources import Source
from bridge.core.static_state import CONSTANT, STRINGS, Group
from bridge.formats.tensorflow import flat_graph, graph_constants, graph_file, stablehlo
from bridge.formats.tensorflow.flat_graph import Body, GraphOp
from bridge.formats.unreadable import Unreadable
from bridge.reads import views
from bridge.storage.location import Location

# What these take is a first value, or text that is part of the program.
_NO_USES = ("Assign", "Save", "Restore", "Assert", "Parse", "InitializeTable", "LookupTableImport", "DecodeProto")
_OF_A_SAVER = ("tensor_names", "shape_and_slices")
_SAMPLED = 256  # values, at each of a few places


def may_have_any(graph_def: Any) -> bool:
    """Is much quicker than opening up the graph's functions."""
    for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
        if any(node.op == flat_graph.COMPILED_CALL or (node.op == "Const" and _is_array(node)) for node in nodes):
            return True
    return False


def _is_array(node: Any, is_an_output: bool = False) -> bool:
    """Not a shape, a list of axes, a number in a formula, or what `tf.zeros` makes."""
    tensor = graph_file.attribute(node, "value").tensor
    count = prod(dim.size for dim in tensor.tensor_shape.dim)
    if count < 2 or str(node.name).endswith(_OF_A_SAVER):
        return False
    is_data = is_an_output or _is_no_shape(graph_constants.dtype_of(tensor), count)
    return is_data and not graph_constants.repeats_one_value(tensor)


def _is_no_shape(dtype: str, count: int) -> bool:
    return count > limits.RANK or (count > 1 and dtype not in ("int32", "int64"))


def groups(
    ops: Sequence[GraphOp], known: Iterable[Source], file: Location, entries: Sequence[Body] = ()
) -> list[Group]:
    """Each under the name of the layer that uses it, unless it is among the `known`. `entries` may return some."""
    outputs = dict(_returned(entries))
    users = {constant: [op] for constant, op in outputs.items()}
    for op in ops:
        if op.kind not in flat_graph.COPIES:
            for constant in op.origins():
                if constant.kind == "Const":
                    users.setdefault(constant, []).append(op)
    seen = set(map(sample, known))
    best: dict[Hashable, tuple[GraphOp, Source]] = {}  # each function that is traced may have its own copy
    for constant, using in users.items():
        if not _is_array(constant.node, constant in outputs) or any(op.kind.startswith(_NO_USES) for op in using):
            continue
        source = graph_constants.source_of(constant.node, file)
        user = max(using, key=_tells_a_layer)
        key = sample(source)
        if key not in seen and (key not in best or _tells_a_layer(user) > _tells_a_layer(best[key][0])):
            best[key] = (user, source)
    for op in ops:
        if op.kind == flat_graph.COMPILED_CALL:
            module = graph_file.attribute(op.node, "module").s
            for source in stablehlo.arrays(module, stablehlo.FLOATS | stablehlo.DISCRETE):
                if _is_no_shape(source.dtype, prod(source.shape)) and (key := sample(source)) not in seen:
                    best.setdefault(key, (op, source))
    found = []
    for user, source in best.values():
        owner = user.layer or user.name
        if source.dtype == "string":  # as a list, which every format can hold
            found.append((owner, {STRINGS: views.reshaped(source, (prod(source.shape),))}))
        else:
            found.append((owner, {CONSTANT: source}))
    return found


def _returned(entries: Sequence[Body]) -> Iterator[tuple[GraphOp, GraphOp]]:
    """Each with the operation that gives it out. A signature only calls the function that was written."""
    calls = [op for entry in entries for op in entry.ops if op.kind.endswith("PartitionedCall")]
    for body in (*entries, *(body for call in calls for body in call.bodies)):
        used = {given for op in body.ops for given in op.inputs}
        for op in body.ops:
            constant = op.origin(0) if op.kind == "Identity" and op not in used else None
            if constant is not None and constant.kind == "Const":
                yield constant, op


def _tells_a_layer(op: GraphOp) -> tuple[bool, bool]:
    return not op.kind.endswith("PartitionedCall"), bool(op.scope)


def sample(source: Source) -> Hashable:
    """Enough to know a copy by, without reading a large constant whole."""
    if isinstance(source, Unreadable):
        return source
    count = prod(source.shape)
    flat = views.reshaped(source, (count,))
    starts = range(0, count, max(_SAMPLED, count // 8))
    pieces = [flat.read(((start, min(count, start + _SAMPLED)),)) for start in starts]
    return count, tuple(tuple(piece) if piece.dtype == object else piece.tobytes() for piece in pieces)
