"""Sonnet 2, whose kernels are laid out as TF's operations take them."""

from __future__ import annotations

from bridge.migration.conventions import keras_convention
from bridge.migration.conventions import shared_forms as shared
from bridge.migration.conventions.forms import Convention, Form, gates

_CELL = {"recurrent_kernel": "w_h", "kernel": "w_i", "bias": "bias"}

GRU = Form(
    "gru",
    _CELL,
    when=gates("w_h", 3),
    differs="the GRU of Sonnet and Haiku resets before its product, and its update gate has the other sign",
)

SONNET = Convention(
    "Sonnet",
    (shared.DENSE, *keras_convention.CONVOLUTIONS, shared.EMBEDDING, Form("lstm", _CELL, when=gates("w_h", 4)), GRU),
    spellings={
        "w": "kernel", "b": "bias", "offset": "bias",
        "moving_mean/average": "mean", "moving_mean/_hidden": "mean_sum", "moving_mean/_counter": "mean_count",
        "moving_variance/average": "var", "moving_variance/_hidden": "var_sum", "moving_variance/_counter": "var_count",
    },
    spare=("mean_sum", "mean_count", "var_sum", "var_count"),
    packages=("sonnet.",),
    signs=r"/(moving_mean/_hidden|_w_h)$|(^|/)_layers/\d+/w$",
    is_tf=True,
    epsilons=(1e-5, 1e-5),
)  # fmt: skip
