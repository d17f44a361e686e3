"""The nodes of a TF graph or function, ready to run eagerly, in an order in which they can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from bridge.core.errors import BridgeError
from bridge.core.regions import Shape
from bridge.tf import _float32_nodes, _private

CONTROL = -1  # the position that stands for a node's having run
_WINDOWED = ("Conv", "Depthwise", "MaxPool", "AvgPool")
Unit = TypeVar("Unit", bound=Hashable)


class TensorName(NamedTuple):
    """One output of a node, or an argument of a function."""

    node: str
    position: int = 0

    @classmethod
    def parse(cls, text: str) -> TensorName:
        """From `node`, `node:2` or `^node`."""
        if text.startswith("^"):
            return cls(text[1:], CONTROL)
        node, _, position = text.rpartition(":")
        return cls(node, int(position)) if node and position.isdecimal() else cls(text)

    def __str__(self) -> str:
        return f"{self.node}:{self.position}"


class GraphNode(NamedTuple):
    """A node, with the kernel that runs it."""

    name: str
    op: str
    inputs: list[TensorName]
    after: list[TensorName]  # its control inputs
    attributes: dict[str, Any]
    shapes: list[Shape | None]  # of its outputs, as far as the graph knows
    run: Callable[..., Sequence[Any]]

    @property
    def outputs(self) -> list[TensorName]:
        return [TensorName(self.name, position) for position in range(CONTROL, len(self.shapes))]


class WhileFrame(NamedTuple):
    """A loop of TF1's kind: all the nodes between its Enter nodes and the outputs of its Exit nodes."""

    merges: list[GraphNode]  # each takes an Enter's value at first, and then a NextIteration's
    body: list[GraphNode | WhileFrame]
    inputs: list[TensorName]
    outputs: list[TensorName]  # of all its nodes


class GraphParser:
    """A reader of the nodes of one graph and of its functions."""

    def __init__(self, graph_def: Any) -> None:
        self.functions = {function.signature.name: function for function in graph_def.library.function}
        self.rounding = 0.0  # of the coarsest arithmetic so far
        self._bodies: dict[str, tuple[list[GraphNode | WhileFrame], list[TensorName]]] = {}

    def steps(self, node_defs: Iterable[Any], is_compiled: bool = False) -> list[GraphNode | WhileFrame]:
        by_name = {node.name: node for node in node_defs}
        nodes = {name: self._parsed(node, by_name, is_compiled) for name, node in by_name.items()}
        before = {}
        for name, node in nodes.items():
            sources = [tensor.node for tensor in (*node.inputs, *node.after)]
            before[name] = [other for other in sources if other in nodes and nodes[other].op != "NextIteration"]
        ordered = [nodes[name] for name in _in_order(before)]
        return _framed(ordered, before, _frames(ordered, before), 0)

    def body_of(self, name: str) -> tuple[list[GraphNode | WhileFrame], list[TensorName]]:
        """A function's steps and its results."""
        if name not in self._bodies:
            function = self.functions[name]
            steps = self.steps(function.node_def, is_compiled=function.attr["_XlaMustCompile"].b)
            by_name = {node.name: node for node in function.node_def}
            results = [self._reference(function.ret[output.name], by_name) for output in function.signature.output_arg]
            self._bodies[name] = steps, results
        return self._bodies[name]

    def _parsed(self, node: Any, by_name: Mapping[str, Any], is_compiled: bool) -> GraphNode:
        references = [self._reference(name, by_name) for name in node.input]
        inputs = [tensor for tensor in references if tensor.position != CONTROL]
        after = [tensor for tensor in references if tensor.position == CONTROL and tensor.node in by_name]
        original = node
        if rounding := _float32_nodes.rounding_in(node):
            self.rounding = max(self.rounding, rounding)
            node = _float32_nodes.widened_node(node)
        attributes = {} if node.op in self.functions else _private.attributes_of(node)
        count = sum(self._output_counts(node).values())
        shapes: list[Shape | None] = [None] * count
        for position, shape in zip(range(count), node.attr["_output_shapes"].list.shape, strict=False):
            if tf.TensorShape(shape).is_fully_defined():
                shapes[position] = tuple(tf.TensorShape(shape))
        is_channels_first = attributes.get("data_format", b"").startswith((b"NC", b"CHANNELS_FIRST"))
        if node.op.startswith(_WINDOWED) and (is_compiled or is_channels_first):
            run = tf.function(partial(_in_graph, node), jit_compile=True, autograph=False)  # a CPU has no other kernel
        else:
            run = _private.kernel(node.op, attributes, count)
        if rounding:
            run = _float32_nodes.rounding_counts(original, _float32_nodes.on_float32(node, run))
        op = node.op.removeprefix("Ref") if node.op not in self.functions else node.op
        return GraphNode(node.name, op, inputs, after, attributes, shapes, run)

    def _output_counts(self, node: Any) -> dict[str, int]:
        signature = self.functions[node.op].signature if node.op in self.functions else _private.op_definition(node.op)
        counts = {}
        for output in signature.output_arg:
            if output.number_attr:
                counts[output.name] = node.attr[output.number_attr].i
            else:
                counts[output.name] = len(node.attr[output.type_list_attr].list.type) if output.type_list_attr else 1
        return counts

    def _reference(self, text: str, by_name: Mapping[str, Any]) -> TensorName:
        """In a function it is `node:output:2`, which counts within one named output."""
        if text.count(":") < 2:
            return TensorName.parse(text)
        name, output, position = text.split(":")
        counts = self._output_counts(by_name[name])
        earlier = list(counts)[: list(counts).index(output)]
        return TensorName(name, int(position) + sum(counts[other] for other in earlier))


def _in_graph(node: Any, *tensors: Any) -> list[Any]:
    attributes = {name: value for name, value in node.attr.items() if not name.startswith("_")}
    return list(tf.compat.v1.get_default_graph().create_op(node.op, list(tensors), attrs=attributes).outputs)


def _in_order(before: Mapping[Unit, Collection[Unit]]) -> list[Unit]:
    """As the graph lists its nodes, which is as the model made them, unless one comes before its inputs."""
    position = {name: number for number, name in enumerate(before)}
    if all(position[other] < position[name] for name, others in before.items() for other in others):
        return list(before)
    try:
        return list(TopologicalSorter(before).static_order())
    except CycleError as error:
        raise BridgeError(f"the graph has a cycle that is no loop, through {error.args[1][0]}") from None


def _frames(ordered: Sequence[GraphNode], before: Mapping[str, Sequence[str]]) -> dict[str, tuple[bytes, ...]]:
    """The loops that each node runs in, the outermost first."""
    runs_in = {}
    gives_to: dict[str, tuple[bytes, ...]] = {}
    for node in ordered:
        frame = max((gives_to[name] for name in before[node.name]), key=len, default=())
        runs_in[node.name] = frame
        if node.op == "Enter":
            frame = (*frame, node.attributes["frame_name"])
        gives_to[node.name] = frame[:-1] if node.op == "Exit" else frame
    return runs_in


def _framed(
    nodes: Sequence[GraphNode], before: Mapping[str, Sequence[str]], frames: Mapping[str, tuple[bytes, ...]], depth: int
) -> list[GraphNode | WhileFrame]:
    """The nodes of one frame, with each loop inside it as one step."""
    unit_of: dict[str, str | bytes] = {}
    members = defaultdict(list)
    for node in nodes:
        unit_of[node.name] = frames[node.name][depth] if len(frames[node.name]) > depth else node.name
        members[unit_of[node.name]].append(node)
    needs: dict[str | bytes, set[str | bytes]] = {unit: set() for unit in members}
    for name, unit in unit_of.items():
        needs[unit] |= {unit_of[other] for other in before[name] if other in unit_of} - {unit}
    steps: list[GraphNode | WhileFrame] = []
    for unit in _in_order(needs):
        inside = members[unit]
        if isinstance(unit, str):
            steps += inside
            continue
        returning = {node.name for node in inside if node.op == "NextIteration" and len(frames[node.name]) == depth + 1}
        merges = [node for node in inside if any(tensor.node in returning for tensor in node.inputs)]
        merging = {node.name for node in merges}
        body = _framed([node for node in inside if node.name not in merging], before, frames, depth + 1)
        inputs = [tensor for node in inside for tensor in node.inputs]
        steps.append(WhileFrame(merges, body, inputs, [tensor for node in inside for tensor in node.outputs]))
    return steps
