"""How a graph splits text and counts tokens, in the words of Keras's options."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from math import prod

from bridge.core import limits
from bridge.formats.tensorflow import graph_constants, graph_file
from bridge.formats.tensorflow.flat_graph import STATIC_TABLES, GraphOp
from bridge.keras_model.encoder_settings import mask_value, ngrams, setting
from bridge.keras_model.model_numbers import Number
from bridge.storage.location import Location

_SPLITS = {"StringSplitV2": "whitespace", "UnicodeDecode": "character"}
_COUNTS = ("DenseBincount", "RaggedBincount", "SparseBincount", "DenseCountSparseOutput", "RaggedCountSparseOutput")
_INSIDE_A_LAYER = re.compile(
    r"(^|/)(StringSplit|RaggedToTensor|UnicodeSplit|StringNGrams|\w+_Lookup|\w*bincount)(_[0-9]+)?(/.*|$)"
)
_OF_RAGGED_ROWS = "RowPartition"  # which TF counts in the same way


def settings(ops: Sequence[GraphOp], file: Location) -> Iterator[tuple[GraphOp, Number]]:
    """Each with the operation that shows it."""
    split_in = {_layer_scope(op) for op in ops if op.kind in _SPLITS}
    joined_in = {_layer_scope(op) for op in ops if op.kind == "StringNGrams"}
    multiplied_in = {op.scope for op in ops if op.kind == "Mul"}
    looked_up = {(_layer_scope(op), *op.node.input[1:2]) for op in ops if op.kind == "LookupTableFindV2"}
    masked_in = {op.scope for op in ops if op.kind == "Any" or op.kind.startswith("StringToHashBucket")} - {""}
    for op in ops:
        if op.kind in ("Equal", "NotEqual") and op.scope in masked_in:
            yield from ((op, number) for number in mask_value(op.layer, _single(op.origin(1), file)))
        if op.kind == "LookupTableFindV2" and not any(given.kind in STATIC_TABLES for given in op.origins()):
            yield from ((op, setting(_layer(op), "default", value)) for value in _integers(op.origin(2), file)[:1])
        if op.kind in _SPLITS and not any(separator.kind == "Const" and _text(separator) for separator in op.origins()):
            yield op, setting(_layer(op), "split", _SPLITS[op.kind])
            if _layer_scope(op) not in joined_in:
                yield op, ngrams(_layer(op), [1])
        elif op.kind == "LookupTableFindV2" and not any(op.name.startswith(f"{scope}/") for scope in split_in):
            yield op, setting(_layer(op), "split", None)
        elif op.kind == "Equal" and (op.scope, *op.node.input[:1]) in looked_up:
            yield from ((op, setting(op.layer, "mask_token", mask)) for mask in _integers(op.origin(1), file)[:1])
        elif op.kind == "StringNGrams":
            yield op, ngrams(_layer(op), graph_file.attribute(op.node, "ngram_widths").list.i)
        elif op.kind == "RaggedTensorToTensor":
            if _layer_scope(op) in split_in and (sizes := _integers(op.origin(0), file)):
                yield op, setting(_layer(op), "output_sequence_length", sizes[-1] if sizes[-1] > 0 else None)
            for padding in _integers(op.origin(2), file)[:1]:
                yield op, setting(_layer(op), "padding", padding)
        elif op.kind in _COUNTS and _OF_RAGGED_ROWS not in op.name:
            counting = "tf_idf" if _layer_scope(op) in multiplied_in else "count"
            is_binary = graph_file.attribute(op.node, "binary_output").b
            outer = _layer_scope(op).rpartition("/")[0]  # tf-keras counts in the lookup inside a TextVectorization
            layer = outer.rpartition("/")[2] if outer in split_in else _layer(op)
            yield op, setting(layer, "output_mode", "multi_hot" if is_binary else counting)


def _integers(constant: GraphOp | None, file: Location) -> list[int]:
    if constant is None or constant.kind != "Const":
        return []
    source = graph_constants.source_of(constant.node, file)
    is_short = prod(source.shape) <= limits.RANK and source.dtype in ("int32", "int64")
    return list(map(int, source.read().reshape(-1))) if is_short else []


def _single(constant: GraphOp | None, file: Location) -> object:
    """Not one that half precision has rounded."""
    source = graph_constants.source_of(constant.node, file) if constant and constant.kind == "Const" else None
    if source is None or source.shape or source.dtype not in ("string", "int32", "int64", "float32", "float64"):
        return None
    return source.read().item()


def _layer_scope(op: GraphOp) -> str:
    return _INSIDE_A_LAYER.sub("", op.scope)


def _layer(op: GraphOp) -> str:
    return _layer_scope(op).rpartition("/")[2]


def _text(constant: GraphOp) -> bytes:
    return b"".join(graph_file.attribute(constant.node, "value").tensor.string_val)
