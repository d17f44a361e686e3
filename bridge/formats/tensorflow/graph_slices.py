"""The positions that a graph takes of its data."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

from bridge.formats.tensorflow import graph_constants
from bridge.formats.tensorflow.flat_graph import GraphOp
from bridge.formats.tensorflow.graph_dependence import Dependence
from bridge.keras_model import taken_positions
from bridge.keras_model.model_numbers import SAMPLED, Number, Standing
from bridge.keras_model.taken_positions import Taken, WrittenSlice
from bridge.reads import views
from bridge.storage.location import Location


class GraphSlices:
    """Those of one function."""

    def __init__(self, flow: Dependence, file: Location) -> None:
        self.flow = flow
        self.file = file
        self._slices: dict[GraphOp, tuple[WrittenSlice, list[Taken]]] = {}

    def is_one(self, op: GraphOp) -> bool:
        return op.kind == "StridedSlice" and len(op.inputs) == 4 and bool(self.flow.stage(op.inputs[0]))

    def numbers(self, op: GraphOp, owner: str, standing: Standing) -> Iterator[Number]:
        written, axes = self.of(op)
        yield from written.numbers(owner, standing)
        yield from taken_positions.bounds(owner, axes, standing > Standing.INNER)

    def of_split(self, op: GraphOp, owner: str, standing: Standing) -> Iterator[Number]:
        """Keras joins the sizes together from a list of positions."""
        made_by = given.kind if (given := op.origin(1)) else ""
        integers = self.integers(op, 1) if made_by in ("Const", "ConcatV2") else []
        starts = list(accumulate(integers[:-1])) if made_by == "Const" else integers
        return taken_positions.bounds(owner, taken_positions.parts(starts), standing > Standing.INNER)

    def of(self, op: GraphOp) -> tuple[WrittenSlice, list[Taken]]:
        """It has no axes in a recurrent layer, which each backend slices in other places."""
        if op not in self._slices:
            written = WrittenSlice(*(self.integers(op, position) for position in (1, 2, 3)))
            are_constant = all(given and given.kind == "Const" for given in map(op.origin, (1, 2, 3)))
            is_recurrent = any(other.kind.endswith("While") for other in self.flow.scopes.get(op.scope, ()))
            self._slices[op] = written, written.axes() if are_constant and not is_recurrent else []
        return self._slices[op]

    def integers(self, op: GraphOp, position: int) -> list[int]:
        """Those that a bound is made of. A stop may be made of a size, so only a constant one counts."""
        constants = [c for c in self.flow.constants_behind(op.inputs[position]) if position != 2 or c is op.origin(2)]
        sources = [graph_constants.source_of(constant.node, self.file) for constant in constants]
        integers = [source for source in sources if "int" in source.dtype and 0 not in source.shape]
        return [at for source in integers for at in views.first_values(source, SAMPLED).tolist()]
