"""Flattens a TF function's graph into a program: calls are inlined, loops unrolled, and no variable is ever written."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import tensorflow as tf

from bridge.core.errors import BridgeError
from bridge.core.regions import Shape
from bridge.migration.trace.operations import Value
from bridge.migration.trace.program import BranchChangedError, Instruction, Program, rounding_of
from bridge.tf import _float32_nodes, _operations, _private
from bridge.tf._executed_op import ExecutedOp

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# A program runs on one device.
_UNCHANGED = {
    "Identity", "StopGradient", "PreventGradient", "Snapshot", "EnsureShape", "PlaceholderWithDefault",
    "CheckNumerics", "DTensorLayout", "Relayout", "RelayoutLike", "CopyToMesh", "XlaSharding",
}  # fmt: skip
_OF_SHAPE_ALONE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_OLD_CONTROL_FLOW = ("Switch", "Merge", "Enter")
_MOST_ITERATIONS = 100_000
_ITERATIONS_TO_SEE_A_LOOP = 2  # the second shows what each step takes from the one before


@dataclass
class Variable:
    """A resource handle. An assignment changes only what later reads in the program see."""

    value: Value


Operand = Value | Variable


class _GraphNode(NamedTuple):
    name: str
    op: str
    inputs: list[tuple[str, int]]  # a node's name and the position of its output
    attributes: dict[str, Any]
    shapes: list[Shape | None]  # of its outputs, as far as the graph knows
    run: Callable[..., Sequence[Any]]


class GraphLowering:
    """`arrays` has the values that are known, which in a trace of real inputs is all of them."""

    def __init__(self, program: Program, graph_def: Any, arrays: dict[Value, Any]) -> None:
        self.program, self.arrays = program, arrays
        self.graph_def = graph_def
        self.functions = {function.signature.name: function for function in graph_def.library.function}
        self._bodies: dict[str, tuple[list[_GraphNode], list[tuple[str, int]]]] = {}

    def run(self, feeds: Mapping[str, Operand], fetches: Sequence[str]) -> list[Operand]:
        """Both are by the names of the graph's tensors."""
        known = {name.partition(":")[0]: [operand] for name, operand in feeds.items()}
        nodes = [node for node in self.graph_def.node if node.name not in known]
        return self._evaluate(self._parsed(nodes), known, [self._reference(name, {}) for name in fetches])

    def constant(self, tensor: Any) -> Value:
        value = self.program.value(tuple(tensor.shape))
        self.arrays[value] = _float32_nodes.widened(tensor)
        if self.arrays[value] is not tensor:
            self.program.rounded[value] = rounding_of(tensor.dtype.name)
        self._fix(value)
        return value

    def _fix(self, value: Value) -> None:
        if self.arrays[value].dtype in (tf.resource, tf.variant):
            self.program.constants[value] = self.arrays[value]
        else:
            self.program.fix(value, self.arrays[value])

    def _call(self, name: str, arguments: Sequence[Operand]) -> list[Operand]:
        function = self.functions[name]
        if name not in self._bodies:
            by_name = {node.name: node for node in function.node_def}
            results = [self._reference(function.ret[out.name], by_name) for out in function.signature.output_arg]
            self._bodies[name] = self._parsed(function.node_def), results
        known = {arg.name: [operand] for arg, operand in zip(function.signature.input_arg, arguments, strict=True)}
        nodes, results = self._bodies[name]
        return self._evaluate(nodes, known, results)

    def _evaluate(
        self, nodes: Sequence[_GraphNode], known: dict[str, list[Operand]], results: Sequence[tuple[str, int]]
    ) -> list[Operand]:
        for node in nodes:
            if all(name in known for name, _ in node.inputs) and node.op != "Placeholder":
                known[node.name] = list(self._node(node, [known[name][position] for name, position in node.inputs]))
        return [known[name][position] for name, position in results]

    def _parsed(self, node_defs: Sequence[Any]) -> list[_GraphNode]:
        by_name = {node.name: node for node in node_defs}
        after = {node.name: [name.lstrip("^").partition(":")[0] for name in node.input] for node in node_defs}
        return [self._parse(by_name[name], by_name) for name in _in_order(after)]

    def _parse(self, node: Any, by_name: Mapping[str, Any]) -> _GraphNode:
        inputs = [self._reference(name, by_name) for name in node.input if not name.startswith("^")]
        if rounding := _float32_nodes.rounding_in(node):
            self.program.rounding = max(self.program.rounding, rounding)
            node = _float32_nodes.widened_node(node)
        attributes = {} if node.op in self.functions else _private.attributes_of(node)
        count = sum(self._output_counts(node).values())
        shapes = [tf.TensorShape(shape) for shape in node.attr["_output_shapes"].list.shape]
        known = [tuple(shape) if shape.is_fully_defined() else None for shape in shapes] or [None] * count
        run = _private.kernel(node.op, attributes, count)
        if rounding:
            run = _float32_nodes.on_float32(node, run)
        return _GraphNode(node.name, node.op, inputs, attributes, known, run)

    def _output_counts(self, node: Any) -> dict[str, int]:
        signature = self.functions[node.op].signature if node.op in self.functions else _private.op_definition(node.op)
        counts = {}
        for output in signature.output_arg:
            if output.number_attr:
                counts[output.name] = node.attr[output.number_attr].i
            else:
                counts[output.name] = len(node.attr[output.type_list_attr].list.type) if output.type_list_attr else 1
        return counts

    def _reference(self, text: str, by_name: Mapping[str, Any]) -> tuple[str, int]:
        """`node:2` in a graph; in a function, `node:output:2`, which counts within one named output."""
        name, *rest = text.split(":")
        position = int(rest[-1]) if rest else 0
        if len(rest) == 2:
            counts = self._output_counts(by_name[name])
            position += sum(list(counts.values())[: list(counts).index(rest[0])])
        return name, position

    def _node(self, node: _GraphNode, inputs: list[Operand]) -> Sequence[Operand]:
        op, attributes, first = node.op, node.attributes, inputs[0] if inputs else None
        if op in _OLD_CONTROL_FLOW:
            raise BridgeError(
                f"{node.name} uses TF1's control flow, which cannot be traced. Pair it from files instead"
            )
        if op == "Const":
            return [self.constant(tf.convert_to_tensor(tf.make_ndarray(attributes["value"]), attributes["dtype"]))]
        if op in _UNCHANGED or op == "IdentityN":
            return inputs[: len(node.shapes)]
        if op in _CALLS or op in self.functions:
            return self._call(attributes.get("f", op), inputs)
        if op in ("While", "StatelessWhile"):
            return self._while(attributes["cond"], attributes["body"], inputs)
        if op in ("If", "StatelessIf"):
            is_true = self._decide(inputs[0])
            return self._call(attributes["else_branch" if is_true == 0 else "then_branch"], inputs[1:])
        if op in ("Case", "StatelessCase"):
            branches, index = attributes["branches"], self._decide(inputs[0]) or 0
            return self._call(branches[index if 0 <= index < len(branches) else -1], inputs[1:])
        if isinstance(first, Variable):
            return self._on_variable(node, first, [_read(operand) for operand in inputs[1:]])
        if not node.shapes:
            return []  # it is there for its effect alone
        return self._compute(node, [_read(operand) for operand in inputs])

    def _on_variable(self, node: _GraphNode, variable: Variable, others: list[Value]) -> Sequence[Operand]:
        if node.op == "ReadVariableOp":
            return [variable.value]
        if node.op == "AssignVariableOp":
            variable.value = others[0]
        if not node.shapes:
            return []
        if node.op == "ResourceGather":
            axis = node.attributes["batch_dims"]
            node = node._replace(
                op="GatherV2", run=lambda table, rows, _: [tf.gather(table, rows, axis=axis, batch_dims=axis)]
            )
            return self._compute(node, [variable.value, *others, self.constant(tf.constant(axis))])
        op = "Shape" if node.op == "VariableShape" else node.op
        return self._compute(node._replace(op=op, run=partial(_on_a_copy, node.run)), [variable.value, *others])

    def _compute(self, node: _GraphNode, inputs: Sequence[Value]) -> list[Value]:
        program, shapes = self.program, node.shapes
        results = None
        if all(value in self.arrays for value in inputs):
            results = node.run(*[self.arrays[value] for value in inputs])
            shapes = [tuple(result.shape) for result in results]
        elif node.op == "Shape" and program.shapes[inputs[0]] is not None:
            return [self.constant(tf.constant(program.shapes[inputs[0]], node.attributes["out_type"]))]
        outputs = [program.value(shape) for shape in shapes]
        self.arrays.update(zip(outputs, results or (), strict=False))
        is_drawn = _operations.is_random(node.op)
        if results is not None and not is_drawn and all(value in program.constants for value in inputs):
            for value in outputs:
                self._fix(value)
            program.pass_on_rounding(inputs, outputs)
            return outputs
        program.instructions.append(Instruction(node.run, inputs, outputs))
        if node.op not in _OF_SHAPE_ALONE:
            _operations.describe(ExecutedOp(program, self.arrays, node.op, node.attributes, inputs, outputs))
        return outputs

    def _while(self, condition: str, body: str, state: list[Operand]) -> list[Operand]:
        for iteration in range(_MOST_ITERATIONS):
            goes_on = self._decide(self._call(condition, state)[0])
            if goes_on == 0 or (goes_on is None and iteration == _ITERATIONS_TO_SEE_A_LOOP):
                return state
            state = self._call(body, state)
        raise BridgeError(f"a loop of the model runs over {_MOST_ITERATIONS:,} times. Trace it on a shorter input")

    def _decide(self, operand: Operand) -> int | None:
        """Takes the path of the traced values, and makes any later run that would take another an error."""
        value = _read(operand)
        if value not in self.arrays:
            return None
        taken = int(self.arrays[value])
        if value not in self.program.constants:
            self.program.guards.append(self.program.value(()))
            self.program.instructions.append(Instruction(partial(_require, taken), [value], self.program.guards[-1:]))
        return taken


def _in_order(after: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """As the graph lists its nodes, which is as the model made them, unless one comes before its inputs."""
    position = {name: number for number, name in enumerate(after)}
    if all(position.get(other, -1) < position[name] for name, others in after.items() for other in others):
        return iter(after)
    return (name for name in TopologicalSorter(after).static_order() if name in after)


def _read(operand: Operand) -> Value:
    return operand.value if isinstance(operand, Variable) else operand


def _on_a_copy(run: Callable[..., Sequence[Any]], array: Any, *others: Any) -> Sequence[Any]:
    copy = tf.Variable(array)
    return run(copy.handle, *others)


def _require(taken: int, array: Any) -> Sequence[Any]:
    if int(array) != taken:
        raise BranchChangedError
    return [array]
