"""How much a Keras configuration shows of what each of its layers computes."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator
from enum import StrEnum
from itertools import filterfalse, starmap

from bridge.keras_model import lambda_code, listed_steps, model_numbers, model_wiring, wired_slices
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.model_numbers import LOWERCASE, REPLACEMENT, Number, NumberUse, Standing

_WITHOUT_NUMBERS = re.compile(
    "tanh|sigmoid|softmax|exp|log|log1p|sqrt|square|abs|absolute|cast|reshape|expand_dims|squeeze|transpose|matmul"
    "|concat|concatenate|stack|(reduce_)?(sum|mean|max|min)"
)
STANDARDIZED = {
    "None": (),
    "lower": (LOWERCASE,),
    "strip_punctuation": (REPLACEMENT,),
    "lower_and_strip_punctuation": (LOWERCASE, REPLACEMENT),
}
# An .h5 does not say which classes are Keras's own.
_STOCK = re.compile(
    r"\w+[123]D(Transpose)?|(Batch|Layer|Group|Unit)?Normalization|(MultiHead|Additive)?Attention|(Einsum)?Dense"
    r"|(Simple)?RNN|(SimpleRNN|LSTM|GRU)(Cell)?|(Alpha|Gaussian)?Dropout|GaussianNoise|(String|Integer)Lookup"
    r"|(Leaky|P)?ReLU|ELU|Random(Flip|Rotation|Zoom|Crop|Translation|Contrast|Brightness)|InputLayer|Functional|Model"
    r"|Sequential|Activation|Softmax|Embedding|Flatten|Reshape|Permute|RepeatVector|Masking|Identity|Add|Subtract"
    r"|Multiply|Average|Maximum|Minimum|Concatenate|Dot|Bidirectional|TimeDistributed|Rescaling|Resizing|CenterCrop"
    r"|Hashing|Discretization|CategoryEncoding|TextVectorization"
)
# Keras's own. A user's class may scale too, whatever it is called.
_ONLY_TRAINS = re.compile(
    "Random(Shear|Erasing|Hue|Saturation|Sharpness|Grayscale|Invert|Posterization|GaussianBlur|Perspective|Height|Width"
    "|ColorJitter|ColorDegeneration|ElasticTransform)|RandAugment|AugMix|MixUp|CutMix|ActivityRegularization"
)
_OF_LOSSES = re.compile(r"\w*(CTC|Loss|Endpoint)(Layer)?")


class Shown(StrEnum):
    STEP = "step"  # it only applies the numbers that it was given
    HELD = "held"  # likewise, wherever a live model holds it
    STOCK = "stock"  # it may have a formula of Keras's, as a gelu does
    UNKNOWN = "unknown"  # it may have any number
    CODE = "code"  # likewise, and it is the user's
    BARE = "bare"  # a Lambda with no literal


def is_stock(layer: LayerConfig) -> bool:
    has_own_code = layer.kind == "TextVectorization" and str(layer.options.get("standardize")) not in STANDARDIZED
    return not (layer.is_custom or has_own_code) and bool(_STOCK.fullmatch(layer.kind))


def is_known_wiring(layer: LayerConfig) -> bool:
    return layer.kind in wired_slices.KINDS or bool(operator_of(layer) or _WITHOUT_NUMBERS.fullmatch(layer.function))


def operator_of(layer: LayerConfig) -> str | None:
    return listed_steps.operator_of(layer.function)


def only_rescales(layer: LayerConfig) -> bool:
    return layer.kind in ("InputLayer", "Rescaling", "Normalization") or operator_of(layer) in ("+", "-", "*", "/")


def has_code(layer: LayerConfig) -> bool:
    return _shown(layer) in (Shown.CODE, Shown.BARE)


def listing(model: LayerConfig, with_weights: Container[str]) -> Iterator[Number]:
    """One with code stands as outer if it is outside the weights, has none of its own, and may act at inference."""
    if not model.is_model:
        return
    layers = list(filterfalse(_spells_out_its_wiring, _inside(model.layers)))
    outer = set(model_wiring.outside_the_weights(model)) if any(map(has_code, layers)) else set()
    names: dict[Shown, list[str]] = {Shown.STEP: [], Shown.STOCK: [], Shown.UNKNOWN: []}
    if not _spells_out_its_wiring(model):
        names[Shown.STOCK].append(model_numbers.WIRING_OF_THE_ROOT)
    if not model.is_plain_model:
        names[Shown.UNKNOWN].append(model_numbers.CALL_OF_THE_ROOT)
    for layer in layers:
        if (shown := _shown(layer)) in names:
            names[shown].append(layer.name)
        else:
            is_outer = layer in outer and layer.name not in with_weights and not _only_trains(layer)
            value = f"{shown}={model_numbers.scope_of(layer.kind)}"
            yield Number(layer.name, Standing.OUTER if is_outer else Standing.INNER, NumberUse.LISTED, value)
    yield from starmap(_named, names.items())


def _only_trains(layer: LayerConfig) -> bool:
    """A layer for a loss takes the labels too."""
    is_a_loss = _OF_LOSSES.fullmatch(layer.kind) and len(model_wiring.feeds_of(layer)) > 1
    return bool(is_a_loss or _ONLY_TRAINS.fullmatch(layer.kind))


def held_steps(numbers: Iterable[Number]) -> Number:
    """`numbers` are those that a live model's layers were given."""
    uses = (NumberUse.SHIFT, NumberUse.SCALE, NumberUse.HASH)
    return _named(Shown.HELD, [number.owner for number in numbers if number.owner and number.use in uses])


def _named(shown: Shown, layers: Iterable[str]) -> Number:
    return Number("", Standing.INNER, NumberUse.LISTED, f"{shown}={model_numbers.scopes_of(layers)}")


def _inside(layers: Iterable[LayerConfig]) -> Iterator[LayerConfig]:
    """A file may leave out what a subclass holds, so no form lists it."""
    for layer in layers:
        yield layer
        if is_stock(layer):
            yield from _inside((*layer.layers, *(inner for inner in layer.inner.values() if inner.name)))


def _spells_out_its_wiring(layer: LayerConfig) -> bool:
    return layer.is_plain_model and all(is_known_wiring(inner) for inner in layer.layers if inner.is_operation)


def _shown(layer: LayerConfig) -> Shown:
    if layer.is_custom or (layer.is_model and not layer.is_plain_model):
        return Shown.CODE
    if layer.kind in ("Rescaling", "Normalization") or operator_of(layer):
        return Shown.STEP
    if layer.kind == "Lambda":
        return Shown.BARE if lambda_code.is_bare(layer.options.get("function")) else Shown.CODE
    if (is_stock(layer) and layer.kind != "Activation") or is_known_wiring(layer) or layer.is_operation:
        return Shown.STOCK
    return Shown.UNKNOWN if layer.function or layer.kind in ("Activation", "TextVectorization") else Shown.CODE
