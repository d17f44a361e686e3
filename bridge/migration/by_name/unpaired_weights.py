"""What becomes of the weights that have no partner."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.core import dtypes
from bridge.core.errors import some
from bridge.core.tensor import TensorRecord
from bridge.keras_model import static_digests
from bridge.migration.by_name.layer_pairs import LayerPairs
from bridge.migration.by_name.layers import SPARE
from bridge.migration.conventions.forms import Layer
from bridge.migration.correspondence import Correspondence, TensorNames


def correspondence(pairs: LayerPairs, is_traced: bool, trains_on: bool) -> Correspondence:
    _leave_displaced(pairs)
    if is_traced:
        _leave_constants(pairs)
        _leave_adapted(pairs)
        _leave_counts(pairs)
    _leave_sums(pairs, trains_on)
    _doubt_namesakes(pairs)
    if alone := _labels(pairs.sources_left()):
        pairs.found.note(f"nothing fits the source's {some(alone)}: add rules or, if it is not needed, exclude= it")
    if alone := _labels(pairs.targets_left()):
        pairs.found.note(f"nothing fits the target's {some(alone)}: add rules or, if it is new, load with partial=True")
    return pairs.found


def _labels(layers: Sequence[Layer]) -> list[str]:
    return [layer.name or layer.tensor_names[0] for layer in layers if layer.weights.keys() - SPARE]


def _tensors(layers: Sequence[Layer]) -> list[TensorRecord]:
    return [tensor for layer in layers for tensor in layer.weights.values()]


def _leave_displaced(pairs: LayerPairs) -> None:
    """A weight with no partner would keep its name, and collide with the one that now has that name."""
    displaced = [tensor.name for tensor in _tensors(pairs.sources_left()) if tensor.name in pairs.earlier.filled]
    if displaced:
        pairs.found.settle(displaced, ())
        pairs.found.source_only.update(displaced)
        guess = "left behind, since nothing fits it and another weight takes its name"
        pairs.found.assume(guess, *displaced, about=TensorNames())


def _leave_constants(pairs: LayerPairs) -> None:
    """Those of a frozen graph. A check shows whether the other model does have them."""
    if fixed := [tensor.name for tensor in _tensors(pairs.sources_left()) if tensor.is_fixed]:
        pairs.found.settle(fixed, ())
        pairs.found.source_only.update(fixed)
        pairs.found.note("a constant of the graph, which the other model has in its code", *fixed)


def _leave_adapted(pairs: LayerPairs) -> None:
    """The statistics of a Normalization layer. Rules keep their digests, and so refuse a model that has others."""
    if adapted := [tensor.name for tensor in static_digests.of_adapted(_tensors(pairs.sources_left()))]:
        pairs.found.settle(adapted, ())
        pairs.found.source_only.update(adapted)
        pairs.found.assume("left behind, since the other model has it in its code", *adapted, about=TensorNames())


def _leave_counts(pairs: LayerPairs) -> None:
    """Flags and counters, as in Equinox's BatchNorm. A check shows whether the outputs need them."""
    remark = "a flag or counter that only one side has; set it before training further"
    if counts := _counts(pairs.sources_left()):
        pairs.found.settle(counts, ())
        pairs.found.source_only.update(counts)
        pairs.found.note(remark, *counts)
    if counts := _counts(pairs.targets_left()):
        pairs.found.settle((), counts)
        pairs.found.target_only.update(counts)
        pairs.found.assume(remark, *counts, about=TensorNames())


def _counts(layers: Sequence[Layer]) -> list[str]:
    scalars = [tensor for tensor in _tensors(layers) if not tensor.shape]
    return [tensor.name for tensor in scalars if not dtypes.is_inexact(tensor.source.dtype)]


def _leave_sums(pairs: LayerPairs, trains_on: bool) -> None:
    """Haiku and Sonnet work a norm's averages out from sums, which only training reads."""
    pairs.found.source_only.update(_sums(pairs.sources_left()))
    if sums := _sums(pairs.targets_left()):
        pairs.found.target_only.update(sums)
        say = pairs.found.assume if trains_on else pairs.found.note
        say("these sums behind a norm's averages start afresh, if it trains further", *sums)


def _sums(layers: Sequence[Layer]) -> list[str]:
    return [tensor.name for layer in layers for role, tensor in layer.weights.items() if role in SPARE]


def _doubt_namesakes(pairs: LayerPairs) -> None:
    """With no rule a tensor keeps its name, so it lands on a namesake although their layers did not pair."""
    shapes = {tensor.name: tensor.shape for tensor in _tensors(pairs.targets_left())}
    for tensor in _tensors(pairs.sources_left()):
        if shapes.get(tensor.name) == tensor.shape and tensor.name not in pairs.found.source_only:
            about = TensorNames([tensor.name], [tensor.name])
            pairs.found.assume(
                "its layer pairs with none, so it goes to its namesake as it is", tensor.name, about=about
            )
