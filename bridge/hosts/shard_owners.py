"""Which process holds which shard, as all the processes of a save come to know it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

from bridge.core import regions
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError
from bridge.core.regions import Region
from bridge.core.sources import Shards, Source
from bridge.core.tensor import TensorRecord
from bridge.hosts.channel import HostGroup
from bridge.reads.shard_regions import Elsewhere, HeldPart, ShareValues, Spread, is_spread

H = TypeVar("H", bound=Hashable)
Owners = dict[Region, frozenset[int]]  # the ranks that hold each shard; empty where no device of another has a part


def spread_out(
    group: HostGroup, checkpoint: CheckpointRecord, chosen: CheckpointRecord, share: ShareValues
) -> list[Spread]:
    """Gives each `chosen` tensor that spans processes a source that says who holds what, and returns those sources."""
    spreads: dict[int, Spread] = {}
    for tensor, owners in zip(chosen.tensors, _owners_of_each(group, chosen.tensors), strict=True):
        if owners:
            spreads[id(tensor.source)] = _spread(tensor, owners, share)
    for tensor in checkpoint.tensors:
        tensor.source = spreads.get(id(tensor.source), tensor.source)
    return list(spreads.values())


def _owners_of_each(group: HostGroup, tensors: Sequence[TensorRecord]) -> list[Owners]:
    """Most tensors are placed as some other is, so each distinct placement is sent once."""
    reports = group.gather("shards", _numbered(_own_placement(tensor.source) for tensor in tensors))
    as_sent, numbers = group.broadcast("shards", _merged(reports) if group.is_leader else None)
    placements = []
    for shards in as_sent:
        placements.append({_region(spans): frozenset(ranks) for spans, ranks in shards})
    for number, example in dict(zip(numbers, tensors, strict=True)).items():
        if placements[number] and not regions.partitions(example.shape, list(placements[number])):
            raise BridgeError(f"the processes' shards of {example.name!r} do not fit. Shard it alike in each")
    return [placements[number] for number in numbers]


def _spread(tensor: TensorRecord, owners: Owners, share: ShareValues) -> Spread:
    dtype = tensor.source.dtype
    own = dict(_own_parts(tensor.source))
    parts = []
    for region, ranks in owners.items():
        source = own.get(region) or Elsewhere(regions.extent(region), dtype)
        parts.append(HeldPart(region, source, ranks))
    return Spread(tensor.name, tensor.shape, dtype, parts, share)


def _own_parts(source: Source) -> Sequence[tuple[Region, Source]]:
    return source.parts if isinstance(source, Shards) else [(regions.whole(source.shape), source)]


def _own_placement(source: Source) -> tuple[bool, tuple[Region, ...]]:
    return is_spread(source), tuple(region for region, _ in _own_parts(source))


def _region(spans: Iterable[Sequence[int]]) -> Region:
    """From the lists that JSON has made of it."""
    return tuple((start, stop) for start, stop in spans)


def _numbered(items: Iterable[H]) -> tuple[list[H], list[int]]:
    """The distinct items, and which of them each item is."""
    distinct: dict[H, int] = {}
    numbers = [distinct.setdefault(item, len(distinct)) for item in items]
    return list(distinct), numbers


def _merged(reports: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """The distinct placements over all processes, and which of them each tensor has."""
    own_placements = [placements for placements, _ in reports]
    own_numbers = [numbers for _, numbers in reports]
    combinations, numbers = _numbered(zip(*own_numbers, strict=True))
    merged = []
    for combination in combinations:
        by_rank = [own_placements[rank][number] for rank, number in enumerate(combination)]
        merged.append(_shards_with_ranks(by_rank))
    return merged, numbers


def _shards_with_ranks(by_rank: Sequence[Any]) -> list[tuple[Region, list[int]]]:
    if not any(spans_hosts for spans_hosts, _ in by_rank):
        return []
    ranks: dict[Region, list[int]] = {}
    for rank, (_, held) in enumerate(by_rank):
        for spans in held:
            ranks.setdefault(_region(spans), []).append(rank)
    return sorted(ranks.items())
