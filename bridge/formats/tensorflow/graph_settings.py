"""Digests that tell whether two exports give the same operations the same settings, whatever those operations are.

Stores and rules keep them. So whoever changes what a digest of settings covers must change that of the steps too.
"""

from __future__ import annotations

import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from bridge.core import limits
from bridge.core.sources import Source
from bridge.formats.tensorflow import compiled_layers, flat_graph, graph_constants
from bridge.formats.tensorflow.compiled_program import CompiledProgram, CompiledValue
from bridge.formats.tensorflow.flat_graph import Body, FlatGraph, GraphOp
from bridge.formats.unreadable import Unreadable
from bridge.keras_model.model_numbers import OF_A_COMPILED_CALL, Number, NumberUse, Standing, family_of
from bridge.storage.location import Location

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_COPIES = ("Identity", "IdentityN", "ReadVariableOp", "StopGradient")
_IN_ANY_ORDER = re.compile("Add.*|Mul|Maximum|Minimum|(Not)?Equal|Logical(And|Or)|add|multiply|maximum|minimum|and|or")
_OF_LAYOUT = re.compile("transpose_[ab]|adj_[xy]|equation|data_format")  # which rules may make up for
_WITHOUT_EFFECT = re.compile("_.*|seed2?|token|shared_name|parallel_iterations|exponential_avg_factor|use_cudnn_on_gpu")


class _Value(NamedTuple):
    """Digests of the way to it. Only the last depends on the order of operands."""

    steps: int  # of the kinds of its operations
    sources: int  # and of which inputs and results those take
    detail: int  # of the operations in its own layer, with their settings
    layer: str = ""


def numbers(graph: FlatGraph, file: Location) -> Iterator[Number]:
    """One for each layer: a digest of the steps up to its end, then `=`, then one of its settings."""
    for body in _written_functions(graph):
        digests = _Digests(file)
        digests.function(body, _arguments_of(body), body.name, 0)
        for layer, values in digests.layers.items():
            steps = _digest(sorted(value.steps for value in values))
            settings = _digest(sorted(value.detail for value in values))
            yield Number(layer, Standing.INNER, NumberUse.PROGRAM, f"{steps:x}={settings:x}")


def _written_functions(graph: FlatGraph) -> list[Body]:
    found = {id(body): body for body in map(Body.as_written, graph.entries)}
    return [body for body in found.values() if body.shapes]  # TF1 may or may not spell its defaults out


def _arguments_of(body: Body) -> list[_Value]:
    """For inputs of other sizes, the same code has other constants. Those of other names may be in another order."""
    names = [family_of(name).lower() for name in body.inputs] if len(body.inputs) > 1 else []
    steps = _digest(names, body.shapes)
    return [_Value(steps, position, 0) for position in range(len(body.inputs))]


class _Digests:
    """Those of one function and all that it calls. `layers` gathers them by their scopes."""

    def __init__(self, file: Location) -> None:
        self.file = file
        self.layers: dict[str, list[_Value]] = defaultdict(list)
        self.count = 0

    def function(self, body: Body, arguments: Sequence[_Value], caller: str, depth: int) -> list[_Value]:
        self.count += len(body.ops)
        if depth > limits.NESTING or self.count > limits.TENSORS:
            return []
        given = dict(zip(body.inputs[::-1], arguments[::-1], strict=False))
        made: dict[str, _Value | list[_Value]] = {}  # a list has values that an operation only passes on

        def value_of(tensor: str, op: GraphOp | None = None) -> _Value:
            name, _, port = tensor.partition(":")
            found = made.get(name)
            if isinstance(found, _Value):
                return found._replace(sources=_digest(found.sources, port))
            if found:
                position = port.rpartition(":")[2]
                return found[int(position[:9]) % len(found) if position.isdecimal() else 0]
            return given.get(name) or self._state(op)

        for op in body.needed():
            if op.kind not in flat_graph.STATE and op.name not in given:
                operands = list(map(value_of, op.node.input, op.inputs))
                made[op.name] = self._results(op, operands, f"{caller}/{op.scope}".strip("/"), depth)
        results = list(map(value_of, body.results))
        if not depth:
            self._step(caller, "results", results, ())
        return results

    def _results(self, op: GraphOp, operands: list[_Value], layer: str, depth: int) -> _Value | list[_Value]:
        if op.kind in _COPIES:
            return operands
        if op.kind == flat_graph.COMPILED_CALL:
            return self._compiled(compiled_layers.plain_program_of(op), operands)
        if op.bodies:
            data = [operand for position, operand in enumerate(operands) if not op.state_at(position)]
            results = [result for body in op.bodies for result in self.function(body, data, layer, depth + 1)]
            if op.kind in _CALLS:
                return results
            return self._step(layer, op.kind, [*operands, *results], [result.detail for result in results])
        attributes = sorted(_attributes(op))
        layout = [attribute for attribute in attributes if _OF_LAYOUT.fullmatch(attribute[0])]
        if op.kind.startswith("LookupTable"):  # its default is a tensor
            operands = operands[:2]
        return self._step(layer, op.kind, operands, attributes, layout)

    def _compiled(self, program: CompiledProgram, operands: Sequence[_Value]) -> list[_Value]:
        values = program.given(operands)

        def value_of(value: CompiledValue) -> _Value:
            return values.get(value) or _of_constant(value.constant or value.integers)

        for value in program.made:
            given = list(map(value_of, value.operands))
            values[value] = self._step(OF_A_COMPILED_CALL, value.kind, given, program.settings(value))
        results = list(map(value_of, program.outputs))
        self._step(OF_A_COMPILED_CALL, "results", results, ())
        return results

    def _step(self, layer: str, kind: str, operands: Sequence[_Value], settings: object, layout: object = ()) -> _Value:
        details = [(given.sources, given.detail if given.layer in (layer, "") else 0) for given in operands]
        value = _Value(
            _digest(kind, layout, sorted(given.steps for given in operands)),
            _digest(kind, sorted(given.sources for given in operands)),
            _digest(settings, sorted(details) if _IN_ANY_ORDER.fullmatch(kind) else details),
            layer,
        )
        if "dropout" not in layer.rpartition("/")[2]:  # its rate is a setting of training
            self.layers[layer].append(value)
        return value

    def _state(self, op: GraphOp | None) -> _Value:
        return _of_constant(graph_constants.source_of(op.node, self.file) if op and op.kind == "Const" else None)


def _of_constant(constant: Source | None) -> _Value:
    """Variables, tables and arrays are compared as tensors."""
    if constant is None:
        return _Value(0, 0, 0)
    is_short = prod(constant.shape) <= (1 if "float" in constant.dtype else limits.RANK)
    is_readable = is_short and not isinstance(constant, Unreadable)
    return _Value(_digest(constant.dtype), 0, _digest(constant.read().tolist()) if is_readable else 0)


def _attributes(op: GraphOp) -> Iterator[tuple[str, str]]:
    for entry in op.node.attr:
        value = entry.value
        if not (value.type or _WITHOUT_EFFECT.fullmatch(entry.key)):
            yield entry.key, ascii((value.s, value.i, value.f, value.b, *value.list.s, *value.list.i, *value.list.f))


def _digest(*parts: object) -> int:
    return zlib.crc32(ascii(parts).encode())
