"""The recurrent cells of TF1 and of CuDNN, which store their gates in ways of their own."""

from __future__ import annotations

import re
from collections.abc import Callable

from bridge.migration.conventions import shared_forms as shared
from bridge.migration.conventions.forms import Form, Layer, Odds, Steps, cut, gates, join, reshape

_CELL = {"recurrent_kernel": "recurrent_kernel", "kernel": "kernel", "bias": "bias"}
_TRANSPOSE = {"transpose": [1, 0]}
_FROM_IJFO = {"regroup": [[0], [2], [1], [3]]}


def is_cudnn(layer: Layer) -> bool:
    """CuDNN keeps the input's bias and the state's in one vector."""
    return "bias" in layer.weights and layer.shape("bias") == (2 * layer.shape("recurrent_kernel")[-1],)


def _cudnn(kind: str, count: int, note: str = "") -> Form:
    """Each gate's block of a kernel holds the elements of its transpose."""

    def steps(layer: Layer) -> Steps:
        inputs = layer.shape("kernel")[0]
        units, width = layer.shape("recurrent_kernel")
        as_two_rows = [reshape([2 * width], [2, width])]
        as_their_sum = [cut(2), {"regroup": [[0, 1]]}]
        return {
            "kernel": [cut(count), reshape([inputs, units], [units, inputs]), _TRANSPOSE, join(count)],
            "recurrent_kernel": [cut(count), _TRANSPOSE, join(count)],
            "bias": as_two_rows if kind == "gru" else as_their_sum,
        }

    def when(layer: Layer) -> bool:
        has_matrix = "kernel" in layer.weights and len(layer.shape("kernel")) == 2
        return has_matrix and gates("recurrent_kernel", count)(layer) and is_cudnn(layer)

    return Form(kind, _CELL, steps, when, title="CuDNN", note=note)


def _could_be_lstm_cell(layer: Layer) -> bool:
    """Its kernel has a row for each input, then one for each unit."""
    shape = layer.shape("kernel")
    if layer.weights.keys() != {"kernel", "bias"} or len(shape) != 2:
        return False
    return shape[1] % 4 == 0 and shape[0] > shape[1] // 4


def _is_for_cudnn(layer: Layer) -> bool:
    return layer.own_name.startswith("cudnn_compatible_lstm_cell")


def _lstm_cell(forget_bias: float) -> Callable[[Layer], Steps]:
    """The gates are i, j, f, o, and the forget gate's bias is stored without its constant."""
    shift = [{"add": [0, forget_bias, 0, 0]}] if forget_bias else []
    return lambda layer: {"kernel": [cut(4), _FROM_IJFO, join(4)], "bias": [cut(4), _FROM_IJFO, *shift, join(4)]}


def _by_name(layer: Layer) -> Odds:
    """By its weights alone, it is a dense layer."""
    return Odds.LIKELY if re.search(r"lstm_?(\w+_)?cell", layer.own_name, re.IGNORECASE) else Odds.POSSIBLE


CELLS = (
    _cudnn("lstm", 4, "CuDNN's LSTM trains two biases where the other has one. Outputs agree; further training drifts"),
    _cudnn("gru", 3),
    Form(
        "lstm",
        shared.KERNEL,
        _lstm_cell(forget_bias=1.0),
        lambda layer: _could_be_lstm_cell(layer) and not _is_for_cudnn(layer),
        _by_name,
        title="TF1",
        joins_kernels=True,
        guess="TF1's LSTMCell has its default forget_bias of 1, which no weight holds. If not, change the rule's add",
    ),
    Form(
        "lstm",
        shared.KERNEL,
        _lstm_cell(forget_bias=0.0),
        lambda layer: _could_be_lstm_cell(layer) and _is_for_cudnn(layer),
        title="TF1",
        joins_kernels=True,
    ),
)
