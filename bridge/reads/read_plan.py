"""Reads many regions of many sources so that each stored byte is fetched and decoded once.

Views forward each region, as `Want`s, to the sources under them. Those are cut into streams, which are read once, in
their own order, a cell at a time. Each cell is pushed to all that want a part of it: into the buffers that are being
filled, and into the spill file for those whose turn comes later.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from bridge.core import dtypes, regions
from bridge.core.cancellation import stop_if_asked
from bridge.core.lazy import np
from bridge.core.regions import Shape
from bridge.core.sources import Source
from bridge.reads.spill_file import SpillFile
from bridge.reads.streams import Read, Stream, Want, cells_for, size_of, wants_of

_CELL_BYTES = 2 << 20  # stays in the cache from the read to the last copy out
_LARGE_CELL_BYTES = 16 << 20  # where small cells would make very many pieces
_MANY_PIECES, _SMALL_PIECE_BYTES = 256, 128 << 10  # such a piece takes longer to direct than to copy
_TOO_MANY_PIECES = 1 << 14  # a plan for more would take more memory than a tiny budget saves
_DECODER_BYTES = 4 << 20  # what a stream may hold while it is open, beside its cell


class ReadPlan:
    """`turns` lists the reads in the order in which they will be asked for; those of one turn are filled together.

    Afterwards `wants` has what to pass to `fill` for each, and `held_bytes` how much of `memory` that will take.
    What finds no room there goes to a temporary file in `folder`.
    """

    def __init__(self, turns: Iterable[Sequence[Read]], memory: int, folder: str | None = None) -> None:
        self.tick: Callable[[int], None] = lambda nbytes: None  # told of each stored cell; it may raise to stop us
        self._memory = memory
        self._cell_bytes = self._largest_cell = max(4096, min(memory // 16, _CELL_BYTES))
        self._unplaced: dict[int, list[Want]] = {}
        self.wants = [[self._wants_of(read) for read in turn] for turn in turns]
        while self._unplaced:  # from the top down, since a cell's extent depends on all its takers
            depth = max(wants[0].source.depth for wants in self._unplaced.values())
            for key in [key for key, wants in self._unplaced.items() if wants[0].source.depth == depth]:
                self._place(self._unplaced.pop(key))
        rehearsal = _Rehearsal(self._largest_cell + _DECODER_BYTES, memory // 2)
        self.remote_reads: list[list[Read]] = []  # by turn, those that go to a bucket
        for turn in self.wants:
            rehearsal.remote_reads = []
            rehearsal.fill([want for wants in turn for want in wants])
            self.remote_reads.append(rehearsal.remote_reads)
        fixed = rehearsal.most_open + self._largest_cell - self._cell_bytes
        room = memory - fixed
        if rehearsal.most_waiting_bytes > 2 * memory:  # most goes to the file anyway, so leave room for other work
            room //= 2
        self.held_bytes = fixed + min(room, rehearsal.most_waiting_bytes)
        self._spill = SpillFile(room, folder)

    def _wants_of(self, read: Read) -> list[Want]:
        stop_if_asked()
        wants = wants_of(*read)
        for want in wants:
            if not want.source.is_at_hand:
                self._unplaced.setdefault(id(want.source), []).append(want)
        return wants

    def _place(self, wants: Sequence[Want]) -> None:
        source = wants[0].source
        stream_shape, cell_shape = _cut(source, self._cell_bytes)
        pieces = sum(regions.count_touched(want.region, cell_shape) - 1 for want in wants)
        nbytes = sum(size_of(source, want.region) for want in wants)
        if pieces > max(_MANY_PIECES, nbytes // _SMALL_PIECE_BYTES):
            self._largest_cell = max(self._cell_bytes, min(self._memory // 8, _LARGE_CELL_BYTES))
            if pieces > _TOO_MANY_PIECES:
                self._largest_cell = max(self._largest_cell, _CELL_BYTES)
            stream_shape, cell_shape = _cut(source, self._largest_cell)
        for cell in cells_for(wants, stream_shape, cell_shape):
            cell.inputs = [(read, self._wants_of(read)) for read in source.needs(cell.region)]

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
            self._take_waiting(want)
        for want in filling:
            if want.source.is_at_hand:
                self._read_at_hand(want)
            for cell in want.cells:
                stream = cell.stream
                while stream.done < stream.end_for(cell):
                    self._advance(stream)
            want.out = None

    def close(self) -> None:
        self._spill.close()

    def _take_waiting(self, want: Want) -> None:
        for cell, values in self._spill.take_held(want.queue):
            want.receive(want.part_in(cell), values)
        for cell in want.queue.spilled:
            part = want.part_in(cell)
            values = np.empty(regions.extent(part), dtypes.carrier(want.source.dtype))
            self._spill.take_spilled(want.queue, values)
            want.receive(part, values)
            self.tick(0)

    def _read_at_hand(self, want: Want) -> None:
        source = want.source
        tiles = regions.blocks_of(want.region, self._cell_bytes // dtypes.ITEMSIZE[source.dtype])
        for tile, values in zip(tiles, source.scan(tiles), strict=True):
            want.receive(tile, values)
            self.tick(values.nbytes)

    def _advance(self, stream: Stream) -> None:
        cell = stream.cells[stream.done]
        source = stream.source
        if source.inputs:
            parts = [np.empty(regions.extent(region), dtypes.carrier(s.dtype)) for (s, region), _ in cell.inputs]
            self.fill((wants, part) for (_, wants), part in zip(cell.inputs, parts, strict=True))
            values = source.assemble(cell.region, parts)
        else:
            stream.values = stream.values or source.scan([cell.region for cell in stream.cells])
            values = next(stream.values)
            self.tick(values.nbytes)
        for want in cell.takers:
            part = want.part_in(cell)
            if want.out is None:
                self._spill.put(want.queue, cell, values[regions.index(part, cell.region)])
            else:
                want.receive(part, values[regions.index(part, cell.region)])
        stream.done += 1
        if stream.done == len(stream.cells) and stream.values:
            next(stream.values, None)  # a checksum may come after the last cell
            stream.values = None


class _Rehearsal:
    """Goes through the turns without reading, to see what they hold, and to choose the streams that stay open."""

    def __init__(self, stream_bytes: int, room_for_streams: int) -> None:
        self.stream_bytes, self.room_for_streams = stream_bytes, room_for_streams
        self.waiting_bytes = self.most_waiting_bytes = self.open_streams = self.most_open = 0
        self.done: Counter[Stream] = Counter()
        self.waiting: dict[Want, int] = {}
        self.filling: set[Want] = set()
        self.remote_reads: list[Read] = []

    def fill(self, wants: Sequence[Want]) -> None:
        self.filling.update(wants)
        self.waiting_bytes -= sum(self.waiting.pop(want, 0) for want in wants)
        for want in wants:
            for cell in want.cells:
                stream = cell.stream
                if not self.done[stream] and len(stream.cells) > 1:
                    self._open(stream)
                while self.done[stream] < stream.end_for(cell):
                    self._advance(stream)
        self.filling.difference_update(wants)

    def _open(self, stream: Stream) -> None:
        """Every reader has room for one stream. Another stays open only if that takes less than spilling it would."""
        if all(want in self.filling for cell in stream.cells for want in cell.takers):
            return
        nbytes = sum(size_of(stream.source, cell.region) for cell in stream.cells)
        extra = self.open_streams * self.stream_bytes
        if not extra or (nbytes > self.stream_bytes and extra <= self.room_for_streams):
            stream.stays_open = True
            self.open_streams += 1
            self.most_open = max(self.most_open, extra)

    def _advance(self, stream: Stream) -> None:
        cell = stream.cells[self.done[stream]]
        if stream.source.is_remote and not stream.source.inputs:
            self.remote_reads.append((stream.source, cell.region))
        self.fill([want for _, wants in cell.inputs for want in wants])
        for want in cell.takers:
            if want not in self.filling:
                nbytes = size_of(want.source, want.part_in(cell))
                self.waiting[want] = self.waiting.get(want, 0) + nbytes
                self.waiting_bytes += nbytes
        self.most_waiting_bytes = max(self.most_waiting_bytes, self.waiting_bytes)
        self.done[stream] += 1
        if stream.stays_open and self.done[stream] == len(stream.cells):
            self.open_streams -= 1


def _cut(source: Source, cell_bytes: int) -> tuple[Shape, Shape]:
    """The shapes of its streams and of their cells."""
    elements = cell_bytes // dtypes.ITEMSIZE[source.dtype]
    stream_shape = source.stream_shape(elements)
    if source.grain and not source.streams_grain:
        return stream_shape, stream_shape
    return stream_shape, regions.block_shape(stream_shape, elements)
