"""Reads many regions of many sources so that each stored byte is fetched and decoded once.

Views forward each region, as `Want`s, to the sources under them. Those are cut into streams, which are read once, in
their own order, a cell at a time. Each cell is pushed to all that want a part of it: into the buffers that are being
filled, and into parking for those whose turn comes later.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from bridge.core import dtypes, regions
from bridge.core.copying import copy
from bridge.core.lazy import np
from bridge.core.parking import Bay, Parking
from bridge.core.regions import Region, Shape
from bridge.core.sources import Change, Source

Read = tuple[Source, Region]
_DECODER_BYTES = 4 << 20  # what a stream may hold while it is open, beside its cell


@dataclass(slots=True, eq=False)
class Want:
    """A region of a source that forwards no further, and its way into a reader's buffer."""

    source: Source
    region: Region
    aims: tuple[Change, ...]  # from the buffer to the view of it that the region fills
    converts: tuple[Change, ...]
    bay: Bay[_Cell]
    cells: list[_Cell] = field(default_factory=list)
    out: np.ndarray | None = None  # while it is being filled

    def receive(self, common: Region, values: np.ndarray) -> None:
        assert self.out is not None
        for convert in self.converts:
            values = convert(values)
        copy(self.out[regions.index(common, self.region)], values)


@dataclass(slots=True, eq=False)
class _Cell:
    stream: _Stream
    number: int = 0  # in its stream
    region: Region = ()  # no larger than its takers need
    takers: list[Want] = field(default_factory=list)
    inputs: list[tuple[Read, list[Want]]] = field(default_factory=list)  # where it is made from other sources


@dataclass(slots=True, eq=False)
class _Stream:
    source: Source
    by_position: dict[Shape, _Cell] = field(default_factory=dict)
    cells: list[_Cell] = field(default_factory=list)
    values: Iterator[np.ndarray] | None = None
    done: int = 0
    rehearsed: int = 0
    stays_open: bool = False  # between readers; if not, the first reads it to its end


class ReadPlan:
    """`turns` lists the reads in the order in which they will be asked for; those of one turn are filled together.

    Afterwards `wants` has what to pass to `fill` for each, and `held_bytes` how much of `memory` that will take.
    """

    def __init__(self, turns: Iterable[Sequence[Read]], memory: int, folder: str | None = None) -> None:
        self.memory, self.cell_bytes = memory, max(4096, min(memory // 16, 2 << 20))
        self.tick: Callable[[int], None] = lambda nbytes: None  # told of each stored cell; it may raise to stop us
        self._parking = Parking(folder)
        self._unplaced: dict[int, list[Want]] = {}
        self.wants = [[self._forwarded(*read) for read in turn] for turn in turns]
        while self._unplaced:  # from the top down, since a cell's extent depends on all its takers
            depth = max(wants[0].source.depth for wants in self._unplaced.values())
            for key in [key for key, wants in self._unplaced.items() if wants[0].source.depth == depth]:
                self._place(self._unplaced.pop(key))
        rehearsal = _Rehearsal(self.cell_bytes + _DECODER_BYTES, memory // 2)
        for turn in self.wants:
            rehearsal.fill([want for wants in turn for want in wants])
        self.held_bytes = min(memory, rehearsal.most_parked + rehearsal.most_open)
        self._parking.room = memory - rehearsal.most_open

    def _forwarded(self, source: Source, region: Region) -> list[Want]:
        found = []
        pending: deque[tuple[Source, Region, tuple[Change, ...], tuple[Change, ...]]] = deque()
        pending.append((source, region, (), ()))
        while pending:
            source, region, aims, converts = pending.popleft()
            if (links := source.forward(region)) is None:
                found.append(Want(source, region, aims, converts, Bay(_nbytes(source, region))))
                if not source.is_at_hand:
                    self._unplaced.setdefault(id(source), []).append(found[-1])
                continue
            for inner, part, aim, convert in links:
                pending.append(
                    (inner, part, (*aims, aim) if aim else aims, (convert, *converts) if convert else converts)
                )
        return found

    def _place(self, wants: Sequence[Want]) -> None:
        source = wants[0].source
        elements = max(1, self.cell_bytes // dtypes.ITEMSIZE[source.dtype])
        stream_shape = source.stream_shape(elements)
        cell_shape = regions.block_shape(stream_shape, elements)
        streams: dict[Shape, _Stream] = {}
        for want in wants:
            for at in regions.cells(want.region, stream_shape):
                stream, box = streams.setdefault(at, _Stream(source)), regions.cell_region(at, stream_shape)
                inside = regions.relative(regions.intersect(want.region, box) or (), box)
                for position in regions.cells(inside, cell_shape):
                    cell = stream.by_position.get(position) or stream.by_position.setdefault(position, _Cell(stream))
                    cell.takers.append(want)
                    want.cells.append(cell)
        for at, stream in streams.items():
            box = regions.cell_region(at, stream_shape)
            for number, position in enumerate(sorted(stream.by_position)):
                cell = stream.by_position.pop(position)
                full = regions.intersect(regions.absolute(regions.cell_region(position, cell_shape), box), box) or ()
                cell.number = number
                cell.region = regions.intersect(full, regions.hull([want.region for want in cell.takers])) or ()
                cell.inputs = [(read, self._forwarded(*read)) for read in source.needs(cell.region)]
                stream.cells.append(cell)

    def fill(self, buffers: Iterable[tuple[Sequence[Want], np.ndarray]]) -> None:
        """Each read can be filled once."""
        filling = []
        for wants, buffer in buffers:
            for want in wants:
                want.out = buffer
                for aim in want.aims:
                    want.out = aim(want.out)
                filling.append(want)
        for want in filling:
            self._unpark(want)
        for want in filling:
            if want.source.is_at_hand:
                self._read_at_hand(want)
            for cell in want.cells:
                stream = cell.stream
                while stream.done < (cell.number + 1 if stream.stays_open else len(stream.cells)):
                    self._advance(stream)
            want.out = None

    def close(self) -> None:
        self._parking.close()

    def _unpark(self, want: Want) -> None:
        for cell, values in self._parking.take_held(want.bay):
            want.receive(_common(cell, want), values)
        for cell in want.bay.spilled:
            common = _common(cell, want)
            values = np.empty(regions.extent(common), dtypes.carrier(want.source.dtype))
            self._parking.take_spilled(want.bay, values)
            want.receive(common, values)
            self.tick(0)

    def _read_at_hand(self, want: Want) -> None:
        source = want.source
        tiles = regions.blocks_of(want.region, self.cell_bytes // dtypes.ITEMSIZE[source.dtype])
        for tile, values in zip(tiles, source.scan(tiles), strict=True):
            want.receive(tile, values)
            self.tick(values.nbytes)

    def _advance(self, stream: _Stream) -> None:
        cell, source = stream.cells[stream.done], stream.source
        if source.inputs:
            parts = [np.empty(regions.extent(region), dtypes.carrier(s.dtype)) for (s, region), _ in cell.inputs]
            self.fill((wants, part) for (_, wants), part in zip(cell.inputs, parts, strict=True))
            values = source.assemble(cell.region, parts)
        else:
            stream.values = stream.values or source.scan([cell.region for cell in stream.cells])
            values = next(stream.values)
            self.tick(values.nbytes)
        for want in cell.takers:
            common = _common(cell, want)
            if want.out is None:
                self._parking.put(want.bay, cell, values[regions.index(common, cell.region)])
            else:
                want.receive(common, values[regions.index(common, cell.region)])
        stream.done += 1
        if stream.done == len(stream.cells) and stream.values:
            next(stream.values, None)  # a checksum may come after the last cell
            stream.values = None


class _Rehearsal:
    """Goes through the turns without reading, to see what they hold, and to choose the streams that stay open."""

    def __init__(self, stream_bytes: int, room_for_streams: int) -> None:
        self.stream_bytes, self.room_for_streams = stream_bytes, max(stream_bytes, room_for_streams)
        self.parked = self.most_parked = self.open = self.most_open = 0
        self.waiting: dict[Want, int] = {}
        self.filling: set[Want] = set()

    def fill(self, wants: Sequence[Want]) -> None:
        self.filling.update(wants)
        self.parked -= sum(self.waiting.pop(want, 0) for want in wants)
        for want in wants:
            for cell in want.cells:
                stream = cell.stream
                if not stream.rehearsed and len(stream.cells) > 1:
                    self._open(stream)
                while stream.rehearsed < (cell.number + 1 if stream.stays_open else len(stream.cells)):
                    self._advance(stream)
        self.filling.difference_update(wants)

    def _open(self, stream: _Stream) -> None:
        is_wanted_later = any(want not in self.filling for cell in stream.cells for want in cell.takers)
        if is_wanted_later and self.open + self.stream_bytes <= self.room_for_streams:
            stream.stays_open = True
            self.open += self.stream_bytes
            self.most_open = max(self.most_open, self.open)

    def _advance(self, stream: _Stream) -> None:
        cell = stream.cells[stream.rehearsed]
        self.fill([want for _, wants in cell.inputs for want in wants])
        for want in cell.takers:
            if want not in self.filling:
                nbytes = _nbytes(want.source, _common(cell, want))
                self.waiting[want] = self.waiting.get(want, 0) + nbytes
                self.parked += nbytes
        self.most_parked = max(self.most_parked, self.parked)
        stream.rehearsed += 1
        if stream.stays_open and stream.rehearsed == len(stream.cells):
            self.open -= self.stream_bytes


def _common(cell: _Cell, want: Want) -> Region:
    return regions.intersect(cell.region, want.region) or ()


def _nbytes(source: Source, region: Region) -> int:
    return regions.volume(region) * dtypes.ITEMSIZE[source.dtype]
