"""Keras 3 and tf-keras, whose layouts are also those of TF's own operations, and every optimizer that runs on TF."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from bridge.migration.conventions import old_tf_cells
from bridge.migration.conventions import shared_forms as shared
from bridge.migration.conventions.forms import (
    KERAS_STEPS,
    Convention,
    Form,
    Layer,
    Odds,
    Rate,
    State,
    Steps,
    Update,
    convolution_odds,
    gates,
    reshape,
)
from bridge.rules.learning_rates import value_of

_CELL = {"recurrent_kernel": "recurrent_kernel", "kernel": "kernel", "bias": "bias"}


def _convolution(variant: str) -> Callable[[Layer], Odds]:
    """The attribute that holds the kernel tells some kinds apart."""

    def odds(layer: Layer) -> Odds:
        kernel = layer.weights["kernel"]
        edges = {name.removesuffix(":0").rpartition("/")[2] for name in (kernel.name, *kernel.aliases)}
        if edges & {"depthwise_kernel", "depthwise_weights"}:
            return Odds.SHOWN if variant == "depthwise" else Odds.RULED_OUT
        if edges & {"_kernel", "pointwise_kernel", "pointwise_weights"}:  # Keras 3 has _kernel in a plain one only
            return Odds.SHOWN if variant == "conv" else Odds.RULED_OUT
        if variant == "conv" and any(re.search(r"/_operations/\d+/kernel$", alias) for alias in kernel.aliases):
            return Odds.RULED_OUT
        return convolution_odds(variant)(layer)

    return odds


def _is_convolution(layer: Layer) -> bool:
    return shared.is_convolution(layer) and not _is_einsum(layer)


def _grouped(layer: Layer) -> Steps:
    *window, channels, multiplier = shape = layer.shape("kernel")
    return {"kernel": [reshape(shape, [*window, 1, channels * multiplier])]}


def _is_einsum(layer: Layer) -> bool:
    return "equation" in layer.settings or bool(re.fullmatch(r"einsum_dense(_\d+)?", layer.own_name))


def _by_equation(layer: Layer) -> Steps:
    """The axes that are summed over come first, in the input's order, then the others in the output's."""
    inputs, kernel, outputs = re.split(r",|->", layer.settings["equation"])
    order = sorted(kernel, key=lambda axis: (1, outputs.index(axis)) if axis in outputs else (0, inputs.find(axis)))
    return {"kernel": [{"transpose": [kernel.index(axis) for axis in order]}]}


def _is_gru(layer: Layer) -> bool:
    return gates("recurrent_kernel", 3)(layer) and not old_tf_cells.is_cudnn(layer)


def _has_one_bias(layer: Layer) -> bool:
    if "bias" in layer.weights:
        return len(layer.shape("bias")) == 1
    return layer.settings.get("reset_after") is False


def _separated(layer: Layer) -> Sequence[Layer]:
    """A separable convolution is a depthwise one, then a pointwise one that has the bias."""
    if not {"kernel", "pointwise_kernel"} <= layer.weights.keys():
        return [layer]
    pointwise = dict(layer.weights)
    depthwise = {"kernel": pointwise.pop("kernel")}
    pointwise["kernel"] = pointwise.pop("pointwise_kernel")
    return [
        Layer(f"{layer.name}/depthwise_kernel", depthwise, layer.settings),
        Layer(f"{layer.name}/pointwise_kernel", pointwise, layer.settings),
    ]


CONVOLUTIONS = (
    Form("conv", shared.KERNEL, when=_is_convolution, odds=_convolution("conv")),
    Form("conv_transpose", shared.KERNEL, shared.as_gradient, _is_convolution, _convolution("conv_transpose")),
    Form("conv", shared.KERNEL, _grouped, _is_convolution, _convolution("depthwise"), variant="depthwise"),
)
_LAYERS = (
    Form("dense", shared.KERNEL, when=lambda layer: not (shared.is_convolution(layer) or _is_einsum(layer))),
    Form("dense", shared.KERNEL, _by_equation, when=lambda layer: "equation" in layer.settings),
    Form(
        "dense",
        shared.KERNEL,
        when=lambda layer: _is_einsum(layer) and "equation" not in layer.settings,
        guess="the kernel has its input's axes first. The files do not hold an EinsumDense's equation",
    ),
    *CONVOLUTIONS,
    shared.EMBEDDING,
    shared.PRELU,
    shared.ATTENTION,
    Form("rnn", _CELL, when=gates("recurrent_kernel", 1)),
    Form("lstm", _CELL, when=lambda layer: gates("recurrent_kernel", 4)(layer) and not old_tf_cells.is_cudnn(layer)),
    Form("gru", _CELL, when=lambda layer: _is_gru(layer) and not _has_one_bias(layer)),
    Form(
        "gru",
        _CELL,
        when=lambda layer: _is_gru(layer) and _has_one_bias(layer),
        differs="Keras's GRU has reset_after=False, and the other computes something else",
    ),
    *old_tf_cells.CELLS,
)


def _step(state: State) -> float | None:
    return value_of(state.scalar(*KERAS_STEPS))


def _is_tf1(state: State) -> bool:
    """tf.train's optimizers count no steps."""
    return state.scalar(*KERAS_STEPS) is None


def _is_nadam(state: State) -> bool:
    return state.scalar("_u_product", "momentum_cache") is not None


def _rate(state: State, step: int | None) -> Rate | None:
    schedule = state.settings.get("schedule")
    stored = state.scalar("learning_rate", "_learning_rate")
    rate = value_of(stored)
    decay = value_of(state.scalar("decay"))
    if stored and rate and not decay:
        return Rate(rate, is_constant=True, tensor=stored.name)
    if step is None:
        return None
    current = state.scalar("_current_learning_rate")
    if schedule is not None:
        rate = float(schedule(step))
    elif not rate and _step(state) == step:
        rate = value_of(current)
    if not rate:
        return None
    return Rate(rate / (1 + (decay or 0) * step), is_constant=False, tensor=current.name if current else "")


_ADAM = {"mu": "m", "nu": "v"}
_ADAM_NOTE = (
    "Keras adds Adam's epsilon before bias correction and Optax after; AdamW's decay is in neither's state. "
    "docs/optimizers.md shows how to match them"
)
_OPTIMIZERS = (
    Update("adam", _ADAM, lambda state: not _is_nadam(state), ("adam", "adamw"), note=_ADAM_NOTE),
    Update(
        "adam",
        _ADAM,
        _is_nadam,
        scalars=("_u_product", "momentum_cache"),
        differs="Keras's Nadam warms its momentum up by a schedule, and keeps the product of that. Optax's has none",
    ),
    Update(
        "adam",
        {"mu": "adam_m", "nu": "adam_v"},
        note="Google BERT's Adam has no bias correction, and its epsilon is 1e-6, unlike optax.adam",
    ),
    Update(
        "adam",
        _ADAM,
        lambda state: state.label == "lamb",
        ("lamb",),
        guess="this is Lamb, whose slots are Adam's: the other side is taken to be Lamb too",
    ),
    Update("amsgrad", _ADAM | {"nu_max": "vhat"}),
    Update("adamax", {"mu": "m", "nu": "u"}),
    Update("adamax", _ADAM, lambda state: state.label == "adamax", ("adamax",)),
    Update("sgd", {"momentum": "momentum m"}, lambda state: not _is_tf1(state), ("sgd",)),
    Update("sgd", {"momentum": "momentum"}, _is_tf1, sign=-1, is_by_rate=True),
    Update("lion", {"mu": "momentum m"}, lambda state: state.scalar("_iterations") is not None, ("lion",)),
    Update(
        "rmsprop",
        {"nu": "velocity rms", "mu?": "average_gradient mg", "momentum?": "momentum"},
        sign=-1,
        note="RMSprop's epsilon (Keras 1e-7, Optax 1e-8) is in neither's state; set them alike",
    ),
    Update("adagrad", {"sum_of_squares": "accumulator"}),
    Update(
        "adadelta",
        {
            "e_g": "accumulated_grads accumulated_grad accum_grad accum",
            "e_x": "accumulated_delta_vars accumulated_delta_var accum_var accum_update",
        },
        note="Adadelta's rho and epsilon (Keras 0.95 and 1e-7, Optax 0.9 and 1e-6) are in neither's state",
    ),
)

KERAS = Convention(
    "Keras",
    _LAYERS,
    spellings={
        "depthwise_kernel": "kernel", "pointwise_kernel": "pointwise_kernel", "beta": "bias", "gamma": "scale",
        "embeddings": "embedding", "moving_mean": "mean", "moving_variance": "var", "variance": "var",
        "attention_output": "out",
        # TF-Slim's
        "weights": "kernel", "biases": "bias", "depthwise_weights": "kernel", "pointwise_weights": "pointwise_kernel",
    },
    collections={"non_trainable_variables": "trainable_variables"},
    divide=_separated,
    packages=("keras.", "tf_keras."),
    signs=r"/((recurrent|depthwise)_kernel|moving_variance|attention_output/kernel)(:0)?$|/kernel:0$",
    hints=r"(^|/)(sequential|functional|(non_)?trainable_variables|conv[123]d(_transpose)?)(_\d+)?/|/gamma$",
    is_tf=True,
    epsilons=(1e-3, 1e-3),
    optimizers=_OPTIMIZERS,
    rate=_rate,
)  # fmt: skip
