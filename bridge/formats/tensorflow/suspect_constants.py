"""Marks the constants of a graph that its weights may have made, by where they stand and what they look like."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod

from bridge.core import dtypes, limits
from bridge.core.lazy import np
from bridge.core.sources import InMemory, Source
from bridge.formats.tensorflow import graph_constants, graph_features, graph_file, regular_ids
from bridge.formats.tensorflow.compiled_constants import CompiledConstants
from bridge.formats.tensorflow.compiled_program import CompiledProgram, CompiledValue
from bridge.formats.tensorflow.flat_graph import Body, GraphOp
from bridge.formats.tensorflow.graph_dependence import PRODUCTS, Dependence, Stage
from bridge.formats.unreadable import Unreadable
from bridge.keras_model import constant_forms, model_numbers
from bridge.keras_model.constant_forms import CHANNELS, ConstantValues
from bridge.keras_model.model_numbers import OF_A_COMPILED_CALL, SAMPLED, Number
from bridge.reads import views
from bridge.storage.location import Location


def of_operation(op: GraphOp, flow: Dependence, file: Location, is_last: bool) -> Iterator[Number]:
    behind = [constant for given in op.inputs for constant in flow.constants_behind(given)]
    sources = {constant: graph_constants.source_of(constant.node, file) for constant in behind}
    constants = [*sources.values(), *_in_attributes(op)]
    found = _indexes(constants) if is_last and op.kind.endswith(PRODUCTS) else []
    has_weights = flow.operands(op) == Stage.WEIGHT
    if op.kind.startswith(("Gather", "RaggedGather")) and not flow.stage(op.inputs[0]):
        # A number for each id may be the length of its embedding. An id for each is a vocabulary, or a label.
        found += _amounts(constant for constant in constants if has_weights or len(constant.shape) == 1)
        is_a_map = op.kind.startswith("Gather") and (is_last or not has_weights)
        found += _ids(constant for constant in constants if len(constant.shape) > 1 or not is_a_map)
    elif has_weights:
        found += _amounts(constants, op in flow.of_weights_alone)
        is_a_match = op.kind in ("Equal", "NotEqual")
        found += _ids(s for c, s in sources.items() if is_a_match or c in flow.ids or _is_no_shape(s))
    return (mark(op.layer or op.name, constant) for constant in found)


def of_results(body: Body, file: Location) -> Iterator[Number]:
    """Those that a model returns as they are, such as a baseline score or the items to fall back on."""
    for result in graph_features.results_of(body):
        if (constant := result.origin(0)) and constant.kind == "Const":
            yield from by_form(result.layer or result.name, graph_constants.source_of(constant.node, file), True)


def of_compiled_call(
    program: CompiledProgram, inputs: Iterable[CompiledValue], arrays: Iterable[Source], is_last: bool
) -> Iterator[Number]:
    """Only floats and wide integers are followed, so any other of its `arrays` counts wherever it is."""
    uses = CompiledConstants(program, set(program.arguments).difference(inputs))
    found = _indexes(uses.scored_against if is_last else ())
    found += [*_amounts(uses.on_weights, True), *_amounts(uses.with_results), *_ids(uses.ids)]
    yield from (mark(OF_A_COMPILED_CALL, constant) for constant in found)
    # Nor is every operation opened up, so an array counts that is not seen before the weights.
    others = [array for array in arrays if array.shape and array.dtype not in ("int32", "int64")]
    seen = {mark(OF_A_COMPILED_CALL, constant) for constant in uses.before_weights if constant.shape}
    marks = (mark(OF_A_COMPILED_CALL, array) for array in (*_amounts(others), *_ids(filter(_is_no_shape, others))))
    yield from (each for each in marks if each not in seen)


def by_form(owner: str, constant: Source, may_be_ids: bool = False) -> Iterator[Number]:
    """For one whose place among the weights is not known."""
    return (mark(owner, found) for found in (*_amounts([constant]), *_ids([constant] if may_be_ids else [])))


def mark(owner: str, constant: Source) -> Number:
    return model_numbers.of_a_suspect(owner, views.first_values(constant, SAMPLED), prod(constant.shape))


def _amounts(constants: Iterable[Source], is_on_a_weight: bool = False) -> Iterator[Source]:
    for constant in _readable(constants):
        if "float" not in constant.dtype and constant.dtype != "bool":
            continue
        number = graph_constants.as_number("", model_numbers.Standing.INNER, "?", constant)
        if number.size == 1 and constant_forms.looks_measured(number, is_on_a_weight):
            yield constant
        elif prod(constant.shape) > 1:
            values = ConstantValues(constant)
            if (is_on_a_weight and values.are_ragged()) or values.are_a_ragged_mask() or values.look_measured():
                yield constant


def _ids(constants: Iterable[Source]) -> Iterator[Source]:
    for constant in _readable(constants):
        is_a_list = dtypes.integer_range(constant.dtype) and prod(constant.shape) > 1
        if is_a_list and not regular_ids.are_regular(constant.read().view(dtypes.to_numpy(constant.dtype))):
            yield constant


def _indexes(constants: Iterable[Source]) -> list[Source]:
    wide = [constant for constant in _readable(constants) if max(constant.shape, default=0) > CHANNELS]
    return [constant for constant in wide if sum(size > 1 for size in constant.shape) == 2]


def _is_no_shape(constant: Source) -> bool:
    """Nor a list of axes, nor a random generator's."""
    return prod(constant.shape) > limits.RANK or constant.dtype.endswith(("int8", "int16"))


def _readable(constants: Iterable[Source]) -> Iterator[Source]:
    return (c for c in dict.fromkeys(constants) if prod(c.shape) and not isinstance(c, Unreadable))


def _in_attributes(op: GraphOp) -> list[Source]:
    if op.kind == "Bucketize":
        return [InMemory(np.array(graph_file.attribute(op.node, "boundaries").list.f, np.float32))]
    names = {"FakeQuantWithMinMaxArgs": ("min", "max"), "LeakyRelu": ("alpha",)}.get(op.kind, ())
    return [InMemory(np.array(graph_file.attribute(op.node, name).f, np.float32)) for name in names]
