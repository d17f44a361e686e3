"""The inputs and kernels that only one model of a pair has, as rows of a check's table."""

from __future__ import annotations

from collections.abc import Iterator

from bridge.core.errors import some
from bridge.migration.by_dataflow import ports
from bridge.migration.check import convolution_causes
from bridge.migration.check.causes import Row
from bridge.migration.check.checked_pair import CheckedPair
from bridge.migration.check.thresholds import before_reshapes, is_only_looked_up
from bridge.migration.trace.input_kinds import upstream
from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.operations import GatherOp, OpaqueOp, Pointwise, applies
from bridge.migration.trace.weight_use import WeightRole


def unread_inputs(pair: CheckedPair) -> Iterator[Row]:
    """Those that only the source's outputs depend on. A flag or a key may be there for dropout alone."""
    source, target = (graph.program for graph in pair.graphs)
    read = [upstream(program, [port.value for port in program.outputs]) for program in (source, target)]
    for ours, theirs in ports.paired(source.inputs, target.inputs).sure:
        array = pair.inputs.traced[0][source.inputs.index(ours)]
        is_flag = array.shape == () and array.dtype.kind == "b"
        if ours.value in read[0] and theirs.value not in read[1] and not is_flag and not pair.draws[0]:
            yield f"the input {ours.label}", f"{pair.sides[0]} reads it, and {pair.sides[1]} does not"


def lone_mask(pair: CheckedPair) -> Iterator[Row]:
    """Where one takes words and the other their ids, no probe can pad both."""
    if pair.inputs.differ and not pair.hides_layers:
        for side, (graph, other) in enumerate((pair.graphs, pair.graphs[::-1])):
            ignores_ids = all(is_only_looked_up(other, position) for position in range(len(other.program.inputs)))
            if ignores_ids and _masks_an_id(graph):
                yield "padding", f"{pair.sides[side]} masks an id that it looks up, and {pair.sides[1 - side]} does not"


def _masks_an_id(graph: LayerGraph) -> bool:
    program = graph.program
    lookups = [call.data for node in graph.others if node.role is WeightRole.TABLE for call in node.calls]
    computed = upstream(program, [port.value for port in program.outputs], (GatherOp,))
    ids = upstream(program, lookups, (OpaqueOp,))
    comparisons = [op for op in program.ops if applies(op, Pointwise.COMPARE) and op.output in computed]
    return any(value in ids and graph.has_data(value) for op in comparisons for value in op.inputs)


def lone_layers(pair: CheckedPair) -> Iterator[Row]:
    """The kernels that have no partner, unless that may be inside a call that no trace shows."""
    if pair.hides_layers:
        return
    groups = []
    for side, graph in zip(pair.sides, pair.graphs, strict=True):
        lone = [node for node in graph.kernels if node not in pair.structure.match_of]
        if lone:
            yield f"only {side} has", some(list(dict.fromkeys(node.layer for node in lone)))
            groups.append(convolution_causes.groups_of(graph, lone[0]))
    tied = [node for node in pair.graphs[0].kernels if node in pair.structure.match_of and node not in pair.partner]
    if tied:
        yield "not told apart", some(list(dict.fromkeys(node.layer for node in tied)))
    if len(groups) == 2 and all(groups) and groups[0] != groups[1]:
        yield (
            "",
            f"a convolution's number of groups is {groups[0]} in {pair.sides[0]} and {groups[1]} in {pair.sides[1]}",
        )
    resets_first = list(map(_resets_before_a_kernel, pair.graphs))
    if groups and resets_first[0] != resets_first[1]:
        before, after = pair.sides if resets_first[0] else pair.sides[::-1]
        yield "", f"a GRU's reset gate comes before its kernel in {before}, and not in {after}: see reset_after"


def _resets_before_a_kernel(graph: LayerGraph) -> bool:
    """Whether a recurrent kernel reads a gate times a sum, which is how a GRU's state is made."""
    program = graph.program
    for node in graph.kernels:
        read = node.calls[-1].data
        product = None if read is None or len(node.calls) < 2 else program.op_of.get(before_reshapes(program, read))
        if product is not None and applies(product, Pointwise.MULTIPLY):
            factors = [program.op_of.get(value) for value in product.inputs]
            has_gate = any(applies(op, Pointwise.SIGMOID) for op in factors)
            if has_gate and any(applies(op, Pointwise.ADD) for op in factors):
                return True
    return False
