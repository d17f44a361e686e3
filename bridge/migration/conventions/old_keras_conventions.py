"""Keras 1, which had a tensor for each gate and kernels that follow the data's order, and any Keras on Theano."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from bridge.migration.conventions import shared_forms as shared
from bridge.migration.conventions.forms import Form, Layer, Odds, Steps, join, reshape
from bridge.migration.conventions.keras_convention import KERAS

_SPELLINGS = {
    "W": "kernel", "U": "recurrent_kernel", "b": "bias", "running_mean": "mean", "alphas": "alpha",
    "running_std": "var",  # it holds the variance
}  # fmt: skip


def _is_old(layer: Layer) -> bool:
    return layer.weights["kernel"].name.endswith("/W")


def _class_of(layer: Layer) -> str:
    """Its class or, where the file has none, its default name."""
    return str(layer.settings.get("class") or layer.own_name).lower()


def _is_table(layer: Layer) -> bool:
    return _is_old(layer) and len(layer.weights) == 1 and not shared.is_convolution(layer)


def _odds_of(is_table: bool) -> Callable[[Layer], Odds]:
    def odds(layer: Layer) -> Odds:
        if not (_is_table(layer) and _class_of(layer).startswith(("embedding", "dense"))):
            return Odds.LIKELY
        return Odds.SHOWN if _class_of(layer).startswith("embedding") == is_table else Odds.RULED_OUT

    return odds


def _ordering(is_first: bool) -> Callable[[Layer], Odds]:
    """The bias shows at which end the outputs are, unless both ends have its size."""

    def odds(layer: Layer) -> Odds:
        shape = layer.shape("kernel")
        if "transpose" in _class_of(layer) or _class_of(layer).startswith("deconv"):
            return Odds.POSSIBLE
        if "data_format" in layer.settings:
            return Odds.SHOWN if (layer.settings["data_format"] == "channels_first") == is_first else Odds.RULED_OUT
        if "bias" in layer.weights and layer.shape("bias") != (shape[0 if is_first else -1],):
            return Odds.RULED_OUT
        return Odds.LIKELY

    return odds


def _outputs_last(is_first: bool) -> Callable[[Layer], Steps]:
    def steps(layer: Layer) -> Steps:
        shape = layer.shape("kernel")
        order = [*range(2, len(shape)), 1, 0] if is_first else list(range(len(shape)))
        found: list[Mapping[str, Any]] = [{"transpose": order}]
        moved = [shape[axis] for axis in order]
        if "1d" in _class_of(layer) and len(shape) == 4:  # one dimension was computed as two
            found.append(reshape(moved, [moved[0] * moved[1], *moved[2:]]))
        return {"kernel": found}

    return steps


def _by_gate(kind: str, gates: str, differs: str = "") -> Form:
    letters = {"recurrent_kernel": "U", "kernel": "W", "bias": "b"}
    weights = {role: " ".join(f"{letter}_{gate}" for gate in gates) for role, letter in letters.items()}
    steps = {role: [join(len(gates))] for role in letters}
    return Form(kind, weights, lambda layer: steps, differs=differs)


def _adapted(form: Form) -> Form:
    """Keras's later form, for the layers that Keras 1 kept in the same way."""
    if form.kind == "dense":
        return replace(form, odds=_odds_of(is_table=False))
    if form.kind.startswith("conv"):
        return replace(form, when=lambda layer: form.when(layer) and not _is_old(layer))
    return form


def _flipping(form: Form) -> Form:
    """Theano convolves where every other library correlates."""

    def steps(layer: Layer) -> Steps:
        is_1d = _is_old(layer) and "1d" in _class_of(layer)
        window = 1 if is_1d else len(layer.shape("kernel")) - 2
        return {"kernel": [*form.steps(layer).get("kernel", ()), {"flip": list(range(window))}]}

    note = "the file was written on Theano, whose convolutions flip their kernels, so the rules do"
    return replace(form, steps=steps, note=note) if form.kind.startswith("conv") else form


def _is_old_convolution(layer: Layer) -> bool:
    return _is_old(layer) and shared.is_convolution(layer)


_LAYERS = (
    *map(_adapted, KERAS.layers),
    Form("conv", shared.KERNEL, _outputs_last(True), _is_old_convolution, _ordering(True), variant="channels_first"),
    Form("conv", shared.KERNEL, _outputs_last(False), _is_old_convolution, _ordering(False), variant="channels_last"),
    Form("embedding", {"embedding": "kernel"}, when=_is_table, odds=_odds_of(is_table=True)),
    _by_gate("lstm", "ifco"),
    _by_gate("gru", "zrh", next(form.differs for form in KERAS.layers if form.differs)),
)
_OLD: dict[str, Any] = {"spellings": _SPELLINGS, "packages": (), "signs": "", "hints": "", "optimizers": ()}
KERAS_1 = replace(KERAS, title="Keras 1", layers=_LAYERS, **_OLD)
KERAS_ON_THEANO = replace(KERAS, title="Keras on Theano", layers=tuple(map(_flipping, _LAYERS)), **_OLD)
