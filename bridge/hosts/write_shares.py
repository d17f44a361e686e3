"""The shares of a write: each process writes about as much as the others, from shards that it holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import ceil, prod

from bridge.core import dtypes, regions
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.regions import Region, Shape
from bridge.core.sources import Mosaic, Source
from bridge.core.tensor import TensorRecord
from bridge.formats.protocol import SplitFormat
from bridge.hosts.shard_relay import Relay, ShardTransfer
from bridge.reads import shard_regions
from bridge.reads.shard_regions import Divided, HeldPart, Spread

_CELLS_PER_SHARE = 16  # a cut may miss its mark by one cell
_SMALLEST_CELL = 16 << 10
_TOLERANCE = 1.05  # a tensor is cut only if it would take a process further than this over its share


@dataclass
class _TensorWrite:
    """The writing of one tensor. `given` becomes its parts, each with the rank that writes it."""

    tensor: TensorRecord
    parts: list[HeldPart]
    chunk: Shape
    can_be_split: bool
    given: list[tuple[HeldPart, int]] = field(default_factory=list)


class Division:
    """Who writes what. Every process makes the same calls, and comes to the same result."""

    def __init__(self, relay: Relay) -> None:
        runtime = relay.group.runtime
        self.relay = relay
        self.rank = runtime.rank
        self.everyone = frozenset(range(runtime.size))
        self.loads = [0] * runtime.size  # the bytes that each process writes

    def share_with_all(self, sources: Iterable[Source]) -> None:
        """Lets every process read all of these."""
        spreads = shard_regions.sources_under(sources, Spread)
        lacking = [spread for spread in spreads if not self._is_everywhere(spread)]
        transfers = [self._transfer(spread.name, part) for spread in lacking for part in spread.held]
        delivered = iter(self.relay.deliver(transfers))
        for spread in lacking:
            spread.hold([HeldPart(part.region, next(delivered), self.everyone) for part in spread.held])

    def divided(self, checkpoint: CheckpointRecord, format: SplitFormat) -> CheckpointRecord:
        """Strings and empty tensors stay as they are, and fall to process 0."""
        strings = [tensor for tensor in checkpoint.tensors if tensor.source.dtype in dtypes.OPAQUE]
        self.share_with_all(tensor.source for tensor in strings)
        self.loads[0] += sum(tensor.nbytes for tensor in strings)
        arrays = [tensor for tensor in checkpoint.tensors if _holds_numbers(tensor)]
        share = (sum(self.loads) + sum(tensor.nbytes for tensor in arrays)) // len(self.loads)
        cell_bytes = max(_SMALLEST_CELL, share // _CELLS_PER_SHARE)
        writes = self._writes(arrays, format, cell_bytes)
        self._give_out(writes, share, cell_bytes)
        divided = {}
        for write in writes:
            source = Divided(write.tensor.source, write.given, self.rank, write.chunk)
            divided[write.tensor] = replace(write.tensor, source=source)
        return replace(checkpoint, tensors=[divided.get(tensor, tensor) for tensor in checkpoint.tensors])

    def _is_everywhere(self, spread: Spread) -> bool:
        return all(part.holders == self.everyone for part in spread.held)

    def _writes(self, arrays: Sequence[TensorRecord], format: SplitFormat, cell_bytes: int) -> list[_TensorWrite]:
        """What cannot be written from the shards as they lie is first shared with all."""
        attempts = {tensor: self._write_of(tensor, format, cell_bytes) for tensor in arrays}
        self.share_with_all(tensor.source for tensor in arrays if attempts[tensor] is None)
        writes = []
        for tensor in arrays:
            write = attempts[tensor] or self._write_of(tensor, format, cell_bytes)
            assert write is not None
            writes.append(write)
        return writes

    def _write_of(self, tensor: TensorRecord, format: SplitFormat, cell_bytes: int) -> _TensorWrite | None:
        parts = shard_regions.parts_of(tensor.source, self.everyone)
        if parts is None:
            return None
        is_replicated = any(len(part.holders) > 1 for part in parts)
        chunk = format.chunk_for(tensor, [part.region for part in parts], cell_bytes if is_replicated else None)
        return None if chunk is None else _TensorWrite(tensor, parts, chunk, format.can_split(tensor))

    def _give_out(self, writes: Sequence[_TensorWrite], share: int, cell_bytes: int) -> None:
        """What leaves the least choice goes first, and what can be cut evens out the rest."""
        wholes = []
        replicated = []
        for write in writes:
            if not write.can_be_split:
                wholes.append(write)
                continue
            for part in write.parts:
                if len(part.holders) == 1:
                    self._give(write, part, min(part.holders))
                else:
                    replicated.append((write, part))
        self._gather_each(sorted(wholes, key=lambda write: -write.tensor.nbytes))
        for write, part in sorted(replicated, key=lambda pair: (len(pair[1].holders), -_size(pair[1]))):
            self._cut_up(write, part, share, cell_bytes)

    def _gather_each(self, writes: Sequence[_TensorWrite]) -> None:
        """One process writes all of a tensor, and the shards that it lacks are relayed."""
        writers = []
        transfers = []
        for write in writes:
            holders = self.everyone.intersection(*(part.holders for part in write.parts))
            writer = self._least_loaded(holders or self.everyone)
            self.loads[writer] += write.tensor.nbytes
            writers.append(writer)
            transfers += [self._transfer(write.tensor.name, part) for part in write.parts if writer not in part.holders]
        delivered = iter(self.relay.deliver(transfers))
        for write, writer in zip(writes, writers, strict=True):
            parts = [(part.region, part.source if writer in part.holders else next(delivered)) for part in write.parts]
            shape = write.tensor.shape
            source = parts[0][1] if len(parts) == 1 else Mosaic(shape, write.tensor.source.dtype, parts)
            write.given.append((HeldPart(regions.whole(shape), source, frozenset([writer])), writer))

    def _cut_up(self, write: _TensorWrite, part: HeldPart, share: int, cell_bytes: int) -> None:
        """Fills the part's holders up to one level, starting with the one that has least."""
        nbytes = _size(part)
        extent = regions.extent(part.region)
        level = max(share, (nbytes + sum(self.loads[rank] for rank in part.holders)) / len(part.holders))
        cell = regions.block_shape(extent, cell_bytes // dtypes.ITEMSIZE[part.source.dtype], write.chunk)
        cells = regions.count_cells(extent, cell)
        done = 0
        while done < cells:
            rank = self._least_loaded(part.holders)
            if self.loads[rank] + nbytes * (cells - done) / cells <= _TOLERANCE * level:
                count = cells - done
            else:
                count = min(cells - done, max(1, ceil((level - self.loads[rank]) * cells / nbytes)))
            for box in _boxes(part.region, cell, done, done + count):
                self._give(write, part.cut(box), rank)
            done += count

    def _give(self, write: _TensorWrite, part: HeldPart, rank: int) -> None:
        write.given.append((part, rank))
        self.loads[rank] += _size(part)

    def _transfer(self, name: str, part: HeldPart) -> ShardTransfer:
        sender = self._least_loaded(part.holders)
        self.loads[sender] += _size(part)
        return ShardTransfer(name, part, sender)

    def _least_loaded(self, ranks: frozenset[int]) -> int:
        return min(ranks, key=lambda rank: (self.loads[rank], rank))


def _holds_numbers(tensor: TensorRecord) -> bool:
    return tensor.source.dtype not in dtypes.OPAQUE and tensor.nbytes > 0


def _size(part: HeldPart) -> int:
    return prod(part.source.shape) * dtypes.ITEMSIZE[part.source.dtype]


def _boxes(region: Region, cell: Shape, start: int, stop: int) -> Iterator[Region]:
    """The few boxes that some consecutive cells of a region make."""
    grid = tuple(-(-size // step) for size, step in zip(regions.extent(region), cell, strict=True))
    for span in regions.span_regions(grid, start, stop):
        box = []
        for (first, last), step, (low, high) in zip(span, cell, region, strict=True):
            box.append((low + first * step, min(high, low + last * step)))
        yield tuple(box)
