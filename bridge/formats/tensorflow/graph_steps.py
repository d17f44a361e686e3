"""The lists of a graph's like steps."""

from __future__ import annotations

from collections.abc import Container, Iterator
from math import inf

from bridge.core import dtypes
from bridge.core.sources import Source
from bridge.formats.tensorflow import graph_constants, graph_features, op_settings
from bridge.formats.tensorflow.flat_graph import Body, GraphOp
from bridge.formats.tensorflow.graph_dependence import COMPARISONS, Stage
from bridge.formats.tensorflow.graph_slices import GraphSlices
from bridge.formats.unreadable import Unreadable
from bridge.keras_model import listed_steps, step_lists
from bridge.keras_model.listed_steps import ListedStep
from bridge.keras_model.model_numbers import SAMPLED, Number, tolerance_of
from bridge.keras_model.step_lists import AMONG, FIRST, LAST, PlacedStep
from bridge.reads import views
from bridge.storage.location import Location

_OF_ONE_OPERATION = "tf."  # as tf-keras names the layer that it makes of each in its wiring


def lists(body: Body, slices: GraphSlices, last: Container[GraphOp]) -> Iterator[tuple[str, Number]]:
    """Each after the name of one of its operations. `last` has those after the weights."""
    steps = {}
    for op in body.ops:
        stage = slices.flow.stage(op)
        place = FIRST if stage == Stage.INPUT else LAST if stage and op in last else AMONG
        if step := _as_a_step(op, place, slices) if stage else _as_a_mask(op, slices.file):
            steps[op] = PlacedStep(step, _owner(op, body), place)
        if op.kind.startswith("FakeQuantWithMinMax"):
            yield from ((op.name, number) for number in _range(op, _owner(op, body), slices.file))
    names = {step.owner: op.name for op, step in steps.items()}
    results = graph_features.ends_of(body) if steps else []
    for number in step_lists.in_order(results, lambda op: list(filter(None, op.inputs)), steps):
        yield names[number.owner], number


def _as_a_step(op: GraphOp, place: str, slices: GraphSlices) -> ListedStep | None:
    if curve := listed_steps.of_a_curve(op.kind):
        return curve
    is_of_a_head = any(given and given.kind == "StridedSlice" for given in (op, *op.inputs))
    is_of_ids = listed_steps.takes_ids(op.kind) and not _is_in_a_loop(op)
    if "dropout" in op.layer or (place == AMONG and not (is_of_a_head or is_of_ids)):
        return None
    if listed_steps.is_a_move(op.kind):
        return _as_a_move(op, slices)
    if not listed_steps.operator_of(op.kind):
        return listed_steps.of_slice(slices.of(op)[1]) if slices.is_one(op) else None
    sources = _constants(op, slices.file)
    if len(sources) != 1:
        return None
    values = views.first_values(sources[0], SAMPLED).tolist()
    if dtypes.integer_range(sources[0].dtype):
        return listed_steps.of_integers(op.kind, values)
    tolerance = tolerance_of(sources[0].dtype)
    return listed_steps.of_operation(op.kind, values[0], tolerance) if _is_one_float(sources[0]) else None


def _as_a_move(op: GraphOp, slices: GraphSlices) -> ListedStep | None:
    given = op.origin(1)
    if given is None or given.kind not in ("Const", "SelectV2"):  # Keras wraps an index around
        return None
    filled_in = 0 if op.kind == "Pad" else None
    if op.kind == "PadV2":
        floats = filter(_is_one_float, _constants(op, slices.file))
        filled_in = next((views.first_values(value, 1).item() for value in floats), None)
    return listed_steps.of_a_move(op.kind, slices.integers(op, 1), filled_in)


def _as_a_mask(op: GraphOp, file: Location) -> ListedStep | None:
    """One of constants alone, as in `range(10) < 7`."""
    if op.kind not in ("OneHot", *COMPARISONS) or _is_in_a_loop(op):
        return None
    ids = [source.read().item() for source in _constants(op, file) if not source.shape and "int" in source.dtype]
    if op.kind == "OneHot":  # its depth comes second
        return listed_steps.of_integers("equal", ids[:1]) if len(ids) == 2 else None
    return listed_steps.of_integers(op.kind, ids) if len(ids) == 1 else None


def _range(op: GraphOp, owner: str, file: Location) -> Iterator[Number]:
    """Unless variables hold it."""
    if op.kind.endswith("Args"):
        ends = [op_settings.amount(op, name) for name in ("min", "max")]
    else:
        ends = [source.read().item() for source in filter(_is_one_float, _constants(op, file))]
    settings = dict(op_settings.as_stored(op))
    first = bool(settings.get("narrow_range"))
    bits = settings.get("num_bits", 8)
    if [type(end) in (int, float) for end in ends] == [True, True] and bits in range(2, 17):
        step = (ends[1] - ends[0]) / (2**bits - 1 - first)
        zero = first + max(0, -ends[0] / step) if 0 < step < inf else 0
        yield step_lists.of_a_range(owner, step, {round(zero - 0.01), round(zero + 0.01)})  # it may lie halfway


def _is_in_a_loop(op: GraphOp) -> bool:
    """Which counts to a length."""
    return "while" in op.scope


def _constants(op: GraphOp, file: Location) -> list[Source]:
    sources = (graph_constants.source_of(given.node, file) for given in op.origins() if given.kind == "Const")
    return [source for source in sources if not isinstance(source, Unreadable) and 0 not in source.shape]


def _is_one_float(constant: Source) -> bool:
    return "float" in constant.dtype and not constant.shape


def _owner(op: GraphOp, body: Body) -> str:
    layers = [scope for scope in op.scope.split("/") if scope and not scope.startswith(_OF_ONE_OPERATION)]
    return layers[-1] if layers else body.name or "graph"
