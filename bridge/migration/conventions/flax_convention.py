"""Flax: linen and NNX."""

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


def _transposed(transpose_kernel: bool) -> Callable[[Layer], Odds]:
    """Only a live NNX layer shows that option."""

    def odds(layer: Layer) -> Odds:
        by_name = convolution_odds("conv_transpose")(layer)
        if "transpose_kernel" in layer.settings:
            return by_name if layer.settings["transpose_kernel"] == transpose_kernel else Odds.RULED_OUT
        return max(by_name, Odds.POSSIBLE if transpose_kernel else Odds.SHOWN)

    return odds


def _by_gate(template: str, order: str) -> str:
    return " ".join(template.format(gate) for gate in order)


def _fused(bias: str) -> dict[str, str]:
    return {"recurrent_kernel": "dense_h/kernel", "kernel": "dense_i/kernel", "bias": f"{bias}/bias"}


def _gru_by_gate(layer: Layer) -> Steps:
    width = 3 * layer.shape("hz/kernel")[-1]
    bias = [{"ungroup": [[0, 3], [1, 4], [2], [5]]}, join(6, 0), reshape([2 * width], [2, width])]
    return {"kernel": [join(3)], "recurrent_kernel": [join(3)], "bias": bias}


def _fused_gru(layer: Layer) -> Steps:
    width = layer.shape("dense_h/kernel")[-1]
    spread = {"ungroup": {"groups": [[1, 4], [0, 3], [2]], "zero": [5]}}
    bias = [cut(3), spread, join(6, 0), reshape([2 * width], [2, width])]
    return {"kernel": shared.SWAP_GATES, "recurrent_kernel": shared.SWAP_GATES, "bias": bias}


_LAYERS = (
    shared.DENSE,
    shared.CONV,
    Form("conv_transpose", shared.KERNEL, when=shared.is_convolution, odds=_transposed(False)),
    Form(
        "conv_transpose",
        shared.KERNEL,
        shared.as_gradient,
        shared.is_convolution,
        _transposed(True),
        title="transpose_kernel",
    ),
    Form("dense", shared.KERNEL, when=shared.is_convolution, odds=convolution_odds()),  # DenseGeneral
    shared.EMBEDDING,
    shared.PRELU,
    shared.ATTENTION,
    Form(
        "rnn",
        {"recurrent_kernel": "h/kernel", "kernel": "i/kernel", "bias": "i/bias"},
        when=gates("h/kernel", 1),
        is_divisible=True,
    ),
    Form("rnn", _fused("dense_i"), when=gates("dense_h/kernel", 1)),
    Form(
        "lstm",
        {
            "recurrent_kernel": _by_gate("h{}/kernel", "ifgo"),
            "kernel": _by_gate("i{}/kernel", "ifgo"),
            "bias": _by_gate("h{}/bias", "ifgo"),
        },
        lambda layer: {role: [join(4)] for role in ("recurrent_kernel", "kernel", "bias")},
    ),
    Form("lstm", _fused("dense_h"), when=gates("dense_h/kernel", 4)),
    Form(
        "gru",
        {
            "recurrent_kernel": _by_gate("h{}/kernel", "zrn"),
            "kernel": _by_gate("i{}/kernel", "zrn"),
            "bias": "iz/bias ir/bias in/bias hn/bias",
        },
        _gru_by_gate,
        note=shared.MERGED_BIASES,
    ),
    Form(
        "gru",
        _fused("dense_i"),
        _fused_gru,
        gates("dense_h/kernel", 3),
        lacks="NNX's GRUCell has no recurrent bias, and this GRU has trained one, so its outputs would change. "
        "Use linen's GRUCell, which nnx.bridge.ToNNX can wrap",
        note=shared.MERGED_BIASES,
    ),
)

FLAX = Convention(
    "Flax",
    _LAYERS,
    spellings={"if_": "if", "negative_slope": "alpha"},
    collections={"batch_stats": "params"},
    packages=("flax.nnx.nn.",),
    signs=r"(^|/)(batch_stats/|(Dense|Conv|ConvTranspose|Embed|LayerNorm|BatchNorm)_\d+/)",
    epsilons=(1e-6, 1e-5),
)
