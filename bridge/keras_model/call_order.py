"""The order in which a call reads like weights. Code that lists its layers otherwise still calls them as it did."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Protocol, TypeVar

from bridge.core.identity import WeightIdentity
from bridge.core.regions import Shape
from bridge.core.tensor import TensorRecord


class _Identified(Protocol):
    @property
    def identity(self) -> WeightIdentity | None: ...


Weight = TypeVar("Weight", bound=_Identified)


def record(read: Iterable[TensorRecord]) -> None:
    """Sets `read_as` in the identities of the weights that a call reads, given in that order."""
    groups: dict[tuple[str, Shape], dict[TensorRecord, WeightIdentity]] = defaultdict(dict)
    for tensor in read:
        identity = tensor.identity
        if identity is not None and (identity.layers or identity.keys):
            groups[identity.variable.rpartition("/")[2], tensor.shape].setdefault(tensor, identity)
    for like in groups.values():
        for rank, (tensor, identity) in enumerate(like.items() if len(like) > 1 else ()):
            tensor.identity = identity._replace(read_as=rank)


def as_read(like: Sequence[Weight]) -> list[Weight] | None:
    """None unless it is known for all."""
    ranks = [weight.identity.read_as if weight.identity else None for weight in like]
    return None if None in ranks else [weight for _, weight in sorted(zip(ranks, like, strict=True), key=itemgetter(0))]
