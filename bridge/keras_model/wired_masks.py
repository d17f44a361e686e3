"""Which layers of a Keras model get a mask of padding. Its releases pass one on by other rules, and do not store it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from bridge.keras_model import architecture_traits as traits
from bridge.keras_model import inbound_nodes, layer_kinds
from bridge.keras_model.architecture_traits import Trait
from bridge.keras_model.model_config import LayerConfig

_PASS_IT_ON = re.compile(
    r"InputLayer|Dense|Activation|(Leaky|P)?ReLU|ELU|Softmax|\w*Dropout(1D)?|GaussianNoise|\w*Attention"
    r"|(Batch|Layer|Group|Unit)Normalization"
)
_IN_KERAS_3_TOO = ("Identity", "Normalization", "Rescaling")
_RECURRENT = re.compile("LSTM|GRU|(Simple)?RNN|Bidirectional")
_MERGES = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate")
_MAY_USE_IT = ("Softmax", "GroupNormalization", "TimeDistributed", *_MERGES)
# The first releases in which a recurrent layer that is given a state gets no mask, a merge keeps what any input keeps,
# attention takes the masks off its inputs, and a recurrent layer or a TimeDistributed ends one.
_LOST_TO_A_STATE, _LOOSE_MERGES, _TAKEN_BY_ATTENTION, _ENDED_BY_RECURRENCE = (3,), (3, 4), (3, 8), (3, 16)


class Masked(IntEnum):
    NO = 0
    PERHAPS = 1
    YES = 2


class WiredMask(NamedTuple):
    """That of one layer's results."""

    masked: Masked = Masked.NO
    origin: object = None  # what it was made of
    merge: Trait | None = None  # how it was made of several


class WiredMasks:
    """Follows the masks of one model. `release` has Keras's major and minor version, as far as they are known."""

    def __init__(self, release: tuple[int, ...]) -> None:
        self.release = release

    def made_by(self, layer: LayerConfig, given: Sequence[WiredMask], operand: object) -> WiredMask:
        """`given` has the mask of each of its inputs, of which `operand` is the first."""
        first = given[0]
        if layer.function or layer.kind == "SlicingOpLambda":
            return WiredMask()
        if not (layer_kinds.is_stock(layer) and layer.options):
            return WiredMask(Masked.PERHAPS)
        if layer.kind == "Masking" or (layer.kind == "Embedding" and layer.options.get("mask_zero")):
            return WiredMask(Masked.YES, operand)
        if layer.kind in _MERGES:
            return self._merged(layer, given)
        if layer.kind == "TimeDistributed" or _RECURRENT.fullmatch(layer.kind) or "ConvLSTM" in layer.kind:
            return first._replace(masked=self._after_a_sequence(layer, first.masked))
        passes = _PASS_IT_ON.fullmatch(layer.kind) or (layer.kind in _IN_KERAS_3_TOO and self.release >= (3,))
        return first if passes else WiredMask()

    def left_by(self, layer: LayerConfig, given: WiredMask) -> WiredMask:
        """What one of its inputs then has for the layers that are called later."""
        if layer.kind == "MultiHeadAttention":
            return given._replace(masked=self._since(_TAKEN_BY_ATTENTION, Masked.NO, given.masked))
        return given

    def traits_of(self, layer: LayerConfig, given: Sequence[WiredMask]) -> Iterator[Trait]:
        """Of a stock layer. A graph has a mask only where a layer goes by it."""
        keywords = {key: value for call in layer.calls for key, value in inbound_nodes.arguments(call).keywords.items()}
        masked = max(mask.masked for mask in given)
        if _RECURRENT.fullmatch(layer.kind) and len(given) > 1:
            masked = self._since(_LOST_TO_A_STATE, Masked.NO, given[0].masked)
        if any(name.endswith("mask") and inbound_nodes.references(value) for name, value in keywords.items()):
            masked = Masked.PERHAPS
        unmasked = _without_a_mask(layer)
        if unmasked is None:
            yield from [traits.MASK.perhaps()] if masked and layer.kind in _MAY_USE_IT else []
        elif masked is Masked.PERHAPS:
            yield from (traits.MASK.perhaps(), unmasked.perhaps())
        elif masked is Masked.YES:
            yield from (traits.MASK, *(mask.merge for mask in given if mask.merge))
        else:
            yield unmasked
        if unmasked == traits.UNMASKED_ATTENTION and masked is not Masked.PERHAPS:
            if keywords.get("use_causal_mask") or layer.options.get("causal"):
                yield traits.BY_POSITIONS
            elif masked:
                yield traits.BY_PADDING

    def _merged(self, layer: LayerConfig, given: Sequence[WiredMask]) -> WiredMask:
        states = [mask.masked for mask in given]
        masks = [mask for mask in given if mask.masked]
        found = (masks or given)[0]._replace(masked=self._since(_LOOSE_MERGES, min(states), max(states)))
        is_of_positions = layer.kind == "Concatenate" and layer.options.get("axis") == 1
        if len({mask.origin for mask in masks}) < 2 or is_of_positions or self.release == _LOOSE_MERGES[:1]:
            return found
        return found._replace(merge=traits.of_merged_masks(keeps_any=self.release >= _LOOSE_MERGES))

    def _after_a_sequence(self, layer: LayerConfig, given: Masked) -> Masked:
        inner = layer.inner.get("layer", layer)
        if layer.kind == "TimeDistributed":  # what it wraps may make one
            passed = given if _PASS_IT_ON.fullmatch(inner.kind) else max(given, Masked.PERHAPS)
        elif inner.options.get("return_state"):  # its states have none
            passed = min(given, Masked.PERHAPS)
        else:
            passed = given if inner.options.get("return_sequences") else Masked.NO
        if layer.supports_masking is None or self.release < (3,):
            return self._since(_ENDED_BY_RECURRENCE, Masked.NO, passed)
        return passed if layer.supports_masking else Masked.NO

    def _since(self, release: tuple[int, ...], then: Masked, before: Masked) -> Masked:
        if self.release == release[:1] != release and then != before:
            return Masked.PERHAPS
        return then if self.release >= release else before


def _without_a_mask(layer: LayerConfig) -> Trait | None:
    if layer.kind == "GlobalAveragePooling1D":
        return traits.UNMASKED_MEAN
    if layer.kind.endswith("Attention"):
        return traits.UNMASKED_ATTENTION
    return traits.UNMASKED_LOOP if _RECURRENT.fullmatch(layer.kind) else None
