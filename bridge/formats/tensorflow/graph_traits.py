"""The architecture of each function of a graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from bridge.core import limits
from bridge.formats.tensorflow import (
    compiled_layers,
    compiled_traits,
    flat_graph,
    graph_features,
    graph_file,
    operation_traits,
)
from bridge.formats.tensorflow.flat_graph import Body, FlatGraph, GraphOp
from bridge.formats.tensorflow.graph_dependence import (
    INPUTS,
    OF_SHAPES,
)
from bridge.formats.tensorflow.graph_op_traits import GraphOpTraits, layer_of_a_product
from bridge.keras_model import architecture_traits as traits
from bridge.keras_model import trait_counts
from bridge.keras_model.architecture import Architecture
from bridge.keras_model.architecture_steps import CONSTANT, INPUT, VARIABLE, ArchitectureStep, an_input
from bridge.keras_model.architecture_traits import ANYTHING
from bridge.keras_model.model_numbers import Number
from bridge.storage.location import Location

_OF_A_LOOP = ArchitectureStep(is_data=True, is_weighted=True)


def numbers(graph: FlatGraph, file: Location) -> Iterator[Number]:
    for body in graph.served_as_written():
        arguments = graph_features.arguments_of(body)
        placeholders = (op for op in arguments if isinstance(op, GraphOp))
        shapes = [[dim.size for dim in graph_file.attribute(op.node, "shape").shape.dim] for op in placeholders]
        walk = _TraitWalk(Architecture(filter(None, body.shapes or shapes)), file)
        walk.found.may_take_settings = len(arguments) > 1
        walk.function(body, [], body.name or "graph", 0)
        for operands in walk.entered.values():
            walk.found.add_a_loop(operands, "graph", [traits.UNMASKED_LOOP])
        walk.found.variables = len(walk.variables)
        yield from trait_counts.numbers(walk.found)


class _TraitWalk:
    """Goes through one function, and all that it calls."""

    def __init__(self, found: Architecture, file: Location) -> None:
        self.found = found
        self.shown = GraphOpTraits(file)
        self.variables: set[GraphOp] = set()
        self.entered: dict[str, list[ArchitectureStep]] = defaultdict(list)  # each loop that is spelled out
        self.inputs: dict[str, ArchitectureStep] = defaultdict(an_input)
        self.count = 0

    def function(
        self, body: Body, arguments: Sequence[ArchitectureStep], caller: str, depth: int
    ) -> list[ArchitectureStep]:
        self.count += len(body.ops)
        if depth > limits.NESTING or self.count > limits.TENSORS:
            return [self.found.add(arguments, caller, [ANYTHING], True)]
        given = graph_features.given_to(body, arguments)
        made: dict[str, list[ArchitectureStep]] = {}

        def step_of(tensor: str, op: GraphOp | None = None) -> ArchitectureStep:
            name = tensor.partition(":")[0]
            if op and op.kind in flat_graph.VARIABLES:
                self.variables.add(op)
                return VARIABLE
            if op and op.kind.endswith("NextIteration"):  # which comes after what takes it
                return _OF_A_LOOP
            if results := made.get(name):
                return results[graph_features.output_number(tensor) % len(results)]
            return given.get(name) or (self.inputs[name] if op is None or op.kind in INPUTS else CONSTANT)

        for op in body.needed():
            if op.kind not in (*flat_graph.STATE, *INPUTS):
                operands = list(map(step_of, op.node.input, op.inputs))
                made[op.name] = self._results(op, operands, op.layer or caller, depth)
        return list(map(step_of, body.results))

    def _results(self, op: GraphOp, operands: list[ArchitectureStep], layer: str, depth: int) -> list[ArchitectureStep]:
        if op.kind.endswith("NextIteration"):
            return [self.found.add_a_loop(operands, layer, ())]
        if op.kind.endswith("Exit"):  # what a pass gives comes later in the graph
            return [self.found.add_a_loop([*operands, INPUT], layer, ())]
        if op.kind.endswith("Enter"):
            self.entered[flat_graph.text_attribute(op, "frame_name")] += operands
        if op.kind.endswith(("If", "Case", "Switch")) and any(operand.is_weighted for operand in operands):
            self.found.has_branches = True
        if op.kind == "IdentityN":
            return operands
        if op.kind in OF_SHAPES:
            return [CONSTANT]
        if op.kind == flat_graph.COMPILED_CALL:
            return compiled_traits.add(self.found, compiled_layers.program_of(op), operands)
        if not op.bodies:
            is_a_product = bool(operation_traits.PRODUCT.fullmatch(op.kind))
            if "Gather" in op.kind:
                is_a_product = operands[:1] == [VARIABLE]
            if is_a_product:
                layer = layer_of_a_product(op) or layer
            return [self.found.add(operands, layer, self.shown.of(op), is_a_product)]
        data = [operand for position, operand in enumerate(operands) if not op.state_at(position)]
        results = [result for body in op.bodies for result in self.function(body, data, layer, depth + 1)]
        if op.kind in flat_graph.CALLS:
            return results
        if not op.kind.endswith("While"):
            return [self.found.add([*operands, *results], layer, ())]
        own = [*self.shown.passes(op.bodies[-1].ops), traits.UNMASKED_LOOP]
        if any(map(self.shown.counts_down, op.bodies[0].ops)):
            own.append(traits.BACKWARDS.perhaps())
        return [self.found.add_a_loop([*operands, *results], layer, own)]
