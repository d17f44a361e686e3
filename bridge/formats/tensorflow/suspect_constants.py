"""Marks the constants of a graph that stand where its weights may have made them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod

from bridge.core import dtypes
from bridge.core.lazy import np
from bridge.core.sources import InMemory, Source
from bridge.formats.tensorflow import graph_constants, graph_file, regular_ids
from bridge.formats.tensorflow.compiled_constants import CompiledConstants
from bridge.formats.tensorflow.compiled_program import CompiledProgram, CompiledValue
from bridge.formats.tensorflow.flat_graph import GraphOp
from bridge.formats.tensorflow.graph_dependence import PRODUCTS, Dependence, Stage
from bridge.formats.unreadable import Unreadable
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import OF_A_COMPILED_CALL, Number, NumberUse, Standing
from bridge.storage.location import Location

_CHANNELS = 3


def of_operation(op: GraphOp, flow: Dependence, file: Location, is_last: bool) -> Iterator[Number]:
    behind = [constant for given in op.inputs for constant in flow.constants_behind(given)]
    sources = {constant: graph_constants.source_of(constant.node, file) for constant in behind}
    constants = [*sources.values(), *_in_attributes(op)]
    owner = op.layer or op.name
    if is_last and op.kind.endswith(PRODUCTS):
        yield from _indexes(constants)
    if flow.operands(op) == Stage.WEIGHT:
        use = NumberUse.ON_A_WEIGHT if op in flow.of_weights_alone else NumberUse.WITH_RESULTS
        yield from amounts(constants, owner, use)
        yield from _selections((source for constant, source in sources.items() if constant in flow.ids), owner)
    elif op.kind.startswith("Gather"):  # a number for each id may be the length of its embedding
        yield from amounts((constant for constant in constants if len(constant.shape) == 1), owner)


def of_compiled_call(
    program: CompiledProgram, inputs: Iterable[CompiledValue], arrays: Iterable[Source], is_last: bool
) -> Iterator[Number]:
    """Not every operation is opened up, so any of its `arrays` counts that is not seen before the weights."""
    found = CompiledConstants(program, set(program.arguments).difference(inputs))
    yield from _indexes(found.scored_against if is_last else ())
    yield from amounts(found.on_weights, OF_A_COMPILED_CALL, NumberUse.ON_A_WEIGHT)
    yield from amounts(found.with_results, OF_A_COMPILED_CALL)
    yield from _selections(found.ids, OF_A_COMPILED_CALL)
    before_weights = set(amounts(found.before_weights, OF_A_COMPILED_CALL))
    marks = amounts((array for array in arrays if array.shape), OF_A_COMPILED_CALL)
    yield from (mark for mark in marks if mark not in before_weights)


def amounts(constants: Iterable[Source], owner: str, use: NumberUse = NumberUse.WITH_RESULTS) -> Iterator[Number]:
    """Floats, and arrays of 8-bit codes."""
    for constant in _readable(constants):
        if "float" in constant.dtype or (prod(constant.shape) > 1 and constant.dtype in ("int8", "uint8")):
            yield graph_constants.as_number(owner, Standing.INNER, "?", constant)._replace(use=use)


def _selections(constants: Iterable[Source], owner: str) -> Iterator[Number]:
    for constant in _readable(constants):
        if "int" in constant.dtype and prod(constant.shape) > 1:
            ids = constant.read().view(dtypes.to_numpy(constant.dtype))
            if not regular_ids.are_regular(ids):
                yield model_numbers.of_tokens(owner, Standing.INNER, ids.reshape(-1))._replace(use=NumberUse.SELECTION)


def _readable(constants: Iterable[Source]) -> Iterator[Source]:
    return (c for c in dict.fromkeys(constants) if prod(c.shape) and not isinstance(c, Unreadable))


def _indexes(constants: Iterable[Source]) -> list[Number]:
    """A smaller matrix is part of a formula, as one between colour spaces is."""
    wide = [constant for constant in constants if max(constant.shape, default=0) > _CHANNELS]
    matrices = [constant for constant in wide if sum(size > 1 for size in constant.shape) == 2]
    return [model_numbers.of_an_index(matrix.shape) for matrix in matrices]


def _in_attributes(op: GraphOp) -> list[Source]:
    if op.kind == "Bucketize":
        return [InMemory(np.array(graph_file.attribute(op.node, "boundaries").list.f, np.float32))]
    bounds = ("min", "max") if op.kind == "FakeQuantWithMinMaxArgs" else ()
    return [InMemory(np.array(graph_file.attribute(op.node, bound).f, np.float32)) for bound in bounds]
