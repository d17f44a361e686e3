"""`bridge.Trace`: a live model, with one call of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import BridgeError, counted, table
from bridge.core.user_warnings import warn
from bridge.keras_model import call_order
from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.program import Program
from bridge.migration.trace.train_step import TrainStep
from bridge.migration.trace.uses import Uses
from bridge.reads import spanning_shards
from bridge.transfer.public_checkpoint import Live

Weights = dict[str, np.ndarray]


class Traced:
    """A model's program, with its state at one moment."""

    def __init__(
        self,
        program: Program,
        inputs: Sequence[np.ndarray] | None,
        state: CheckpointRecord,
        retrace: Callable[[Sequence[np.ndarray]], Traced] | None = None,
        step: TrainStep | None = None,
    ) -> None:
        self.program = program
        self.state = state
        self.step = step
        self._retrace = retrace
        self.inputs = inputs  # None if they, or the weights, are abstract

    @property
    def can_run(self) -> bool:
        return self.inputs is not None

    def retraced(self, inputs: Sequence[np.ndarray]) -> Traced:
        """The same call on inputs of other shapes. Raises whatever the model does if it refuses them."""
        if self._retrace is None:
            raise BridgeError("it cannot be traced again")
        return self._retrace(inputs)

    @cached_property
    def uses(self) -> Uses:
        return Uses(self.program)

    @cached_property
    def graph(self) -> LayerGraph:
        return LayerGraph(self.uses)


@dataclass(frozen=True)
class TraceRecord:
    """What a trace holds: the program, and the live model that it was made from."""

    program: Program  # with its weights under their stored keys, which no naming changes
    inputs: Sequence[np.ndarray] | None
    model: Any
    present: Callable[[Naming], CheckpointRecord]  # the model's state as it is now
    retrace: Callable[[Sequence[np.ndarray]], Trace] | None = None  # the same call, on other inputs
    step: TrainStep | None = None
    read: Sequence[str] = ()  # the keys of a TF model's variables, in the order in which the call first reads them

    def __post_init__(self) -> None:
        if not self.program.outputs:
            raise BridgeError("the traced call returned no arrays. Return the model's outputs, or a nest of them")
        if not self.program.weights:
            warn("the traced call uses none of the weights that it was given. Does it run another copy of the model?")

    def now(self, state: CheckpointRecord | None = None) -> Traced:
        """With every value readable here. Where the model spans hosts, every process must call this."""
        if state is None:
            state = self.present(Naming.AUTO)
        spanning_shards.make_whole(state)
        by_key = {tensor.key: tensor for tensor in state.tensors}
        call_order.record(by_key[key] for key in self.read if key in by_key)
        return self.with_state(state)

    def with_state(self, state: CheckpointRecord) -> Traced:
        name_of = {tensor.key: tensor.name for tensor in state.tensors}
        if lost := self.program.weights.keys() - name_of.keys():
            raise BridgeError(f"the model no longer has {min(lost)!r}, which it had when it was traced. Trace it again")
        weights = {name_of[key]: value for key, value in self.program.weights.items()}
        retrace = partial(_retraced, self.retrace, state) if self.retrace else None
        return Traced(replace(self.program, weights=weights), self.inputs, state, retrace, self.step)


def _retraced(
    retrace: Callable[[Sequence[np.ndarray]], Trace], state: CheckpointRecord, inputs: Sequence[np.ndarray]
) -> Traced:
    return trace_record_of(retrace(inputs)).with_state(state)


class Trace(Live):
    """What a model computes in one call. `bridge.tf.trace` and `bridge.jax.trace` make one.

    Wherever a checkpoint is read, a trace gives its model's present state. Printing it lists the layers.
    """

    def __init__(self, record: TraceRecord) -> None:
        super().__init__(record.present)
        self._record = record

    def __repr__(self) -> str:
        return str(self).partition("\n")[0]

    def __str__(self) -> str:
        nodes = self._record.with_state(self._record.present(Naming.AUTO)).graph.nodes
        rows: dict[str, str] = {}
        for node in sorted(nodes, key=lambda node: node.calls[0].result):
            parents = sorted({parent.layer for parent in node.summed_with or node.parents})
            role = f"{node.role.name.lower()} {dtypes.describe('', node.place.shape)}"
            rows.setdefault(node.place.tensor, f"{role}, after {', '.join(parents) or 'the input'}")
        layers = counted(len({node.layer for node in nodes}), "layer")
        return f"<Trace: {layers} in {self._record.program.engine.name}>" + table(rows.items())


def trace_record_of(trace: Trace) -> TraceRecord:
    return trace._record
