"""Equinox, which calls every kernel, table and scale `weight`, and keeps a kernel's output axis first."""

from __future__ import annotations

from collections.abc import Callable

from bridge.migration.conventions import shared_forms as shared
from bridge.migration.conventions.forms import (
    Convention,
    Form,
    Layer,
    Odds,
    Steps,
    convolution_odds,
    cut,
    gates,
    join,
    reshape,
)

WEIGHT = {"kernel": "weight", "bias": "bias"}
_CELL = {"recurrent_kernel": "weight_hh", "kernel": "weight_ih", "bias": "bias"}
_TRANSPOSE = {"transpose": [1, 0]}


def rank(*allowed: int) -> Callable[[Layer], bool]:
    return lambda layer: len(layer.shape("weight")) in allowed


def outputs_last(layer: Layer) -> Steps:
    return {"kernel": [{"transpose": [*range(2, len(layer.shape("weight"))), 1, 0]}]}


def _unless(name: str) -> Callable[[Layer], Odds]:
    return lambda layer: Odds.RULED_OUT if layer.settings.get("class") == name else Odds.LIKELY


def _gru(layer: Layer) -> Steps:
    width, units = layer.shape("weight_hh")
    kernel = [_TRANSPOSE, *shared.SWAP_GATES]
    bias = [
        {"concatenate": {"axis": 0, "sizes": [width, units]}},
        cut(4, 0),
        {"ungroup": [[1, 4], [0, 3], [2], [5]]},
        join(6, 0),
        reshape([2 * width], [2, width]),
    ]
    return {"kernel": kernel, "recurrent_kernel": kernel, "bias": bias}


NORM = Form("norm", {"scale": "weight", "bias": "bias"}, when=rank(1))
EMBEDDING = Form("embedding", {"embedding": "weight"}, when=rank(2), odds=_unless("Linear"))
_LAYERS = (
    Form("dense", WEIGHT, outputs_last, rank(2), _unless("Embedding")),
    Form("conv", WEIGHT, outputs_last, rank(3, 4, 5), convolution_odds("conv")),
    Form("conv_transpose", WEIGHT, outputs_last, rank(3, 4, 5), convolution_odds("conv_transpose")),
    EMBEDDING,
    NORM,
    shared.PRELU,
    Form(
        "attention",
        shared.projections("query_proj key_proj value_proj output_proj", ("weight", "bias")),
        lambda layer: {f"{name}/kernel": [_TRANSPOSE] for name in shared.PROJECTIONS},
        is_divisible=True,
    ),
    Form(
        "lstm",
        _CELL,
        lambda layer: {"kernel": [_TRANSPOSE], "recurrent_kernel": [_TRANSPOSE]},
        gates("weight_hh", 4, axis=0),
    ),
    Form("gru", _CELL | {"bias": "bias bias_n"}, _gru, gates("weight_hh", 3, axis=0), note=shared.MERGED_BIASES),
)

EQUINOX = Convention(
    "Equinox",
    _LAYERS,
    packages=("equinox.nn.",),
    signs=r"/(bias_n|output_proj/weight)$",
    channels_first=True,
    epsilons=(1e-5, 1e-5),
)
