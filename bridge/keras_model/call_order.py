"""The order in which a call reads like weights. Code that lists its layers otherwise still calls them as it did."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from bridge.core.identity import ListOrder, WeightIdentity
from bridge.core.regions import Shape
from bridge.core.tensor import TensorRecord


class _Identified(Protocol):
    @property
    def identity(self) -> WeightIdentity | None: ...


Weight = TypeVar("Weight", bound=_Identified)


def record(read: Iterable[TensorRecord], is_target: bool = False) -> None:
    """Sets `read_sooner_by` in the identities of the weights that a call reads, given in that order.

    Layers that someone named need none, unless they are a target's: an export from JAX has no names.
    """
    groups: dict[tuple[str, Shape], dict[TensorRecord, WeightIdentity]] = defaultdict(dict)
    for tensor in read:
        identity = tensor.identity
        if identity is None or not identity.layers:
            continue
        may_go_by_order = identity.listed is ListOrder.AS_BUILT and (identity.automatic or is_target)
        if may_go_by_order or identity.listed is ListOrder.TRAINED_FIRST:
            groups[identity.variable.rpartition("/")[2], tensor.shape].setdefault(tensor, identity)
    for like in groups.values():
        # Freezing moves a weight in some lists. Where it is known to, only the call shows which layers were frozen.
        is_mixed = len({identity.is_frozen for identity in like.values()}) > 1
        if len(like) < 2 or (is_mixed and any(found.listed is ListOrder.AS_BUILT for found in like.values())):
            continue
        places = {tensor: (min(identity.layers), identity.order or 0) for tensor, identity in like.items()}
        listed = {tensor: rank for rank, tensor in enumerate(sorted(places, key=places.__getitem__))}
        for rank, (tensor, identity) in enumerate(like.items()):
            tensor.identity = identity._replace(read_sooner_by=listed[tensor] - rank)


def as_read(listed: Sequence[Weight]) -> list[Weight] | None:
    """Like weights, which are given as they are listed. None unless it is known for all."""
    shifts = [weight.identity.read_sooner_by if weight.identity else None for weight in listed]
    ranks = [rank - shift for rank, shift in enumerate(shifts) if shift is not None]
    return [listed[at] for at in sorted(range(len(ranks)), key=ranks.__getitem__)] if None not in shifts else None
