"""Marks the constants of a graph that stand where its weights may have made them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod

from bridge.core.lazy import np
from bridge.core.sources import InMemory, Source
from bridge.formats.tensorflow import graph_constants, graph_file
from bridge.formats.tensorflow.compiled_steps import OuterSteps
from bridge.formats.tensorflow.flat_graph import GraphOp
from bridge.formats.tensorflow.graph_dependence import PRODUCTS, Dependence, Stage
from bridge.formats.unreadable import Unreadable
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import OF_A_COMPILED_CALL, Number, NumberUse, Standing
from bridge.storage.location import Location

_CHANNELS = 3


def of_operation(op: GraphOp, flow: Dependence, file: Location, is_last: bool) -> Iterator[Number]:
    nodes = [constant.node for given in op.inputs for constant in flow.constants_behind(given)]
    constants = [*(graph_constants.source_of(node, file) for node in nodes), *_in_attributes(op)]
    if is_last and op.kind.endswith(PRODUCTS):
        yield from _indexes(constants)
    if flow.operands(op) == Stage.WEIGHT:
        owner = (op.layer or op.name) if op in flow.of_weights_alone else ""
        yield from _with_weights(constants, owner)
    elif op.kind.startswith("Gather"):  # a number for each id may be the length of its embedding
        yield from _with_weights(constant for constant in constants if len(constant.shape) == 1)


def of_compiled_call(arrays: Iterable[Source], steps: OuterSteps) -> Iterator[Number]:
    """Its conditionals and loops are not opened up, so any array counts that is not seen before the weights."""
    yield from _indexes(steps.scored_against)
    yield from _with_weights(steps.with_weights, OF_A_COMPILED_CALL)
    before_weights = set(_with_weights(steps.before_weights))
    yield from (mark for mark in _with_weights(arrays) if mark not in before_weights)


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


def _with_weights(constants: Iterable[Source], owner: str = "") -> Iterator[Number]:
    """One number counts only if it has an `owner`, which applies it to a weight itself."""
    for constant in constants:
        count = prod(constant.shape)
        is_of_amounts = "float" in constant.dtype or (count > 1 and constant.dtype in ("int8", "uint8"))
        if is_of_amounts and (count > 1 or (count and owner)) and not isinstance(constant, Unreadable):
            yield graph_constants.as_number(owner, Standing.INNER, "?", constant)._replace(use=NumberUse.WITH_WEIGHTS)
