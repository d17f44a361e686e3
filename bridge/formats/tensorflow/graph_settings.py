"""Digests that tell whether two exports give the same operations the same settings, whatever those operations are.

Each function has two sets. One has every setting, and is only for a SavedModel with inputs of the same shapes. The
other leaves out sizes and defaults, so it is the same for another batch, and for a frozen graph.

Stores and rules keep them. So whoever changes what a digest of settings covers must change that of the steps too.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from bridge.core import limits
from bridge.core.sources import Source
from bridge.formats.tensorflow import (
    compiled_layers,
    flat_graph,
    graph_constants,
    graph_features,
    graph_file,
    op_settings,
)
from bridge.formats.tensorflow.compiled_program import CompiledProgram, CompiledValue
from bridge.formats.tensorflow.flat_graph import Body, FlatGraph, GraphOp
from bridge.formats.tensorflow.graph_dependence import FILLED, is_data, made_from_a_shape
from bridge.formats.unreadable import Unreadable
from bridge.keras_model.model_numbers import LEAST_EPSILON, OF_A_COMPILED_CALL, Number, NumberUse, Standing, family_of
from bridge.storage.location import Location

_OF_AN_OPENED_CALL = re.compile("(Stateful)?PartitionedCall(_[0-9]+)?(/|$)")  # a scope in a frozen graph
_COPIES = ("Identity", "IdentityN", "ReadVariableOp", "StopGradient")
_IN_ANY_ORDER = re.compile("Add.*|Mul|Maximum|Minimum|(Not)?Equal|Logical(And|Or)|add|multiply|maximum|minimum|and|or")
_OF_LAYOUT = re.compile("transpose_[ab]|adj_[xy]|equation|data_format")  # which rules may make up for
# Operations with the operands of these that are sizes, by how their names start.
_WITH_SIZES = {
    **dict.fromkeys(("Fill", "Random", "StatelessRandom", "Conv2DBackpropInput", "RaggedTensorToTensor"), (0,)),
    **dict.fromkeys(("Reshape", "BroadcastTo", "Tile", "Range", "Resize", "Pad", "TensorListStack"), (1,)),
    **dict.fromkeys(("Slice", "StridedSlice", "SpaceToBatch", "BatchToSpace", "ScatterNd", "UnsortedSegment"), (2,)),
    **dict.fromkeys(("TensorListReserve", "EmptyTensorList", "TensorArrayV3"), (0, 1)),
}
# TF1 and a frozen graph spell loops and conditionals out. Without these steps, each has the same ones as in TF2.
_PASSED_ON = {
    **dict.fromkeys(("Enter", "RefEnter", "TensorListFromTensor"), 0),
    "TensorArrayScatterV3": 2,
}
_READ_FROM = {"TensorListGetItem": 0, "TensorArrayReadV3": 2}  # the operand that has the items
_LAST = 16  # of a function's operations count by themselves, since a template may add a few after them


class _Value(NamedTuple):
    """Digests of the way to it."""

    steps: int = 0  # of the kinds of its operations
    sources: int = 0  # and of which inputs and results those take
    inside: int = 0  # of the kinds of those in its own layer
    detail: int = 0  # and of their settings and the order of their operands
    layer: str | None = None  # a constant is in every layer that takes it
    condition: int = 0  # the `steps` of that which led to it, where a conditional is spelled out

    @property
    def way(self) -> tuple[int, int]:
        return self.steps, self.inside


_ANY = _Value(layer="")  # that is no constant
_OF_A_LOOP = _Value(steps=1, layer="")  # each form gathers its results in another way, so the steps start again there


def numbers(graph: FlatGraph, file: Location) -> Iterator[Number]:
    """For each end of a layer: a digest of the steps up to it, then `=`, then one of that layer's settings."""
    for body in graph.served_as_written():
        if body.shapes:
            yield from _Digests(file, with_sizes=True).numbers(body)
        yield from _Digests(file, with_sizes=False).numbers(body)


class _Digests:
    """Those of one function and all that it calls."""

    def __init__(self, file: Location, with_sizes: bool) -> None:
        self.file = file
        self.with_sizes = with_sizes
        self.made: list[_Value] = []
        self.continued: set[tuple[object, int]] = set()  # the way and the detail of each that its own layer takes
        self.count = 0
        self.conditions = 0  # of the loops that are open

    def numbers(self, body: Body) -> Iterator[Number]:
        results = self._function(body, self._arguments(body), body.name or "graph", 0)
        if body.results:
            self._step(body.name, "results", results, ())
        ends = [value for value in self.made if (value.way, value.detail) not in self.continued]
        ways = {value.way for value in (*ends, *results, *self.made[-_LAST:])}
        for value in self.made:
            if value.way in ways:  # like values come together, whichever of them are ends in the other model
                digests = f"{_digest(value.way, self.with_sizes and body.shapes):x}={value.detail:x}"
                yield Number(str(value.layer), Standing.INNER, NumberUse.PROGRAM, digests)

    def _arguments(self, body: Body) -> list[_Value]:
        """Those of other names may be in another order. A frozen graph has no order."""
        names = list(graph_features.arguments_of(body).values())
        families = [family_of(name).lower() if len(names) > 1 else "" for name in names]
        if self.with_sizes:
            return [_Value(_digest(families), position, layer="") for position in range(len(names))]
        ranks = {name: rank for rank, name in enumerate(sorted(names))}
        return [_Value(_digest(sorted(families)), ranks[name], layer="") for name in names]

    def _function(self, body: Body, arguments: Sequence[_Value], caller: str, depth: int) -> list[_Value]:
        self.count += len(body.ops)
        if depth > limits.NESTING or self.count > limits.TENSORS:
            return []
        given = graph_features.given_to(body, arguments)
        made: dict[str, _Value | list[_Value]] = {}  # a list has values that an operation only passes on

        def value_of(tensor: str, op: GraphOp | None = None) -> _Value:
            name, _, port = tensor.partition(":")
            number = graph_features.output_number(tensor)
            found = made.get(name)
            if isinstance(found, _Value):  # only a SavedModel names an operation's results
                has_several = self.with_sizes or (op is not None and op.kind in graph_features.SPLITS)
                sources = _digest(found.sources, port if self.with_sizes else number)
                return found._replace(sources=sources) if has_several else found
            return found[number % len(found)] if found else given.get(name) or self._state(op)

        for op in body.needed():
            if op.kind not in flat_graph.STATE and op.name not in given:
                operands = list(map(value_of, op.node.input, op.inputs))
                layer = f"{caller}/{_OF_AN_OPENED_CALL.sub('', op.scope)}".strip("/")
                made[op.name] = self._results(op, operands, layer, depth)
        return list(map(value_of, body.results))

    def _results(self, op: GraphOp, operands: list[_Value], layer: str, depth: int) -> _Value | list[_Value]:
        if op.kind in _COPIES:
            return operands
        if op.kind == flat_graph.COMPILED_CALL:
            return self._compiled(compiled_layers.plain_program_of(op), operands)
        if op.bodies:
            return self._called(op, operands, layer, depth)
        kind = op.kind
        attributes = sorted(op_settings.as_stored(op) if self.with_sizes else op_settings.without_defaults(op))
        if kind.startswith("LookupTable"):  # its default is a tensor
            operands = operands[:2]
        if not self.with_sizes:
            if made_by := made_from_a_shape(op):
                return [_of_a_shape(made_by)]
            if (results := self._of_control_flow(op, operands, layer)) is not None:
                return results
            if kind in ("ResourceGather", "GatherV2") and not is_data(op.origin(0)):  # freezing makes one of the other
                kind, operands = "Gather", operands[:2]
            sizes = _positions_of_sizes(kind)
            operands = [operand for position, operand in enumerate(operands) if position not in sizes]
        layout = [attribute for attribute in attributes if _OF_LAYOUT.fullmatch(attribute[0])]
        axes = _ways_of_the_axis(op, self.file) if kind == "ConcatV2" else ()
        value = self._step(layer, kind, operands[:-1] if axes else operands, attributes, *layout)
        for axis in axes:  # each is a step of its own, which the other model has if it knows that way too
            self._step(layer, "from the end" if axis < 0 else "from the start", [value._replace(detail=0)], axis)
        return value

    def _of_control_flow(self, op: GraphOp, operands: list[_Value], layer: str) -> list[_Value] | None:
        if op.kind.endswith("Exit"):
            return [_OF_A_LOOP]
        if op.kind.endswith("Switch") and len(operands) == 2:
            return [operands[0]._replace(condition=operands[1].steps)]
        if op.kind in _PASSED_ON or _starts_a_pass(op):
            return operands[_PASSED_ON.get(op.kind, 0) :][:1]
        if op.kind in _READ_FROM:
            return [self._step(f"/{layer}", "Item", [*operands[_READ_FROM[op.kind] :][:1], *operands[1:2]], ())]
        if op.kind == "LoopCond":  # a count of passes is made of constants alone
            return [self._step(layer, op.kind, [*operands, _ANY], ())]
        if op.kind == "Merge":  # freezing puts the branch for true first
            condition = max((operand.condition for operand in operands), default=0)
            return [self._merged(layer, operands[::-1] if op.layer == "output" else operands, condition)]
        return None

    def _called(self, op: GraphOp, operands: list[_Value], layer: str, depth: int) -> _Value | list[_Value]:
        is_a_loop = op.kind.endswith("While")
        counts_to_a_size = is_a_loop and not self.with_sizes
        if counts_to_a_size:  # its second operand
            operands = [_Value() if position == 1 else operand for position, operand in enumerate(operands)]
        data = [operand for position, operand in enumerate(operands) if not op.state_at(position)]
        operands = data if counts_to_a_size else operands
        branches = []
        for body in op.bodies:
            is_a_condition = is_a_loop and body is op.bodies[-1]
            self.conditions += is_a_condition
            branches.append(self._function(body, data, layer, depth + 1))
            self.conditions -= is_a_condition
        results = [result for branch in branches for result in branch]
        if op.kind in flat_graph.CALLS:
            return results
        if op.kind.endswith("If") and not self.with_sizes:
            condition = operands[0].steps if operands else 0
            return [self._merged(layer, either, condition) for either in zip(*branches, strict=False)]
        if counts_to_a_size:  # a constant that it only passes on may be that size
            results = [result for result in results if result.inside or result.layer is not None]
        whole = self._step(layer, op.kind, [*operands, *results], [result.detail for result in results])
        return [_OF_A_LOOP] if counts_to_a_size else whole

    def _merged(self, layer: str, either: Sequence[_Value], condition: int) -> _Value:
        """Each form has other scopes around a conditional, so its result is a layer of its own."""
        self._step(layer, "branches", [_ANY], [branch.detail for branch in either], [each.way for each in either])
        if condition:
            self._step(layer, "condition", [_ANY], condition, [each.way for each in either])
        return self._step(f"/{layer}", "Merge", either, ())._replace(condition=0)

    def _compiled(self, program: CompiledProgram, operands: Sequence[_Value]) -> list[_Value]:
        values = program.given(operands)

        def value_of(value: CompiledValue) -> _Value:
            return values.get(value) or _of_constant(value.constant or (value.integers if self.with_sizes else None))

        for value in program.made:
            has_sizes = value.kind.endswith(("slice", "gather", "pad", "get_dimension_size"))
            settings = program.settings(value) if self.with_sizes or not has_sizes else ()
            values[value] = self._step(OF_A_COMPILED_CALL, value.kind, list(map(value_of, value.operands)), settings)
        results = list(map(value_of, program.outputs))
        self._step(OF_A_COMPILED_CALL, "results", results, ())
        return results

    def _step(self, layer: str, kind: str, operands: Sequence[_Value], settings: object, *layout: object) -> _Value:
        own = [given if given.layer in (layer, None) else _Value(sources=given.sources) for given in operands]
        details = [(given.sources, given.detail) for given in own]
        value = _Value(
            _digest(kind, layout, sorted(given.steps for given in operands)),
            _digest(kind, sorted(given.sources for given in operands)),
            _digest(kind, sorted(given.inside for given in own)),
            _digest(settings, sorted(details) if _IN_ANY_ORDER.fullmatch(kind) else details),
            None if all(given.layer is None for given in operands) else layer,
            max((given.condition for given in operands), default=0),
        )
        if value.layer is not None and "dropout" not in layer.rpartition("/")[2]:  # its rate is a setting of training
            self.made.append(value)
            self.continued.update((given.way, given.detail) for given in own)
        return value

    def _state(self, op: GraphOp | None) -> _Value:
        if op is None or op.kind != "Const":
            return _ANY
        if (made_by := made_from_a_shape(op)) and (made_by in FILLED or not self.with_sizes):
            return _of_a_shape(made_by)
        constant = graph_constants.source_of(op.node, self.file)
        may_be_a_length = self.conditions and not self.with_sizes and "int" in constant.dtype
        return _of_constant(None if may_be_a_length else constant)


def _ways_of_the_axis(join: GraphOp, file: Location) -> list[int]:
    """Releases of Keras count it from other ends. Only a graph that has its shapes shows that they are the same."""
    given = join.origin(len(join.inputs) - 1) if join.inputs else None
    axis = graph_constants.source_of(given.node, file) if given and given.kind == "Const" else None
    if axis is None or axis.shape or axis.dtype != "int32" or isinstance(axis, Unreadable):
        return []
    written = int(axis.read())
    ranks = [len(shape.dim) for shape in graph_file.attribute(join.node, "_output_shapes").list.shape[:1]]
    return [written % ranks[0], written % ranks[0] - ranks[0]] if any(ranks) else [written]


def _starts_a_pass(op: GraphOp) -> bool:
    return op.kind.endswith("Merge") and any(given and given.kind.endswith("NextIteration") for given in op.inputs)


@cache
def _positions_of_sizes(kind: str) -> Sequence[int]:
    return next((positions for start, positions in _WITH_SIZES.items() if kind.startswith(start)), ())


def _of_a_shape(kind: str) -> _Value:
    return _Value(detail=FILLED.get(kind, 0))


def _of_constant(constant: Source | None) -> _Value:
    """Variables, tables and arrays are compared as tensors."""
    if constant is None:
        return _Value()
    is_short = prod(constant.shape) <= (1 if "float" in constant.dtype else limits.RANK)
    is_readable = is_short and not isinstance(constant, Unreadable)
    values = constant.read().reshape(-1).tolist() if is_readable else []
    counted = [value for value in values if not (isinstance(value, float) and 0 < value < LEAST_EPSILON)]
    return _Value(_digest(constant.dtype), detail=_digest(counted))


def _digest(*parts: object) -> int:
    return zlib.crc32(ascii(parts).encode())
