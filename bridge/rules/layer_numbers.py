"""Some Keras files have no names, and number each class's layers in order. Automatic names can run in another."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import RuleError
from bridge.core.tensor import TensorRecord
from bridge.core.user_warnings import warn

_AUTOMATIC = re.compile(r"(?P<layer>(?P<kind>[a-z][a-z0-9_]*?)(_\d+)?)/")
_POSITION = re.compile(r"(?:layer_with_weights-|_operations/|^layers/\w+?(?:_|(?=/)))(\d*)/")
_OUT_OF_ORDER = "these rules do not fit a .weights.h5 that records no names"


def caveats(source: CheckpointRecord, target: CheckpointRecord) -> list[str]:
    """A note for rules that are drafted from these names, if by such a file's names they would swap layers."""
    if source.numbers_its_layers or target.numbers_its_layers:
        return []
    for model in (side for side in (source, target) if side.convention.startswith("keras")):
        for layers in _layers_by_kind(model).values():
            by_number = sorted(layers, key=lambda layer: (len(layer), layer))
            swaps = [pair for pair in zip(_in_order(model, layers), by_number, strict=False) if pair[0] != pair[1]]
            if swaps and all(layers[real].shape == layers[numbered].shape for real, numbered in swaps):
                return [f"{_OUT_OF_ORDER}: there, {swaps[0][0]} is called {swaps[0][1]}"]
    return []


def heed_caveats(notes: Sequence[str], file: CheckpointRecord) -> None:
    for note in notes if file.numbers_its_layers else ():
        if note.startswith(_OUT_OF_ORDER):
            raise RuleError(
                f"{file.path}: {note}. Use a .keras file, an .h5 or a TF checkpoint, or draft from this file"
            )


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
