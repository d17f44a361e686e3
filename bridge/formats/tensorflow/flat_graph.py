"""A graph with its functions' calls opened up, so that each use of a variable, a constant or a table can be seen."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from bridge.core import limits
from bridge.formats.tensorflow import graph_file, protobufs
from bridge.keras_model import need_order
from bridge.keras_model.custom_options import names_training

VARIABLES = frozenset({"VarHandleOp", "Variable", "VariableV2"})
STATIC_TABLES = frozenset({"HashTable", "HashTableV2", "AnonymousHashTable"})
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
COMPILED_CALL = "XlaCallModule"  # what JAX exports: StableHLO, whose operations are not looked into
ASSET = "Asset"
STATE = frozenset({"Const", ASSET, *VARIABLES, *STATIC_TABLES})
COPIES = frozenset({"Identity", "ReadVariableOp", "Cast", "Enter", "StopGradient", "Reshape", "PlaceholderWithDefault"})
NOT_SERVED = ("_adapt_function",)  # Keras's, which updates the variables that the model's calls have baked in
KERAS_API = "keras_api"
_OF_RESOURCES = ("_create_resource", "_initialize", "_destroy_resource")


class Reach(Enum):
    """Which of a SavedModel's functions to open up."""

    SIGNATURES = 0
    ENTRIES = 1  # all but the many that tf-keras traces for each layer
    ALL = 2


class Body(NamedTuple):
    """A function's own operations, what it was called in Python, and the names of its results if they are known."""

    name: str
    ops: list[GraphOp]
    results: Sequence[str] = ()
    inputs: Sequence[str] = ()  # those of its arguments that are data
    shapes: Sequence[Sequence[int]] = ()  # of those, if they are known

    def as_written(self) -> Body:
        """A signature only calls that function, and has its inputs in the alphabet's order."""
        called = [body for op in self.ops for body in op.bodies]
        return called[0] if self.name.startswith("signature_wrapper") and len(called) == 1 else self

    def needed(self) -> list[GraphOp]:
        """Keras's graphs also work out losses, which lead nowhere."""
        return _leading_to({op.name: op for op in self.ops}, self.results) if self.results else self.ops


@dataclass(eq=False, slots=True)
class GraphOp:
    """A node, or an object of a SavedModel that a function captures. An input is None where it is data."""

    kind: str
    name: str
    node: Any = None
    inputs: list[GraphOp | None] = field(default_factory=list)
    object_id: int | None = None
    bodies: Sequence[Body] = ()  # of the functions that it calls
    program: Any = None  # of a compiled call, once that has been opened up
    plain_program: Any = None  # likewise, without its layers

    def origin(self, position: int) -> GraphOp | None:
        """What an input is a copy of."""
        found = self.inputs[position] if position < len(self.inputs) else None
        for _ in range(limits.NESTING):
            if found is None or found.kind not in COPIES or not found.inputs:
                break
            found = found.inputs[0]
        return found

    def state_at(self, position: int) -> GraphOp | None:
        """The variable, table or constant that an input is a copy of."""
        found = self.origin(position)
        return found if found and found.kind in STATE else None

    def origins(self) -> list[GraphOp]:
        return [found for position in range(len(self.inputs)) if (found := self.origin(position))]

    @property
    def scope(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def layer(self) -> str:
        """A lookup and a norm have scopes inside their layers', as in `model/words/None_Lookup/LookupTableFindV2`."""
        around, _, layer = self.scope.rpartition("/")
        return around.rpartition("/")[2] if layer.endswith("_Lookup") or (around and layer == "batchnorm") else layer


class FlatGraph:
    """`ops` has what a model can run, without TF's own functions for saving. `served` leaves out initializers too.

    `entries` has the functions that users call for outputs.
    """

    def __init__(self, where: object, graph_def: Any) -> None:
        self.where = where
        self._count = 0
        self.ops: list[GraphOp] = []
        self.served: list[GraphOp] = []
        self.entries: list[Body] = []
        self.named_entries: dict[str, Body] = {}  # by their attributes or signatures' keys
        self.functions = {function.signature.name: function for function in graph_def.library.function}
        self.top = self._linked(graph_def.node, {})
        self._opened: dict[tuple[object, ...], Body] = {}

    @classmethod
    def of_graph(
        cls,
        where: object,
        graph_def: Any,
        outputs: Sequence[str] = (),
        assets: Sequence[tuple[str, str]] = (),
        name: str = "",
    ) -> FlatGraph:
        """TF1's kind of graph. With no `outputs`, all of it is served."""
        graph = cls(where, graph_def)
        for node, file in assets:  # a loader feeds each its file's path
            if node in graph.top:
                graph.top[node].kind = ASSET
                graph.top[node].name = file
        graph.served = _leading_to(graph.top, outputs) if outputs else list(graph.top.values())
        graph.entries = [Body(_python_name(name), _inputs_first(graph.served))]
        for op in graph.entries[0].ops:
            graph.served += graph._called_by(op, 0)
        graph.ops = list(dict.fromkeys([*graph.top.values(), *graph.served]))
        return graph

    @classmethod
    def of_meta_graph(cls, where: object, meta: Any, reach: Reach = Reach.ALL) -> FlatGraph:
        objects = meta.object_graph_def
        if not objects.nodes:
            signatures = [entry.value for entry in meta.signature_def if not entry.key.startswith("__saved_model")]
            outputs = [out.value.name for signature in signatures for out in signature.outputs]
            return cls.of_graph(where, meta.graph_def, outputs, graph_file.assets(meta))
        graph = cls(where, meta.graph_def)
        captures = [graph._captured(meta, number) for number in range(len(objects.nodes))]
        bound = {entry.key: entry.value.bound_inputs for entry in objects.concrete_functions}
        signatures = _signature_maps(objects.nodes)
        of_keras = _of_tf_keras(objects.nodes)
        owners = signatures if reach is Reach.SIGNATURES else range(len(objects.nodes))
        for number in owners:
            is_keras = number in of_keras
            if is_keras and reach is not Reach.ALL:
                continue
            for edge, name in _functions_of(objects.nodes[number], objects.nodes):
                arguments = [captures[at] if 0 <= at < len(captures) else None for at in bound.get(name, ())]
                ops = graph._body(name, arguments, 0)
                graph.ops += ops
                if edge != "_initialize":
                    graph.served += ops
                is_entry = not is_keras and edge not in _OF_RESOURCES and name in graph.functions
                if is_entry and (number in signatures or not is_for_training(_python_name(name), ops)):
                    graph.entries.append(graph._opened[name, *arguments])
                    graph.named_entries[edge] = graph.entries[-1]
        return graph

    def served_as_written(self) -> list[Body]:
        """Each of its entries once, but for a graph of TF1's that trains too."""
        bodies = {id(body): body for body in map(Body.as_written, self.entries)}.values()
        return [b for b in bodies if b.shapes or not any(op.kind.startswith(("Assign", "Apply")) for op in b.ops)]

    def _captured(self, meta: Any, number: int) -> GraphOp | None:
        objects = meta.object_graph_def.nodes
        saved = objects[number]
        if saved.HasField("variable"):
            return GraphOp("VarHandleOp", "", saved.variable, object_id=number)
        if saved.HasField("constant"):
            return self.top.get(saved.constant.operation)
        if saved.HasField("asset") and 0 <= saved.asset.asset_file_def_index < len(meta.asset_file_def):
            return GraphOp(ASSET, meta.asset_file_def[saved.asset.asset_file_def_index].filename)
        makers = [edge.node_id for edge in saved.children if edge.local_name == "_create_resource"]
        if not makers or not 0 <= makers[0] < len(objects):
            return None
        for name in self.functions.keys() & objects[makers[0]].function.concrete_functions:
            for node in self.functions[name].node_def:
                if node.op in STATIC_TABLES:
                    return GraphOp(node.op, node.name, node, object_id=number)
        return None

    def _body(self, name: str, arguments: Sequence[GraphOp | None], depth: int) -> list[GraphOp]:
        """What a function captures comes last among its arguments, whichever operation calls it."""
        if name not in self.functions or (name, *arguments) in self._opened:
            return []
        limits.check(depth, limits.NESTING, "the nesting of functions", self.where)
        function = self.functions[name]
        names = [argument.name for argument in function.signature.input_arg]
        given = dict(zip(names[::-1], arguments[::-1], strict=False))
        own = list(self._linked(function.node_def, given).values())
        returned = {result.key: result.value for result in function.ret}
        results = [returned[output.name] for output in function.signature.output_arg if output.name in returned]
        protobufs.require_text(*names, *results)
        data = [argument for argument in names if not given.get(argument)]
        listed = graph_file.attribute(function, "_input_shapes").list.shape[: len(data)]
        shapes = [[dim.size for dim in shape.dim] for shape in listed]
        self._opened[name, *arguments] = Body(_python_name(name), own, results, data, shapes)
        body = list(own)
        for op in own:
            body += self._called_by(op, depth + 1)
        return body

    def _called_by(self, op: GraphOp, depth: int) -> list[GraphOp]:
        if not self.functions or op.kind == "Const":
            return []
        names = [op.kind] if op.kind in self.functions else []
        for entry in sorted(op.node.attr, key=lambda entry: entry.key):  # protobuf writes a map in any order
            names += [called.name for called in (entry.value.func, *entry.value.list.func) if called.name]
        arguments = list(map(op.state_at, range(len(op.inputs) if names else 0)))
        ops = [inner for name in names for inner in self._body(name, arguments, depth)]
        op.bodies = [self._opened[name, *arguments] for name in names if name in self.functions]
        return ops

    def _linked(self, nodes: Sequence[Any], arguments: Mapping[str, GraphOp | None]) -> dict[str, GraphOp]:
        self._count += len(nodes)
        limits.check(self._count, limits.TENSORS, "the number of operations", self.where)
        ops = {node.name: GraphOp(node.op, node.name, node) for node in nodes}
        for op in ops.values():
            protobufs.require_text(op.name, op.kind, *op.node.input, *(entry.key for entry in op.node.attr))
            for name in op.node.input:
                if not name.startswith("^"):
                    op.inputs.append(arguments[name] if name in arguments else ops.get(name.partition(":")[0]))
        return ops


def _of_tf_keras(objects: Sequence[Any]) -> set[int]:
    """Its layers, and the twin that each has."""
    found = set()
    for number, saved in enumerate(objects):
        for edge in saved.children:
            if edge.local_name == KERAS_API:
                found |= {number, edge.node_id}
    return found


def _signature_maps(objects: Sequence[Any]) -> list[int]:
    numbers = [edge.node_id for edge in objects[0].children if edge.local_name == "signatures"]
    return [number for number in numbers if 0 <= number < len(objects)]


def _functions_of(saved: Any, objects: Sequence[Any]) -> Iterator[tuple[str, str]]:
    """Each function that an object has: its attribute, and its name in the library."""
    for edge in saved.children:
        if 0 <= edge.node_id < len(objects) and edge.local_name not in NOT_SERVED:
            child = objects[edge.node_id]
            is_trace = saved.HasField("function")  # listed with its function already
            bare = [] if is_trace else [child.bare_concrete_function.concrete_function_name]
            for name in filter(None, [*child.function.concrete_functions, *bare]):
                yield edge.local_name, name


def is_for_training(name: str, ops: Sequence[GraphOp]) -> bool:
    """By its name in Python, which is all that a function in a list has. A signature is served whatever it does."""
    if name.startswith("signature_wrapper"):
        return False
    applies = any(op.kind.startswith(("ResourceApply", "ResourceSparseApply")) for op in ops)
    descends = any(op.kind.startswith("AssignSub") for op in ops) and any("gradient" in op.name for op in ops)
    return applies or descends or names_training(name)


def _python_name(function: str) -> str:
    return re.sub(r"^__(inference|forward)_|(_[0-9]+)+$", "", str(function))


def _leading_to(ops: Mapping[str, GraphOp], outputs: Iterable[str]) -> list[GraphOp]:
    """In the graph's order."""
    pending = [ops.get(str(name).partition(":")[0]) for name in outputs]
    reached = set()
    while pending:
        op = pending.pop()
        if op is not None and op not in reached:
            reached.add(op)
            pending += op.inputs
    return [op for op in ops.values() if op in reached]


def _inputs_first(ops: Sequence[GraphOp]) -> list[GraphOp]:
    """TF1 lists a conditional's switches after what they feed. A loop's last step stays last."""

    def inputs_of(op: GraphOp) -> list[GraphOp]:
        return [given for given in op.inputs if given is not None and not given.kind.endswith("NextIteration")]

    return [op for op, _ in need_order.depth_first(ops, inputs_of, set())]


def text_attribute(op: GraphOp, name: str) -> str:
    return str(graph_file.attribute(op.node, name).s.decode("utf-8", "replace"))
