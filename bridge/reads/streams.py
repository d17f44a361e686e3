"""What a read plan is made of: the regions that readers want, and the streams of cells that supply them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from bridge.core import dtypes, regions
from bridge.core.cancellation import stop_if_asked
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import Change, Source
from bridge.reads.spill_file import SpillQueue
from bridge.reads.strided_copy import copy

Read = tuple[Source, Region]


@dataclass(slots=True, eq=False)
class Want:
    """A region of a source that forwards no further, and its way into a reader's buffer."""

    source: Source
    region: Region
    aims: tuple[Change, ...]  # from the buffer to the view of it that the region fills
    converts: tuple[Change, ...]
    queue: SpillQueue[Cell]
    cells: list[Cell] = field(default_factory=list)
    out: np.ndarray | None = None  # while it is being filled

    def part_in(self, cell: Cell) -> Region:
        return regions.intersect(cell.region, self.region) or ()

    def receive(self, part: Region, values: np.ndarray) -> None:
        assert self.out is not None
        for convert in self.converts:
            values = convert(values)
        copy(self.out[regions.index(part, self.region)], values)


@dataclass(slots=True, eq=False)
class Cell:
    """What is read at one time."""

    stream: Stream
    number: int = 0  # in its stream
    region: Region = ()  # no larger than its takers need
    takers: list[Want] = field(default_factory=list)
    inputs: list[tuple[Read, list[Want]]] = field(default_factory=list)  # where it is assembled from other sources


@dataclass(slots=True, eq=False)
class Stream:
    """Cells that are read in order, by one `scan`."""

    source: Source
    cells: list[Cell] = field(default_factory=list)
    values: Iterator[np.ndarray] | None = None
    done: int = 0
    stays_open: bool = False  # between readers; if not, the first reads it to its end

    def end_for(self, cell: Cell) -> int:
        """How many cells are done once a reader has had this one."""
        return cell.number + 1 if self.stays_open else len(self.cells)


def wants_of(source: Source, region: Region) -> list[Want]:
    """Follows a region down through the views."""
    found = []
    pending: deque[tuple[Source, Region, tuple[Change, ...], tuple[Change, ...]]] = deque([(source, region, (), ())])
    while pending:
        source, region, aims, converts = pending.popleft()
        links = source.forward(region)
        if links is None:
            found.append(Want(source, region, aims, converts, SpillQueue(size_of(source, region))))
        for inner, part, aim, convert in links or ():
            pending.append((inner, part, (*aims, aim) if aim else aims, (convert, *converts) if convert else converts))
    return found


def cells_for(wants: Sequence[Want], stream_shape: Shape, cell_shape: Shape) -> list[Cell]:
    """Cuts the source of these wants into streams and cells, keeps those that they touch, and links the two."""
    grid: dict[Shape, tuple[Stream, dict[Shape, Cell]]] = {}
    for want in wants:
        stop_if_asked()
        for at in regions.cells(want.region, stream_shape):
            stream, cells = grid.get(at) or grid.setdefault(at, (Stream(want.source), {}))
            box = regions.cell_region(at, stream_shape)
            for position in regions.cells(regions.relative(regions.intersect(want.region, box) or (), box), cell_shape):
                cell = cells.get(position) or cells.setdefault(position, Cell(stream))
                cell.takers.append(want)
                want.cells.append(cell)
    for at, (stream, cells) in grid.items():
        box = regions.cell_region(at, stream_shape)
        for number, position in enumerate(sorted(cells)):
            cell = cells[position]
            full = regions.intersect(regions.absolute(regions.cell_region(position, cell_shape), box), box) or ()
            cell.number = number
            cell.region = regions.intersect(full, regions.hull([want.region for want in cell.takers])) or ()
            stream.cells.append(cell)
    return [cell for stream, _ in grid.values() for cell in stream.cells]


def size_of(source: Source, region: Region) -> int:
    return regions.volume(region) * dtypes.ITEMSIZE[source.dtype]
