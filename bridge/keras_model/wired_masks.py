"""Which layers of a Keras model get a mask of padding. Its releases pass one on by other rules, and do not store it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum

from bridge.keras_model import architecture_traits as traits
from bridge.keras_model import inbound_nodes, layer_kinds
from bridge.keras_model.architecture_traits import Trait
from bridge.keras_model.model_config import LayerConfig

_PASS_IT_ON = re.compile(
    r"Dense|Activation|(Leaky|P)?ReLU|ELU|Softmax|\w*Dropout(1D)?|GaussianNoise|(Batch|Layer|Group|Unit)Normalization"
    r"|\w*Attention"
)
_IN_KERAS_3_TOO = ("Identity", "Normalization", "Rescaling")
_RECURRENT = re.compile("LSTM|GRU|(Simple)?RNN|Bidirectional")
_MERGES = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate")
_MAY_USE_IT = ("Softmax", "GroupNormalization", "TimeDistributed", *_MERGES)
# The first releases in which a merge needs a mask for each input, attention takes those of its inputs off them, and a
# recurrent layer or a TimeDistributed ends it.
_STRICT_MERGES, _TAKEN_BY_ATTENTION, _ENDED_BY_RECURRENCE = (3, 4), (3, 8), (3, 16)


class Masked(IntEnum):
    NO = 0
    PERHAPS = 1
    YES = 2


class WiredMasks:
    """Follows the masks of one model. `release` has Keras's major and minor version, as far as they are known."""

    def __init__(self, release: tuple[int, ...]) -> None:
        self.release = release

    def made_by(self, layer: LayerConfig, given: Sequence[Masked]) -> Masked:
        """Whether its results have a mask, where each of its inputs has one or not."""
        if layer.function or layer.kind == "SlicingOpLambda":
            return Masked.NO
        if not (layer_kinds.is_stock(layer) and layer.options):
            return Masked.PERHAPS
        if layer.kind == "Masking" or (layer.kind == "Embedding" and layer.options.get("mask_zero")):
            return Masked.YES
        if layer.kind in _MERGES:
            return self._since(_STRICT_MERGES, min(given), max(given))
        if layer.kind == "TimeDistributed" or _RECURRENT.fullmatch(layer.kind) or "ConvLSTM" in layer.kind:
            passed = self._of_a_sequence(layer, given[0])
            if layer.supports_masking is not None:
                return passed if layer.supports_masking else Masked.NO
            return self._since(_ENDED_BY_RECURRENCE, Masked.NO, passed)
        passes = _PASS_IT_ON.fullmatch(layer.kind) or (layer.kind in _IN_KERAS_3_TOO and self.release >= (3,))
        return given[0] if passes else Masked.NO

    def left_by(self, layer: LayerConfig, given: Masked) -> Masked:
        """What one of its inputs then has for the layers that are called later."""
        if layer.kind == "MultiHeadAttention":
            return self._since(_TAKEN_BY_ATTENTION, Masked.NO, given)
        return given

    def _of_a_sequence(self, layer: LayerConfig, given: Masked) -> Masked:
        inner = layer.inner.get("layer", layer)
        if layer.kind == "TimeDistributed":  # what it wraps may make one, or end one over an axis of its own
            return given if _PASS_IT_ON.fullmatch(inner.kind) else Masked.PERHAPS
        if inner.options.get("return_state"):  # its states have none
            return min(given, Masked.PERHAPS)
        return given if inner.options.get("return_sequences") else Masked.NO

    def _since(self, release: tuple[int, int], then: Masked, before: Masked) -> Masked:
        if self.release == release[:1] and then != before:
            return Masked.PERHAPS
        return then if self.release >= release else before


def traits_of(layer: LayerConfig, given: Sequence[Masked]) -> Iterator[Trait]:
    """A graph has a mask only where a layer goes by it."""
    keywords = {name: value for call in layer.calls for name, value in inbound_nodes.arguments(call).keywords.items()}
    is_given_one = any(name.endswith("mask") and inbound_nodes.references(value) for name, value in keywords.items())
    masked = Masked.PERHAPS if is_given_one else max(given)
    if layer.kind == "GlobalAveragePooling1D":
        unmasked = traits.UNMASKED_MEAN
    elif layer.kind.endswith("Attention"):
        unmasked = traits.UNMASKED_ATTENTION
        if masked is Masked.YES:
            is_causal = keywords.get("use_causal_mask") or layer.options.get("causal")
            yield traits.BY_POSITIONS_TOO if is_causal else traits.BY_PADDING
    elif _RECURRENT.fullmatch(layer.kind):
        unmasked = traits.UNMASKED_LOOP
    else:
        if masked and layer.kind in _MAY_USE_IT:
            yield traits.MASK.perhaps()
        return
    if masked is Masked.PERHAPS:
        yield from (traits.MASK.perhaps(), unmasked.perhaps())
    else:
        yield traits.MASK if masked else unmasked
