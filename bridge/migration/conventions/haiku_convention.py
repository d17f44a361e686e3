"""Haiku. Its parameters are plain dicts, so only names show it."""

from __future__ import annotations

import re

from bridge.migration.conventions import shared_forms as shared
from bridge.migration.conventions import sonnet_convention
from bridge.migration.conventions.forms import Convention, Form, convolution_odds

_LAYERS = (
    shared.DENSE,
    shared.CONV,
    Form(
        "conv_transpose",
        shared.KERNEL,
        shared.channels_swapped,
        shared.is_convolution,
        convolution_odds("conv_transpose"),
    ),
    shared.EMBEDDING,
    Form("attention", shared.projections("query key value linear"), is_divisible=True),
    Form(
        "rnn",
        {"recurrent_kernel": "linear_1/kernel", "kernel": "linear/kernel", "bias": "linear/bias linear_1/bias"},
        lambda layer: {"bias": [{"regroup": [[0, 1]]}]},
        lambda layer: bool(re.fullmatch(r"vanilla_rnn(_\d+)?", layer.own_name)),
        is_divisible=True,
        note="Haiku's VanillaRNN applies a ReLU, and trains two biases where the other has one",
    ),
    sonnet_convention.GRU,
)

HAIKU = Convention(
    "Haiku",
    _LAYERS,
    spellings={
        "w": "kernel", "b": "bias", "offset": "bias", "embeddings": "embedding",
        "~/mean_ema/average": "mean", "~/mean_ema/hidden": "mean_sum", "~/mean_ema/counter": "mean_count",
        "~/var_ema/average": "var", "~/var_ema/hidden": "var_sum", "~/var_ema/counter": "var_count",
    },
    spare=("mean_sum", "mean_count", "var_sum", "var_count"),
    signs=r"/~/|(^|/)(linear|(depthwise_)?conv[123]_d(_transpose)?)(_\d+)?/w$",
    hints=r"/w$",
    epsilons=(1e-5, 1e-5),
)  # fmt: skip
