"""`train=` in TF: the step's graph is run one operation at a time, on copies of its variables."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from bridge.core.errors import BridgeError
from bridge.migration.trace.operations import Value
from bridge.migration.trace.train_step import HIGHEST_DRAW, Draws, StepResult, held_comparison
from bridge.tf import _float32_nodes
from bridge.tf._call_inputs import gathered
from bridge.tf._captures import handles_of, local, parts_of
from bridge.tf._graph_nodes import GraphNode, GraphParser, TensorName
from bridge.tf._graph_values import GraphValues, Operand, tensor_of, value_of
from bridge.tf._graphs import GraphLowering, Step
from bridge.tf._trackables import PresentedRoot

_UNIFORM = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2", "StatefulUniform")
_NORMAL = ("RandomStandardNormal", "StatelessRandomNormal", "StatelessRandomNormalV2", "StatefulStandardNormalV2")
_BELOW = ("Less", "LessEqual")
_ALL_REDUCES = ("CollectiveReduceV2", "NcclAllReduce")
_OF_A_METRIC = re.compile(r"(^|/)(total|count)(_\d+)?:")
_READS_OF_TABLES = ("LookupTableFindV2", "LookupTableSizeV2")


class TfStep:
    """A traced training step. Tracing it runs nothing, but builds an optimizer that has not been built."""

    def __init__(self, root: Any, function: Any) -> None:
        self.root = root
        self.function = function
        self.graph_def = function.graph.as_graph_def(add_shapes=True)
        self.bodies = (self.graph_def.node, *(body.node_def for body in self.graph_def.library.function))
        for nodes in self.bodies:
            _sum_replicas_locally(nodes)
        self._parser = GraphParser(self.graph_def)

    @cached_property
    def _steps(self) -> list[Step]:
        """A check takes dozens of steps, and parsing takes as long as running."""
        fed = {tensor.op.name for tensor in self.function.inputs}
        return self._parser.steps(node for node in self.graph_def.node if node.name not in fed)

    def reads_numbers_besides(self, keys: Collection[str]) -> bool:
        """A metric's variable is no setting."""
        variables = PresentedRoot(self.root, False).variables
        parts = [part for key in variables.keys() & keys for part in parts_of(variables[key])]
        known = {handle for part in parts for handle in handles_of(part)}
        numbers = [v for v in self.function.variables if v.dtype.is_floating and not v.shape.rank]
        return any(known.isdisjoint(handles_of(v)) for v in numbers if not _OF_A_METRIC.search(v.name))

    def numbers(self) -> set[float]:
        """A graph's short lists are mostly shapes, and are left out."""
        constants = [node.attr["value"].tensor for nodes in self.bodies for node in nodes if node.op == "Const"]
        scalars = [tf.make_ndarray(tensor) for tensor in constants if not tensor.tensor_shape.dim]
        return {float(scalar) for scalar in scalars if scalar.dtype.kind in "if"}

    def compares_below(self) -> bool:
        operations = {node.op for nodes in self.bodies for node in nodes}
        return not operations.isdisjoint(_UNIFORM) and not operations.isdisjoint(_BELOW)

    def run(self, values: Mapping[str, np.ndarray], keeps_below: bool) -> StepResult:
        with _float32_nodes.without_tensor_float_32():
            copies = _VariableCopies(self.function)
            variables = PresentedRoot(self.root, False).variables
            keys = variables.keys() & values.keys()
            for key in keys:
                copies.add(variables[key], values[key])
            for variable in self.function.variables:  # those outside the root, such as a metric's
                if not copies.has(variable):
                    copies.add(variable, gathered(tf.convert_to_tensor(variable)))
            interpreter = _StepInterpreter(self._parser, copies.handles(), keeps_below)
            feeds: dict[TensorName, Operand] = {}
            for tensor, held in zip(self.function.inputs, self.function.captured_inputs, strict=True):
                feeds[TensorName.parse(tensor.name)] = interpreter.values.constant(copies.stand_in(held))
            interpreter.evaluate(self._steps, feeds, [])
            after = {key: copies.read(variables[key]) for key in keys if copies.has(variables[key])}
        return StepResult({**values, **after}, interpreter.draws)


def _sum_replicas_locally(nodes: Sequence[Any]) -> None:
    """Makes each all-reduce a plain sum. Every replica's device has the same ones, in the same order."""
    by_device: dict[str, list[Any]] = defaultdict(list)
    for node in nodes:
        if node.op in _ALL_REDUCES:
            by_device[node.device].append(node)
        elif node.op.startswith(("Collective", "Nccl")):
            raise BridgeError(f"train= uses {node.op}, which cannot run on one device. Trace it with no strategy")
    if len(by_device) == 1:
        raise BridgeError("train= adds gradients across workers. Trace it in one process, with no such strategy")
    for replicas in zip(*by_device.values(), strict=True):
        addends = [node.input[0] for node in replicas]
        for node in replicas:
            for name in set(node.attr) - {"T", "_output_shapes"}:
                del node.attr[name]
            node.op = "AddN"
            node.input[:] = addends
            node.attr["N"].i = len(addends)
    renamed = {node.name for replicas in by_device.values() for node in replicas}
    for node in nodes:  # inside a function, an input names the output that it reads
        node.input[:] = [
            text.replace(":data:", ":sum:") if text.partition(":")[0] in renamed else text for text in node.input
        ]


class _VariableCopies:
    """A plain variable for each one that a function uses, or for each of its replicas and shards."""

    def __init__(self, function: Any) -> None:
        self._captured = {id(held) for held in function.captured_inputs}
        self._by_handle: dict[int, Any] = {}

    def add(self, variable: Any, value: np.ndarray) -> None:
        parts = parts_of(variable)
        ends = np.cumsum([part.shape[0] for part in parts[:-1]])
        for part, rows in zip(parts, np.split(value, ends) if len(parts) > 1 else [value], strict=True):
            for handle in self._captured.intersection(handles_of(part)):
                self._by_handle[handle] = tf.Variable(tensor_of(rows))

    def has(self, variable: Any) -> bool:
        return all(self._replicas(part) for part in parts_of(variable))

    def handles(self) -> set[int]:
        return {id(copy.handle) for copy in self._by_handle.values()}

    def stand_in(self, captured: Any) -> Any:
        return self._by_handle[id(captured)].handle if id(captured) in self._by_handle else local(captured)

    def read(self, variable: Any) -> np.ndarray:
        """Replicas that each keep their own statistics are averaged, as a checkpoint has them."""
        shards = []
        for part in parts_of(variable):
            replicas = [copy.numpy() for copy in self._replicas(part)]
            is_averaged = part.synchronization == tf.VariableSynchronization.ON_READ and part.dtype.is_floating
            shards.append(np.mean(replicas, axis=0) if is_averaged else replicas[0])
        return np.concatenate(shards) if len(shards) > 1 else np.asarray(shards[0])

    def _replicas(self, part: Any) -> list[Any]:
        return [self._by_handle[handle] for handle in handles_of(part) if handle in self._by_handle]


class _StepInterpreter(GraphLowering):
    """Runs a graph with its assignments, and records nothing. Only the `writable` resources are ever changed."""

    def __init__(self, parser: GraphParser, writable: set[int], keeps_below: bool) -> None:
        super().__init__(GraphValues(can_run=True), parser)
        self._special["AssignVariableOp"] = self._plain
        self.writable = writable
        self.keeps_below = keeps_below
        self.draws = Draws()
        self._uniforms: set[Value] = set()

    def _plain(self, node: GraphNode, inputs: list[Operand]) -> Sequence[Operand]:
        operands = list(map(value_of, inputs))
        tensors = [self.values.arrays[value] for value in operands]
        resources = [tensor for tensor in tensors if tensor.dtype == tf.resource]
        uses_others = any(id(resource) not in self.writable for resource in resources)
        if not node.shapes:  # an assignment, or else a summary, a print or an assertion
            if resources and not uses_others:
                node.run(*tensors)
            return []
        if uses_others and node.op not in _READS_OF_TABLES:
            raise BridgeError(f"train= uses {node.op}, whose state cannot be copied. Give the step one fixed batch")
        results = list(node.run(*tensors))
        if node.op in _UNIFORM or node.op in _NORMAL:
            results = [tf.zeros_like(results[0]) + (HIGHEST_DRAW if node.op in _UNIFORM else 0)]
        self.draws.has_noise |= node.op in _NORMAL
        if node.op in _UNIFORM:
            self.draws.shapes.append(tuple(results[0].shape))
        takes_a_draw = bool(operands) and operands[0] in self._uniforms
        if takes_a_draw and node.op in ("GreaterEqual", "Greater", *_BELOW) and not tensors[1].shape.rank:
            answer, rate = held_comparison(node.op in _BELOW, float(tensors[1]), self.keeps_below)
            results = [tf.fill(results[0].shape, answer)]
            self.draws.rates |= {rate} - {0}
        outputs = [self.values.known(result) for result in results]
        # TF stretches a draw to its range, even where that is 0 to 1.
        if node.op in _UNIFORM or (takes_a_draw and np.array_equal(results[0], tensors[0])):
            self._uniforms.update(outputs)
        return outputs
