"""What each of Keras's own layers computes in inference. To add one, add a row to `_LAYERS`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import reduce
from math import sqrt

import numpy as np

from bridge.migration.trace.keras_config import keras_cells, keras_windows
from bridge.migration.trace.keras_config.layer_call import ACTIVATIONS, LayerCall, elu, leaky, relu, softmax
from bridge.migration.trace.keras_config.sketch import NotUnderstood, SketchArray, concatenate
from bridge.migration.trace.operations import Pointwise, WindowKind

_MERGES: dict[str, Callable[[SketchArray, SketchArray], SketchArray]] = {
    **dict.fromkeys(("add", "sum", "average", "ave"), lambda a, b: a + b),
    **dict.fromkeys(("multiply", "mul"), lambda a, b: a * b),
    **dict.fromkeys(("truedivide", "truediv", "divide"), lambda a, b: a / b),
    **dict.fromkeys(("maximum", "max"), lambda a, b: a.apply(Pointwise.MAXIMUM, np.maximum, b)),
    "minimum": lambda a, b: a.apply(Pointwise.MINIMUM, np.minimum, b),
    "subtract": lambda a, b: a - b,
}


def outputs(call: LayerCall) -> list[SketchArray]:
    layer = next((layer for pattern, layer in _LAYERS.items() if re.fullmatch(pattern, call.config.kind)), None)
    if call.config.kind == "Lambda":
        raise NotUnderstood("its code is never run")
    if layer is None or call.config.is_custom:
        raise NotUnderstood("only Keras's common layers are computed")
    found = layer(call)
    return [found] if isinstance(found, SketchArray) else found


def _einsum_dense(call: LayerCall) -> SketchArray:
    equation, kernel = str(call.option("equation")), call.weight("kernel")
    if not (parts := re.fullmatch(r"(?:\.\.\.)?([a-z]+)(?:\.\.\.)?,[a-z]+->[a-z.]+", equation)):
        raise NotUnderstood(f"its equation is {equation!r:.40}")
    elided = "ABCDEFGH"[: max(0, call.x.rank - len(parts[1]))]
    return call.activated(call.biased(call.x.einsum(equation.replace("...", elided), kernel)))


def _along(weight: SketchArray, x: SketchArray, axes: Sequence[int]) -> SketchArray:
    kept = {x.axis(axis) for axis in axes if weight.shape}
    return weight.reshape([size if axis in kept else 1 for axis, size in enumerate(x.shape)])


def _affine(call: LayerCall, x: SketchArray, axes: Sequence[int]) -> SketchArray:
    if (scale := call.optional("gamma") or call.optional("scale")) is not None:
        x = x * _along(scale, x, axes)
    shift = call.optional("beta")
    return x if shift is None else x + _along(shift, x, axes)


def _standardised(x: SketchArray, axes: Sequence[int], epsilon: float) -> SketchArray:
    centred = x - x.reduce(np.mean, axes)
    return centred / ((centred * centred).reduce(np.mean, axes) + epsilon).root()


def _batch_norm(call: LayerCall) -> SketchArray:
    if call.option("mode"):
        raise NotUnderstood("it uses each batch's own statistics")
    if call.dialect.is_keras_1 and call.dialect.version < (1, 1):
        call.doubts.append("Keras's first releases differ in whether they keep a variance or a deviation")
    x = call.x
    axes = call.integers("axis", -1)
    mean, variance = (_along(call.weight(role), x, axes) for role in ("moving_mean", "moving_variance"))
    return _affine(call, (x - mean) / (variance + call.number("epsilon", 1e-3)).root(), axes)


def _layer_norm(call: LayerCall) -> SketchArray:
    if call.option("rms_scaling"):
        raise NotUnderstood("Keras's releases differ in what rms_scaling computes")
    axes = call.integers("axis", -1)
    return _affine(call, _standardised(call.x, axes, call.number("epsilon", 1e-3)), axes)


def _rms_norm(call: LayerCall) -> SketchArray:
    x = call.x
    axes = call.integers("axis", -1)
    return _affine(call, x / ((x * x).reduce(np.mean, axes) + call.number("epsilon", 1e-6)).root(), axes)


def _group_norm(call: LayerCall) -> SketchArray:
    (axis,) = call.integers("axis", -1, 1)
    (groups,) = call.integers("groups", 32, 1)
    x = call.x.moved(axis, -1)
    groups = x.shape[-1] if groups < 1 else groups
    grouped = x.reshape((x.shape[0], -1, groups, x.shape[-1] // groups))
    normal = _standardised(grouped, (1, 3), call.number("epsilon", 1e-3)).reshape(x.shape)
    return _affine(call, normal, (-1,)).moved(-1, axis)


def _normalization(call: LayerCall) -> SketchArray:
    x = call.x
    axes = call.integers("axis", ())
    call.options_read.update(("mean", "variance"))
    mean, variance = (_along(call.optional(role) or _numbers(call, role), x, axes) for role in ("mean", "variance"))
    deviation = variance.root().apply(Pointwise.MAXIMUM, np.maximum, 1e-7)
    return x * deviation + mean if call.option("invert") else (x - mean) / deviation


def _numbers(call: LayerCall, name: str) -> SketchArray:
    values = call.option(name)
    if isinstance(values, list) and values and all(isinstance(value, float) for value in values):
        return call.x.sketch.constant(values)
    return call.x.sketch.constant(call.number(name, np.nan))


def _attention(call: LayerCall) -> list[SketchArray]:
    given = dict(zip(("query", "value", "key"), call.inputs, strict=False))
    for name in ("query", "value", "key"):
        if tensors := call.tensors(name):
            given[name] = tensors[0]
    if not given.keys() >= {"query", "value"} or call.option("attention_axes", [1]) not in ([1], 1):
        raise NotUnderstood("it lacks an input, or attends over several axes")
    if call.option("use_gate"):
        raise NotUnderstood("it has a gate")

    def projected(name: str, equation: str, x: SketchArray) -> SketchArray:
        part = call.within(name)
        return part.biased(x.einsum(equation, part.weight("kernel")))

    query = projected("query", "bsd,dhk->bshk", given["query"])
    key = projected("key", "bsd,dhk->bshk", given.get("key", given["value"]))
    value = projected("value", "bsd,dhk->bshk", given["value"])
    scores = (query / sqrt(query.shape[-1])).einsum("bqhk,bshk->bhqs", key)
    if call.keyword("use_causal_mask"):
        scores = scores.apply(Pointwise.SELECT, lambda x: np.where(np.tri(*x.shape[-2:]) > 0, x, np.float32(-1e9)))
    shares = softmax(scores)
    result = projected("attention_output", "bqhk,hkd->bqd", shares.einsum("bhqs,bshk->bqhk", value))
    return [result, shares] if call.keyword("return_attention_scores") else [result]


def _merged(call: LayerCall) -> SketchArray:
    """A merging layer, Keras 1's Merge, or an operator between two tensors or a tensor and a number."""
    name = str(call.option("mode") or call.option("function") or call.config.kind).rpartition(".")[2].lower()
    if name in ("concat", "concatenate"):
        axis = call.keyword("axis") if call.config.kind == "TFOpLambda" else call.option("concat_axis", -1)
        return concatenate(call.inputs or [call.x], *call.integers("axis", axis, 1))
    if name in ACTIVATIONS:
        return ACTIVATIONS[name](call.x)
    operands = [*_operand(call, "x", "0"), *call.inputs, *_operand(call, "y", "1")]
    is_operator = call.config.kind == "TFOpLambda" or "trainable" not in call.config.options
    if not is_operator:  # a layer broadcasts after the batch, where an operator does so before it
        rank = max(x.rank for x in [call.x, *operands])
        operands = [x.reshape((*x.shape[:1], *[1] * (rank - x.rank), *x.shape[1:])) for x in operands]
    if name not in _MERGES or len(operands) < 2:
        raise NotUnderstood(f"it computes {name!r:.40}")
    total = reduce(_MERGES[name], operands)
    return total / len(operands) if name.startswith("ave") else total


def _operand(call: LayerCall, name: str, position: str) -> list[SketchArray]:
    """One of an operator's that is a number, or that was given by its name."""
    for keyword in (name, position):
        number = call.keywords.get(keyword)
        if isinstance(number, int | float) and abs(number) < 1e38:
            return [call.x.sketch.constant(call.keyword(keyword))]
    return call.tensors(name)


def _flattened(call: LayerCall) -> SketchArray:
    x = call.x.moved(1, -1) if call.option("data_format") == "channels_first" else call.x
    return x.reshape((x.shape[0], -1))


def _repeated(call: LayerCall) -> SketchArray:
    x = call.x.reshape((call.x.shape[0], 1, -1))
    (count,) = call.integers("n", None, 1)
    return x.slide(WindowKind.OTHER, (x.shape[0], count, x.shape[2]), (), lambda values: values.repeat(count, 1))


def _relu(call: LayerCall) -> SketchArray:
    if call.option("threshold"):
        raise NotUnderstood("it has a threshold")
    slope = call.number("negative_slope", 0)
    x = leaky(call.x, slope) if slope else relu(call.x)
    return (
        x if call.option("max_value") is None else x.apply(Pointwise.MINIMUM, np.minimum, call.number("max_value", 0))
    )


def _dropout(call: LayerCall) -> SketchArray:
    """In inference it does nothing, whatever its settings."""
    call.options_read.update(call.config.options)
    return call.x


_LAYERS: dict[str, Callable[[LayerCall], SketchArray | list[SketchArray]]] = {
    r"Dense": lambda call: call.activated(call.biased(call.x @ call.weight("kernel"))),
    r"EinsumDense": _einsum_dense,
    r"Embedding": lambda call: call.weight("embeddings").look_up(call.x),
    r"Conv[123]D": keras_windows.convolution,
    r"Conv[123]DTranspose": keras_windows.transposed,
    r"DepthwiseConv[12]D": keras_windows.depthwise,
    r"SeparableConv[12]D": keras_windows.separable,
    r"(Max|Average)Pooling[123]D": keras_windows.pooling,
    r"Global(Max|Average)Pooling[123]D": keras_windows.global_pooling,
    r"(ZeroPadding|Cropping)[123]D": keras_windows.margins,
    r"UpSampling[123]D": keras_windows.upsampling,
    r"LSTM|GRU|SimpleRNN|RNN": keras_cells.recurrent,
    r"Bidirectional": keras_cells.bidirectional,
    r"MultiHeadAttention": _attention,
    r"(Sync)?BatchNormalization": _batch_norm,
    r"LayerNormalization": _layer_norm,
    r"RMSNormalization": _rms_norm,
    r"GroupNormalization": _group_norm,
    r"Normalization": _normalization,
    r"Rescaling": lambda call: call.x * _numbers(call, "scale") + _numbers(call, "offset"),
    r"Add|Subtract|Multiply|(True)?Divide|Average|Maximum|Minimum|Concatenate|Merge|TFOpLambda": _merged,
    r"Relu6?|Sigmoid|Tanh|Silu": _merged,
    r"Flatten": _flattened,
    r"Reshape": lambda call: call.x.reshape((call.x.shape[0], *call.integers("target_shape"))),
    r"Permute": lambda call: call.x.transpose((0, *call.integers("dims"))),
    r"RepeatVector": _repeated,
    r"Activation": lambda call: call.activated(call.x),
    r"ReLU": _relu,
    r"LeakyReLU": lambda call: leaky(call.x, call.number("negative_slope", call.number("alpha", 0.3))),
    r"PReLU": lambda call: leaky(call.x, call.weight("alpha")),
    r"ELU": lambda call: elu(call.x, call.number("alpha", 1)),
    r"Softmax": lambda call: softmax(call.x, call.integers("axis", -1)),
    r"(Spatial|Alpha|Gaussian)?Dropout([123]D)?|GaussianNoise": _dropout,
    r"Random(Flip|Rotation|Zoom|Contrast|Translation|Brightness)|ActivityRegularization|Identity": _dropout,
}
