"""Two models on one probe: how far apart they are at each paired kernel and output, against what rounding explains."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from bridge.migration.by_dataflow import ports
from bridge.migration.check.checked_pair import CheckedPair, ProbeRefusedError
from bridge.migration.check.distances import EPSILON, MISFIT, Gap, OutputDifference
from bridge.migration.check.model_run import Model, ModelResults, Nudge
from bridge.migration.check.probes import Probe
from bridge.migration.trace.layer_nodes import Node
from bridge.migration.trace.operations import Value
from bridge.migration.trace.program import Port

Point = Node | Port  # where the models are compared: one of the source's kernels or outputs


class Strictness(NamedTuple):
    """How much more than the measured noise is allowed."""

    margin: float
    least_size: float  # a column that is smaller is held to this size

    @property
    def floor(self) -> float:
        """For a result that no nudge moves, in whose last digits the frameworks may still differ."""
        return 2 * self.margin * EPSILON


# Probes look for gross faults, on values that saturate functions and lengths that multiply the rounding of an angle.
_FOR_GIVEN_INPUTS, _FOR_PROBES = Strictness(8, 0), Strictness(64, 1)
_MOST_NUDGES = 12  # of the sides in turn. A column with one row may sit out a nudge by chance, but not all
_NUDGES_TO_BE_SURE = 4  # of a difference that is far past what is allowed
_BEYOND_CHANCE = 1000
_GROSS = 0.01
_CLEAR = 100
_LARGEST_RESULT = 1e15  # its square must not overflow
_LARGEST_QUERY = 100  # beyond this, attention scores rival the -1e4 that masks them


class Measurement:
    """The differences between two models on one probe. Raises ProbeRefusedError if it is no input of theirs."""

    def __init__(
        self, pair: CheckedPair, probe: Probe, rtol: float | None, ranges_of: Sequence[Collection[Value]] = ((), ())
    ) -> None:
        self.pair, self.probe, self.rtol = pair, probe, rtol
        self.strictness = _FOR_GIVEN_INPUTS if probe.is_given else _FOR_PROBES
        self.strictness = self.strictness._replace(margin=self.strictness.margin * probe.leeway)
        self.models = pair.models(probe)
        self.results = [self._first_run(side, ranges_of[side]) for side in (0, 1)]
        self._layer_errors = self._compare_layers(self.results)
        self._layer_noise = dict.fromkeys(self._layer_errors, 0.0)
        self.differences = self._compare_outputs(self.results)
        self._judge()
        for count in range(_MOST_NUDGES):
            if not self._needs_nudge(count):
                break
            self._measure_noise(side=count % 2, seed=count)
            self._judge()

    @property
    def error(self) -> float:
        """The outputs' largest difference, over their largest value. In a column that differs, over its own."""
        errors = [gap.error for gap in self.outputs.values() if not gap.agrees]
        errors += [found.overall for found in self.differences.values() if found is not None]
        return max(errors, default=np.inf)

    def gap(self, point: Point) -> Gap:
        return self.layers[point] if isinstance(point, Node) else self.outputs[point]

    def first_fault(self) -> Point | None:
        """A layer if one is to blame, else an output."""
        output = next((port for port, gap in self.outputs.items() if not gap.agrees), None)
        layers = [node for node in self._harmful_layers() if output is not None or not self._has_padded_rows(node)]
        if self.probe.is_padded and output is not None and np.isinf(self.outputs[output].error):
            layers = [node for node in layers if np.isinf(self.layers[node].error)]  # others may differ at padding
        if not layers:
            return output
        # A cell's recurrent kernel may run first, and yet differ only because the kernel of its input does.
        first = layers[0]
        if len(first.calls) > 1 and first.calls[1].data is not None:
            feeding = self.pair.graphs[0].frontiers.get(first.calls[1].data, frozenset())
            for node in layers:
                if node in feeding and node.inputs and node.parents.isdisjoint(layers) and not first.inputs:
                    return node
        return first

    def is_mended(self, point: Point, side: int, mended: ModelResults) -> bool:
        """Whether the models agree at a point with these results for one of them. That confirms a cause."""
        results = list(self.results)
        results[side] = mended
        if isinstance(point, Node):
            error = self._compare_layers(results)[point]
            return error is not None and _is_mended(self.layers[point], self.layers[point]._replace(error=error))
        before, after = self.differences[point], self._compare_outputs(results)[point]
        if before is None or after is None:
            return False
        after.noise = before.noise
        gap = after.gap(self.strictness.margin, self.strictness.floor, self.strictness.least_size, None)
        return _is_mended(self.outputs[point], gap)

    # Running

    def _first_run(self, side: int, ranges_of: Collection[Value]) -> ModelResults:
        model, name = self.models[side], self.pair.sides[side]
        if model.graph is not self.pair.graphs[side]:
            ranges_of = ()  # traced again, with other numbers for its values
        if self.probe.is_given and self.probe.inputs is None:
            return model.results(ranges_of=ranges_of)
        tables = {} if self.probe.is_edge else model.table_sizes()  # there, to leave a table may be the fault
        if side == 1:  # the source has kept within its own
            sizes = set(self.models[0].table_sizes().values())
            tables = {value: rows for value, rows in tables.items() if rows not in sizes}
        with self.pair.refusal_by(side):
            results = model.results(ranges_of={*ranges_of, *tables})
        # Out of range, a lookup fails, clamps or gives zeros, by the framework and the device.
        if any(results.ranges.get(value, (0, 0))[1] >= rows for value, rows in tables.items()):
            raise ProbeRefusedError(side, f"{name} has a table that is too short for it")
        if side == 0 and not self.probe.is_given:
            self._require_in_range(results, name)
        return results if ranges_of else results._replace(ranges={})

    def _require_in_range(self, results: ModelResults, name: str) -> None:
        for node, summary in results.layers.items():
            if not summary.size < _LARGEST_RESULT:
                raise ProbeRefusedError(0, f"{name} overflows, or gives NaN")
            if self.probe.is_magnified and node.attends_as in ("query", "key") and summary.size > _LARGEST_QUERY:
                raise ProbeRefusedError(0, "attention scores would outgrow their masks")
        for output in results.outputs:
            if output.dtype.kind == "f" and not (output < np.inf).all():
                raise ProbeRefusedError(0, f"{name} overflows, or gives NaN")

    def _needs_nudge(self, count: int) -> bool:
        """What the caller gave is always measured. A probe that agrees to its last digits need not be."""
        unexplained = [gap for gap in (*self.layers.values(), *self.outputs.values()) if gap.fits and not gap.agrees]
        if count == 0:
            return self.probe.is_given or bool(unexplained)
        if count == 1:
            return bool(unexplained)
        is_gross = any(gap.allowed and gap.excess > _BEYOND_CHANCE for gap in self.outputs.values())
        if is_gross and count >= _NUDGES_TO_BE_SURE:
            return False
        if any(not gap.agrees for gap in self.outputs.values() if gap.fits):
            return True
        return any(gap.excess < _BEYOND_CHANCE for gap in unexplained)

    def _measure_noise(self, side: int, seed: int) -> None:
        if self.pair.draws[side]:
            return  # dropout would pass for rounding
        spared = _narrow_scalars(self.models[1 - side])
        with self.pair.refusal_by(side):
            nudged = self.models[side].results(Nudge(seed, self.strictness.margin, spared))
        for node, noise in self._layer_noise.items():
            moved = self.results[side].layers[node].distance(nudged.layers[node])
            if moved is not None and np.isfinite(moved):
                self._layer_noise[node] = max(noise, moved)
        for port, difference in self.differences.items():
            before = self._output(self.results[side], side, port)
            after = self._output(nudged, side, port)
            if difference is not None and before is not None and after is not None:
                difference.add_noise(before, after)

    # Comparing

    def _compare_layers(self, results: Sequence[ModelResults]) -> dict[Node, float | None]:
        ours, theirs = results[0].layers, results[1].layers
        return {
            node: ours[node].distance(theirs[node]) for node in self.pair.partner if node in ours and node in theirs
        }

    def _output(self, results: ModelResults, side: int, port: Port) -> np.ndarray | None:
        """In the source's layout."""
        shape = self.pair.output_of(self.results[0], 0, port).shape
        return ports.laid_out_as(self.pair.output_of(results, side, port), shape)

    def _compare_outputs(self, results: Sequence[ModelResults]) -> dict[Port, OutputDifference | None]:
        found: dict[Port, OutputDifference | None] = {}
        for port in self.pair.output_positions:
            ours, theirs = self._output(results[0], 0, port), self._output(results[1], 1, port)
            if ours is None or theirs is None:
                found[port] = None
            else:
                found[port] = OutputDifference(ours, theirs, self.probe.unspecified(ours, theirs))
        return found

    def _judge(self) -> None:
        margin, floor = self.strictness.margin, self.strictness.floor
        # On a probe, the caller's tolerance may only loosen: nobody chose it with such values in mind.
        rtol = self.rtol if self.probe.is_given else None
        if self.rtol is not None and rtol is None:
            floor = max(floor, self.rtol)
        self.layers: dict[Node, Gap] = {}
        for node, error in self._layer_errors.items():
            allowed = max(margin * self._layer_noise[node], floor) if rtol is None else rtol
            self.layers[node] = MISFIT if error is None else Gap(error, allowed)
        self.outputs: dict[Port, Gap] = {}
        for port, difference in self.differences.items():
            self.outputs[port] = (
                difference.gap(margin, floor, self.strictness.least_size, rtol) if difference else MISFIT
            )

    def _harmful_layers(self) -> list[Node]:
        """A kernel's results may differ and do no harm, as when one side scales before it and the other after.

        The difference must be gone by the next layers, or go on through them as a mere factor or other number of rows.
        """
        differing = [node for node, gap in self.layers.items() if not gap.agrees]
        right_outputs = set()
        for port, difference in self.differences.items():
            if difference is not None and not difference.is_discrete and self.outputs[port].agrees:
                right_outputs.add(port.label)  # an argmax that agrees clears nothing before it
        harmless: set[Node] = set()
        for node in reversed(differing):
            children = [child for child in node.children if child in self.layers]
            stops = all(self.layers[c].agrees or (c in harmless and self._is_regrouped(c)) for c in children)
            if not stops or not node.outputs <= right_outputs:
                continue
            is_plain = self.layers[node].error > _GROSS or self._is_regrouped(node)
            if is_plain and not self.pair.weights.difference(node):
                harmless.add(node)
        return [node for node in differing if node not in harmless]

    def _is_regrouped(self, node: Node) -> bool:
        gap = self.layers[node]
        if not gap.fits:
            return True
        ours, theirs = (results.layers[node] for results in self.results)
        is_clear = gap.excess > _CLEAR or not self.probe.is_given  # a smaller one might fade before the next layer
        return is_clear and ours.distance_in_proportion(theirs) <= 2 * gap.allowed

    def _has_padded_rows(self, node: Node) -> bool:
        """What a layer gives at a padded position is its own affair, and its summary cannot leave that out."""
        if self.probe.empty_row is not None:
            return True
        is_hidden = any(difference and difference.is_discrete for difference in self.differences.values())
        if self.probe.is_given and (is_hidden or self.layers[node].error < _GROSS):
            return False
        return any(self.results[0].layers[node].rows >= padding.size for padding in self.probe.padding)


def _is_mended(before: Gap, after: Gap) -> bool:
    return after.error <= after.allowed or after.error <= before.error / 1000 < np.inf


def _narrow_scalars(model: Model) -> set[float]:
    scalars = model.program.scalars
    return {scalars[value] for value in model.program.rounded if value in scalars}
