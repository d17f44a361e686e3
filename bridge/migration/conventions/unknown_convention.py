"""Weights whose library cannot be told. A `weight` may be laid out in several ways, and only its shape can choose."""

from __future__ import annotations

from bridge.migration.conventions.equinox_convention import EMBEDDING, NORM, WEIGHT, outputs_last, rank
from bridge.migration.conventions.forms import Convention, Form, Layer, Odds, Steps

_GUESS = "the layout of a `weight` goes by its shape alone, since its library cannot be told"
_CONVOLUTION = rank(3, 4, 5)


def _as_torch_transposes(layer: Layer) -> Steps:
    window = range(2, len(layer.shape("weight")))
    return {"kernel": [{"flip": list(window)}, {"transpose": [*window, 0, 1]}]}


UNKNOWN = Convention(
    "unknown",
    (
        Form("dense", WEIGHT, when=rank(2), guess=_GUESS),
        Form("dense", WEIGHT, outputs_last, rank(2), variant="transposed", guess=_GUESS),
        Form("conv", WEIGHT, when=_CONVOLUTION, guess=_GUESS),
        Form("conv", WEIGHT, outputs_last, _CONVOLUTION, variant="transposed", guess=_GUESS),
        Form("conv_transpose", WEIGHT, outputs_last, _CONVOLUTION, title="Equinox", guess=_GUESS),
        Form("conv_transpose", WEIGHT, _as_torch_transposes, _CONVOLUTION, title="PyTorch", guess=_GUESS),
        EMBEDDING,
        NORM,
        # A tensor with a name of its own.
        Form("value", {"value": "value"}),
        Form(
            "embedding",
            {"embedding": "value"},
            when=lambda layer: len(layer.shape("value")) == 2,
            odds=lambda layer: Odds.POSSIBLE,
        ),
    ),
)
