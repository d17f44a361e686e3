"""Whether a subclass calls the same ones as the other model does, of the like preprocessing layers that it holds."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.static_state import PREFIX
from bridge.core.tensor import TensorRecord
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import NumberUse, Standing
from bridge.rules.model_homes import Found
from bridge.rules.static_pairs import Layers, LayerState, by_layer

_CALLS_ANOTHER = (
    "the target calls this layer where the checkpoint's model calls {theirs}, which has other values outside its "
    "variables. Build or export the target as that model was. If they are meant to differ, say so with "
    "exclude={pattern!r}"
)


def problems(source: CheckpointRecord, found: Found, target_numbers: Sequence[str]) -> list[tuple[str, str]]:
    """Each must be seen to call one, since a graph may not name its layers, and a model may hold one for its data."""
    our_names, their_names = _called(target_numbers), _called(source.numbers)
    if not (our_names and their_names):
        return []
    ours = by_layer(leaf for leaf in found if leaf.is_fixed)
    theirs = by_layer((*source.tensors, *source.set_aside))
    for leaf, tensors in found.items():
        if len(tensors) == 1 and (_adapted(leaf) in our_names or _adapted(tensors[0]) in their_names):
            ours.append(LayerState(_adapted(leaf), {"mean": tensors[0]}))
            theirs.append(LayerState(_adapted(tensors[0]), {"mean": tensors[0]}))
    our_calls, their_calls = _among(ours, our_names), _among(theirs, their_names)
    if (len(our_calls), len(their_calls)) == (len(ours), len(theirs)):
        return []
    for layer, other in product(_unlike(our_calls, their_calls), _unlike(their_calls, our_calls)):
        if layer.kind == other.kind and not (_unlike([layer], theirs) and _unlike([other], ours)):
            return [(layer.owner, _CALLS_ANOTHER.format(theirs=other.owner, pattern=f"{other.owner}/{PREFIX}*"))]
    return []


def _called(recorded: Sequence[str]) -> set[str]:
    """Empty if it has several models. Only some of those may tell."""
    numbers = [] if model_numbers.has_places(recorded) else model_numbers.parsed(recorded)
    return {n.owner for n in numbers if n.use is NumberUse.CALLED and n.standing is not Standing.WAIVED}


def _adapted(tensor: TensorRecord) -> str:
    """The layer whose mean it is. Keras 2 does not name a variable after its layer, so there it stands for that."""
    scopes = (tensor.identity.variable if tensor.identity else "").split("/")
    return scopes[-2] if len(scopes) > 1 and scopes[-1] == "mean" else tensor.name


def _among(layers: Layers, names: set[str]) -> Layers:
    return [layer for layer in layers if layer.owner in names or layer.owner.rpartition("/")[2] in names]


def _unlike(layers: Layers, others: Layers) -> Layers:
    """Those that none of the others equals."""
    return [a for a in layers if all(a.kind != b.kind or a.differences(b) for b in others)]
