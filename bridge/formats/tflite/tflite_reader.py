"""The constant tensors of a TFLite model, each with its scales and zero points if it is quantized."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from enum import IntEnum
from functools import partial

from bridge.core import dtypes, limits, regions, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.composites import SCALE, ZERO_POINT, Quantization
from bridge.core.errors import FormatError, Malformed
from bridge.core.regions import Shape
from bridge.core.sources import Source
from bridge.core.tensor import TensorRecord
from bridge.formats import exported_steps, exported_weights, flatbuffer, unreadable
from bridge.formats.flatbuffer import Table
from bridge.formats.ranges import FileRange
from bridge.formats.tflite import tflite_sources, tflite_steps
from bridge.formats.tflite.tflite_sources import Span, SparseTensor
from bridge.keras_model import step_lists
from bridge.keras_model.model_numbers import Number
from bridge.storage.location import Location

# The fields that are read, by their positions in TFLite's schema.fbs.
_SUBGRAPHS, _BUFFERS = 2, 4  # of the model
_TENSORS = 0  # of a subgraph
_DATA, _OFFSET, _SIZE = 0, 1, 2  # of a buffer


class _TensorField(IntEnum):
    """The fields of a tensor."""

    SHAPE = 0
    TYPE = 1
    BUFFER = 2
    NAME = 3
    QUANTIZATION = 4
    SPARSITY = 6
    EXTERNAL_BUFFER = 10


class _QuantizationField(IntEnum):
    """The fields of a tensor's quantization."""

    SCALE = 2
    ZERO_POINT = 3
    DETAILS_TYPE = 4
    AXIS = 6


_DTYPES = {
    0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 5: "string", 6: "bool", 7: "int16",
    8: "complex64", 9: "int8", 10: "float64", 11: "complex128", 12: "uint64", 15: "uint32", 16: "uint16", 17: "int4",
    18: "bfloat16", 19: "int2", 20: "uint4", 21: "float8_e4m3fn", 22: "float8_e5m2",
}  # fmt: skip


def read(file: Location, format: str) -> CheckpointRecord:
    size = file.size() or 0
    with file.open() as stream:
        model = flatbuffer.root(stream, size)
        spans = [_span_of(buffer, size) for buffer in model.tables(_BUFFERS)]
        subgraphs = model.tables(_SUBGRAPHS)
        constants: dict[Hashable, Table] = {}
        names: dict[Hashable, str] = {}
        ranges: list[Number] = []
        for number, subgraph in enumerate(subgraphs):
            for position, table in enumerate(subgraph.tables(_TENSORS)):
                names[number, position] = table.content(_TensorField.NAME).decode(errors="replace") or "tensor"
                if _is_constant(table, spans):
                    constants[number, position] = table
                elif quantization := table.table(_TensorField.QUANTIZATION):
                    ranges += _range_of_results(quantization)
            limits.check(len(names), limits.TENSORS, "the number of tensors", file)
        tensors = []
        by_place = {}
        distinct = tree.distinct(_short(names[place]) for place in constants)
        for name, (place, table) in zip(distinct, constants.items(), strict=True):
            weight, *parts = _records(file, name, table, spans[table.number(_TensorField.BUFFER, "I")])
            weight.aliases = () if names[place] == _short(names[place]) else (names[place],)
            tensors += [weight, *parts]
            by_place[place] = weight
        if not tensors:
            raise FormatError(f"{file} is a TFLite model with no constants. Open the model that it was converted from")
        steps = list(tflite_steps.of(model, subgraphs[0], names))
    exported_weights.check_total(tensors, size, file)
    numbers = exported_steps.lines(steps, by_place, ranges)
    return CheckpointRecord(format, str(file), tensors, tree.arrange(tensors, file), numbers=numbers)


def _range_of_results(quantization: Table) -> Iterator[Number]:
    """TF counts its codes from 0, and these may have a sign."""
    steps = quantization.numbers(_QuantizationField.SCALE, "f")
    zeros = quantization.numbers(_QuantizationField.ZERO_POINT, "q")
    if len(steps) == len(zeros) == 1:
        yield step_lists.of_a_range("graph", steps[0], [zeros[0] + lowest for lowest in (0, 2**3, 2**7, 2**15)])


def _short(name: str) -> str:
    """The converter joins the names of all that it has fused or merged into a tensor, however many they are."""
    is_too_long = len(name) > limits.NAME_LENGTH // 2 or name.count("/") > limits.NESTING // 4
    return name.partition(";")[0] if is_too_long else name


def _span_of(buffer: Table, file_size: int) -> Span:
    """A model over 2 GB has its buffers after the FlatBuffer."""
    span = Span(buffer.number(_OFFSET, "Q"), buffer.number(_SIZE, "Q"))
    if span.offset <= 1:
        return Span(*buffer.span(_DATA))
    if span.offset + span.size > file_size:
        raise Malformed("a buffer runs past its end")
    return span


def _is_constant(tensor: Table, spans: Sequence[Span]) -> bool:
    number = tensor.number(_TensorField.BUFFER, "I")
    if number >= len(spans):
        raise Malformed("a tensor names a buffer that is not there")
    is_elsewhere = tensor.number(_TensorField.EXTERNAL_BUFFER, "I")
    return bool(spans[number].size or is_elsewhere or tensor.table(_TensorField.SPARSITY))


def _records(file: Location, name: str, table: Table, span: Span) -> list[TensorRecord]:
    shape = limits.checked_shape(table.numbers(_TensorField.SHAPE, "i"))
    number = table.number(_TensorField.TYPE, "B")
    source: Source
    if number not in _DTYPES:
        source = unreadable.of_unknown_dtype(file, name, number, shape)
    elif table.number(_TensorField.EXTERNAL_BUFFER, "I"):
        source = unreadable.unsupported(file, name, "is in another file, and cannot be read", shape)
    else:
        dtype = _DTYPES[number]
        sparsity = table.table(_TensorField.SPARSITY)
        stored = tflite_sources.dense if sparsity is None else partial(SparseTensor, sparsity=sparsity)
        source = unreadable.deferring(file, lambda: stored(file, span, shape, dtype), shape, dtype)
    quantization = table.table(_TensorField.QUANTIZATION) if dtypes.integer_range(source.dtype) else None
    parts = _scale_and_zero_point(file, quantization, shape) if quantization else {}
    tensor = exported_weights.constant(name, source, is_weight=bool(parts))
    if parts is None:
        tensor.quantization = Quantization(source)
    return [tensor, *exported_weights.quantization_parts(name, parts or {})]


def _scale_and_zero_point(file: Location, quantization: Table, shape: Shape) -> dict[str, Source] | None:
    """In a shape that broadcasts against the tensor. None for a custom or blockwise scheme."""
    if quantization.number(_QuantizationField.DETAILS_TYPE, "B"):
        return None
    scales_at, count = quantization.span(_QuantizationField.SCALE, 4)
    zeros_at, zero_count = quantization.span(_QuantizationField.ZERO_POINT, 8)
    if not count:
        return {}
    axis = quantization.number(_QuantizationField.AXIS, "i") if len(shape) > 1 else 0  # a bias may have its kernel's
    if count > 1 and not (0 <= axis < len(shape) and shape[axis] == count):
        return None
    scale_shape = regions.with_axis((1,) * len(shape), axis, count) if count > 1 else ()
    parts: dict[str, Source] = {SCALE: FileRange(file, scales_at, scale_shape, "float32")}
    if zero_count == count:
        parts[ZERO_POINT] = FileRange(file, zeros_at, scale_shape, "int64")
    elif any(quantization.numbers(_QuantizationField.ZERO_POINT, "q")):
        return None
    return parts
