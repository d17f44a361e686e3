"""What one operation of a TF graph shows of its model's architecture, by its attributes and what feeds it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

from bridge.core import limits
from bridge.formats.tensorflow import (
    flat_graph,
    graph_constants,
    graph_file,
    op_settings,
    operation_traits,
)
from bridge.formats.tensorflow.flat_graph import GraphOp
from bridge.formats.tensorflow.graph_dependence import (
    COMPARISONS,
    FILLED,
    OPERATORS,
    PRODUCTS,
    made_from_a_shape,
)
from bridge.formats.unreadable import Unreadable
from bridge.keras_model import architecture_traits as traits
from bridge.keras_model.architecture_traits import Formula, Trait
from bridge.storage.location import Location

_POWERS = {"Abs": [1], "Square": [2]}
_SECOND_AXIS = 0b10
_OF_OTHER_AXES = ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
_OF_A_MOVED_AXIS = ["Transpose", "ConcatV2"]


class GraphOpTraits:
    """`file` has the graph, and so its constants."""

    def __init__(self, file: Location) -> None:
        self.file = file

    def counts_down(self, op: GraphOp) -> bool:
        return op.kind == "Sub" and int in map(type, (*self._constants(op, 0), *self._constants(op, 1)))

    def passes(self, condition: Iterable[GraphOp]) -> Iterator[Trait]:
        bounds = (bound for test in condition if test.kind == "Less" for bound in self._constants(test, 1))
        return (traits.of_a_loop(bound) for bound in bounds if type(bound) is int and bound > 0)

    def of(self, op: GraphOp) -> Iterator[Trait]:
        constants = partial(self._constants, op)
        is_a_window = "Conv" in op.kind or "Pool" in op.kind
        settings = dict(op_settings.as_stored(op)) if is_a_window else {}
        if _bounds_a_variance(op):
            return
        yield from operation_traits.of(op.kind, settings, constants, _window(op) if "Conv" in op.kind else ())
        if op.kind == "LoopCond":
            yield from self.passes(test for given in op.origins() for test in (given, *given.origins()))
        elif op.kind == "Sum" and (summed := op.origin(0)) and summed.kind in ("Pow", *_POWERS):
            powers = _POWERS.get(summed.kind) or self._constants(summed, 1)[:1]
            yield from (traits.of_a_sum(power) for power in powers if type(power) in (int, float))
        elif op.kind == "Mean" and constants(1) == [1]:  # a norm's keeps its axis
            yield traits.UNMASKED_MEAN.perhaps() if _setting(op, "keep_dims") else traits.UNMASKED_MEAN
        elif op.kind == "StridedSlice" and _setting(op, "shrink_axis_mask") == _SECOND_AXIS:
            yield from traits.of_a_position(next(iter(constants(1)[1:]), None))
        elif op.kind == "All" and (masks := op.origin(0)) and masks.kind == "ConcatV2":
            if self._constants(masks, len(masks.inputs) - 1) != [1]:  # which would put them one after the other
                yield Formula.ALL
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


def layer_of_a_product(op: GraphOp) -> str:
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
    if _setting(op, "data_format") == b"NCHW":
        return [Formula.ROOT, Formula.CENTRING]
    return [Formula.UNSEEN, *traits.OF_A_LENGTH]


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
