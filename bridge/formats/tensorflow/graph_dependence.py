"""Whether each operation of a function depends on constants alone, on the inputs, or on weights too."""

from __future__ import annotations

import re
from collections import defaultdict
from enum import IntEnum
from functools import cache

from bridge.formats.tensorflow import flat_graph, graph_constants, graph_file
from bridge.formats.tensorflow.flat_graph import GraphOp

COMPARISONS = ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
BOUNDS = ("Maximum", "Minimum", "ClipByValue", "Pow", *COMPARISONS)
OPERATORS = {"Add": "+", "AddV2": "+", "BiasAdd": "+", "Sub": "-", "Mul": "*", "RealDiv": "/", "DivNoNan": "/"}
PRODUCTS = ("MatMul", "MatMulV2", "MatMulV3", "Einsum")
FILLED = {"ZerosLike": 0, "OnesLike": 1}
OF_SHAPES = ("Shape", "ShapeN", "Size", "Rank", *FILLED)
_FOR_A_FIXED_SHAPE = re.compile("(?:^|/)(Shape|Size|Rank|ones_like|zeros_like)(_[0-9]+)?$")
INPUTS = ("Placeholder", "PlaceholderWithDefault", "IteratorGetNext")
# Operations that select or place values, with the inputs of these that say which.
_WITH_IDS = {
    **dict.fromkeys(("OneHot", "ScatterNd", "Sparse", "DynamicStitch"), (0,)),
    **dict.fromkeys(("Gather", "ResourceGather", "TensorScatter", "DynamicPartition"), (1,)),
    **dict.fromkeys(("Segment", "UnsortedSegment"), (1,)),
    "SparseSegment": (1, 2),
}
_MOST_ROUNDS = 8
_MOST_BEHIND = 64  # enough for a bank of mel filters


class Stage(IntEnum):
    """What a value depends on."""

    CONSTANT = 0
    INPUT = 1
    WEIGHT = 2


def is_data(op: GraphOp | None) -> bool:
    return op is None or op.kind not in flat_graph.VARIABLES


def made_from_a_shape(op: GraphOp) -> str:
    """The kind of operation that does so. For a fixed shape, TF has a constant under that operation's name."""
    named = _FOR_A_FIXED_SHAPE.search(op.name)
    return op.kind if op.kind in OF_SHAPES else named[1].title().replace("_", "") if named else ""


class Dependence:
    """What each operation of one function depends on."""

    def __init__(self, ops: list[GraphOp], arguments: Stage) -> None:
        self.stages: dict[GraphOp | None, Stage] = {None: arguments}
        self.behind: dict[GraphOp | None, list[GraphOp]] = {}
        self.scopes: dict[str, list[GraphOp]] = defaultdict(list)
        self.made_floats = {op.inputs[0] for op in ops if _makes_a_float(op)}  # as a sample rate is
        self.of_weights_alone: set[GraphOp | None] = set()
        self._go_round_loops(ops)
        for op in ops:
            stage = self.stages[op] = self._stage_of(op)
            data = [given for given in op.inputs if self.stage(given) and is_data(given)]
            follows_a_result = any(_gives_a_result(given) for given in data if given)
            if stage == Stage.WEIGHT and self.of_weights_alone.issuperset(data) and not follows_a_result:
                self.of_weights_alone.add(op)
            if stage == Stage.CONSTANT and op.kind not in OF_SHAPES:
                others = [constant for given in op.inputs[1:] for constant in self.constants_behind(given)]
                first = self.constants_behind(op.inputs[0]) if op.inputs else []
                kept = others if op.kind == "Pack" else [c for c in others if _holds_floats(c) or c in self.made_floats]
                sums = [given for given in op.inputs[1:] if given and given.kind == "Cumsum"]  # of ragged rows' lengths
                kept += [constant for given in sums for constant in self.constants_behind(given)]
                self.behind[op] = list(dict.fromkeys([*first, *kept]))[:_MOST_BEHIND]
            elif stage and op.kind not in flat_graph.COPIES:
                self.scopes[op.scope].append(op)
        selectors = [given for op in ops for given in _ids_of(op)]
        self.ids = {constant for given in selectors for constant in self.constants_behind(given)}
        self.ids.update(constant for constant in self.made_floats if constant)

    def _go_round_loops(self, ops: list[GraphOp]) -> None:
        """TF1 and a frozen graph spell a loop out, so its results come before what they depend on."""
        ends = [op for op in ops if op.kind.endswith("NextIteration")]
        for _ in range(_MOST_ROUNDS if ends else 0):
            before = list(map(self.stage, ends))
            for op in ops:
                self.stages[op] = self._stage_of(op)
            if list(map(self.stage, ends)) == before:
                return

    def _stage_of(self, op: GraphOp) -> Stage:
        if op.kind in OF_SHAPES:
            return Stage.CONSTANT
        if op.kind in INPUTS and not _is_a_setting(op):
            return Stage.INPUT
        stage = self.operands(op)
        # What is done with a mask is part of a layer's formula.
        is_mask = op.kind == "Cast" and graph_constants.type_attribute(op.node, "SrcT") == "bool"
        return Stage.WEIGHT if op.kind in flat_graph.VARIABLES or (stage and is_mask) else stage

    def stage(self, op: GraphOp | None) -> Stage:
        return self.stages.get(op, Stage.CONSTANT if is_data(op) else Stage.WEIGHT)

    def operands(self, op: GraphOp) -> Stage:
        return max(map(self.stage, op.inputs), default=Stage.CONSTANT)

    def constants_behind(self, op: GraphOp | None) -> list[GraphOp]:
        return [op] if op is not None and op.kind == "Const" else self.behind.get(op, [])

    def after_the_weights(self, ops: list[GraphOp]) -> set[GraphOp]:
        """The operations whose results go on to an output, and meet nothing but constants on the way."""
        blocked: set[GraphOp | None] = set()
        found = set()
        for op in reversed(ops):
            is_plain = sum(map(bool, map(self.stage, op.inputs))) < 2 or op.kind == "IdentityN"
            if op not in blocked and (is_plain or op.bodies):
                found.add(op)
            if op in blocked or not (is_plain or op.kind in ("ConcatV2", "Pack")):
                blocked.update(op.inputs)
        return found

    def only_computes(self, scope: str) -> bool:
        """Whether it is a layer that does nothing but arithmetic with constants."""
        ops = self.scopes[scope]
        is_attention = f"{scope}/query/einsum" in self.scopes  # whose other operations have scopes of their own
        return (
            bool(scope)
            and not is_attention
            and all(op.kind in OPERATORS and not all(map(self.stage, op.inputs)) for op in ops)
        )


def _gives_a_result(op: GraphOp) -> bool:
    """A layer's, or a random draw's, whose seed is a variable."""
    return op.kind.endswith(PRODUCTS) or "Random" in op.kind


def _ids_of(op: GraphOp) -> list[GraphOp | None]:
    positions = _positions_of_ids(op.kind)
    return [given for position, given in enumerate(op.inputs) if position in positions] if positions else []


@cache
def _positions_of_ids(kind: str) -> set[int]:
    return {position for start, positions in _WITH_IDS.items() if kind.startswith(start) for position in positions}


def _is_a_setting(op: GraphOp) -> bool:
    """A float that is served unless it is fed, such as a temperature."""
    default = op.origin(0) if op.kind == "PlaceholderWithDefault" else None
    if default is None or default.kind != "Const":
        return False
    return _holds_floats(default) and not graph_file.attribute(default.node, "value").tensor.tensor_shape.dim


def _holds_floats(constant: GraphOp) -> bool:
    return "float" in graph_constants.dtype_of(graph_file.attribute(constant.node, "value").tensor)


def _makes_a_float(op: GraphOp) -> bool:
    return op.kind == "Cast" and bool(op.inputs) and "float" in graph_constants.type_attribute(op.node, "DstT")
