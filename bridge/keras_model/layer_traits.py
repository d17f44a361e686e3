"""The architecture that a Keras configuration shows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from bridge.keras_model import architecture_traits as traits
from bridge.keras_model import inbound_nodes, layer_kinds, model_wiring
from bridge.keras_model.architecture import Architecture, ArchitectureStep
from bridge.keras_model.architecture_traits import ANYTHING, Trait, Weight
from bridge.keras_model.given_arrays import numeric
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.model_numbers import Number

_HARD = (traits.CAP, *traits.OF_A_MAXIMUM)
_ACTIVATIONS: dict[str, Sequence[Trait]] = {
    **dict.fromkeys(("sigmoid", "swish", "silu"), (traits.SIGMOID,)),
    **dict.fromkeys(("hard_sigmoid", "hard_swish", "hard_silu", "clip", "clip_by_value"), _HARD),
    **dict.fromkeys(("abs", "absolute"), (traits.ABS,)),
    **dict.fromkeys(("exponential", "exp"), traits.OF_AN_EXPONENTIAL),
    **dict.fromkeys(("softmax", "log_softmax"), (traits.SOFTMAX,)),
    "linear": (), "relu": (traits.RELU,), "relu6": (traits.RELU, traits.CAP), "leaky_relu": (traits.LEAKY,),
    "tanh": (traits.TANH,), "gelu": (traits.GELU,), "elu": (traits.ELU,), "selu": (traits.ELU, traits.SELU),
    "softplus": (traits.SOFTPLUS,), "softsign": (traits.ABS.perhaps(),),
 "mish": (traits.SOFTPLUS, traits.TANH), "round": (traits.ROUNDING,),
}  # fmt: skip
_AS_ACTIVATIONS = {"LeakyReLU": "leaky_relu", "ELU": "elu", "Softmax": "softmax"}
# The formulas of other stock layers have no trait.
_IN_FORMULAS: dict[str, Sequence[Trait]] = {
    **dict.fromkeys(("PReLU", "Maximum"), (*traits.OF_A_MAXIMUM, traits.ABS.perhaps())),
    **dict.fromkeys(("Minimum", "UnitNormalization", "Dot"), (traits.CAP.perhaps(),)),
    **dict.fromkeys(("Masking", "IntegerLookup", "Hashing", "TextVectorization"), (traits.MASK.perhaps(),)),
    **dict.fromkeys(
        ("ZeroPadding1D", "ZeroPadding2D", "ZeroPadding3D"), (traits.SAME.perhaps(), traits.CAUSAL.perhaps())
    ),
    "AdditiveAttention": (traits.TANH,),
    "Attention": (traits.TANH.perhaps(),),
}
_WITH_ANY_FORMULA = re.compile(
    "Random.*|.*ConvLSTM.*|CuDNN.*|Locally.*|Adaptive.*|CenterCrop|Resizing|CategoryEncoding"
)
_WITH_NO_TRAIT = re.compile(
    "get_item|add|subtract|multiply|(true_?)?div(ide)?|log|log1p|sqrt|square|cast|reshape|expand_dims|squeeze|transpose"
    "|matmul|concat|concatenate|stack|(reduce_)?(sum|mean|max|min)"
)
_PRODUCTS = re.compile("matmul|einsum|dot|conv|take|gather")
_RECURRENT = re.compile("LSTM|GRU|RNN|Bidirectional|TimeDistributed")
_OF_A_SEQUENCE = re.compile("LSTM|GRU|(Simple)?RNN|Bidirectional|GlobalAveragePooling1D")  # which go by a mask
# A graph spells these out in ways that differ between backends, so they count between two configurations.
_OPTIONS = (
    "go_backwards", "merge_mode", "interpolation", "crop_to_aspect_ratio", "score_mode", "normalize", "groups", "dims",
    "use_causal_mask", "recurrent_activation", "order",
)  # fmt: skip


def numbers(model: LayerConfig) -> list[Number]:
    """Of an outermost model."""
    if not model.is_model:
        return []
    first = [layer for layer in model.layers if layer.kind == "InputLayer"] or model.layers[:1]
    shapes = (layer.input_shape for layer in first)
    found = Architecture(
        [size if type(size) is int else 0 for size in shape] for shape in shapes if type(shape) is list
    )
    _add_model(found, model, [ArchitectureStep(is_data=True)], True)
    return found.numbers()


def _add_model(
    found: Architecture, model: LayerConfig, given: Sequence[ArchitectureStep], is_outermost: bool = False
) -> ArchitectureStep:
    made: dict[str, ArchitectureStep] = {}
    feeds = _feeds(model)
    before_a_sequence: set[str] = set()
    for layer in reversed(model.layers):
        if _OF_A_SEQUENCE.fullmatch(layer.kind) or ("Dropout" in layer.kind and layer.name in before_a_sequence):
            before_a_sequence.update(feeds[layer.name])
    outputs = [end.layer for end in inbound_nodes.references(model.options.get("output_layers"))]
    found.is_counted &= is_outermost or (len(given) == 1 and len(outputs) < 2)
    if not model.is_plain_model:
        given = [found.add(given, model.name, [ANYTHING], True)]
    for layer in model.layers:
        found.is_counted &= len(layer.calls) < 2 and made.keys() >= set(feeds[layer.name])
        operands = [made[feed] for feed in feeds[layer.name] if feed in made] or given
        made[layer.name] = _add_layer(found, layer, operands, layer.name in before_a_sequence)
    return found.add([made[name] for name in outputs if name in made] or list(made.values())[-1:] or given, "", ())


def _feeds(model: LayerConfig) -> dict[str, list[str]]:
    if model.is_functional:
        return {layer.name: [feed for _, feed in model_wiring.feeds_of(layer)] for layer in model.layers}
    names = [layer.name for layer in model.layers]
    return {name: names[:position][-1:] for position, name in enumerate(names)}


def _add_layer(
    found: Architecture, layer: LayerConfig, operands: Sequence[ArchitectureStep], feeds_a_sequence: bool
) -> ArchitectureStep:
    if layer.is_model:
        return _add_model(found, layer, operands)
    if layer.function:
        return found.add(operands, layer.name, _of_an_operation(layer), bool(_PRODUCTS.search(layer.function)))
    if not (layer_kinds.is_stock(layer) and layer.options):  # a live layer's may be too bulky to list
        has_code = layer.kind != "SlicingOpLambda"
        return found.add(operands, layer.name, [ANYTHING] if has_code else [], has_code)
    is_recurrent = _RECURRENT.search(layer.kind)
    own = list(_of_a_layer(layer, feeds_a_sequence))
    activations = [trait for inner in _with_cells(layer) for trait in _of_activations(inner)]
    if is_recurrent:
        steps = [*own, *activations, *map(Trait.perhaps, activations)]
        inner = layer.inner.get("layer") if layer.kind == "TimeDistributed" else None
        step = _add_layer(found, inner, operands, False) if inner else None
        return step or found.add(operands, layer.name, steps, True)
    is_a_product = model_wiring.has_weights(layer) and "Normalization" not in layer.kind
    return found.add([found.add(operands, layer.name, own, is_a_product)], layer.name, activations)


def _with_cells(layer: LayerConfig) -> Iterator[LayerConfig]:
    layers = layer.walk() if _RECURRENT.search(layer.kind) else [layer]
    return (inner for inner in layers if inner.kind != "StackedRNNCells")


def _of_activations(layer: LayerConfig) -> Iterator[Trait]:
    options = layer.options
    if not layer_kinds.is_stock(layer):
        yield ANYTHING
    elif layer.kind == "ReLU":
        is_plain = not (options.get("threshold") or options.get("negative_slope"))
        yield from [traits.RELU] if is_plain else traits.OF_A_CHOICE
        yield from [] if options.get("max_value") is None else [traits.CAP if is_plain else traits.CAP.perhaps()]
    else:
        names = (_AS_ACTIVATIONS.get(layer.kind), options.get("activation"), options.get("recurrent_activation"))
        for name in filter(None, names):
            yield from _ACTIVATIONS.get(str(name), [ANYTHING])
            if name in ("sigmoid", "swish", "silu"):
                yield Trait("use of a sigmoid", "alone" if name == "sigmoid" else "in a swish", Weight.CHOICE)


def _of_a_layer(layer: LayerConfig, feeds_a_sequence: bool) -> Iterator[Trait]:
    options = layer.options
    yield from _IN_FORMULAS.get(layer.kind, ())
    if _WITH_ANY_FORMULA.fullmatch(layer.kind) or "_from_" in str(options.get("dtype")):  # that is a quantized one
        yield ANYTHING
    for inner in _with_cells(layer):
        yield from _of_options(inner)
    padding = options.get("padding")
    if re.fullmatch("(Max|Average)Pooling[123]D", layer.kind):
        window = _integers(layer, "pool_size")
        kind = "maximum" if layer.kind.startswith("Max") else "mean"
        yield from traits.of_a_pooling(kind, window, _integers(layer, "strides") or window, padding == "same")
    elif re.fullmatch("(Separable|Depthwise)?Conv[123]D(Transpose)?", layer.kind):
        padded = {"same": traits.SAME, "causal": traits.CAUSAL}.get(str(padding))
        if "Transpose" in layer.kind:
            yield from (traits.SAME.perhaps(), traits.CAUSAL.perhaps())
            padded = None
        sizes = (_integers(layer, name) for name in ("kernel_size", "strides", "dilation_rate"))
        yield from traits.of_a_convolution(next(sizes), next(sizes), next(sizes), padded)
    elif layer.kind == "Reshape":
        yield from traits.of_a_reshape([0, *_integers(layer, "target_shape")])
    elif layer.kind == "GroupNormalization" and (groups := _integers(layer, "groups")) > [0]:
        channels = shape[-1:] if isinstance(shape := layer.input_shape, list) else []
        yield from traits.of_a_reshape([0, *groups, *(size // groups[0] for size in channels if type(size) is int)])
    elif layer.kind.endswith("Attention"):
        yield traits.TO_THE_PAST if _given(layer).get("use_causal_mask") or options.get("causal") else traits.TO_ALL
    elif layer.kind == "Resizing":
        yield from traits.of_a_resizing([*_integers(layer, "height"), *_integers(layer, "width")])
    elif layer.kind.startswith(("RepeatVector", "UpSampling")):
        yield from map(traits.of_a_repetition, _integers(layer, "n", "size"))
        yield from map(traits.of_a_loop, _integers(layer, "n") if feeds_a_sequence else ())
    elif options.get("mask_zero"):
        yield traits.MASK if feeds_a_sequence else traits.MASK.perhaps()
    elif options.get("go_backwards") or layer.kind == "Bidirectional":
        is_unrolled = any(inner.options.get("unroll") for inner in layer.walk())
        yield from (traits.BACKWARDS.perhaps(), *([] if is_unrolled else [traits.BACKWARDS]))
    if layer.kind in ("Resizing", "UpSampling2D"):
        yield traits.of_a_sampling(options.get("interpolation") == "nearest")
    if layer.kind == "Embedding":
        yield Trait("option mask_zero", str(bool(options.get("mask_zero"))), Weight.OPTION)


def _of_an_operation(layer: LayerConfig) -> Iterator[Trait]:
    name = layer.function
    if name in _ACTIVATIONS:
        yield from [traits.TANH] if _given(layer).get("approximate") else _ACTIVATIONS[name]
    elif not _WITH_NO_TRAIT.fullmatch(name):
        yield ANYTHING
    yield from _of_options(layer)
    if name == "reshape":
        yield from traits.of_a_reshape(_integers(layer, "newshape", "shape", "1"))
    elif name == "top_k":
        yield from map(traits.of_a_ranking, _integers(layer, "k", "1"))
    elif name == "stft":
        yield from map(traits.of_frames, _integers(layer, "sequence_stride", "frame_step"))
    elif name == "normalize":
        yield from map(traits.of_a_sum, _integers(layer, "order"))


def _of_options(layer: LayerConfig) -> Iterator[Trait]:
    given = _given(layer)
    if layer.kind.endswith("Attention"):
        given.setdefault("use_causal_mask", False)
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
    return next(
        (values.reshape(-1).tolist() for values in arrays if values is not None and values.dtype.kind == "i"), []
    )
