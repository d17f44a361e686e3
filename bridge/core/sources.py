"""Sources: where a tensor's values come from. Those backed by files are plain data, and can be sent to a worker."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

from bridge.core import byte_codecs, dtypes, regions
from bridge.core.errors import DamagedError
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape

BLOCK_BYTES = 4 << 20  # small enough to stay in cache between a read, its checksum and the copy out
SCRATCH_BYTES = 1 << 20
WORTH_A_REQUEST = 512 << 10  # in a bucket, a shorter gap between two rows is read and thrown away


ByteRange = tuple[Any, int, int]  # a file, a start and a stop
ReadRange = Callable[[Any, int, int], memoryview]  # of a file, from an offset, so many bytes
Change = Callable[["np.ndarray"], "np.ndarray"]


class Link(NamedTuple):
    """Part of a region, as a region of another source."""

    source: Source
    region: Region
    aim: Change | None = None  # from a buffer for the whole, to the view of it that this part fills
    convert: Change | None = None  # from the other source's values to ours, element by element


class Source(ABC):
    """Where one tensor's values come from: a file, an array, or a view of other sources.

    Buffers that go in and out have the dtype `dtypes.carrier(self.dtype)`, and need not be contiguous.

    A stored source needs only `read_into`. One that can only stream also has a `scan` that moves forward through
    blocks in C order, which may leave gaps; `read_plan` then asks for nothing else.
    """

    shape: Shape
    dtype: str
    checksummed = False
    grain: Shape | None = None  # reading any part of a cell of this shape costs as much as reading all of it
    streams_grain = False  # but `scan` can go through such a cell in parts at no more cost
    is_remote = False  # then each read has a long wait, unless it is fetched ahead
    inputs: Sequence[Source] = ()  # that it is made from; none if it is stored
    depth = 0  # of the longest chain of inputs

    @property
    def nbytes(self) -> int:
        """For strings and variants, their size as `byte_codecs.pack` lays them out."""
        if self.dtype in dtypes.OPAQUE:
            return len(packed(self)[0])
        return prod(self.shape) * dtypes.ITEMSIZE[self.dtype]

    @property
    def natural_unit(self) -> Shape | None:
        """The grain, where it is small enough to build blocks from. Larger ones are streamed."""
        return self.grain if self.grain and prod(self.grain) * dtypes.ITEMSIZE[self.dtype] <= BLOCK_BYTES else None

    @property
    def stored_order(self) -> Sequence[int]:
        """Its axes, from the slowest to the fastest in what is stored. A reader that is free to should follow it."""
        return range(len(self.shape))

    @property
    def is_at_hand(self) -> bool:
        """Whether it is read straight for whoever asks, and never set aside for later."""
        return self.dtype in dtypes.OPAQUE

    @abstractmethod
    def read_into(self, region: Region, out: np.ndarray) -> None:
        """Fills `out` with a region that is not empty, checked as far as the format allows."""

    def check_size(self) -> None:  # noqa: B027
        """Raises if the files cannot hold what the shape claims. Called before allocating for it."""

    def check_shared_checksum(self) -> None:
        """Raises if a checksum fails that covers other tensors too. A copy that is sent elsewhere then knows."""
        for source in self.inputs:
            source.check_shared_checksum()

    def stored_ranges(self, region: Region) -> Iterable[ByteRange]:
        """What reading a region of a stored source fetches, in order, as far as that can be told."""
        return ()

    def small_bytes(self, read: ReadRange) -> memoryview | None:
        """All the bytes of a small tensor, checked. None unless they are one range of a file, as they are."""
        return None

    def scan(self, blocks: Sequence[Region]) -> Iterator[np.ndarray]:
        """Each block in turn, read-only and valid until the next. Damage may only show by the last."""
        return self.scan_with(self.read_into, blocks)

    def stream_shape(self, elements: int) -> Shape:
        """Boxes of this shape can be read in any order, but each is best read from its start to its end."""
        return self.shape if self.grain is None else regions.block_shape(self.shape, elements, self.grain)

    def suits(self, blocks: Sequence[Region]) -> bool:
        """Whether `scan` reads these blocks with no byte read twice and one stream open at a time."""
        if len(blocks) < 2 or self.is_at_hand:
            return True
        grain = self.grain or self.shape
        if all(regions.is_aligned(block, grain, self.shape) for block in blocks):
            return True
        if self.grain and not self.streams_grain:
            return False
        first = regions.intersect(regions.whole(grain), regions.whole(self.shape)) or ()
        return regions.are_consecutive(self.shape, [first]) and regions.are_consecutive(self.shape, blocks)

    def forward(self, region: Region) -> Sequence[Link] | None:
        """Where in its inputs a region lies. None if it is stored, or must be assembled."""
        return None

    def needs(self, region: Region) -> Sequence[tuple[Source, Region]]:
        """What `assemble` makes a small region from."""
        return ()

    def assemble(self, region: Region, parts: Sequence[np.ndarray]) -> np.ndarray:
        raise NotImplementedError

    def scan_with(self, read: Callable[[Region, np.ndarray], None], blocks: Sequence[Region]) -> Iterator[np.ndarray]:
        scratch = np.empty(max(map(regions.volume, blocks), default=0), dtypes.carrier(self.dtype))
        for block in blocks:
            out = scratch[: regions.volume(block)].reshape(regions.extent(block))
            read(block, out)
            yield out

    def blocks(self, nbytes: int = BLOCK_BYTES, unit: Shape | None = None) -> list[Region]:
        """The whole tensor in blocks of about `nbytes`, each a multiple of `unit`."""
        if self.nbytes > nbytes:
            self.check_size()
        return regions.blocks(self.shape, max(1, nbytes // dtypes.ITEMSIZE[self.dtype]), unit)

    def slabs(self, nbytes: int) -> list[Region]:
        """Blocks that are consecutive in C order: whole bands of chunks where those fit, so that none is read twice."""
        unit = self.natural_unit
        if unit is not None and self.nbytes > nbytes:
            first = next((axis for axis, size in enumerate(unit) if size > 1), len(unit))
            unit = (*unit[: first + 1], *self.shape[first + 1 :])
            if prod(unit) * dtypes.ITEMSIZE[self.dtype] <= 3 * nbytes:
                return self.blocks(nbytes, unit)
        return self.blocks(nbytes)

    def read(self, region: Region | None = None) -> np.ndarray:
        region = regions.whole(self.shape) if region is None else region
        if regions.volume(region) * dtypes.ITEMSIZE[self.dtype] > BLOCK_BYTES:
            self.check_size()
        out = np.empty(regions.extent(region), dtypes.carrier(self.dtype))
        if out.size:
            self.read_into(region, out)
        return out


class Decoded(Source):
    """A source that can only produce all of its values at once."""

    @abstractmethod
    def decode(self) -> np.ndarray: ...

    def read_into(self, region: Region, out: np.ndarray) -> None:
        out[...] = self.decode()[regions.index(region)]

    def scan(self, blocks: Sequence[Region]) -> Iterator[np.ndarray]:
        values = self.decode()
        return (values[regions.index(block)] for block in blocks)


class InMemory(Decoded):
    """Anything that `np.asarray` takes. A device array is fetched only when it is read."""

    is_at_hand = True

    def __init__(self, array: Any, dtype: str | None = None) -> None:
        self.array = array
        self.shape = tuple(array.shape)
        self.dtype = dtype or dtypes.from_numpy(array.dtype)

    def decode(self) -> np.ndarray:
        values = np.asarray(self.array)
        if self.dtype in dtypes.OPAQUE:
            items = [item.encode("utf-8", "surrogatepass") if isinstance(item, str) else item for item in values.flat]
            return objects([bytes(item) for item in items], self.shape)
        if not values.dtype.isnative:
            values = values.byteswap().view(values.dtype.newbyteorder())
        return values.view(dtypes.carrier(self.dtype))


class Abstract(Source):
    """A shape and a dtype with no values: a leaf of a target."""

    def __init__(self, shape: Shape, dtype: str) -> None:
        self.shape, self.dtype = shape, dtype

    def read_into(self, region: Region, out: np.ndarray) -> None:
        raise DamagedError("it is abstract: it has a shape and a dtype, but no values")


class Mosaic(Source):
    """A tensor made of parts that do not overlap: slices in a file, or shards on devices."""

    def __init__(self, shape: Shape, dtype: str, parts: Sequence[tuple[Region, Source]]) -> None:
        self.shape, self.dtype, self.parts = shape, dtype, parts
        self.checksummed = all(part.checksummed for _, part in parts)
        self.is_remote = any(part.is_remote for _, part in parts)
        self.depth = 1 + max((part.depth for _, part in parts), default=0)

    @property
    def inputs(self) -> Sequence[Source]:  # type: ignore[override]
        return [part for _, part in self.parts]

    def check_size(self) -> None:
        for _, part in self.parts:
            part.check_size()

    def forward(self, region: Region) -> Sequence[Link]:
        links = links_to(self.parts, region)
        if sum(regions.volume(link.region) for link in links) != regions.volume(region):
            raise DamagedError("part of it is on devices that this process cannot address")
        return links

    def read_into(self, region: Region, out: np.ndarray) -> None:
        for part, inside, aim, _ in self.forward(region):
            part.read_into(inside, aim(out) if aim else out)

    def suits(self, blocks: Sequence[Region]) -> bool:
        if all(part.is_at_hand for _, part in self.parts):
            return True
        runs = [(holder, list(run)) for holder, run in itertools.groupby(blocks, self._holder)]
        return len({id(holder) for holder, _ in runs}) == len(runs) and all(
            holder is not None and holder[1].suits([regions.relative(block, holder[0]) for block in run])
            for holder, run in runs
        )

    def scan(self, blocks: Sequence[Region]) -> Iterator[np.ndarray]:
        for holder, run in itertools.groupby(blocks, self._holder):
            if holder is None:
                yield from super().scan(list(run))
            else:
                place, part = holder
                yield from part.scan([regions.relative(block, place) for block in run])

    def _holder(self, block: Region) -> tuple[Region, Source] | None:
        return next((part for part in self.parts if regions.intersect(block, part[0]) == block), None)


class Shards(Mosaic):
    """The distinct shards that this process can address. If others cannot be, `owned` lists the ones that it writes."""

    def __init__(self, shape: Shape, dtype: str, parts: Sequence[tuple[Region, Source]], owned: list[Region] | None):
        super().__init__(shape, dtype, parts)
        self.owned = owned


def links_to(parts: Sequence[tuple[Region, Source]], region: Region) -> list[Link]:
    """To each of the parts that the region touches."""
    return [
        Link(part, regions.relative(common, place), itemgetter(regions.index(common, region)))
        for place, part in parts
        if (common := regions.intersect(region, place)) is not None
    ]


def objects(items: Sequence[bytes], shape: Shape) -> np.ndarray:
    out = np.empty(len(items), object)
    out[:] = items
    return out.reshape(shape)


def packed(source: Source) -> tuple[bytes, int]:
    return byte_codecs.pack(source.dtype, list(source.read().flat))


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """The C-order bytes of an array: a view if it is contiguous."""
    return (array if array.flags.c_contiguous else array.copy()).reshape(-1).view(np.uint8)


def read_flat(
    read_at: Callable[[int, np.ndarray], None], shape: Shape, region: Region, out: np.ndarray, worth_a_seek: int = 32768
) -> None:
    """Fills `out` with a region of a C-order array, given `read_at(element offset, flat buffer)`.

    Offsets only ever grow, so a stream will do. Gaps under `worth_a_seek` bytes are read and thrown away.
    """
    first, last = regions.flat_span(shape, region)
    if last - first == out.size and out.flags.c_contiguous:
        read_at(first, out.reshape(-1))
        return
    pieces = _flat_pieces(shape, region, out.itemsize, worth_a_seek)
    scratch = np.empty(max(map(regions.volume, pieces)), out.dtype)
    for piece in pieces:
        flat = scratch[: regions.volume(piece)]
        read_at(regions.flat_span(shape, piece)[0], flat)
        common = regions.intersect(piece, region) or ()
        out[regions.index(common, region)] = flat.reshape(regions.extent(piece))[regions.index(common, piece)]


def flat_ranges(file: Any, offset: int, shape: Shape, dtype: str, region: Region) -> Iterator[ByteRange]:
    """What `read_flat` reads from a bucket, of a C-order array at an offset."""
    itemsize = dtypes.ITEMSIZE[dtype]
    is_one_run = regions.are_consecutive(shape, [region])
    pieces = [region] if is_one_run else _flat_pieces(shape, region, itemsize, WORTH_A_REQUEST)
    for piece in pieces:
        first, last = regions.flat_span(shape, piece)
        yield file, offset + first * itemsize, offset + last * itemsize


def _flat_pieces(shape: Shape, region: Region, itemsize: int, worth_a_seek: int) -> list[Region]:
    """Runs of elements that cover a region."""
    axis = 0
    while axis < len(shape) - 1:
        row = prod(shape[axis + 1 :]) * itemsize
        start, stop = regions.flat_span(shape[axis + 1 :], region[axis + 1 :])
        if row <= SCRATCH_BYTES and row - (stop - start) * itemsize < worth_a_seek:
            break
        axis += 1
    inner = shape[axis + 1 :]
    rows = max(1, SCRATCH_BYTES // (prod(inner) * itemsize))
    return regions.tiles((*region[: axis + 1], *regions.whole(inner)), (*(1,) * axis, rows, *inner))
