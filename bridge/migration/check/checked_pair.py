"""The two models of a check, with their layers, inputs and outputs paired."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from bridge.core.errors import BridgeError
from bridge.migration import opaque_calls
from bridge.migration.by_dataflow import ports
from bridge.migration.by_dataflow.structure import Structure
from bridge.migration.check.distances import distance
from bridge.migration.check.model_run import Model, ModelResults
from bridge.migration.check.paired_inputs import PairedInputs
from bridge.migration.check.paired_weights import PairedWeights
from bridge.migration.check.probes import Probe
from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.layer_nodes import Node
from bridge.migration.trace.operations import RandomOp
from bridge.migration.trace.program import BranchChangedError, Port
from bridge.migration.trace.traces import Traced, Weights

_LONGEST_REASON = 160
_SAME_CALL = 1e-4


class ProbeRefusedError(BridgeError):
    """One of the models cannot take a probe."""

    def __init__(self, side: int, reason: str) -> None:
        super().__init__(reason)
        self.side = side


class CheckedPair:
    """Side 0 is the source, and side 1 the target."""

    def __init__(self, structure: Structure, traces: Sequence[Traced], weights: Sequence[Weights]) -> None:
        self.structure, self.traces = structure, traces
        self.graphs = (structure.source, structure.target)
        self.weights = PairedWeights(structure, weights[0], weights[1])
        self.inputs = PairedInputs(traces[0], traces[1], self.graphs)
        self.outputs = ports.outputs_of(structure)
        self.sides = [graph.program.engine.name for graph in self.graphs]
        if self.sides[0] == self.sides[1]:
            self.sides = ["the source", "the target"]
        self.draws = [any(isinstance(op, RandomOp) for op in graph.program.ops) for graph in self.graphs]
        self.hides_layers = any(opaque_calls.has_one(graph.program) for graph in self.graphs)
        self.partner: dict[Node, Node] = {}
        for node in structure.source.kernels:
            match = structure.match_of.get(node)
            if match is not None and not match.is_tie:
                self.partner[node] = match.targets[0]
        self.output_positions: dict[Port, tuple[int, int]] = {}
        for ours, theirs in self.outputs.pairs:
            positions = self.graphs[0].program.outputs.index(ours), self.graphs[1].program.outputs.index(theirs)
            self.output_positions[ours] = positions
        self._retraced: dict[object, LayerGraph] = {}
        self._order = [0, 1]  # the side that refused last is asked first

    def models(self, probe: Probe) -> list[Model]:
        inputs = self.inputs.traced if probe.inputs is None else self.inputs.for_both(probe.inputs)
        if inputs is None:
            raise ProbeRefusedError(1, f"{self.sides[1]} takes no batch")
        graphs = {side: self._graph(side, inputs[side], probe.is_retraced) for side in list(self._order)}
        return [self._model(side, graphs[side], inputs[side], probe) for side in (0, 1)]

    def output_of(self, results: ModelResults, side: int, port: Port) -> np.ndarray:
        """One side's partner of a source's output, without the logits of a vocabulary's padding."""
        position = self.output_positions[port][side]
        array, graph = results.outputs[position], self.graphs[side]
        for node in graph.frontiers.get(graph.program.outputs[position].value, ()):
            if node.use.offset in graph.perspective.vocabulary and array.shape[-1:] == (len(node.use.outputs),):
                return array[..., : node.width]
        return array

    @contextmanager
    def refusal_by(self, side: int) -> Iterator[None]:
        """A model refuses an input by raising whatever its framework or its author chose."""
        try:
            yield
        except (ProbeRefusedError, BranchChangedError):
            raise
        except Exception as error:
            self._order = [side, 1 - side]
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            reason = f"{type(error).__name__}: {' '.join(lines)}"[:_LONGEST_REASON]
            raise ProbeRefusedError(side, f"{self.sides[side]} refuses it ({reason})") from error

    def require_unchanged_calls(self) -> None:
        """A call may read a variable or a flag that has changed since, and then a new trace is of another model."""
        probe = Probe("")
        for side, model in enumerate(self.models(probe)):
            again = self._model(side, self._graph(side, model.inputs, is_retraced=True), model.inputs, probe)
            for before, after in zip(model.results().outputs, again.results().outputs, strict=True):
                if before.shape != after.shape or distance(before, after) > _SAME_CALL:
                    raise ProbeRefusedError(side, f"the call of {self.sides[side]} has changed since it was traced")

    def _graph(self, side: int, inputs: Sequence[np.ndarray], is_retraced: bool) -> LayerGraph:
        shapes = [array.shape for array in inputs]
        if is_retraced:
            return self._retrace(side, inputs)
        if shapes == [array.shape for array in self.inputs.traced[side]]:
            return self.graphs[side]
        if (side, *shapes) not in self._retraced:
            self._retraced[side, *shapes] = self._retrace(side, inputs)
        return self._retraced[side, *shapes]

    def _retrace(self, side: int, inputs: Sequence[np.ndarray]) -> LayerGraph:
        first = self.traces[side]
        with self.refusal_by(side), warnings.catch_warnings(action="ignore"):
            traced = first.retraced(inputs)
        has_same_weights = traced.program.weights.keys() <= first.program.weights.keys()
        if not has_same_weights or len(traced.program.outputs) != len(first.program.outputs):
            raise ProbeRefusedError(side, f"on it, {self.sides[side]} has other weights or outputs")
        return LayerGraph(traced.uses, self.graphs[side].perspective)

    def _model(self, side: int, graph: LayerGraph, inputs: Sequence[np.ndarray], probe: Probe) -> Model:
        by_place = {node.place: node for node in graph.kernels}
        kernels = {}
        for nodes in self.partner.items():
            node = nodes[side] if graph is self.graphs[side] else by_place.get(nodes[side].place)
            if node is not None and nodes[0].has_own_result and nodes[1].has_own_result:
                kernels[nodes[0]] = node
        factors = {name: factor for (owner, name), factor in probe.factors.items() if owner == side}
        return Model(graph, kernels, self.weights.arrays[side], inputs, factors)
