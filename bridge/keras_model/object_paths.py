"""The dotted paths by which tf-keras's LayoutMap knows a model's weights, as far as a checkpoint shows them.

In a subclassed model a path is the attributes that lead to the weight: `blocks.0.dense.kernel`. In a functional or
Sequential one it starts with the layer's name instead.
"""

from __future__ import annotations

from collections.abc import Sequence

from bridge.core.tensor import TensorRecord

NUMBERED_LAYER = "layer_with_weights-"


def of(weights: Sequence[TensorRecord]) -> list[dict[TensorRecord, list[str]]]:
    """The paths if the model is the checkpoint's root, and those if it is an attribute, as in `Checkpoint(model=m)`."""
    trails = {tensor: _trail(tensor) for tensor in weights}
    layer_names = _layer_names(trails)
    holders = {trail[0] for trail in trails.values() if len(trail) > 2}  # of layers, and so perhaps models
    in_attribute = {}
    in_root = {}
    for tensor, trail in trails.items():
        in_root[tensor] = [_dotted(trail, 0, layer_names)]
        if trail[0] in holders:
            in_attribute[tensor] = [_dotted(trail, 1, layer_names)]
    return [in_root, in_attribute]


def _trail(tensor: TensorRecord) -> tuple[str, ...]:
    """The edges of the object graph that its key was made from."""
    edges, is_of_graph, _ = tensor.key.partition("/.ATTRIBUTES/")
    return tuple((edges if is_of_graph else tensor.name).split("/"))


def _layer_names(trails: dict[TensorRecord, tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """By the trail of each numbered layer. A variable's name has a scope for each layer on the way to it."""
    names = {}
    for tensor, trail in trails.items():
        scopes = tensor.name.split("/")
        for position, edge in enumerate(trail[:2]):
            from_the_end = len(trail) - position
            if edge.startswith(NUMBERED_LAYER) and len(scopes) >= from_the_end:
                names[trail[: position + 1]] = scopes[-from_the_end]
    return names


def _dotted(trail: tuple[str, ...], start: int, layer_names: dict[tuple[str, ...], str]) -> str:
    first = layer_names.get(trail[: start + 1], trail[start])
    return ".".join([first, *trail[start + 1 :]])
