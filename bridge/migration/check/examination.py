"""A check in progress: each probe in turn, until one shows a fault."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bridge.core.errors import BridgeError, counted, some, table
from bridge.core.log import debug
from bridge.migration.check import causes, lone_parts, stretches
from bridge.migration.check.causes import Row
from bridge.migration.check.check_result import Check, Coverage, Layers, Tested
from bridge.migration.check.checked_pair import CheckedPair, ProbeRefusedError
from bridge.migration.check.distances import Gap, short
from bridge.migration.check.layer_table import LayerRow, LayerTable
from bridge.migration.check.measurements import Measurement, Point
from bridge.migration.check.probe_plan import ProbePlan
from bridge.migration.check.probes import Probe, ProbeGroup
from bridge.migration.trace.input_kinds import upstream
from bridge.migration.trace.layer_nodes import Node
from bridge.migration.trace.program import BranchChangedError, Port, rounding_of

_LOOSE = 0.05  # a layer that rounding alone moves this far has not been compared
_CALMING_FACTORS = (0.5, 0.1)


class _FaultError(Exception):
    """Ends an examination with its verdict."""

    def __init__(self, summary: str, rows: Sequence[Row] = (), point: Point | None = None) -> None:
        self.summary = summary
        self.rows = rows
        self.point = point


class Examination:
    """Compares one pair. `weights` says which values it holds, as in "random weights".

    A second examination of the same models, with other weights, only runs the inputs that were given.
    """

    def __init__(self, pair: CheckedPair, weights: str, rtol: float | None = None, is_second: bool = False) -> None:
        self.pair = pair
        self.weights = weights
        self.rtol = rtol
        self.is_second = is_second
        self.plan = ProbePlan(pair)
        self.points: list[Point] = [*pair.partner, *pair.output_positions]
        self.error = np.inf
        self._worst: dict[Point, tuple[Gap, str, str]] = {}  # with the probe's name and a status
        self._tightest: dict[Node, float] = {}  # the least that was allowed
        self._live: set[Node] = set()  # the kernels that gave anything but zeros
        self._tried: list[str] = []
        self._untried: list[str] = []
        self._discrete: set[Port] = set()  # the outputs that hold integers
        self._has_aimed = False

    def check(self, examples: Sequence[Sequence[np.ndarray]], probes: bool) -> Check:
        try:
            self._examine(examples, probes)
        except _FaultError as fault:
            return self._failed(fault)
        compared = len(self._tightest) or len({match.sources[0].layer for match in self.pair.structure.matches})
        text = f"outputs agree to {short(self.error)}; {counted(compared, 'layer')} compared"
        if len(self._tried) > 1:
            text += f", on {len(self._tried)} inputs and probes"
        rows = [*self._lone_outputs(), *lone_parts.lone_layers(self.pair), *self._remarks()]
        return Check(True, self.error, None, text + table(rows), self._tested(), self._table(), self._coverage())

    def _examine(self, examples: Sequence[Sequence[np.ndarray]], probes: bool) -> None:
        for side, name in enumerate(self.pair.sides):
            if tensors := self.pair.weights.not_finite(side):
                raise _FaultError(
                    f"the weights of {name} hold NaN, so nothing can be compared:", [("in", some(tensors))]
                )
        self._measure(self.plan.given("the traced input"))
        if not self.is_second:
            self._require_counterparts()
            self._require_same_settings()
        for number, example in enumerate(examples):
            self._try_example(self.plan.given(f"inputs[{number}]", example))
        if self.is_second:
            return
        if probes:
            for group in self.plan.groups():
                self.plan.used = self._try_group(group)
            self._untried += self.plan.untried
        self._require_same_clips()
        if any(lone_parts.unread_inputs(self.pair)) or any(lone_parts.lone_mask(self.pair)):
            raise _FaultError(f"outputs agree to {short(self.error)} on these values, but the traces differ:")
        self._require_tight_layers(probes)
        if limits := sorted({bound.limit for _, bound in self.plan.unreached()}):
            listed = some([short(limit, 3) for limit in limits])
            self._untried.append(f"values past {listed}, where the traces have a bound")
        if self.pair.hides_layers:
            self._untried.append("any other bound or special id in the compiled call, which does not show them")
        if dead := [node.layer for node in self._tightest if node not in self._live]:
            self._untried.append(f"{some(list(dict.fromkeys(dead)))}: they gave only zeros")

    # Probes

    def _measure(self, probe: Probe) -> None:
        debug(f"checking on {probe.name}, with {self.weights}")
        try:
            measurement = Measurement(self.pair, probe, self.rtol, self.plan.bounded_values)
        except BranchChangedError:
            if probe.inputs is None:
                raise
            measurement = Measurement(self.pair, replace(probe, is_retraced=True), self.rtol)
        point = measurement.first_fault()
        if point is not None and any(model.graph not in self.pair.graphs for model in measurement.models):
            self.pair.require_unchanged_calls()
        explainer = None if point is None else causes.explainer_of(measurement, point)
        point = explainer.point if explainer else None
        if point is not None or not self._tried:
            self.error = measurement.error
        self._record(measurement, point)
        if explainer is not None:
            agreeing = list(measurement.layers).index(point) if isinstance(point, Node) else len(measurement.layers)
            where = "" if len(self._tried) == 1 else f"on {probe.name}, "
            summary = f"{where}outputs differ by {short(self.error)}; "
            summary += f"{agreeing} of {counted(len(measurement.layers), 'layer')} agree, then:"
            raise _FaultError(summary, explainer.rows(), point)

    def _try_example(self, probe: Probe) -> None:
        try:
            self._measure(probe)
        except (ProbeRefusedError, BranchChangedError) as error:
            if isinstance(error, ProbeRefusedError) and error.side == 0:
                raise BridgeError(f"{probe.name} is no input of the first model: {error}") from error
            raise _FaultError(f"the check could not run on {probe.name}:", [("because", str(error))]) from error

    def _try_group(self, group: ProbeGroup) -> Probe | None:
        """Returns the probe that both models took."""
        reason = "the models' weights are not paired one for one"
        for probe in group.probes:
            try:
                self._measure(probe)
            except ProbeRefusedError as error:
                reason = str(error)
            except BranchChangedError:
                reason = "a model takes another branch on it than the traced one"
            else:
                self._has_aimed |= probe.is_aimed
                return probe
        self._untried.append(f"{group.title}: {reason}")
        return None

    def _record(self, measurement: Measurement, fault: Point | None) -> None:
        probe = measurement.probe
        self._tried.append(probe.name)
        self.plan.note(measurement.results)
        self._discrete.update(port for port, found in measurement.differences.items() if found and found.is_discrete)
        is_past_fault = False
        points: list[Point] = [*measurement.layers, *measurement.outputs]
        for point in points:
            gap = measurement.gap(point)
            is_past_fault |= point is fault
            status = "agrees" if gap.agrees else "differs" if is_past_fault else "harmless"
            if status == "harmless" and (probe.is_padded or probe.padding):
                continue  # at padded positions
            if point not in self._worst or status == "differs" or gap.excess > self._worst[point][0].excess:
                self._worst[point] = (gap, probe.name, status)
        for node, gap in measurement.layers.items():
            self._tightest[node] = min(gap.allowed, self._tightest.get(node, np.inf))
            if measurement.results[0].layers[node].size:
                self._live.add(node)

    # What no probe is needed for

    def _require_counterparts(self) -> None:
        outputs = self.pair.outputs
        if not self.pair.structure.matches and not self.pair.hides_layers:
            raise _FaultError("no layer of one model has a partner in the other, so no weight was compared")
        if outputs.source_only or not outputs.pairs:
            raise _FaultError(f"{self.pair.sides[1]} lacks an output. Return the same outputs from both calls:")
        is_by_name = any(a.label == b.label and re.search(r"[^\d/]", a.label) for a, b in outputs.sure)
        if outputs.target_only and (not is_by_name or self.pair.structure.unmatched_size):
            raise _FaultError(f"{self.pair.sides[0]} lacks an output. Return the same outputs from both calls:")

    def _require_same_settings(self) -> None:
        if self.rtol is not None:
            return
        for point in self.points:
            ours, theirs = causes.stretches_before(self.pair, point)
            found = list(stretches.settings_differences(ours, theirs, self.pair.sides))
            if point in self._discrete:
                found += causes.differing_weights(self.pair, point)  # an argmax may hide even a missing bias
            if found:
                raise self._unseen_fault(point, found[0])

    def _require_same_clips(self) -> None:
        """A probe that aimed past a clip has settled it: the value passed it, or no weight can take it there.

        But a recurrent state grows with its steps, and not with its weights.
        """
        unreached = self.plan.unreached()
        if self._has_aimed:
            is_recurrent = any(len(node.calls) > 2 for node in self.pair.partner)
            unreached = [(side, bound) for side, bound in unreached if is_recurrent and abs(bound.limit) > 1]
        if self.rtol is not None or not unreached:
            return
        for point in self.points:
            both = causes.stretches_before(self.pair, point)
            is_open = any(bound.value in both[side].operands for side, bound in unreached)
            if is_open and (cause := stretches.clip_difference(*both, self.pair.sides)):
                raise self._unseen_fault(point, cause)

    def _unseen_fault(self, point: Point, cause: str) -> _FaultError:
        summary = f"outputs agree to {short(self.error)} on these values, but the traces differ before:"
        return _FaultError(summary, [(causes.name_of(self.pair, point), cause)], point)

    def _loose_layers(self) -> list[Node]:
        return [node for node, allowed in self._tightest.items() if allowed > max(_LOOSE, self.rtol or 0)]

    def _require_tight_layers(self, probes: bool) -> None:
        """A chaotic model blows up its own rounding until anything would pass. Smaller weights calm it."""
        for factor in _CALMING_FACTORS:
            if probes and self._loose_layers() and (probe := self.plan.scaled_kernels(factor)):
                self._try_group(ProbeGroup("smaller weights", [probe]))
        if loose := self._loose_layers():
            names = some([node.layer for node in loose])
            if 2 * len(loose) > len(self._tightest):
                raise _FaultError("rounding alone moves most layers too far for a fault to show:", [("these", names)])
            self._untried.append(f"{names}: rounding alone moves their results too far for a fault to show")

    # The result

    def _failed(self, fault: _FaultError) -> Check:
        rows = [
            *fault.rows,
            *lone_parts.unread_inputs(self.pair),
            *lone_parts.lone_mask(self.pair),
            *self._lone_outputs(),
            *lone_parts.lone_layers(self.pair),
        ]
        for side, draws in zip(self.pair.sides, self.pair.draws, strict=True):
            if draws and all(cause != causes.dropout_in(side) for _, cause in rows):
                rows.append(("also", causes.dropout_in(side)))
        first = None
        if fault.point is not None and (node := causes.last_layer(self.pair, fault.point)):
            first = Layers(node.layer, self.pair.structure.match_of[node].targets[0].layer)
        if fault.point in self._worst:
            self._worst[fault.point] = (*self._worst[fault.point][:2], "differs first")
        self._untried.append("whatever comes after the first fault")
        return Check(False, self.error, first, fault.summary + table(rows), Tested(), self._table(), self._coverage())

    def _lone_outputs(self) -> Iterator[Row]:
        outputs = self.pair.outputs
        if outputs.guessed:
            yield "outputs whose names differ", some([f"{a.label} = {b.label}" for a, b in outputs.guessed])
        for side, lone in zip(self.pair.sides, (outputs.source_only, outputs.target_only), strict=True):
            if lone:
                yield f"only {side} has", some([causes.output_name(port) for port in lone], 3)

    def _remarks(self) -> Iterator[Row]:
        names = {rounding_of(name): name for name in ("bfloat16", "float16")}
        ours, theirs = (names.get(graph.program.rounding, "float32") for graph in self.pair.graphs)
        sides = self.pair.sides
        if ours != theirs:
            yield "precision", f"{sides[0]} uses {ours} and {sides[1]} {theirs}; both were run in float32"
        elif ours != "float32":
            yield "precision", f"both use {ours}, and were run in float32"
        if self.pair.weights.rounded:
            yield "precision", "one side holds weights in a narrower type; both were run on the same values"
        for port, other in self.pair.outputs.pairs:
            shapes = self.pair.graphs[0].program.shapes[port.value], self.pair.graphs[1].program.shapes[other.value]
            if shapes[0] != shapes[1]:
                yield causes.output_name(port), f"has the shape {shapes[0]} in {sides[0]} and {shapes[1]} in {sides[1]}"
        if self.pair.inputs.were_replaced:
            yield "the input", "was all one number, so random values took its place"

    def _table(self) -> LayerTable:
        rows = []
        for point in self.points:
            if point in self._worst:
                gap, probe, status = self._worst[point]
                if isinstance(point, Port):
                    other = self.pair.graphs[1].program.outputs[self.pair.output_positions[point][1]]
                    names = causes.output_name(point), causes.output_name(other)
                else:
                    names = point.layer, self.pair.partner[point].layer
                rows.append(LayerRow(*names, gap.error, gap.allowed, probe, status))
        return LayerTable(rows)

    def _coverage(self) -> Coverage:
        lines = [f"tried: {name}, with {self.weights}" for name in self._tried]
        return Coverage([*lines, *(f"not tried: {line}" for line in self._untried)])

    def _tested(self) -> Tested:
        """The paired tensors that a compared output depends on, but for kernels that showed nothing."""
        blind = {*self._loose_layers(), *(self._tightest.keys() - self._live)}
        found = []
        for side, graph in enumerate(self.pair.graphs):
            reaching = upstream(graph.program, [pair[side].value for pair in self.pair.outputs.pairs])
            names = {name for name, value in graph.program.weights.items() if value in reaching}
            names -= {(self.pair.partner[node] if side else node).place.tensor for node in blind}
            found.append(frozenset(names))
        return Tested(*found)
