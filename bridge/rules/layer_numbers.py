"""Some Keras files have no names, and number each class's layers in order. Automatic names can run in another."""

from __future__ import annotations

import re
from collections import defaultdict

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.tensor import TensorRecord
from bridge.core.warning import warn

_AUTOMATIC = re.compile(r"(?P<layer>(?P<kind>[a-z][a-z0-9_]*?)(_\d+)?)/")
_POSITION = re.compile(r"(?:layer_with_weights-|_operations/|^layers/\w+?(?:_|(?=/)))(\d*)/")


def moved_layers(source: CheckpointRecord, target: CheckpointRecord) -> dict[str, str]:
    """The source's layer for each of the target's that has another name there."""
    named = target if source.numbers_its_layers else source
    if source.numbers_its_layers == target.numbers_its_layers or not named.convention.startswith("keras"):
        return {}
    moved: dict[str, str] = {}
    sources = _layers_by_kind(source)
    for kind, theirs in _layers_by_kind(target).items():
        ours = sources.get(kind, {})
        if len(ours) < 2 or ours.keys() != theirs.keys() or any(tensor.origin for tensor in ours.values()):
            continue  # the names will not fit, or rules have chosen them
        orders = _in_order(source, ours), _in_order(target, theirs)
        if all(orders):
            moved |= {new: old for old, new in zip(*orders, strict=True) if old != new}
        else:
            warn(f"{named.path} does not say in which order its {kind} layers are, so it is taken to be by number")
    return moved


def _layers_by_kind(checkpoint: CheckpointRecord) -> dict[str, dict[str, TensorRecord]]:
    """Each layer with its first weight."""
    layers: dict[str, dict[str, TensorRecord]] = defaultdict(dict)
    for tensor in checkpoint.tensors:
        if tensor.role is None and (name := _AUTOMATIC.match(tensor.name)):
            layers[name["kind"]].setdefault(name["layer"], tensor)
    return layers


def _in_order(checkpoint: CheckpointRecord, layers: dict[str, TensorRecord]) -> list[str]:
    """As in `model.layers`, or empty if that is not known."""
    positions = {}
    for layer, weight in layers.items():
        if found := next(filter(None, map(_POSITION.search, (weight.key, *weight.aliases))), None):
            positions[layer] = int(found[1] or 0)
    if len(set(positions.values())) == len(layers):
        return sorted(layers, key=positions.__getitem__)
    return list(layers) if checkpoint.format == "keras_h5" else []
