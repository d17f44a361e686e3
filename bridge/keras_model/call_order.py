"""The order in which a call reads like weights. Code that lists its layers otherwise still calls them as it did."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from bridge.core.identity import ListOrder, WeightIdentity
from bridge.core.regions import Shape
from bridge.core.tensor import TensorRecord


def record(read: Iterable[TensorRecord]) -> None:
    """Sets `read_sooner_by` in the identities of the weights that a call reads, given in that order."""
    groups: dict[tuple[str, Shape], dict[TensorRecord, WeightIdentity]] = defaultdict(dict)
    for tensor in read:
        identity = tensor.identity
        if identity is None or not identity.layers:
            continue
        if identity.listed is ListOrder.TRAINED_FIRST or (identity.automatic and identity.listed is ListOrder.AS_BUILT):
            groups[identity.variable.rpartition("/")[2], tensor.shape].setdefault(tensor, identity)
    for like in groups.values():
        # Freezing moves a weight in some lists. Where it is known to, only the call shows which layers were frozen.
        is_mixed = len({identity.is_frozen for identity in like.values()}) > 1
        if len(like) < 2 or is_mixed != any(found.listed is ListOrder.TRAINED_FIRST for found in like.values()):
            continue
        places = {tensor: (min(identity.layers), identity.order or 0) for tensor, identity in like.items()}
        listed = {tensor: rank for rank, tensor in enumerate(sorted(places, key=places.__getitem__))}
        for rank, (tensor, identity) in enumerate(like.items()):
            tensor.identity = identity._replace(read_sooner_by=listed[tensor] - rank)
