"""What two paired layers must agree on, although no weight carries it."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.migration.by_name.layer_pairs import weights_of
from bridge.migration.conventions.forms import Convention, Layer
from bridge.migration.conventions.old_keras_conventions import KERAS_1, KERAS_ON_THEANO
from bridge.migration.correspondence import Correspondence
from bridge.migration.sides import Side

Pairs = Sequence[tuple[Layer, Layer]]


def correspondence(pairs: Pairs, source_side: Side, target_side: Side) -> Correspondence:
    found = Correspondence()
    ours = source_side.belief.presumed
    theirs = target_side.belief.presumed
    _flattening(pairs, ours, theirs, found)
    if ours is theirs:
        return found
    for source, target in pairs:
        if remark := _epsilon(source, target, ours, theirs):
            found.note(remark, source.name)
        for layer in (source, target):
            known = layer.settings
            if known.get("activation") == "gelu":
                found.note("Keras's GELU is exact; in JAX pass approximate=False", layer.name)
            if known.get("recurrent_activation", "sigmoid") != "sigmoid":
                found.note(f"the gates use {known['recurrent_activation']}; give the other cell the same", layer.name)
    return found


def _is_normalization(layer: Layer) -> bool:
    return "var" in layer.weights and layer.weights["var"].name.removesuffix(":0").endswith("/variance")


def _epsilon(source: Layer, target: Layer, ours: Convention, theirs: Convention) -> str:
    roles = source.weights.keys() | target.weights.keys()
    if "kernel" in roles or roles.isdisjoint({"scale", "mean"}):
        return ""
    if _is_normalization(source) or _is_normalization(target):
        return (
            "Keras's Normalization adds no epsilon to the variance. It computes with copies of its weights, so after "
            "any restore but bridge.tf.restore, call its finalize_state()"
        )
    values, phrases = [], []
    for layer, convention in ((source, ours), (target, theirs)):
        layer_norm, batch_norm = convention.epsilons or (0.0, 0.0)
        values.append(layer.settings.get("epsilon", batch_norm if "mean" in roles else layer_norm))
        phrases.append(f"{'is' if 'epsilon' in layer.settings else 'defaults to'} {values[-1]:g}")
    if values[0] == values[1] and any("epsilon" in layer.settings for layer in (source, target)):
        return ""
    return (
        f"{ours.title}'s epsilon {phrases[0]} and {theirs.title}'s {phrases[1]}; "
        "no weight carries it, so set them alike"
    )


def _flattening(pairs: Pairs, ours: Convention, theirs: Convention, found: Correspondence) -> None:
    """Flattening an image puts its channels where the model keeps them, and the next kernel's rows follow."""
    convolutions = [(source, target) for source, target in pairs if _rank(source) > 2]
    denses = [(source, target) for source, target in pairs if _rank(source) == _rank(target) == 2]
    if any(_is_channels_first(source, ours) != _is_channels_first(target, theirs) for source, target in convolutions):
        remark = "one model has its channels first, and this does not take a flattened image. Tracing can tell"
        for source, target in denses:
            found.assume(remark, source.name, about=weights_of(source, target))
        return
    if ours.is_tf == theirs.is_tf:
        return
    tf_side = 0 if ours.is_tf else 1
    channels = {_width(pair[tf_side]) for pair in convolutions if "data_format" not in pair[tf_side].settings}
    remark = "it may take a flattened image, whose channels are taken to be last in TF too. Tracing can tell"
    for pair in denses:
        rows = pair[tf_side].shape("kernel")[0] if "kernel" in pair[tf_side].weights else 0
        if rows not in channels and any(0 < count < rows and rows % count == 0 for count in channels):
            found.assume(remark, pair[0].name, about=weights_of(*pair))


def _rank(layer: Layer) -> int:
    return max((len(layer.shape(role)) for role in ("kernel", "weight") if role in layer.weights), default=0)


def _width(layer: Layer) -> int:
    return layer.shape("kernel")[-1] if "kernel" in layer.weights else 0


def _is_channels_first(layer: Layer, convention: Convention) -> bool:
    if "data_format" in layer.settings:
        return bool(layer.settings["data_format"] == "channels_first")
    if convention in (KERAS_1, KERAS_ON_THEANO) and "kernel" in layer.weights:
        is_old = layer.weights["kernel"].name.endswith("/W")  # and so in the order of its data
        return is_old and ("bias" not in layer.weights or layer.shape("bias") == layer.shape("kernel")[:1])
    return convention.channels_first
