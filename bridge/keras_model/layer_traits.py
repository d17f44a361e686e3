"""What the options of a stock Keras layer or operation show of its model's architecture."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from bridge.core import limits
from bridge.keras_model import architecture_traits as traits
from bridge.keras_model import inbound_nodes, layer_kinds, model_wiring, step_context, wired_slices
from bridge.keras_model.architecture_traits import ANYTHING, Formula, Trait, Weight
from bridge.keras_model.given_arrays import numeric
from bridge.keras_model.model_config import LayerConfig

_ACTIVATIONS: dict[str, Sequence[Trait]] = {
    **dict.fromkeys(("swish", "silu"), (traits.SIGMOID, traits.SWISH)),
    **dict.fromkeys(("clip", "clip_by_value"), (traits.CAP, *traits.OF_A_MAXIMUM)),
    **dict.fromkeys(("abs", "absolute"), (traits.ABS,)),
    **dict.fromkeys(("exponential", "exp"), traits.OF_AN_EXPONENTIAL),
    **dict.fromkeys(("softmax", "log_softmax"), (traits.SOFTMAX,)),
    "linear": (), "relu": (traits.RELU,), "relu6": (traits.RELU, *traits.of_a_minimum([6.0])), "tanh": (traits.TANH,),
    "leaky_relu": (traits.LEAKY,), "sigmoid": (traits.SIGMOID,), "gelu": (traits.GELU,), "elu": (traits.ELU,),
    "selu": (traits.ELU, traits.SELU), "softplus": (traits.SOFTPLUS,), "softsign": (traits.ABS.perhaps(),),
    "mish": (traits.SOFTPLUS, traits.TANH), "round": (traits.ROUNDING,),
}  # fmt: skip
_IDLE_CROPS = (3, 8)
_HARD = ("hard_sigmoid", "hard_swish", "hard_silu")
_AS_ACTIVATIONS = {"LeakyReLU": "leaky_relu", "ELU": "elu", "Softmax": "softmax"}
_OF_A_MASK = (traits.MASKED.perhaps(), traits.JOIN.perhaps())
_OF_A_SUM = tuple(map(Trait.perhaps, (traits.JOIN, *step_context.ORDERS)))
_OF_ATTENTION = (Formula.UNSEEN, traits.PRODUCT.perhaps())
# The formulas of other stock layers have no trait.
_IN_FORMULAS: dict[str, Sequence[Trait]] = {
    "PReLU": (*traits.OF_A_MAXIMUM, traits.ABS.perhaps()),
    "Maximum": (Formula.MAXIMUM, *traits.OF_A_MAXIMUM, traits.ABS.perhaps()),
    "Add": (Formula.PLUS,),
    "Average": (Formula.PLUS, traits.AVERAGE),
    **dict.fromkeys(("IntegerLookup", "Hashing", "TextVectorization"), (traits.MASK.perhaps(),)),
    "Masking": (traits.MASK.perhaps(), *_OF_A_MASK),
    "Multiply": (Formula.TIMES,),
    "Subtract": (Formula.MINUS,),
    "Concatenate": (Formula.CONCATENATION,),
    "Minimum": (traits.CAP.perhaps(),),
    "Dot": (Formula.TIMES, Formula.UNSEEN, traits.CAP.perhaps(), traits.SQUARED.perhaps()),
    "BatchNormalization": (Formula.STATISTICS,),
    "GroupNormalization": (Formula.ROOT, Formula.CENTRING),
    "UnitNormalization": (Formula.ROOT, Formula.REDUCTION, traits.CAP.perhaps()),
    "Normalization": (Formula.UNSEEN, traits.SHIFT.perhaps()),
    "Rescaling": (traits.SHIFT.perhaps(),),
    "MultiHeadAttention": _OF_ATTENTION,
    "AdditiveAttention": (traits.TANH, *_OF_A_SUM, *_OF_ATTENTION),
    "Attention": (traits.TANH.perhaps(), *_OF_A_SUM, *_OF_ATTENTION),
}
_OF_OPERATIONS: dict[str, Sequence[Trait]] = {
    **dict.fromkeys(("concat", "concatenate"), (Formula.CONCATENATION,)),
    **dict.fromkeys(("divide", "truediv", "true_divide"), (Formula.DIVISION,)),
    **dict.fromkeys(("sum", "mean", "reduce_sum", "reduce_mean"), (Formula.REDUCTION, traits.UNMASKED_MEAN.perhaps())),
    "add": (Formula.PLUS,), "subtract": (Formula.MINUS,), "multiply": (Formula.TIMES,), "square": (Formula.SQUARE,),
    "sqrt": (Formula.ROOT,),
}  # fmt: skip
_MERGE_MODES = {"sum": "sum", "ave": "mean", "mul": "product", "concat": "concatenation"}
_WITH_ANY_FORMULA = re.compile(
    "Random.*|.*ConvLSTM.*|CuDNN.*|Locally.*|Adaptive.*|CenterCrop|Resizing|CategoryEncoding"
)
_WITH_NO_TRAIT = re.compile(
    "|get_item|add|subtract|multiply|(true_?)?div(ide)?|log|log1p|sqrt|square|cast|reshape|expand_dims|squeeze|transpose"
    "|matmul|concat|concatenate|stack|(reduce_)?(sum|mean|max|min)"
)
RECURRENT = re.compile("LSTM|GRU|RNN|Bidirectional")
_MERGES = re.compile("add|subtract|multiply|average|maximum|minimum")
# A graph spells these out in ways that differ between backends, so they count between two configurations.
_OPTIONS = (
    "go_backwards", "merge_mode", "interpolation", "crop_to_aspect_ratio", "pad_to_aspect_ratio", "score_mode",
    "normalize", "groups", "dims", "use_causal_mask", "recurrent_activation", "order",
)  # fmt: skip


def _with_cells(layer: LayerConfig) -> Iterator[LayerConfig]:
    layers = layer.walk() if RECURRENT.search(layer.kind) else [layer]
    return (inner for inner in layers if inner.kind != "StackedRNNCells")


def of_activations(layer: LayerConfig, is_keras_3: bool) -> Iterator[Trait]:
    found = [trait for inner in _with_cells(layer) for trait in _of_own_activations(inner, is_keras_3)]
    yield from found
    if any(trait.kind == traits.ACTIVATION and trait.weight for trait in found) and not RECURRENT.search(layer.kind):
        yield _in_the_order("activation")


def _of_own_activations(layer: LayerConfig, is_keras_3: bool) -> Iterator[Trait]:
    options = layer.options
    if not layer_kinds.is_stock(layer):
        yield ANYTHING
    elif layer.kind == "ReLU" and (options.get("threshold") or options.get("negative_slope")):
        yield from traits.OF_A_CHOICE
        if options.get("threshold"):
            yield traits.THRESHOLD
    elif layer.kind == "ReLU":
        yield traits.RELU
        if (cap := numeric(options.get("max_value"))) is not None:
            yield from traits.of_a_minimum(cap.astype(float).reshape(-1).tolist())
    else:
        names = (_AS_ACTIVATIONS.get(layer.kind), options.get("activation"), options.get("recurrent_activation"))
        for name in filter(None, names):
            yield from _of_a_name(str(name), is_keras_3)
        if layer.kind == "ELU" and (alpha := numeric(options.get("alpha"))) is not None:
            yield from traits.of_an_elu(alpha.flat[0])


def _of_a_name(activation: str, is_keras_3: bool) -> Sequence[Trait]:
    """A hard sigmoid is `relu6(x + 3) / 6` since Keras 3, and was steeper before."""
    if activation not in _HARD:
        return _ACTIVATIONS.get(activation, [ANYTHING])
    gates = [] if activation == "hard_sigmoid" else [traits.SWISH]
    cap = [traits.SHIFT, *traits.of_a_minimum([6.0])] if is_keras_3 or gates else traits.of_a_minimum([1.0])
    return [*cap, *traits.OF_A_MAXIMUM, *gates]


def _in_the_order(role: str) -> Trait:
    return Trait("layers", role, Weight.OPTION)


def of_a_layer(layer: LayerConfig, shape: Sequence[int]) -> Iterator[Trait]:
    """`shape` is that of its input, as far as that is known."""
    options = layer.options
    yield from _IN_FORMULAS.get(layer.kind, ())
    yield from _of_a_formula(layer, shape)
    is_quantized = re.search("_from_|source_name", str(options.get("dtype")))
    if is_quantized or _WITH_ANY_FORMULA.fullmatch(layer.kind):
        yield ANYTHING
    for inner in _with_cells(layer):
        yield from _of_options(inner)
    if layer.kind.endswith("Normalization") or _MERGES.fullmatch(layer.kind.lower()):
        yield _in_the_order(layer.kind.lower())
    elif model_wiring.has_weights(layer):
        yield _in_the_order("weights")
    yield from _of_a_window(layer)
    yield from _of_a_sequence(layer)


def of_a_release(layer: LayerConfig, shape: Sequence[int], release: tuple[int, ...]) -> Iterator[Trait]:
    size = [*_integers(layer, "height"), *_integers(layer, "width")] if layer.kind == "RandomCrop" else []
    if size and size != list(shape[1:3]) and release != (3,):
        yield Trait("RandomCrop at inference", "crops" if release < _IDLE_CROPS else "does nothing", Weight.OPTION)


def _of_a_formula(layer: LayerConfig, shape: Sequence[int]) -> Iterator[Trait]:
    options = layer.options
    if layer.kind == "LayerNormalization":
        yield from (Formula.ROOT, Formula.REDUCTION if options.get("rms_scaling") else Formula.CENTRING)
    elif layer.kind == "GroupNormalization" and (groups := _integers(layer, "groups")[:1]) > [0]:
        yield traits.of_groups(groups[0])
        yield from traits.of_a_reshape([0, *groups, *(size // groups[0] for size in shape[-1:])])
    elif layer.kind == "Resizing" and not (options.get("pad_to_aspect_ratio") or _keeps_the_aspect(layer, shape)):
        yield traits.CROPPED if options.get("crop_to_aspect_ratio") else traits.WHOLE
    elif layer.kind == "Dot" and options.get("normalize"):
        yield traits.NORM
    elif layer.kind == "Softmax" and (axes := _integers(layer, "axis")):
        if shape or max(axes) < 0:
            yield traits.of_a_softmax(axes in ([-1], [len(shape) - 1]))
    elif "softmax" in layer.activation:
        yield traits.of_a_softmax(True)
    elif layer.kind == "Add" and len(model_wiring.feeds_of(layer)) < 2:  # it was given a number
        yield traits.SHIFT.perhaps()
    elif layer.kind == "Multiply" and len(model_wiring.feeds_of(layer)) > 2:
        yield traits.PRODUCT.perhaps()


def _keeps_the_aspect(resizing: LayerConfig, shape: Sequence[int]) -> bool:
    sizes = [*shape[1:3], *_integers(resizing, "height"), *_integers(resizing, "width")]
    return len(sizes) == 4 and sizes[0] * sizes[3] == sizes[1] * sizes[2] > 0


def _of_a_window(layer: LayerConfig) -> Iterator[Trait]:
    options = layer.options
    padding = options.get("padding")
    if re.fullmatch("(Max|Average)Pooling[123]D", layer.kind):
        window = _integers(layer, "pool_size")
        kind = "maximum" if layer.kind.startswith("Max") else "mean"
        yield from traits.of_a_pooling(kind, window, _integers(layer, "strides") or window, padding == "same")
    elif re.fullmatch("(Separable|Depthwise)?Conv[123]D(Transpose)?", layer.kind):
        padded = {"same": traits.SAME, "causal": traits.CAUSAL}.get(str(padding))
        if "Transpose" in layer.kind:
            yield from traits.of_a_pad(())
            padded = None
        window, strides, dilations = (_integers(layer, name) for name in ("kernel_size", "strides", "dilation_rate"))
        yield from traits.of_a_convolution(window, strides, dilations, padded)
    elif layer.kind == "Reshape":
        yield from traits.of_a_reshape([0, *_integers(layer, "target_shape")])
    elif layer.kind.startswith("ZeroPadding"):
        yield from (*traits.of_a_pad(_integers(layer, "padding") * 2), traits.ZEROS)
    elif layer.kind.startswith("Cropping"):
        yield Formula.UNSEEN
    elif layer.kind.startswith("Global"):
        yield traits.MAXIMUM_OF_ALL if "Max" in layer.kind else traits.MEAN_OF_ALL
    elif layer.kind == "Resizing":
        yield from traits.of_a_resizing([*_integers(layer, "height"), *_integers(layer, "width")])
        if options.get("interpolation") == "bilinear":
            yield from (traits.of_a_grid(), traits.of_a_blur(bool(options.get("antialias"))))
    elif layer.kind.startswith(("RepeatVector", "UpSampling")):
        yield from map(traits.of_a_repetition, _integers(layer, "n", "size"))
    if layer.kind in ("Resizing", "UpSampling2D"):
        yield traits.of_a_sampling(options.get("interpolation") == "nearest")


def _of_a_sequence(layer: LayerConfig) -> Iterator[Trait]:
    given = _given(layer)
    if RECURRENT.search(layer.kind):
        yield Formula.LOOP
    if layer.kind.endswith("Attention"):
        is_masked = any(given.get(name) for name in ("use_causal_mask", "causal", "attention_mask", "mask"))
        yield traits.MASKED if is_masked else traits.UNMASKED
    elif layer.kind == "RepeatVector":
        yield from (traits.of_a_loop(count).perhaps() for count in _integers(layer, "n"))
    elif layer.kind == "Embedding":
        table = "x".join(map(str, (*_integers(layer, "input_dim"), *_integers(layer, "output_dim"))))
        for kind in ("option mask_zero", f"option mask_zero of a table of {table}"):
            yield Trait(kind, str(bool(given.get("mask_zero"))), Weight.OPTION)
        if given.get("mask_zero"):
            yield from (traits.MASK.perhaps(), *_OF_A_MASK)
    elif given.get("go_backwards") or layer.kind == "Bidirectional":
        yield from (traits.BACKWARDS, traits.BACKWARDS.perhaps())
        if merge := _MERGE_MODES.get(str(given.get("merge_mode"))):
            yield traits.of_a_merge(merge)


def of_an_operation(layer: LayerConfig, is_keras_3: bool) -> Iterator[Trait]:
    name = layer.function
    if name in _ACTIVATIONS or name in _HARD:
        found = [traits.TANH] if _given(layer).get("approximate") else _of_a_name(name, is_keras_3)
        yield from (*found, *(_in_the_order("activation") for trait in found[:1] if trait.weight is Weight.STEP))
    elif not _WITH_NO_TRAIT.fullmatch(name):
        yield ANYTHING
    yield from _OF_OPERATIONS.get(name, ())
    yield from _of_options(layer)
    if _MERGES.fullmatch(name) and len(model_wiring.feeds_of(layer)) > 1:
        yield _in_the_order(name)
    elif name == "add":
        yield traits.SHIFT.perhaps()
    elif (position := wired_slices.one_position(layer)) is not None:
        yield from traits.of_a_position(position)
    elif layer.kind in wired_slices.KINDS and not wired_slices.reverses(layer):
        yield Formula.UNSEEN
    elif name in ("flip", "reverse") or wired_slices.reverses(layer):
        yield traits.BACKWARDS.perhaps()
    elif name == "pad":
        is_constant = str(_given(layer).get("mode", "constant")).lower() == "constant"
        amounts = _integers(layer, "pad_width", "paddings", "1")
        yield from (*traits.of_a_pad(amounts), traits.ZEROS if is_constant else traits.COPIES)
    elif name == "reshape":
        yield from traits.of_a_reshape(_integers(layer, "newshape", "shape", "1"))
    elif name == "elu" and (alpha := numeric(_given(layer).get("alpha"))) is not None:
        yield from traits.of_an_elu(alpha.flat[0])
    elif name == "top_k":
        yield from map(traits.of_a_ranking, _integers(layer, "k", "1"))
    elif name == "stft":
        yield from map(traits.of_frames, _integers(layer, "sequence_stride", "frame_step"))
    elif name == "normalize":
        yield from map(traits.of_a_sum, _integers(layer, "order"))


def _of_options(layer: LayerConfig) -> Iterator[Trait]:
    given = _given(layer)
    if layer.kind.endswith("Attention"):
        is_causal = given.pop("use_causal_mask", False)
        given |= {} if given.get("attention_mask") else {"use_causal_mask": is_causal}
    for name in _OPTIONS:
        if name in given and not (name == "groups" and "Conv" in layer.kind):
            value = "x".join(map(str, _integers(layer, name))) or re.sub(r"\W", "", str(given[name]))[:20]
            yield Trait(f"option {name}", value, Weight.OPTION)


def _given(layer: LayerConfig) -> dict[str, Any]:
    keywords = [inbound_nodes.arguments(call).keywords for call in layer.calls[:1]]
    return {**layer.options, **(keywords[0] if keywords else {})}


def _integers(layer: LayerConfig, *names: str) -> list[int]:
    """Of the first of these options or arguments that it has."""
    given = _given(layer)
    arrays = (numeric(given[name]) for name in names if name in given)
    integers = (values for values in arrays if values is not None and values.dtype.kind == "i")
    return next((values.reshape(-1)[: limits.RANK].tolist() for values in integers), [])
