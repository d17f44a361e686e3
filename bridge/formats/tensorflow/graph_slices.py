"""The positions that a graph takes of its data, and the lists of its steps outside the weights."""

from __future__ import annotations

from collections.abc import Container, Iterator
from itertools import accumulate
from math import inf

from bridge.core import dtypes
from bridge.core.sources import Source
from bridge.formats.tensorflow import graph_constants, graph_features, op_settings
from bridge.formats.tensorflow.flat_graph import Body, GraphOp
from bridge.formats.tensorflow.graph_dependence import COMPARISONS, Dependence, Stage
from bridge.formats.unreadable import Unreadable
from bridge.keras_model import step_lists, taken_positions
from bridge.keras_model.model_numbers import SAMPLED, Number, Standing, tolerance_of
from bridge.keras_model.step_lists import AMONG, FIRST, LAST, ListedStep, PlacedStep
from bridge.keras_model.taken_positions import Taken, WrittenSlice
from bridge.reads import views
from bridge.storage.location import Location

_OF_ONE_OPERATION = "tf."  # as tf-keras names the layer that it makes of each in its wiring


class GraphSlices:
    """Those of one function."""

    def __init__(self, flow: Dependence, file: Location) -> None:
        self.flow = flow
        self.file = file
        self._slices: dict[GraphOp, tuple[WrittenSlice, list[Taken]]] = {}

    def is_one(self, op: GraphOp) -> bool:
        return op.kind == "StridedSlice" and len(op.inputs) == 4 and bool(self.flow.stage(op.inputs[0]))

    def numbers(self, op: GraphOp, owner: str, standing: Standing) -> Iterator[Number]:
        written, axes = self._slice(op)
        yield from written.numbers(owner, standing)
        yield from taken_positions.bounds(owner, axes, standing > Standing.INNER)

    def of_split(self, op: GraphOp, owner: str, standing: Standing) -> Iterator[Number]:
        """Keras joins the sizes together from a list of positions."""
        made_by = given.kind if (given := op.origin(1)) else ""
        integers = self._integers(op, 1) if made_by in ("Const", "ConcatV2") else []
        starts = list(accumulate(integers[:-1])) if made_by == "Const" else integers
        return taken_positions.bounds(owner, taken_positions.parts(starts), standing > Standing.INNER)

    def lists(self, body: Body, last: Container[GraphOp]) -> Iterator[tuple[str, Number]]:
        """Each after the name of one of its operations. `last` has those after the weights."""
        steps = {}
        for op in body.ops:
            stage = self.flow.stage(op)
            place = FIRST if stage == Stage.INPUT else LAST if stage and op in last else AMONG
            if step := self._as_a_step(op, place) if stage else self._as_a_mask(op):
                steps[op] = PlacedStep(step, _owner(op, body), place)
            if op.kind.startswith("FakeQuantWithMinMax"):
                yield from ((op.name, number) for number in self._range(op, _owner(op, body)))
        names = {step.owner: op.name for op, step in steps.items()}
        results = graph_features.ends_of(body) if steps else []
        for number in step_lists.in_order(results, lambda op: list(filter(None, op.inputs)), steps):
            yield names[number.owner], number

    def _as_a_mask(self, op: GraphOp) -> ListedStep | None:
        """One of constants alone, as in `range(10) < 7`."""
        if op.kind not in ("OneHot", *COMPARISONS) or "while" in op.scope:
            return None
        given = [source.read().item() for source in self._constants(op) if not source.shape and "int" in source.dtype]
        if op.kind == "OneHot":
            return step_lists.of_integers("equal", given[:1]) if given and _are_constant(op, 0) else None
        return step_lists.of_integers(op.kind, given) if len(given) == 1 else None

    def _as_a_step(self, op: GraphOp, place: str) -> ListedStep | None:
        if curve := step_lists.of_a_curve(op.kind):
            return curve
        is_of_a_head = op.kind == "StridedSlice" or not self._slices.keys().isdisjoint(op.inputs)
        is_of_ids = step_lists.takes_ids(op.kind) and "while" not in op.scope  # which counts to a length
        if "dropout" in op.layer or (place == AMONG and not (is_of_a_head or is_of_ids)):
            return None
        if step_lists.is_a_move(op.kind):
            floats = (views.first_values(given, 1).item() for given in filter(_is_one_float, self._constants(op)))
            filled_in = next(floats, None) if op.kind == "PadV2" else 0 if op.kind == "Pad" else None
            is_written = (given := op.origin(1)) and given.kind in ("Const", "SelectV2")  # Keras wraps an index around
            return step_lists.of_a_move(op.kind, self._integers(op, 1), filled_in) if is_written else None
        if not step_lists.operator_of(op.kind):
            return step_lists.of_slice(self._slice(op)[1]) if self.is_one(op) else None
        sources = self._constants(op)
        if len(sources) != 1:
            return None
        values = views.first_values(sources[0], SAMPLED).tolist()
        if dtypes.integer_range(sources[0].dtype):
            return step_lists.of_integers(op.kind, values)
        is_a_number = _is_one_float(sources[0])
        return step_lists.of_operation(op.kind, values[0], tolerance_of(sources[0].dtype)) if is_a_number else None

    def _range(self, op: GraphOp, owner: str) -> Iterator[Number]:
        """Unless variables hold it."""
        if op.kind.endswith("Args"):
            ends = [op_settings.amount(op, name) for name in ("min", "max")]
        else:
            ends = [source.read().item() for source in self._constants(op) if not source.shape]
        settings = dict(op_settings.as_stored(op))
        first, bits = bool(settings.get("narrow_range")), settings.get("num_bits", 8)
        if [type(end) in (int, float) for end in ends] == [True, True] and bits in range(2, 17):
            step = (ends[1] - ends[0]) / (2**bits - 1 - first)
            zero = first + max(0, -ends[0] / step) if 0 < step < inf else 0
            yield step_lists.of_a_range(owner, step, {round(zero - 0.01), round(zero + 0.01)})  # it may lie halfway

    def _constants(self, op: GraphOp) -> list[Source]:
        sources = (graph_constants.source_of(given.node, self.file) for given in op.origins() if given.kind == "Const")
        return [source for source in sources if not isinstance(source, Unreadable) and 0 not in source.shape]

    def _slice(self, op: GraphOp) -> tuple[WrittenSlice, list[Taken]]:
        """It has no axes in a recurrent layer, which each backend slices in other places."""
        if op not in self._slices:
            written = WrittenSlice(*(self._integers(op, position) for position in (1, 2, 3)))
            is_recurrent = any(other.kind.endswith("While") for other in self.flow.scopes.get(op.scope, ()))
            self._slices[op] = written, written.axes() if _are_constant(op, 1, 2, 3) and not is_recurrent else []
        return self._slices[op]

    def _integers(self, op: GraphOp, position: int) -> list[int]:
        """Those that a bound is made of. A stop may be made of a size, so only a constant one counts."""
        constants = [c for c in self.flow.constants_behind(op.inputs[position]) if position != 2 or c is op.origin(2)]
        sources = [graph_constants.source_of(constant.node, self.file) for constant in constants]
        integers = [source for source in sources if "int" in source.dtype and 0 not in source.shape]
        return [at for source in integers for at in views.first_values(source, SAMPLED).tolist()]


def _is_one_float(constant: Source) -> bool:
    return "float" in constant.dtype and not constant.shape


def _are_constant(op: GraphOp, *positions: int) -> bool:
    return all(given and given.kind == "Const" for given in map(op.origin, positions))


def _owner(op: GraphOp, body: Body) -> str:
    layers = [scope for scope in op.scope.split("/") if scope and not scope.startswith(_OF_ONE_OPERATION)]
    return layers[-1] if layers else body.name or "graph"
