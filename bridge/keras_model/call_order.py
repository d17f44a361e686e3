"""The order in which a call uses like weights. Code that lists its layers otherwise still uses them as it did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Protocol, TypeVar

from bridge.core.identity import NTH_LAYER, ListOrder, WeightIdentity
from bridge.core.regions import Shape
from bridge.core.tensor import TensorRecord
from bridge.keras_model.model_config import unnumbered


class _Identified(Protocol):
    @property
    def identity(self) -> WeightIdentity | None: ...


Weight = TypeVar("Weight", bound=_Identified)


def record(read: Iterable[TensorRecord]) -> None:
    """Sets `read_as` in the identities of the weights that a call reads, given in that order."""
    for tensor, identity, rank in _ranked(read):
        tensor.identity = identity._replace(read_as=rank)


def record_needed(needed: Iterable[TensorRecord]) -> None:
    """Likewise `needed_as`, from the order that `Needs` gives."""
    for tensor, identity, rank in _ranked(needed):
        tensor.identity = identity._replace(needed_as=rank)


def _ranked(weights: Iterable[TensorRecord]) -> Iterator[tuple[TensorRecord, WeightIdentity, int]]:
    counts: Counter[tuple[str, Shape]] = Counter()
    for tensor in dict.fromkeys(weights):
        identity = tensor.identity
        if identity is not None and (identity.layers or identity.keys):
            kind = unnumbered(identity.variable.rpartition("/")[2]), tensor.shape
            yield tensor, identity, counts[kind]
            counts[kind] += 1


def as_a_leaf(tensor: TensorRecord) -> None:
    """jax2tf is given a tree's leaves as its keys sort, so renaming one moves others. Its call uses them as it did."""
    holder, _, number = tensor.name.rpartition("/")
    if tensor.identity is None and tensor.role is None and number.isdecimal():
        tensor.identity = WeightIdentity("leaf", keys=(f"{holder}/{NTH_LAYER}{number}",), listed=ListOrder.BY_NAME)


def as_read(like: Sequence[Weight]) -> list[Weight] | None:
    """None unless it is known for all."""
    ranks = [weight.identity.read_as if weight.identity else None for weight in like]
    return None if None in ranks else [weight for _, weight in sorted(zip(ranks, like, strict=True), key=itemgetter(0))]
