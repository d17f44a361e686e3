"""What one of TF's operations shows of its model's architecture. TFLite and TensorFlow.js have the same ones."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from bridge.formats.tensorflow.graph_dependence import COMPARISONS
from bridge.keras_model import architecture_traits as traits
from bridge.keras_model.architecture_traits import ANYTHING, Formula, Trait

PRODUCT = re.compile(
    r".*(MatMul|Conv|Einsum|LSTM|GRU|RNN).*|(Resource)?Gather.*|.*NextIteration|.*PyFunc.*|Xla.*|T(PU|RT).*"
)
_BY_KIND: dict[str, Sequence[Trait]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax"), (traits.SOFTMAX,)),
    **dict.fromkeys(("Add", "AddV2", "AddN"), (Formula.PLUS,)),
    **dict.fromkeys(("Mul", "MulNoNan"), (Formula.TIMES,)),
    **dict.fromkeys(("RealDiv", "DivNoNan", "Div"), (Formula.DIVISION,)),
    **dict.fromkeys(("Sqrt", "Rsqrt", "LRN"), (Formula.ROOT,)),
    **dict.fromkeys(("Mean", "Sum"), (Formula.REDUCTION,)),
    **dict.fromkeys(("Erf", "Erfc"), (traits.GELU,)),
    **dict.fromkeys(("Exp", "Expm1"), traits.OF_AN_EXPONENTIAL),
    **dict.fromkeys(("Round", "Rint"), (traits.ROUNDING,)),
    **dict.fromkeys(("Any", "LogicalOr"), (Formula.ANY,)),
    **dict.fromkeys(COMPARISONS, (Formula.TEST,)),
    "Softsign": (traits.ABS.perhaps(),), "ComplexAbs": (traits.ABS.perhaps(), *traits.OF_A_LENGTH),
    "Sub": (Formula.MINUS,), "SquaredDifference": (Formula.MINUS, Formula.SQUARE), "Square": (Formula.SQUARE,),
    "ConcatV2": (Formula.CONCATENATION,),  "Maximum": (Formula.MAXIMUM,),
    "Relu": (traits.RELU,), "Relu6": (traits.RELU, *traits.of_a_minimum([6.0])),
    "LeakyRelu": (traits.LEAKY,), "Tanh": (traits.TANH,),
    "Sigmoid": (traits.SIGMOID,), "Elu": (traits.ELU,), "Selu": (traits.ELU, traits.SELU),
    "Softplus": (traits.SOFTPLUS,), "Abs": (traits.ABS,),
}  # fmt: skip
_WITH_ANY_FORMULA = re.compile(
    "Cudnn.*|.*(LSTM|GRU).*|_.*|.*PyFunc.*|Xla.*|TPU.*|Quantized.*|TRT.*|.*(FFT|Spectrogram).*"
)
_OVER_AN_IMAGE = ([1], [1, 2], [1, 2, 3], [2, 3], [-2], [-3, -2])
_POOLINGS = {"Mean": traits.MEAN_OF_ALL, "Max": traits.MAXIMUM_OF_ALL, "Sum": traits.SUM_OF_ALL}
_CONVOLUTION = re.compile("Conv[23]D(BackpropInput(V2)?)?|Conv|DepthwiseConv2dNative")
# The short constant that an operation takes at a position. Empty for any other operand.
Constants = Callable[[int], Sequence[Any]]


def of(kind: str, settings: Mapping[str, Any], constants: Constants, kernel: Sequence[int] = ()) -> Iterator[Trait]:
    """`kernel` has the sizes of a convolution's window, if they are known."""
    yield from _BY_KIND.get(kind, [ANYTHING] if _WITH_ANY_FORMULA.fullmatch(kind) else ())
    if kind.startswith(("FakeQuant", "QuantizeAndDequantize")):
        yield from (traits.ROUNDING, traits.CAP.perhaps(), *traits.OF_A_MAXIMUM)
    elif kind in ("Minimum", "ClipByValue"):
        yield from traits.of_a_minimum(constants(1 if kind == "Minimum" else 2))
        yield from traits.OF_A_MAXIMUM if kind == "ClipByValue" else ()
    elif kind == "Maximum":
        yield from traits.OF_A_MAXIMUM if not any(constants(1)) else ()
    elif kind in ("NotEqual", "Equal", "Greater") and list(constants(1)) == [0]:
        yield traits.MASK if kind == "NotEqual" else traits.MASK.perhaps()
    elif kind == "Greater" and [type(bound) for bound in constants(1) if bound] == [float]:
        yield Formula.BOUND
    elif kind == "Pow":
        yield from traits.of_a_power(constants(1))
    elif kind in ("Add", "AddV2"):
        yield from traits.of_a_shift([*constants(0), *constants(1)])
    elif kind in ("Pad", "PadV2", "MirrorPad"):
        yield from (*traits.of_a_pad(_integers(constants(1))), traits.COPIES if "Mirror" in kind else traits.ZEROS)
    elif kind in _POOLINGS and list(constants(1)) in _OVER_AN_IMAGE:
        yield _POOLINGS[kind]
    elif kind == "Reshape":
        yield from traits.of_a_reshape(_integers(constants(1)))
    elif kind.startswith("Resize") or kind == "ScaleAndTranslate":
        yield from (*traits.of_a_resizing(_integers(constants(1))), traits.of_a_sampling("Nearest" in kind))
    elif kind.startswith("Reverse"):  # a recurrent layer has its time first
        yield traits.BACKWARDS if kind == "ReverseV2" and list(constants(1)) == [0] else traits.BACKWARDS.perhaps()
    elif kind == "StridedSlice" and -1 in constants(3):
        yield traits.BACKWARDS.perhaps()
    elif kind == "Tile":
        yield from _of_a_tiling(_integers(constants(1)))
    elif kind == "TopKV2":
        yield from map(traits.of_a_ranking, _integers(constants(1)))
    elif kind == "SpaceToBatchND":
        yield from traits.of_a_convolution((), (), _integers(constants(1)), traits.SAME)
    else:
        yield from _of_a_window(kind, settings, kernel)


def _of_a_tiling(counts: Sequence[int]) -> Iterator[Trait]:
    yield from (traits.of_a_repetition(count) for count in counts if count > 1)
    if len(counts) == 5:  # as it repeats an image's rows
        yield traits.of_a_sampling(True)
    elif counts[::2] == [1, 1] and counts[1] > 1:  # the steps of a sequence
        yield traits.of_a_loop(counts[1]).perhaps()


def _of_a_window(kind: str, settings: Mapping[str, Any], kernel: Sequence[int]) -> Iterator[Trait]:
    if kind.startswith(("MaxPool", "AvgPool")) and "ksize" in settings:
        window, strides = (_integers(settings.get(name)) for name in ("ksize", "strides"))
        is_padded = settings.get("padding") != b"VALID"
        yield from traits.of_a_pooling("maximum" if kind.startswith("Max") else "mean", window, strides, is_padded)
    elif kind.startswith("MaxPool"):  # its sizes are operands
        yield ANYTHING
    elif _CONVOLUTION.fullmatch(kind):
        padding = {b"VALID": None, b"SAME": traits.SAME}.get(settings.get("padding", b""), traits.SAME.perhaps())
        if "Backprop" in kind:
            yield from traits.of_a_pad(())
            padding = None
        strides, dilations = (_integers(settings.get(name)) for name in ("strides", "dilations"))
        yield from traits.of_a_convolution(kernel, strides, dilations, padding)


def _integers(values: Any) -> list[int]:
    return [value for value in values if type(value) is int] if isinstance(values, list) else []
