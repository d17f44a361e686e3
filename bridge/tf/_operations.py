"""What TF's operations mean."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge.core.regions import Shape
from bridge.migration.trace.program import Contraction, Convolution, Does, Padding, Program, Value, Window

_RESHAPES = {"Reshape", "Squeeze", "ExpandDims", "Cast"}
_FUNCTIONS = {
    "Add": "add", "AddV2": "add", "AddN": "add", "Sub": "subtract", "Mul": "multiply", "MulNoNan": "multiply",
    "RealDiv": "divide", "Div": "divide", "DivNoNan": "divide", "Neg": "negate", "Rsqrt": "root", "Sqrt": "root",
    "Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid", "Erf": "erf", "Erfc": "erf",
    "Exp": "exponential", "Softmax": "exponential", "LogSoftmax": "exponential", "Elu": "elu", "Selu": "elu",
    "Expm1": "elu", "Softplus": "softplus", "Minimum": "minimum",
}  # fmt: skip
_OTHER_ELEMENTWISE = {
    "Maximum", "Pow", "Square", "SquaredDifference", "Abs", "Sign", "Log", "Log1p", "Sin", "Cos",
    "SelectV2", "Softsign", "Reciprocal", "Equal", "NotEqual", "Less", "LessEqual",
    "Greater", "GreaterEqual", "LogicalAnd", "LogicalOr", "LogicalNot", "Floor", "Ceil", "Round",
}  # fmt: skip
_POOLS = {"MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D"}
_RESAMPLING = ("Resize", "SpaceToBatch", "BatchToSpace")
_TRANSPOSED_CONVOLUTIONS = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")


def is_draw(op: str) -> bool:
    return any(word in op for word in ("Random", "TruncatedNormal", "Multinomial")) and "GetKeyCounter" not in op


class _UnknownError(Exception):
    """A shape or an index that, with abstract inputs, the graph does not give."""


@dataclass
class Describer:
    program: Program
    arrays: Mapping[Value, Any]
    attributes: Mapping[str, Any]
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    def describe(self, op: str) -> None:
        try:
            self._describe(op)
        except _UnknownError:
            self._means(Does.OTHER, self.inputs, op)

    def _describe(self, op: str) -> None:
        inputs, first = self.inputs, self.inputs[:1]
        scalars = [self.program.scalars.get(value) for value in inputs]
        match op:
            case _ if op in _RESHAPES:
                self._means(Does.RESHAPE, first)
            case _ if is_draw(op):
                self._means(Does.DRAW, [])
            case "Maximum" if 0 in scalars:
                self._means(Does.ELEMENTWISE, inputs, "relu")
            case "Pow" if scalars[1] in (0.5, -0.5):
                self._means(Does.ELEMENTWISE, inputs, "root")
            case _ if op in _FUNCTIONS or op in _OTHER_ELEMENTWISE:
                self._means(Does.ELEMENTWISE, inputs, _FUNCTIONS.get(op, op))
            case "Relu6":
                positive = self.program.derive(Does.ELEMENTWISE, inputs, self.program.shapes[inputs[0]], "relu")
                self._means(Does.ELEMENTWISE, [positive, self.program.constant(np.float32(6))], "minimum")
            case "ClipByValue":
                positive = self.program.derive(
                    Does.ELEMENTWISE, inputs[:2], self.program.shapes[inputs[0]], "relu" if scalars[1] == 0 else op
                )
                self._means(Does.ELEMENTWISE, [positive, inputs[2]], "minimum")
            case "LeakyRelu":
                self._means(
                    Does.ELEMENTWISE, [*inputs, self.program.constant(np.float32(self.attributes["alpha"]))], op
                )
            case "BiasAdd":
                self._means(Does.ELEMENTWISE, [inputs[0], self._along_channels(inputs[1])], "add")
            case "FusedBatchNorm" | "FusedBatchNormV2" | "FusedBatchNormV3":
                self._batch_norm()
            case "Transpose":
                order = self._known(1)
                self._means(Does.TRANSPOSE, first, [axis % len(order) for axis in order])
            case "BroadcastTo":
                self._means(Does.BROADCAST, first)
            case "Tile" if all(1 in sizes for sizes in zip(self._shape(inputs[0]), self._known(1), strict=True)):
                self._means(Does.BROADCAST, first)
            case "ConcatV2":
                self._means(Does.CONCATENATE, inputs[:-1], self._known(-1) % len(self._shape(self.outputs[0])))
            case "Pack":
                self._pack()
            case "ReverseV2":
                rank = len(self._shape(inputs[0]))
                axes = [axis % rank for axis in self._known(1)]
                self._means(Does.SLICE, first, [slice(None, None, -1 if n in axes else 1) for n in range(rank)])
            case "Slice":
                spans = zip(self._known(1), self._shape(self.outputs[0]), strict=True)
                self._means(Does.SLICE, first, [slice(start, start + size) for start, size in spans])
            case "StridedSlice":
                self._sliced(inputs[0], self._strided_slices(), self.outputs[0])
            case "Split":
                self._cut(inputs[1], self._known(0))
            case "SplitV":
                self._cut(inputs[0], self._known(2))
            case "Unpack":
                for position, output in enumerate(self.outputs):
                    self._picked(inputs[0], self.attributes["axis"], position, output)
            case "GatherV2":
                self._gather()
            case "MatMul" | "BatchMatMul" | "BatchMatMulV2" | "BatchMatMulV3":
                self._means(Does.CONTRACT, inputs, self._matmul())
            case "Einsum":
                self._einsum()
            case "Conv" | "Conv2D" | "Conv3D" | "DepthwiseConv2dNative":
                self._convolution(is_depthwise=op.startswith("Depthwise"))
            case _ if op in _TRANSPOSED_CONVOLUTIONS:
                self._transposed_convolution()
            case "Pad" | "PadV2" | "MirrorPad":
                self._means(Does.SLIDE, first, Window(op, tuple(map(tuple, self._known(1)))))
            case _ if op in _POOLS:
                self._means(Does.SLIDE, first, Window(op, self._padding(self._spatial(self.attributes["ksize"]))))
            case _ if op.startswith(_RESAMPLING):
                self._means(Does.SLIDE, first, Window(op, None))
            case _:
                self._means(Does.OTHER, inputs, op)

    def _means(self, does: Does, inputs: Sequence[Value], detail: Any = None) -> None:
        for output in self.outputs:
            self.program.means(does, inputs, output, detail)

    def _shape(self, value: Value) -> Shape:
        shape = self.program.shapes[value]
        if shape is None:
            raise _UnknownError
        return shape

    def _known(self, position: int) -> Any:
        if self.inputs[position] not in self.arrays:
            raise _UnknownError
        return np.asarray(self.arrays[self.inputs[position]]).tolist()

    @property
    def _is_channels_first(self) -> bool:
        return bool(self.attributes.get("data_format", b"").startswith((b"NC", b"CHANNELS_FIRST")))

    def _along_channels(self, vector: Value) -> Value:
        if not self._is_channels_first:
            return vector
        shape = (*self._shape(vector), *[1] * (len(self._shape(self.inputs[0])) - 2))
        return self.program.derive(Does.RESHAPE, [vector], shape)

    def _batch_norm(self) -> None:
        """In training, and as a layer norm, it takes its statistics from the data."""
        program, data = self.program, self.inputs[0]
        shape, (scale, bias, mean, variance) = program.shapes[data], map(self._along_channels, self.inputs[1:])
        if self.attributes["is_training"]:
            mean = variance = program.derive(Does.OTHER, [data], None, "moments")
        epsilon = program.constant(np.float32(self.attributes["epsilon"]))
        spread = program.derive(Does.ELEMENTWISE, [variance, epsilon], program.shapes[variance], "add")
        spread = program.derive(Does.ELEMENTWISE, [spread], program.shapes[variance], "root")
        for function, operand in (("subtract", mean), ("multiply", spread), ("multiply", scale)):
            data = program.derive(Does.ELEMENTWISE, [data, operand], shape, function)
        program.means(Does.ELEMENTWISE, [data, bias], self.outputs[0], "add")

    def _pack(self) -> None:
        shape = self._shape(self.inputs[0])
        axis = self.attributes["axis"] % (len(shape) + 1)
        parts = [self.program.derive(Does.RESHAPE, [v], (*shape[:axis], 1, *shape[axis:])) for v in self.inputs]
        self._means(Does.CONCATENATE, parts, axis)

    def _sliced(self, value: Value, slices: Sequence[slice], output: Value) -> None:
        shape = tuple(len(range(size)[part]) for size, part in zip(self._shape(value), slices, strict=True))
        self.program.means(Does.RESHAPE, [self.program.derive(Does.SLICE, [value], shape, slices)], output)

    def _along(self, value: Value, axis: int, part: slice) -> list[slice]:
        rank = len(self._shape(value))
        return [part if n == axis % rank else slice(None) for n in range(rank)]

    def _picked(self, value: Value, axis: int, position: int, output: Value) -> None:
        self._sliced(value, self._along(value, axis, slice(position, position + 1)), output)

    def _cut(self, value: Value, axis: int) -> None:
        start = 0
        for output, shape in [(output, self._shape(output)) for output in self.outputs]:
            self.program.means(Does.SLICE, [value], output, self._along(value, axis, slice(start, start + shape[axis])))
            start += shape[axis]

    def _strided_slices(self) -> list[slice]:
        def has(mask: str, position: int) -> bool:
            return bool(self.attributes[f"{mask}_mask"] >> position & 1)

        rank, slices, ellipsis_at = len(self._shape(self.inputs[0])), list[slice](), None
        for n, (start, stop, step) in enumerate(zip(self._known(1), self._known(2), self._known(3), strict=True)):
            if has("ellipsis", n):
                ellipsis_at = len(slices)
            elif has("shrink_axis", n):
                slices.append(slice(start, start + 1 or None))
            elif not has("new_axis", n):
                slices.append(slice(None if has("begin", n) else start, None if has("end", n) else stop, step))
        at = len(slices) if ellipsis_at is None else ellipsis_at
        return [*slices[:at], *[slice(None)] * (rank - len(slices)), *slices[at:]]

    def _gather(self) -> None:
        table, rows = self.inputs[:2]
        axis = self._known(2) % len(self._shape(table))
        if self.program.shapes[rows] == () and rows in self.program.scalars:
            self._picked(table, axis, int(self.program.scalars[rows]), self.outputs[0])
        else:
            self._means(Does.LOOK_UP, [table, rows], [axis])

    def _ranks(self) -> list[int]:
        """An operand of unknown shape is data, whose leading axes matter little."""
        return [2 if shape is None else len(shape) for shape in map(self.program.shapes.__getitem__, self.inputs)]

    def _matmul(self) -> Contraction:
        flags = self.attributes
        left = "ki" if flags.get("transpose_a") or flags.get("adj_x") else "ik"
        right = "jk" if flags.get("transpose_b") or flags.get("adj_y") else "kj"
        return _contraction(f"...{left},...{right}->...ij", self._ranks())

    def _einsum(self) -> None:
        found = _contraction(self.attributes["equation"].decode(), self._ranks())
        if len(self.inputs) == 2:
            self._means(Does.CONTRACT, self.inputs, found)
        elif len(found.left) == len(found.result):
            self._means(Does.TRANSPOSE, self.inputs, [found.left.index(label) for label in found.result])
        else:
            raise _UnknownError

    def _spatial(self, sizes: Sequence[int]) -> Sequence[int]:
        return sizes[2:] if self._is_channels_first else sizes[1:-1]

    def _data_axes(self, rank: int) -> list[int]:
        return list(range(rank)) if self._is_channels_first else [0, rank - 1, *range(1, rank - 1)]

    def _padding(self, window: Sequence[int]) -> Padding | None:
        kind, shape = self.attributes["padding"], self.program.shapes[self.inputs[0]]
        if kind == b"EXPLICIT":
            amounts = self.attributes["explicit_paddings"]
            return tuple(zip(amounts[::2], amounts[1::2], strict=True))
        if kind == b"VALID" or shape is None:
            return () if kind == b"VALID" else None
        strides = self._spatial(self.attributes["strides"])
        dilations = self._spatial(self.attributes.get("dilations") or [1] * len(shape))
        padding = []
        for size, width, stride, dilation in zip(self._spatial(shape), window, strides, dilations, strict=False):
            total = max(0, (width - 1) * dilation + 1 - (size % stride or stride))
            padding.append((total // 2, total - total // 2))
        return tuple(padding)

    def _convolution(self, is_depthwise: bool) -> None:
        data, kernel = self.inputs
        *window, first, second = self._shape(kernel)
        if is_depthwise:
            kernel = self.program.derive(Does.RESHAPE, [kernel], (*window, 1, first * second))
        spatial, axes = len(window), self._data_axes(len(window) + 2)
        detail = Convolution(axes, [spatial + 1, spatial, *range(spatial)], axes, self._padding(window))
        self._means(Does.CONVOLVE, [data, kernel], detail)

    def _transposed_convolution(self) -> None:
        """It is a plain convolution of spread-out data, with the kernel flipped and its channel axes swapped."""
        _, kernel, data = self.inputs
        shape = self._shape(kernel)
        spatial, axes = len(shape) - 2, self._data_axes(len(shape))
        flipped = self.program.derive(
            Does.SLICE, [kernel], shape, [slice(None, None, -1)] * spatial + [slice(None)] * 2
        )
        self._means(
            Does.CONVOLVE, [data, flipped], Convolution(axes, [spatial, spatial + 1, *range(spatial)], axes, None)
        )


def _contraction(equation: str, ranks: Sequence[int]) -> Contraction:
    """The axes under an ellipsis are labelled by their distance from its end, as they are broadcast."""

    def labels(term: str, unnamed: int) -> list[object]:
        before, ellipsis, after = term.partition("...")
        return [*before, *(range(unnamed, 0, -1) if ellipsis else ()), *after]

    operands, result = equation.split("->")
    terms = operands.split(",")
    unnamed = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    return Contraction(labels(terms[0], unnamed[0]), labels(terms[-1], unnamed[-1]), labels(result, max(unnamed)))
