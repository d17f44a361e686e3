"""The architecture of each function of a graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

from bridge.core import limits
from bridge.formats.tensorflow import (
    compiled_layers,
    compiled_traits,
    flat_graph,
    graph_constants,
    graph_features,
    graph_file,
    op_settings,
    operation_traits,
)
from bridge.formats.tensorflow.flat_graph import Body, FlatGraph, GraphOp
from bridge.formats.tensorflow.graph_dependence import (
    COMPARISONS,
    FILLED,
    INPUTS,
    OF_SHAPES,
    OPERATORS,
    PRODUCTS,
    made_from_a_shape,
)
from bridge.formats.unreadable import Unreadable
from bridge.keras_model import architecture_traits as traits
from bridge.keras_model import trait_counts
from bridge.keras_model.architecture import Architecture
from bridge.keras_model.architecture_steps import CONSTANT, INPUT, VARIABLE, ArchitectureStep
from bridge.keras_model.architecture_traits import ANYTHING, Formula, Trait
from bridge.keras_model.model_numbers import Number
from bridge.storage.location import Location

_POWERS = {"Abs": [1], "Square": [2]}
_SECOND_AXIS = 0b10
_OF_OTHER_AXES = ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
_OF_A_MOVED_AXIS = ["Transpose", "ConcatV2"]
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
        self.file = file
        self.variables: set[GraphOp] = set()
        self.entered: dict[str, list[ArchitectureStep]] = defaultdict(list)  # each loop that is spelled out
        self.count = 0

    def function(
        self, body: Body, arguments: Sequence[ArchitectureStep], caller: str, depth: int
    ) -> list[ArchitectureStep]:
        self.count += len(body.ops)
        if depth > limits.NESTING or self.count > limits.TENSORS:
            return [self.found.add(arguments, caller, [ANYTHING], True)]
        given = dict(zip(list(graph_features.arguments_of(body).values())[::-1], arguments[::-1], strict=False))
        made: dict[str, list[ArchitectureStep]] = {}

        def step_of(tensor: str, op: GraphOp | None = None) -> ArchitectureStep:
            name, _, port = tensor.partition(":")
            if op and op.kind in flat_graph.VARIABLES:
                self.variables.add(op)
                return VARIABLE
            if op and op.kind.endswith("NextIteration"):  # which comes after what takes it
                return _OF_A_LOOP
            if results := made.get(name):
                position = port.rpartition(":")[2]
                return results[int(position[:9]) % len(results) if position.isdecimal() else 0]
            return given.get(name) or (INPUT if op is None or op.kind in INPUTS else CONSTANT)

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
                layer = _layer_of_a_product(op) or layer
            return [self.found.add(operands, layer, self._traits(op), is_a_product)]
        data = [operand for position, operand in enumerate(operands) if not op.state_at(position)]
        results = [result for body in op.bodies for result in self.function(body, data, layer, depth + 1)]
        if op.kind in flat_graph.CALLS:
            return results
        if not op.kind.endswith("While"):
            return [self.found.add([*operands, *results], layer, ())]
        own = [*self._passes(op.bodies[-1].ops), traits.UNMASKED_LOOP]
        if any(map(self._counts_down, op.bodies[0].ops)):
            own.append(traits.BACKWARDS.perhaps())
        return [self.found.add_a_loop([*operands, *results], layer, own)]

    def _counts_down(self, op: GraphOp) -> bool:
        return op.kind == "Sub" and int in map(type, (*self._constants(op, 0), *self._constants(op, 1)))

    def _passes(self, condition: Iterable[GraphOp]) -> Iterator[Trait]:
        bounds = (bound for test in condition if test.kind == "Less" for bound in self._constants(test, 1))
        return (traits.of_a_loop(bound) for bound in bounds if type(bound) is int and bound > 0)

    def _traits(self, op: GraphOp) -> Iterator[Trait]:
        constants = partial(self._constants, op)
        is_a_window = "Conv" in op.kind or "Pool" in op.kind
        settings = dict(op_settings.as_stored(op)) if is_a_window else {}
        if _bounds_a_variance(op):
            return
        yield from operation_traits.of(op.kind, settings, constants, _window(op) if "Conv" in op.kind else ())
        if op.kind == "LoopCond":
            yield from self._passes(test for given in op.origins() for test in (given, *given.origins()))
        elif op.kind == "Sum" and (summed := op.origin(0)) and summed.kind in ("Pow", *_POWERS):
            powers = _POWERS.get(summed.kind) or self._constants(summed, 1)[:1]
            yield from (traits.of_a_sum(power) for power in powers if type(power) in (int, float))
        elif op.kind == "Mean" and constants(1) == [1]:  # a norm's keeps its axis
            yield traits.UNMASKED_MEAN.perhaps() if _setting(op, "keep_dims") else traits.UNMASKED_MEAN
        elif op.kind == "StridedSlice" and _setting(op, "shrink_axis_mask") == _SECOND_AXIS:
            yield traits.ONE_OF_ALL
        elif op.kind.startswith("FusedBatchNorm"):
            yield from _of_a_fused_norm(op)
        elif op.kind.startswith(("Resize", "ScaleAndTranslate")):
            yield from self._of_a_resizing(op)
        elif op.kind in ("LogicalAnd", "Minimum", "Maximum") and not any(map(_is_one_value, op.origins())):
            yield Formula.BOTH
        elif op.kind == "Softmax":
            yield from _of_a_softmax(op.origin(0))
        elif op.kind == "Cast" and graph_constants.type_attribute(op.node, "DstT") == "bool":
            yield from (Formula.TEST, traits.MASK.perhaps())
        elif op.kind in ("Select", "SelectV2") and (test := op.origin(0)) and test.kind in COMPARISONS:
            yield from traits.OF_A_CHOICE if any(type(bound) is float for bound in self._constants(test, 1)) else ()
            if (first := op.origin(1)) and first.kind == "Elu":
                yield from traits.of_an_elu(self._number_of(op.origin(2)))
            yield from traits.of_a_choice(test.kind.lower(), [self._number_of(op.origin(branch)) for branch in (1, 2)])
        for position, given in enumerate(op.inputs):
            if given and given.name.endswith("/frame_step"):  # as tf.signal names it
                yield from map(traits.of_frames, constants(position))

    def _of_a_resizing(self, op: GraphOp) -> Iterator[Trait]:
        image, size = op.origin(0), op.origin(1)
        if image is None or image.kind not in ("Slice", "StridedSlice"):
            yield traits.WHOLE
        elif not (-1 in self._constants(image, 3) or any(_setting(image, mask) for mask in _OF_OTHER_AXES)):
            yield traits.CROPPED
        if size and size.kind == "Mul":
            yield from map(traits.of_a_repetition, self._constants(size, 1))
        if op.kind == "ResizeBilinear":
            yield _grid_of(op)
        if op.kind != "ResizeNearestNeighbor":
            yield traits.of_a_blur(op.kind == "ScaleAndTranslate" and _setting(op, "antialias", True))

    def _number_of(self, branch: GraphOp | None) -> float | None:
        if branch is None or branch.kind not in OPERATORS:
            return None
        numbers = [*self._constants(branch, 0), *self._constants(branch, 1)]
        return numbers[0] if [type(number) for number in numbers] == [float] else None

    def _constants(self, op: GraphOp, position: int) -> list[Any]:
        """In a shape that is joined together, a size that is not constant is 0."""
        given = op.origin(position)
        if given and given.kind == "Pack" and op.kind in ("Reshape", "Tile"):
            return [(self._constants(given, size) or [0])[0] for size in range(len(given.inputs[: limits.RANK]))]
        source = graph_constants.source_of(given.node, self.file) if given and given.kind == "Const" else None
        if source is None or isinstance(source, Unreadable) or prod(source.shape) > limits.RANK:
            return []
        return list(source.read().reshape(-1).tolist())


def _window(convolution: GraphOp) -> list[int]:
    """Empty if nothing shows the shape of its kernel."""
    kernel = convolution.origin(1)
    if kernel and kernel.kind == "ExpandDims":
        kernel = kernel.origin(0)
    if kernel is None or kernel.kind not in ("Const", *flat_graph.VARIABLES):
        return []
    if kernel.object_id is not None:
        return [dim.size for dim in kernel.node.shape.dim][:-2]
    frozen = graph_file.attribute(kernel.node, "value").tensor.tensor_shape
    return [dim.size for dim in frozen.dim or graph_file.attribute(kernel.node, "shape").shape.dim][:-2]


def _layer_of_a_product(op: GraphOp) -> str:
    """Code with no scopes may still name its variables."""
    weights = (str(given.node.name) for given in op.origins() if given.kind in flat_graph.VARIABLES)
    return op.scope.removesuffix("Tensordot").rstrip("/").rpartition("/")[2] or next(weights, "")


def _setting(op: GraphOp, name: str, default: Any = None) -> Any:
    return dict(op_settings.as_stored(op)).get(name, default)


def _is_one_value(op: GraphOp) -> bool:
    if op.kind != "Const":
        return op.kind in ("Fill", *FILLED)
    return made_from_a_shape(op) in FILLED or not graph_file.attribute(op.node, "value").tensor.tensor_shape.dim


def _grid_of(resizing: GraphOp) -> Trait:
    if _setting(resizing, "half_pixel_centers"):
        return traits.of_a_grid()
    return traits.of_a_grid("corners" if _setting(resizing, "align_corners") else "first corners")


def _of_a_fused_norm(op: GraphOp) -> Sequence[Trait]:
    """tf-keras makes a layer norm of one that trains, with its channels first."""
    if not _setting(op, "is_training", True):
        return [Formula.STATISTICS]
    return (
        [Formula.ROOT, Formula.CENTRING]
        if _setting(op, "data_format") == b"NCHW"
        else [Formula.UNSEEN, *traits.OF_A_LENGTH]
    )


def _of_a_softmax(scores: GraphOp | None) -> Iterator[Trait]:
    """TF moves another axis to the end, by an order that it puts together."""
    is_moved = scores is not None and [given.kind for given in (scores, *scores.origins()[-1:])] == _OF_A_MOVED_AXIS
    yield traits.of_a_softmax(not is_moved)
    if scores and is_moved:
        scores = scores.origin(0)
    yield traits.UNMASKED_ATTENTION
    if scores and scores.kind.endswith((*PRODUCTS, "Mul", "RealDiv")):
        yield traits.UNMASKED
    elif scores and scores.kind.startswith(("Add", "Sub", "Select")):
        yield traits.MASKED


def _bounds_a_variance(op: GraphOp) -> bool:
    difference = op.origin(0) if op.kind == "Maximum" else None
    return difference is not None and [given.kind for given in difference.origins()] == ["Mean", "Square"]
