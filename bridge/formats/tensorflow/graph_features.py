"""The order in which a graph's function joins its features, or gives its results."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from math import prod

from bridge.core import limits
from bridge.formats.tensorflow import compiled_layers, graph_constants
from bridge.formats.tensorflow.flat_graph import COMPILED_CALL, Body, GraphOp
from bridge.formats.tensorflow.graph_dependence import INPUTS, Dependence, Stage
from bridge.formats.tensorflow.mlir_bytecode import Item
from bridge.keras_model import feature_order, model_numbers
from bridge.keras_model.feature_order import FeatureStep
from bridge.keras_model.model_numbers import OF_A_COMPILED_CALL, Number, NumberUse, Standing
from bridge.storage.location import Location

_JOINS = ("ConcatV2", "Pack", "SparseCross")
_LEFT_BY_FREEZING = "unused_control_flow_input"
_LOOKUP = "LookupTableFindV2"
SPLITS = ("Unpack", "Split", "SplitV")


def arguments_of(body: Body) -> dict[Hashable, str]:
    placeholders = {op.name: op for op in body.ops if op.kind in INPUTS and not op.name.startswith(_LEFT_BY_FREEZING)}
    arguments: dict[Hashable, str] = {placeholders.get(name, name): name for name in body.inputs}
    if not arguments:  # TF1's graphs do not order theirs
        arguments = {placeholders[name]: name for name in sorted(placeholders)}
    return arguments


def given_to(body: Body, arguments: Sequence[Item]) -> dict[str, Item]:
    """By the names of its arguments. A call may pass more before them."""
    return dict(zip(list(arguments_of(body).values())[::-1], arguments[::-1], strict=False))


def results_of(body: Body) -> list[GraphOp]:
    """TF numbers them in their keys' order."""
    return _by_names(body, [name.partition(":")[0] for name in body.results])


def ends_of(body: Body) -> list[GraphOp]:
    """A frozen graph does not name its results, so there they are what nothing takes."""
    taken = {given for op in body.ops for given in op.inputs}
    return results_of(body) or _by_names(body, [op.name for op in body.ops if op not in taken])


def _by_names(body: Body, names: list[str]) -> list[GraphOp]:
    ops = {op.name: op for op in body.ops}
    return list(filter(None, map(ops.get, sorted(names, key=lambda name: (len(name), name)))))


def orders(body: Body, flow: Dependence) -> list[Number]:
    """The features are a function's arguments, or the columns that it takes one apart into."""
    if not any(op.kind in (*_JOINS, _LOOKUP, COMPILED_CALL) and flow.stage(op) for op in body.ops):
        return []
    columns: dict[Hashable, str] = {}
    steps: list[FeatureStep] = []
    for op in filter(flow.stage, body.ops):
        operands: list[Hashable] = []
        for given, name in zip(op.inputs, op.node.input, strict=False):
            operands.append(given or name)
            if given and given.kind in SPLITS and flow.stage(given) == Stage.INPUT:
                columns[name] = f"column_{output_number(name)}"
                operands.append(name)
        if op.kind == COMPILED_CALL and len(body.inputs) > 1:
            steps += _compiled_steps(op, operands)
        if op.kind == _LOOKUP:
            steps.append(FeatureStep(op.layer, operands[1:2], [op], looks_up=bool(op.layer)))
        else:
            steps.append(FeatureStep((op.layer or body.name or op.name) if op.kind in _JOINS else "", operands, [op]))
    found = [*feature_order.of_arguments(arguments_of(body), steps), *feature_order.by_names(columns, steps)]
    if columns:
        owner = next((step.owner for step in steps if step.owner), body.name)
        taken = model_numbers.of_tokens(owner, Standing.INNER, sorted(columns.values()))
        found.append(taken._replace(use=NumberUse.COLUMN))
    return found


def _compiled_steps(call: GraphOp, operands: list[Hashable]) -> Iterator[FeatureStep]:
    program = compiled_layers.plain_program_of(call)
    for argument, operand in program.given(operands).items():
        yield FeatureStep("", [operand], [argument])
    for value in program.made:
        if value.kind != "get_dimension_size":
            yield FeatureStep(OF_A_COMPILED_CALL if value.kind == "concatenate" else "", value.operands, [value])


def of_results(body: Body, file: Location) -> Iterator[Number]:
    """Which column each result is, as in a dict of scores by their labels."""
    columns = []
    for result in results_of(body):
        made = result.origin(0)
        if made and made.kind == "StridedSlice" and (start := made.origin(1)) and start.kind == "Const":
            source = graph_constants.source_of(start.node, file)
            columns += [str(source.read().tolist())] if prod(source.shape) <= limits.RANK else []
        elif made and made.kind in SPLITS and result.inputs[0] is made:
            columns.append(str(output_number(result.node.input[0])))
    if len(set(columns)) > 1:
        yield feature_order.of_items(body.name, columns)


def output_number(tensor: str) -> int:
    position = tensor.partition(":")[2].rpartition(":")[2]
    return int(position[:9]) if position.isdecimal() else 0
