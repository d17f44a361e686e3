"""How each kind of layer goes from Keras's weights to Flax's. The way back is the inverse of the same rules."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bridge.core import views
from bridge.core.sources import Abstract
from bridge.migration.layers import Layer
from bridge.rules.patterns import literal
from bridge.rules.rule_record import RuleRecord
from bridge.rules.slot_trees import Follows
from bridge.rules.steps import Part, Use, run

Line = tuple[str, Sequence[str], Mapping[str, Any]]  # a role of Keras's, the roles of Flax's that it fills, and steps
CONVOLUTIONS = ("conv", "conv_transpose", "depthwise")

_TRANSPOSED_NAME = re.compile(r"transpose|deconv|convt(?![a-z])|conv_t(?![a-z])|(?<![a-z])t_?conv", re.IGNORECASE)
_DEPTHWISE_NAME = re.compile(r"depthwise|(?<![a-z])dw(?![a-z])|dwconv", re.IGNORECASE)
_MAY_UPSAMPLE = re.compile(r"(?<![a-z])(up|dec|gen)", re.IGNORECASE)
_CLASS_NAME = re.compile(r"(conv[123]d(_\d+)?|Conv_\d+)")


@dataclass
class Recipe:
    """`variant` tells recipes apart where several fit the same shapes. With a `refusal`, there are no rules."""

    lines: Sequence[Line] = ()
    variant: str = ""
    refusal: str = ""
    notes: list[str] = field(default_factory=list)

    def rules(self, keras: Layer, flax: Layer) -> list[RuleRecord]:
        return [
            RuleRecord.parse(
                {
                    "from": literal(keras.weights[role].name),
                    "to": [literal(flax.weights[to].name) for to in targets],
                    **steps,
                }
            )
            for role, targets, steps in self.lines
        ]


def fitting(keras: Layer, flax: Layer, same_framework: bool, variant: str = "") -> list[Recipe]:
    """The recipes that take every weight of one layer to every weight of the other, in the right shapes."""
    # Differently named transposed convolutions may be from different frameworks, whatever their files say.
    names = [layer.name.rpartition("/")[2] for layer in (keras, flax)]
    is_unsure = (
        keras.kind == "convolution" and names[0] != names[1] and _named_kind(" ".join(names)) == "conv_transpose"
    )
    recipes = [_renamed(keras)] if same_framework and not is_unsure else _recipes(keras, flax)
    found = [recipe for recipe in recipes if recipe.refusal or _fits(recipe, keras, flax)]
    if variant:
        return [recipe for recipe in found if recipe.variant == variant]
    if len(found) > 1 and not same_framework:
        shown = _convolution_kinds(keras, flax)
        found = [recipe for recipe in found if recipe.variant in shown] or found
    return found


def _fits(recipe: Recipe, keras: Layer, flax: Layer) -> bool:
    if {line[0] for line in recipe.lines} != keras.weights.keys():
        return False
    if {role for _, targets, _ in recipe.lines for role in targets} != flax.weights.keys():
        return False
    for role, targets, steps in recipe.lines:
        shapes = [keras.weights[role].shape]
        if steps:
            try:
                parts = run(
                    RuleRecord.parse({"from": "a", **steps}).steps,
                    [Part(Abstract(shapes[0], "float32"))],
                    Use(len(targets), Follows.GRADIENT),
                )
            except ValueError:
                return False
            shapes = [part.source.shape for part in parts]
        if shapes != [flax.weights[target].shape for target in targets]:
            return False
    return True


def _renamed(layer: Layer, variant: str = "", **kernel_steps: Any) -> Recipe:
    return Recipe([(role, [role], kernel_steps if role == "kernel" else {}) for role in layer.weights], variant)


def _recipes(keras: Layer, flax: Layer) -> Iterator[Recipe]:
    if keras.kind == "cell":
        yield from _cell(keras, flax)
    elif keras.kind == flax.kind == "convolution":
        *window, first, second = shape = keras.weights["kernel"].shape
        spatial = list(range(len(window)))
        yield _renamed(keras, "conv")
        yield _renamed(keras, "conv_transpose", flip=spatial, transpose=[*spatial, len(window) + 1, len(window)])
        if first > 1:
            yield _renamed(keras, "depthwise", reshape={"from": shape, "to": [*window, 1, first * second]})
    elif keras.kind == flax.kind:
        yield _renamed(keras)


def _convolution_kinds(keras: Layer, flax: Layer) -> set[str]:
    """A square kernel has one shape in a convolution and in its transpose, so other signs must tell, surest first."""
    kernel = keras.weights["kernel"]
    edges = {name.rpartition("/")[2] for name in (kernel.name, *kernel.aliases)}
    own_names = [re.sub(r"(/\d+)+$", "", layer.name).rpartition("/")[2] for layer in (keras, flax)]
    if "depthwise_kernel" in edges:
        return {"depthwise"}
    if flax.settings.get("transpose_kernel"):
        return {"conv"}  # with that option, Flax keeps the kernel as Keras does
    if classes := " ".join(layer.settings.get("class", "") for layer in (keras, flax)).strip():
        if kind := _named_kind(classes):
            return {kind}
        if re.search(r"\bConv([123]D)?\b", classes):
            return {"conv", "depthwise"}
    if "_kernel" in edges:  # Keras 3 has this attribute in a plain convolution only
        return {"conv"}
    possible = set(CONVOLUTIONS)
    if any(re.search(r"/_operations/\d+/kernel$", alias) for alias in kernel.aliases):
        possible.remove("conv")
    if kind := _named_kind(" ".join(own_names)):
        return {kind}
    is_plain = "conv" in " ".join(own_names).lower() and not _MAY_UPSAMPLE.search(f"{keras.name} {flax.name}")
    if is_plain or any(map(_CLASS_NAME.fullmatch, own_names)):
        return possible - {"conv_transpose"} or possible
    return possible


def _named_kind(text: str) -> str | None:
    return "conv_transpose" if _TRANSPOSED_NAME.search(text) else "depthwise" if _DEPTHWISE_NAME.search(text) else None


def _cell(keras: Layer, flax: Layer) -> Iterator[Recipe]:
    shape = keras.weights["recurrent_kernel"].shape
    if len(shape) != 2 or "kernel" not in keras.weights:
        return
    units, width = shape
    if width == 4 * units and flax.kind == "lstm_by_gate":
        by_gate = [("kernel", "i{}/kernel"), ("recurrent_kernel", "h{}/kernel"), ("bias", "h{}/bias")]
        yield Recipe([(role, [to.format(gate) for gate in "ifgo"], {"split": -1}) for role, to in by_gate])
    elif width == 4 * units and flax.kind == "fused_cell":
        fused = [("kernel", "dense_i/kernel"), ("recurrent_kernel", "dense_h/kernel"), ("bias", "dense_h/bias")]
        yield Recipe([(role, [to], {}) for role, to in fused])
    elif width == 3 * units and flax.kind in ("gru_by_gate", "fused_cell") and "bias" in keras.weights:
        yield from _gru(keras, flax, units)


def _gru(keras: Layer, flax: Layer, units: int) -> Iterator[Recipe]:
    """Keras has the gates z, r, n, and a bias for the input and one for the state. Flax has r, z, n, and fewer."""
    six_parts = {"reshape": {"from": [2, 3 * units], "to": [6 * units]}, "split": {"axis": 0, "parts": 6}}
    if flax.kind == "gru_by_gate":
        lines: list[Line] = [
            ("kernel", ["iz/kernel", "ir/kernel", "in/kernel"], {"split": -1}),
            ("recurrent_kernel", ["hz/kernel", "hr/kernel", "hn/kernel"], {"split": -1}),
            ("bias", ["iz/bias", "ir/bias", "in/bias", "hn/bias"], six_parts | {"regroup": [[0, 3], [1, 4], [2], [5]]}),
        ]
    else:
        thirds = {"axis": -1, "parts": 3}
        reordered = {"split": thirds, "regroup": [[1], [0], [2]], "concatenate": thirds}
        merged = {"regroup": {"groups": [[1, 4], [0, 3], [2]], "zero": [5]}, "concatenate": thirds}
        lines = [
            ("kernel", ["dense_i/kernel"], reordered),
            ("recurrent_kernel", ["dense_h/kernel"], reordered),
            ("bias", ["dense_i/bias"], six_parts | merged),
        ]
    note = f"{keras.name}: Keras's GRU trains two biases where Flax's has one. Outputs agree; further training drifts"
    recipe = Recipe(lines, notes=[note])
    if len(keras.weights["bias"].shape) == 1:
        recipe.refusal = "this GRU has reset_after=False, and Flax's computes only what reset_after=True does"
    yield recipe


def loss(keras: Layer, flax: Layer) -> str:
    """Why these values cannot go from Keras into this Flax layer, if they cannot."""
    bias = keras.weights.get("bias")
    if keras.kind == "cell" and flax.kind == "fused_cell" and bias is not None and len(bias.shape) == 2:
        width = bias.shape[1]
        if views.any_nonzero(views.Sliced(views.picked(bias.source, 0, 1), 0, 2 * width // 3, width)):
            return (
                "NNX's GRUCell has no recurrent bias, and this GRU has trained one, so its outputs would change. "
                "Use linen's GRUCell, which nnx.bridge.ToNNX can wrap"
            )
    return ""


def settings_notes(keras: Layer, flax: Layer) -> Iterator[tuple[str, str]]:
    """What no weight carries, as (remark, layer), so that layers with the same remark can share a note."""
    known = keras.settings
    if keras.kind in ("norm", "batch_norm"):
        default = 1e-5 if keras.kind == "batch_norm" else 1e-6
        theirs = flax.settings.get("epsilon")
        if theirs is None or theirs != known.get("epsilon", 1e-3):
            ours = f"is {known['epsilon']:g}" if "epsilon" in known else "defaults to 0.001"
            other = f"defaults to {default:g}" if theirs is None else f"is {theirs:g}"
            yield f"Keras's epsilon {ours} and Flax's {other}; no weight carries it, so set them alike", keras.name
    if known.get("activation") == "gelu":
        yield "Keras's GELU is exact; in Flax pass approximate=False", keras.name
    if known.get("recurrent_activation", "sigmoid") != "sigmoid":
        yield f"the gates use {known['recurrent_activation']}; give Flax's cell the same gate_fn", keras.name
