"""The operations of a TFLite model, under TF's names."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from bridge.formats.exported_steps import ExportedStep
from bridge.formats.flatbuffer import Table

# The fields that are read, by their positions in TFLite's schema.fbs.
_OPERATOR_CODES = 1  # of the model
_OPERATORS = 3  # of a subgraph
_CODE, _INPUTS, _OUTPUTS, _OPTIONS = 0, 1, 2, 4  # of an operator
_SMALL_CODE, _ANY_CODE = 0, 3  # of an operator's code
_PADDING, _STRIDES = 0, 1  # of the options of a window. A pair has a field for its width, and then one for its height
_SIZES = {
    "Conv2D": ("dilations", 4),
    "DepthwiseConv2dNative": ("dilations", 5),
    "MaxPool": ("ksize", 3),
    "AvgPool": ("ksize", 3),
}
_ACTIVATION = {"Conv2D": 3, "DepthwiseConv2dNative": 4, "MaxPool": 5, "AvgPool": 5, "MatMul": 0, "Add": 0, "Mul": 0}

_FUSED = {1: ["Relu"], 3: ["Relu6"], 4: ["Tanh"]}
_KINDS = {
    0: "Add", 1: "AvgPool", 2: "ConcatV2", 3: "Conv2D", 4: "DepthwiseConv2dNative", 9: "MatMul", 11: "L2Normalization",
    14: "Sigmoid", 17: "MaxPool", 18: "Mul", 19: "Relu", 21: "Relu6", 22: "Reshape", 23: "ResizeBilinear",
    25: "Softmax", 28: "Tanh", 34: "Pad", 38: "SpaceToBatchND", 41: "Sub", 42: "RealDiv", 45: "StridedSlice",
    48: "TopKV2", 55: "Maximum", 57: "Minimum", 58: "Less", 60: "PadV2", 61: "Greater", 62: "GreaterEqual",
    63: "LessEqual", 64: "Select", 65: "Slice", 66: "Sin", 71: "Equal", 72: "NotEqual", 73: "Log", 75: "Sqrt",
    76: "Rsqrt", 78: "Pow", 83: "Pack", 90: "FloorDiv", 94: "Fill", 95: "FloorMod", 97: "ResizeNearestNeighbor",
    98: "LeakyRelu", 100: "MirrorPad", 102: "SplitV", 108: "Cos", 111: "Elu", 123: "SelectV2", 130: "BroadcastTo",
}  # fmt: skip


def of(model: Table, main: Table, names: Mapping[Hashable, str]) -> Iterator[ExportedStep]:
    codes = (max(code.number(_SMALL_CODE, "b"), code.number(_ANY_CODE, "i")) for code in model.tables(_OPERATOR_CODES))
    operators = {at: _KINDS.get(code, "") for at, code in enumerate(codes)}
    for step in main.tables(_OPERATORS):
        operands, results = ([(0, at) for at in step.numbers(field, "i") if at >= 0] for field in (_INPUTS, _OUTPUTS))
        kind = operators.get(step.number(_CODE, "I"), "")
        options = step.table(_OPTIONS) if kind in _ACTIVATION else None
        fused = _FUSED.get(options.number(_ACTIVATION[kind], "b"), []) if options else []
        window = _window(options, *_SIZES[kind]) if options and kind in _SIZES else {}
        if results:
            yield ExportedStep(names.get(results[0], ""), kind, operands, results, window, fused)


def _window(options: Table, name: str, field: int) -> dict[str, Any]:
    strides, sizes = ([options.number(at + 1, "i"), options.number(at, "i")] for at in (_STRIDES, field))
    return {"padding": b"VALID" if options.number(_PADDING, "b") else b"SAME", "strides": strides, name: sizes}
