"""Divides the writing of a checkpoint among processes, so that each writes about as much, from shards that it holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import ceil, prod

from bridge.core import dtypes, regions
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.regions import Region, Shape
from bridge.core.sources import Mosaic
from bridge.core.tensor import TensorRecord
from bridge.formats.orbax import store_writer
from bridge.formats.orbax.orbax_format import Orbax
from bridge.formats.protocol import WrittenFormat
from bridge.formats.tensorflow import slices
from bridge.formats.tensorflow.tf_formats import Bundle, SavedModel
from bridge.hosts.shard_relay import Parcel, Relay
from bridge.reads import shard_regions
from bridge.reads.shard_regions import Divided, HeldPart, Spread

_CELLS_PER_SHARE = 16  # a cut may miss its mark by one cell
_SMALLEST_CELL = 16 << 10
_TOLERANCE = 1.05  # a tensor is cut only if it would take a process further than this over its share


def takes_parts(format: WrittenFormat) -> bool:
    """Whether several processes can each write a part of one tensor."""
    return isinstance(format, Orbax | Bundle | SavedModel)


@dataclass
class _Job:
    """The writing of one tensor. `given` becomes its parts, each with its writer."""

    tensor: TensorRecord
    parts: list[HeldPart]
    is_cuttable: bool
    chunk: Shape | None
    given: list[tuple[HeldPart, int]] = field(default_factory=list)


class Division:
    """Every process makes the same calls, and comes to the same result. `loads` has the bytes that each writes."""

    def __init__(self, relay: Relay, names: dict[Spread, str]) -> None:
        runtime = relay.group.runtime
        self.relay, self.names, self.rank = relay, names, runtime.rank
        self.everyone, self.loads = frozenset(range(runtime.size)), [0] * runtime.size

    def pool(self, spreads: Iterable[Spread]) -> None:
        """Lets every process read all of these."""
        lacking = [s for s in dict.fromkeys(spreads) if any(part.holders != self.everyone for part in s.held)]
        parcels = [self._parcel(self.names[spread], part) for spread in lacking for part in spread.held]
        delivered = iter(self.relay.deliver(parcels))
        for spread in lacking:
            spread.hold([HeldPart(part.region, next(delivered), self.everyone) for part in spread.held])

    def pool_under(self, tensors: Iterable[TensorRecord]) -> None:
        self.pool(spread for tensor in tensors for spread in shard_regions.spread_under(tensor.source))

    def divided(self, checkpoint: CheckpointRecord, format: WrittenFormat) -> CheckpointRecord:
        """Strings and empty tensors stay as they are, and fall to process 0."""
        strings = [tensor for tensor in checkpoint.tensors if tensor.source.dtype in dtypes.OPAQUE]
        self.pool_under(strings)
        self.loads[0] += sum(tensor.nbytes for tensor in strings)
        arrays = [t for t in checkpoint.tensors if t.source.dtype not in dtypes.OPAQUE and t.nbytes]
        share = (sum(self.loads) + sum(tensor.nbytes for tensor in arrays)) // len(self.loads)
        cell_bytes = max(_SMALLEST_CELL, share // _CELLS_PER_SHARE)
        found = {tensor: self._job(tensor, format, cell_bytes) for tensor in arrays}
        self.pool_under(tensor for tensor, job in found.items() if job is None)
        jobs = [job or self._job(tensor, format, cell_bytes) for tensor, job in found.items()]
        ready = [job for job in jobs if job is not None]
        assert len(ready) == len(arrays)
        self._give_out(ready, share, cell_bytes)
        sources = {job.tensor: Divided(job.tensor.source, job.given, self.rank, job.chunk) for job in ready}
        return replace(checkpoint, tensors=[replace(t, source=sources.get(t, t.source)) for t in checkpoint.tensors])

    def _job(self, tensor: TensorRecord, format: WrittenFormat, cell_bytes: int) -> _Job | None:
        """None if it cannot be written from the shards as they lie."""
        parts = shard_regions.parts_of(tensor.source, self.everyone)
        if parts is None:
            return None
        if not isinstance(format, Orbax):
            return _Job(tensor, parts, slices.can_be_sliced(tensor.source), None)
        is_replicated = any(len(part.holders) > 1 for part in parts)
        chunk = store_writer.chunk_for(tensor, [part.region for part in parts], cell_bytes if is_replicated else None)
        return None if chunk is None else _Job(tensor, parts, True, chunk)

    def _give_out(self, jobs: Sequence[_Job], share: int, cell_bytes: int) -> None:
        """What leaves the least choice goes first, and what can be cut evens out the rest."""
        wholes = [job for job in jobs if not job.is_cuttable]
        cuttable = [(job, part) for job in jobs if job.is_cuttable for part in job.parts]
        for job, part in cuttable:
            if len(part.holders) == 1:
                self._give(job, part, min(part.holders))
        self._gather_each(sorted(wholes, key=lambda job: -job.tensor.nbytes))
        for job, part in sorted(cuttable, key=lambda pair: (len(pair[1].holders), -_size(pair[1]))):
            if len(part.holders) > 1:
                self._cut_up(job, part, share, cell_bytes)

    def _gather_each(self, jobs: Sequence[_Job]) -> None:
        """One process writes all of a tensor, and the shards that it lacks are relayed."""
        writers, parcels = [], []
        for job in jobs:
            holders = self.everyone.intersection(*(part.holders for part in job.parts))
            writer = self._least_loaded(holders or self.everyone)
            self.loads[writer] += job.tensor.nbytes
            writers.append(writer)
            parcels += [self._parcel(job.tensor.name, part) for part in job.parts if writer not in part.holders]
        delivered = iter(self.relay.deliver(parcels))
        for job, writer in zip(jobs, writers, strict=True):
            parts = [(part.region, part.source if writer in part.holders else next(delivered)) for part in job.parts]
            shape, dtype = job.tensor.shape, job.tensor.source.dtype
            source = parts[0][1] if len(parts) == 1 else Mosaic(shape, dtype, parts)
            job.given.append((HeldPart(regions.whole(shape), source, frozenset([writer])), writer))

    def _cut_up(self, job: _Job, part: HeldPart, share: int, cell_bytes: int) -> None:
        """Fills the part's holders up to one level, starting with the one that has least."""
        nbytes, extent = _size(part), regions.extent(part.region)
        level = max(share, (nbytes + sum(self.loads[rank] for rank in part.holders)) / len(part.holders))
        cell = job.chunk or regions.block_shape(extent, cell_bytes // dtypes.ITEMSIZE[part.source.dtype])
        cells, done = regions.count_cells(extent, cell), 0
        while done < cells:
            rank = self._least_loaded(part.holders)
            if self.loads[rank] + nbytes * (cells - done) / cells <= _TOLERANCE * level:
                count = cells - done
            else:
                count = min(cells - done, max(1, ceil((level - self.loads[rank]) * cells / nbytes)))
            for box in _boxes(part.region, cell, done, done + count):
                self._give(job, part.cut(box), rank)
            done += count

    def _give(self, job: _Job, part: HeldPart, rank: int) -> None:
        job.given.append((part, rank))
        self.loads[rank] += _size(part)

    def _parcel(self, name: str, part: HeldPart) -> Parcel:
        sender = self._least_loaded(part.holders)
        self.loads[sender] += _size(part)
        return Parcel(name, part, sender)

    def _least_loaded(self, ranks: frozenset[int]) -> int:
        return min(ranks, key=lambda rank: (self.loads[rank], rank))


def _size(part: HeldPart) -> int:
    return prod(part.source.shape) * dtypes.ITEMSIZE[part.source.dtype]


def _boxes(region: Region, cell: Shape, start: int, stop: int) -> Iterator[Region]:
    """The few boxes that some consecutive cells of a region make."""
    grid = tuple(-(-size // step) for size, step in zip(regions.extent(region), cell, strict=True))
    for span in regions.span_regions(grid, start, stop):
        edges = zip(span, cell, region, strict=True)
        yield tuple((low + first * step, min(high, low + last * step)) for (first, last), step, (low, high) in edges)
