"""The positions that a graph takes of its data, and the lists of its steps outside the weights."""

from __future__ import annotations

from collections.abc import Container, Iterator
from itertools import accumulate

from bridge.core import dtypes
from bridge.formats.tensorflow import graph_constants, graph_features
from bridge.formats.tensorflow.flat_graph import Body, GraphOp
from bridge.formats.tensorflow.graph_dependence import Dependence, Stage
from bridge.formats.unreadable import Unreadable
from bridge.keras_model import step_lists, taken_positions
from bridge.keras_model.model_numbers import SAMPLED, Number, Standing, tolerance_of
from bridge.keras_model.step_lists import ListedStep, PlacedStep
from bridge.keras_model.taken_positions import Taken, WrittenSlice
from bridge.reads import views
from bridge.storage.location import Location

_OF_ONE_OPERATION = "tf."  # as tf-keras names the layer that it makes of each in its wiring


def is_one(op: GraphOp, flow: Dependence) -> bool:
    return op.kind == "StridedSlice" and len(op.inputs) == 4 and bool(flow.stage(op.inputs[0]))


def numbers(op: GraphOp, flow: Dependence, file: Location, owner: str, standing: Standing) -> Iterator[Number]:
    yield from _written(op, flow, file).numbers(owner, standing)
    yield from taken_positions.bounds(owner, _axes(op, flow, file), standing > Standing.INNER)


def of_split(op: GraphOp, flow: Dependence, file: Location, owner: str, standing: Standing) -> Iterator[Number]:
    """Keras joins the sizes together from a list of positions."""
    made_by = given.kind if (given := op.origin(1)) else ""
    integers = _integers(op, 1, flow, file) if made_by in ("Const", "ConcatV2") else []
    starts = list(accumulate(integers[:-1])) if made_by == "Const" else integers
    starts = starts if starts == sorted(starts) and min(starts, default=0) > 0 else []
    return taken_positions.bounds(owner, taken_positions.parts(starts), standing > Standing.INNER)


def lists(body: Body, flow: Dependence, last: Container[GraphOp], file: Location) -> Iterator[tuple[str, Number]]:
    """Each after the name of one of its operations. `last` has those after the weights."""
    steps = {}
    for op in body.ops:
        is_last = flow.stage(op) == Stage.WEIGHT and op in last
        if (is_last or flow.stage(op) == Stage.INPUT) and (step := _as_a_step(op, flow, file)):
            layers = [scope for scope in op.scope.split("/") if scope and not scope.startswith(_OF_ONE_OPERATION)]
            steps[op] = PlacedStep(step, layers[-1] if layers else body.name or "graph", is_last)
    names = {step.owner: op.name for op, step in steps.items()}
    results = graph_features.ends_of(body) if steps else []
    for number in step_lists.in_order(results, lambda op: list(filter(None, op.inputs)), steps):
        yield names[number.owner], number


def _as_a_step(op: GraphOp, flow: Dependence, file: Location) -> ListedStep | None:
    if "dropout" in op.layer:
        return None
    if not step_lists.has_a_sign(op.kind):
        return step_lists.of_slice(_axes(op, flow, file)) if is_one(op, flow) else None
    sources = [graph_constants.source_of(given.node, file) for given in op.origins() if given.kind == "Const"]
    if len(sources) != 1 or isinstance(sources[0], Unreadable) or 0 in sources[0].shape:
        return None
    values = views.first_values(sources[0], SAMPLED).tolist()
    if dtypes.integer_range(sources[0].dtype):
        return step_lists.of_integers(op.kind, values)
    is_a_number = "float" in sources[0].dtype and not sources[0].shape
    return step_lists.of_operation(op.kind, values[0], tolerance_of(sources[0].dtype)) if is_a_number else None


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
