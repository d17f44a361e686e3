"""The positions that a graph takes of its data."""

from __future__ import annotations

from collections.abc import Iterator

from bridge.formats.tensorflow import graph_constants, graph_features
from bridge.formats.tensorflow.flat_graph import Body, GraphOp
from bridge.formats.tensorflow.graph_dependence import Dependence, Stage
from bridge.keras_model import taken_positions
from bridge.keras_model.model_numbers import SAMPLED, Number, Standing
from bridge.keras_model.taken_positions import Taken, WrittenSlice
from bridge.reads import views
from bridge.storage.location import Location

_OF_ONE_OPERATION = "tf."  # as tf-keras names the layer that it makes of each in its wiring


def is_one(op: GraphOp, flow: Dependence) -> bool:
    return op.kind == "StridedSlice" and len(op.inputs) == 4 and bool(flow.stage(op.inputs[0]))


def numbers(op: GraphOp, flow: Dependence, file: Location, owner: str, standing: Standing) -> Iterator[Number]:
    yield from _written(op, flow, file).numbers(owner, standing)
    yield from taken_positions.bounds(owner, _axes(op, flow, file), standing > Standing.INNER)


def orders(body: Body, flow: Dependence, file: Location) -> Iterator[tuple[str, Number]]:
    """Of what it takes of its inputs or finds in them, each after the name of one of its operations."""
    choices = {}
    for op in body.ops:
        if flow.stage(op) == Stage.INPUT and (starts := _chosen(op, flow, file)):
            layers = [scope for scope in op.scope.split("/") if scope and not scope.startswith(_OF_ONE_OPERATION)]
            choices[op] = taken_positions.choice_of(layers[-1] if layers else body.name or "graph", starts)
    names = {choice.owner: op.name for op, choice in choices.items()}
    results = graph_features.ends_of(body) if choices else []
    for number in taken_positions.in_order(results, lambda op: list(filter(None, op.inputs)), choices):
        yield names[number.owner], number


def _chosen(op: GraphOp, flow: Dependence, file: Location) -> list[int]:
    if op.kind == "Equal" and len(op.inputs) == 2:
        ids = _integers(op, 1, flow, file)
        return ids if len(ids) == 1 else []
    return [axis.start for axis in _axes(op, flow, file)] if is_one(op, flow) else []


def _axes(op: GraphOp, flow: Dependence, file: Location) -> list[Taken]:
    """None for those of a recurrent layer, which each backend has in other places."""
    if any(other.kind.endswith("While") for other in flow.scopes.get(op.scope, ())):
        return []
    are_constant = all(given and given.kind == "Const" for given in map(op.origin, (1, 2, 3)))
    return _written(op, flow, file).axes() if are_constant else []


def _written(op: GraphOp, flow: Dependence, file: Location) -> WrittenSlice:
    return WrittenSlice(*(_integers(op, position, flow, file) for position in (1, 2, 3)))


def _integers(op: GraphOp, position: int, flow: Dependence, file: Location) -> list[int]:
    """Those that a bound is made of. A stop may be made of a size, so only a constant one counts."""
    constants = [c for c in flow.constants_behind(op.inputs[position]) if position != 2 or c is op.origin(2)]
    sources = [graph_constants.source_of(constant.node, file) for constant in constants]
    integers = [source for source in sources if "int" in source.dtype and 0 not in source.shape]
    return [at for source in integers for at in views.first_values(source, SAMPLED).tolist()]
