"""Why two paired layers differ, as far as their weights and their traces show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from bridge.core.errors import some
from bridge.migration.by_dataflow import ports
from bridge.migration.by_dataflow.structure import NodeMatch, Structure
from bridge.migration.check import stretches
from bridge.migration.check.measurements import Model, apart, rows_apart
from bridge.migration.check.stretches import Stretch, short
from bridge.migration.trace.layer_nodes import Node, as_rows
from bridge.migration.trace.program import Values

Row = tuple[str, str]


class Explainer:
    def __init__(self, structure: Structure, source: Model, target: Model, tolerance: float) -> None:
        self.structure, self.source, self.target, self.tolerance = structure, source, target, tolerance
        names = (source.program.engine.name, target.program.engine.name)
        self.sides: Sequence[str] = names if names[0] != names[1] else ("the source", "the target")

    def stretches(self, source: Node, target: Node) -> tuple[Stretch, Stretch]:
        return stretches.before(self.structure.source, source), stretches.before(self.structure.target, target)

    def of_kernel(self, source: Node, target: Node, values: Sequence[Values], error: float | None) -> list[Row]:
        calls = zip((source.calls[0], target.calls[0]), values, strict=True)
        inputs = [as_rows(own[call.data], call.input_axes) for call, own in calls if call.data in own]
        input_error = rows_apart(*inputs) if len(inputs) == 2 else None
        if weights := self.of_weights(self.structure.match_of[source]):
            found = weights
        elif error is None:
            shapes = [np.shape(own[node.calls[0].result]) for node, own in zip((source, target), values, strict=True)]
            found = f"its output has the shape {shapes[0]} in {self.sides[0]} and {shapes[1]} in {self.sides[1]}"
        elif input_error is not None and input_error > min(self.tolerance, error / 10):
            found = f"its input differs by {short(input_error)}"
        else:
            found = f"its output differs by {short(error)}"
        rows = [(f"{source.layer} = {target.layer}", found)]
        if not source.parents and not self._have_same_inputs():
            rows.append(("before it", "the two models were traced on different inputs"))
        if weights and input_error is not None and input_error <= self.tolerance / 10:
            return rows  # the weights explain it all
        since = "the last that agrees" if source.parents else "the input"
        return rows + self.of_stretch(*self.stretches(source, target), f"between it and {since}")

    def of_stretch(self, ours: Stretch, theirs: Stretch, label: str) -> list[Row]:
        causes = [*self._of_layers(ours, theirs), *stretches.differences(ours, theirs, self.sides)]
        layers = [node.layer for node in ours.layers if not node.summed_with]
        if layers:
            label += f": {some(list(dict.fromkeys(layers)), 4)}"
        elif not causes and ours.constants == theirs.constants:
            return []
        causes = list(dict.fromkeys(causes)) or [stretches.last_resort(ours, theirs, self.sides)]
        return [(label, causes[0]), *(("", cause) for cause in causes[1:6])]

    def of_weights(self, match: NodeMatch) -> str:
        """Empty if the target has the source's values."""
        ours = sum(self._values(self.source, match, node) for node in match.sources)
        theirs = sum(self._values(self.target, match, node) for node in match.targets)
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        if apart(ours, theirs) <= self.tolerance:
            return ""
        name = match.targets[0].place.tensor
        if apart(np.sort(ours), np.sort(theirs)) <= self.tolerance / 100:
            return f"{name} has the right values in the wrong order: a transpose or a flip is missing, or one too many"
        for other in self.structure.source.nodes:
            if other.place.size == theirs.size and other not in match.sources and np.ptp(theirs):
                values = self._values(self.source, self.structure.match_of.get(other), other)
                if apart(values, theirs) <= self.tolerance / 4:
                    return f"{name} has the values of {other.place.tensor}: the layers are swapped"
        return f"{name} has other values than {match.sources[0].place.tensor}"

    def _of_layers(self, ours: Stretch, theirs: Stretch) -> Iterator[str]:
        for side, stretch in zip(self.sides, (ours, theirs), strict=True):
            for node in stretch.layers:
                match = self.structure.match_of.get(node)
                if match is None:
                    yield f"only {side} has {node.place.tensor} here"
                elif stretch is ours and (cause := self.of_weights(match)):
                    yield cause

    @staticmethod
    def _values(model: Model, match: NodeMatch | None, node: Node) -> np.ndarray:
        place = node.place if match is None else match.place_of(node)
        return np.asarray(ports.as_numbers(place.view(model.weights[place.tensor])).ravel() + node.shift)

    def _have_same_inputs(self) -> bool:
        ours, theirs = (dict(zip(m.program.inputs, m.inputs, strict=True)) for m in (self.source, self.target))
        for a, b in ports.paired(list(ours), list(theirs)).pairs:
            moved = ports.laid_out_as(ports.as_numbers(theirs[b]), ours[a].shape)
            if moved is None or apart(ports.as_numbers(ours[a]), moved) > self.tolerance:
                return False
        return True
