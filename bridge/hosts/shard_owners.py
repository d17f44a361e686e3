"""Which process holds which shard, as all the processes of a save come to know it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from bridge.core import regions
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import Shards, Source
from bridge.hosts import save_identity
from bridge.hosts.channel import HostGroup
from bridge.reads.shard_regions import Elsewhere, HeldPart, Spread

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)


class Holdings:
    """Gives each of the `chosen` tensors of a checkpoint that is spread over the processes a source that says how."""

    def __init__(self, group: HostGroup, checkpoint: CheckpointRecord, chosen: CheckpointRecord) -> None:
        self.group = group
        self.names: dict[Spread, str] = {}
        self.missed: set[int] | None = None  # during a trial
        # Most tensors are placed as some other is, so each way is sent once.
        everyones = group.gather(_numbered(_own_regions(tensor.source) for tensor in chosen.tensors))
        ways, numbers = group.broadcast(_merged(everyones) if group.is_leader else None)
        holders = [[(tuple(map(tuple, region)), frozenset(ranks)) for region, ranks in way] for way in ways]
        for number, tensor in dict(zip(numbers, chosen.tensors, strict=True)).items():
            if holders[number] and not regions.partitions(tensor.shape, [region for region, _ in holders[number]]):
                raise BridgeError(f"the processes' shards of {tensor.name!r} do not fit. Shard it alike in each")
        spread = {
            id(tensor.source): self._spread(tensor.name, tensor.source, holders[number])
            for tensor, number in zip(chosen.tensors, numbers, strict=True)
            if holders[number]
        }
        for tensor in checkpoint.tensors:
            tensor.source = spread.get(id(tensor.source), tensor.source)

    def _spread(self, name: str, source: Source, holders: Sequence[tuple[Region, frozenset[int]]]) -> Spread:
        own, number = dict(_own_parts(source)), len(self.names)
        parts = [
            HeldPart(region, own.get(region) or _Watched(regions.extent(region), source.dtype, self, number), ranks)
            for region, ranks in holders
        ]
        spread = Spread(source.shape, source.dtype, parts)
        self.names[spread] = name
        return spread

    def with_values(self, work: Callable[[], T], relay: Callable[[list[Spread]], None]) -> T:
        """Does work that may read values, as a rule does that checks two tensors for being equal.

        In a trial, other processes' shards read as zeros. If any process read one, whatever came of the trial is thrown
        away, and `relay` makes those tensors readable for the next.
        """
        while True:
            self.missed, outcome = set(), None
            try:
                outcome = (work(),)
            except Exception:
                if not self.missed:
                    raise
            finally:
                missed, self.missed = self.missed, None
            numbers = self.group.broadcast(sorted(set().union(*self.group.gather(sorted(missed)))))
            if outcome is not None and not numbers:
                return outcome[0]
            spreads = list(self.names)
            relay([spreads[number] for number in numbers])


class _Watched(Elsewhere):
    def __init__(self, shape: Shape, dtype: str, holdings: Holdings, number: int) -> None:
        super().__init__(shape, dtype)
        self.holdings, self.number = holdings, number

    def read_into(self, region: Region, out: np.ndarray) -> None:
        if self.holdings.missed is None:
            super().read_into(region, out)
        else:
            self.holdings.missed.add(self.number)
            out[...] = b"" if out.dtype == object else 0


def _own_parts(source: Source) -> Sequence[tuple[Region, Source]]:
    return source.parts if isinstance(source, Shards) else [(regions.whole(source.shape), source)]


def _own_regions(source: Source) -> tuple[bool, tuple[Region, ...]]:
    return save_identity.is_spread(source), tuple(region for region, _ in _own_parts(source))


def _numbered(items: Iterable[H]) -> tuple[list[H], list[int]]:
    """The distinct items, and which of them each item is."""
    distinct: dict[H, int] = {}
    numbers = [distinct.setdefault(item, len(distinct)) for item in items]
    return list(distinct), numbers


def _merged(everyones: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """Each way's regions with their holders; none where every process has the tensor to itself."""
    ways, numbers = _numbered(zip(*(numbers for _, numbers in everyones), strict=True))
    merged = []
    for way in ways:
        reports = [own_ways[number] for (own_ways, _), number in zip(everyones, way, strict=True)]
        holders: dict[Region, list[int]] = {}
        if any(is_spread for is_spread, _ in reports):
            for rank, (_, held) in enumerate(reports):
                for region in held:
                    holders.setdefault(tuple(map(tuple, region)), []).append(rank)
        merged.append(sorted(holders.items()))
    return merged, numbers
