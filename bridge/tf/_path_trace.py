"""The trace of a graph in a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bridge.core import log, regions
from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import BridgeError, counted
from bridge.formats.tensorflow.flat_graph import STATIC_TABLES, VARIABLES
from bridge.migration.trace.traces import Trace, TraceRecord
from bridge.storage.paths import PathLike
from bridge.tf import _graph_ports, _graph_weights, _pure_operations, _stored_tables
from bridge.tf._call_inputs import CallInputs
from bridge.tf._graph_nodes import GraphParser, TensorName
from bridge.tf._graph_values import GraphValues, Operand, Scope, Variable
from bridge.tf._graphs import GraphLowering
from bridge.tf._stored_graph import StoredGraph
from bridge.transfer import opener
from bridge.transfer.options import ReadOptions

Names = str | Sequence[str]


class GraphCall:
    """The part of a stored graph between some inputs and outputs, which is known only to compute."""

    def __init__(
        self,
        path: PathLike,
        inputs: CallInputs,
        signature: str | None,
        feeds: Names | None,
        fetches: Names | None,
        fixed: Mapping[str, Any],
    ) -> None:
        self.graph = graph = StoredGraph(opener.opened(path, ReadOptions.of({})))
        self.path = graph.checkpoint.path
        self.inputs = inputs
        chosen = graph.signature(signature, is_needed=fetches is None)
        aliases = chosen.inputs if chosen else {}
        self.fixed = {_graph_ports.named(graph, name, aliases, "fixed"): value for name, value in fixed.items()}
        if fetches is None:
            self.outputs = _graph_ports.default_outputs(graph, chosen, self.fixed)
        else:
            tensors = [
                _graph_ports.named(graph, n, chosen.outputs if chosen else {}, "fetches") for n in _listed(fetches)
            ]
            labels = [""] if isinstance(fetches, str) else map(str, range(len(tensors)))
            self.outputs = dict(zip(labels, tensors, strict=True))
        if feeds is None:
            self.feeds = _graph_ports.default_inputs(graph, inputs.labels, aliases, self.outputs.values(), self.fixed)
        else:
            self.feeds = [_graph_ports.named(graph, name, aliases, "feeds") for name in _listed(feeds)]
        if len(set(self.feeds) - self.fixed.keys()) != len(inputs.arrays):
            given = counted(len(inputs.arrays), "array")
            raise BridgeError(f"feeds= must name a different tensor, which is not in fixed=, for each of the {given}")
        nodes, wanted = _graph_ports.needed(graph, self.outputs.values(), {*self.feeds, *self.fixed})
        if wanted:
            raise _graph_ports.unclear_inputs(graph, wanted, aliases)
        self.variables = [node for node in nodes if node.op in VARIABLES]
        self.nodes = [node for node in nodes if node.op not in VARIABLES and node.op not in STATIC_TABLES]
        _pure_operations.require_pure(self.nodes, graph.functions, self.path)
        self.tables = _stored_tables.filled(graph, [node for node in nodes if node.op in STATIC_TABLES])
        self.constants = _graph_weights.ConstantWeights(graph.checkpoint)
        log.debug(f"tracing {len(nodes)} of the {len(graph.nodes)} nodes of {self.path}")

    def trace(self, given: Sequence[Any]) -> Trace:
        arrays = [self._cast(array, tensor) for array, tensor in zip(given, self.feeds, strict=True)]
        for name, array in zip(self.feeds, arrays, strict=True):
            declared = _graph_ports.declared_shape(self.graph, self.graph.nodes[name.node])
            if not declared.is_compatible_with(array.shape):
                raise BridgeError(f"{name} of {self.path} has the shape {declared}, and is given {tuple(array.shape)}")
        values = GraphValues(self.inputs.are_real)
        values.frozen = self.constants
        scope: Scope = {TensorName(node.name): self._variable(node, values) for node in self.variables}
        for table, handle in self.tables.items():
            scope[TensorName(table)] = values.constant(handle)
        for name, label, array in zip(self.feeds, self.inputs.labels, arrays, strict=True):
            scope[name] = values.input(label, array)
        for name, value in self.fixed.items():
            scope[name] = self._setting(name, value, values)
        try:
            lowering = GraphLowering(values, GraphParser(self.graph.graph_def))
            results = lowering.run(self.nodes, scope, list(self.outputs.values()))
        except (tf.errors.OpError, ValueError) as error:
            raise BridgeError(f"TF cannot run the graph of {self.path} on these inputs: {error}") from error
        program = values.finished(list(self.outputs), results)
        return Trace(TraceRecord(program, arrays if values.can_run else None, self.path, self._present, self.trace))

    def _present(self, naming: Naming) -> CheckpointRecord:
        return opener.opened(self.path, ReadOptions.of({"names": naming}))

    def _variable(self, node: Any, values: GraphValues) -> Variable:
        tensor, region = self.graph.held_by(node)
        shape = tensor.shape if region is None else regions.extent(region)
        declared = _graph_ports.declared_shape(self.graph, node)
        if declared.rank and not declared.is_compatible_with(shape):
            raise BridgeError(
                f"the graph of {self.path} gives {node.name!r} the shape {declared}, and its value has {shape}. "
                "They were not saved together"
            )
        return values.variable(tensor, region, is_reference=node.op != "VarHandleOp")

    def _setting(self, name: TensorName, value: Any, values: GraphValues) -> Operand:
        constant = values.constant(tf.constant(self._cast(np.asarray(value), name)))
        return Variable(constant) if self.graph.nodes[name.node].op == "VarHandleOp" else constant

    def _cast(self, array: Any, name: TensorName) -> Any:
        """As a session casts what it is fed, except that it drops no fractions."""
        node = self.graph.nodes[name.node]
        dtype = (
            tf.as_dtype(node.attr["dtype"].type)
            if node.op == "VarHandleOp"
            else _graph_ports.dtype_of(self.graph, name)
        )
        if isinstance(array, tf.TensorSpec):
            return tf.TensorSpec(array.shape, dtype)
        if (dtype == tf.string) == (array.dtype.kind in "OSU") and dtype not in (tf.resource, tf.variant):
            cast = array.astype(dtype.as_numpy_dtype)
            if dtype.is_floating or dtype.is_complex or np.array_equal(cast, array):
                return cast
        raise BridgeError(f"{name} of {self.path} is {dtype.name}, and cannot hold the {array.dtype} that it is given")


def _listed(names: Names) -> list[Any]:
    return list(names) if isinstance(names, list | tuple) else [names]
