"""`bridge.Trace`: a live model, with one call of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import counted, table
from bridge.core.public import Live
from bridge.migration.dataflow.layer_graph import LayerGraph
from bridge.migration.dataflow.program import Program
from bridge.migration.dataflow.uses import Uses

Weights = dict[str, np.ndarray]


@dataclass(eq=False)
class TraceRecord:
    program: Program
    inputs: Sequence[np.ndarray] | None  # None if they, or the weights, are abstract
    model: Any
    present: Callable[[Naming], CheckpointRecord]  # the model's state as it is now

    @property
    def can_run(self) -> bool:
        return self.inputs is not None

    @cached_property
    def uses(self) -> Uses:
        return Uses(self.program)

    @cached_property
    def graph(self) -> LayerGraph:
        return LayerGraph(self.uses)

    def named(self, naming: Naming) -> TraceRecord:
        """The same, with its program's weights under these names."""
        if naming is Naming.AUTO:
            return self
        before, name_of = self.present(Naming.AUTO), {t.key: t.name for t in self.present(naming).tensors}
        weights = {name_of[before[name].key]: value for name, value in self.program.weights.items()}
        return replace(self, program=replace(self.program, weights=weights), present=lambda _: self.present(naming))


class Trace(Live):
    """What a model computes in one call. `bridge.tf.trace` and `bridge.jax.trace` make one.

    Wherever a checkpoint is read, a trace gives its model's present state. Printing it lists the layers.
    """

    def __init__(self, record: TraceRecord) -> None:
        super().__init__(record.present)
        self._record = record

    def __repr__(self) -> str:
        layers = {node.layer for node in self._record.graph.nodes}
        return f"<Trace: {counted(len(layers), 'layer')} in {self._record.program.engine.name}>"

    def __str__(self) -> str:
        rows: dict[str, str] = {}
        for node in sorted(self._record.graph.nodes, key=lambda node: node.calls[0].result):
            parents = sorted({parent.layer for parent in node.summed_with or node.parents})
            role = f"{node.function.name.lower()} {dtypes.describe('', node.place.shape)}"
            rows.setdefault(node.place.tensor, f"{role}, after {', '.join(parents) or 'the input'}")
        return repr(self) + table(rows.items())


def trace_record_of(trace: Trace) -> TraceRecord:
    return trace._record
