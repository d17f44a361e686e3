"""Reads regions of zarr arrays, from a folder or from an OCDBT database."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from bridge.core import dtypes, limits, regions
from bridge.core.errors import DamagedError, Malformed, damaged, parsing
from bridge.core.lazy import np, too_old
from bridge.core.regions import Region, Shape
from bridge.core.sources import BLOCK_BYTES, WORTH_A_REQUEST, ByteRange, ReadRange, Source, flat_ranges, read_flat
from bridge.core.user_warnings import warn
from bridge.formats.zarr import values
from bridge.formats.zarr.metadata import Metadata
from bridge.formats.zarr.values import DecodedStream, Value, size_of
from bridge.reads import planned_scans
from bridge.storage.location import Location

Position = tuple[int, ...]
_MOST_FRAMING_BYTES = 64
_ABSENT = (1 << 64) - 1
_MOST_UNSTORED_BYTES = 64 << 30  # that an array may claim through chunks left out for being all zeros


@dataclass(slots=True)
class Chunks:
    """One array's files: those under `root/name`, or `listed` if an OCDBT database at `root` holds them."""

    root: Location
    name: str
    listed: Mapping[str, Value] | None = None

    def __str__(self) -> str:
        return f"{self.root}/{self.name}"

    def get(self, key: str) -> Value | None:
        if self.listed is not None:
            return self.listed.get(key)
        file = self.root / f"{self.name}/{key}"
        size = file.size()
        return None if size is None else (file, 0, size)

    def count(self, depth: int) -> int:
        """How many files there are, given how many folders deep a chunk's key goes."""
        if self.listed is not None:
            return len(self.listed)
        folders = [self.root / self.name]
        for _ in range(depth):
            folders = [folder / name for folder in folders for name in folder.names()]
        return sum(len(folder.names()) for folder in folders)


def open_array(chunks: Chunks, metadata: Metadata, all_written: bool) -> Source:
    return (_Array if metadata.foreign is None else _ThroughTensorStore)(chunks, metadata, all_written)


class _Array(Source):
    """A zarr array whose chunks are plain, or compressed in a way that can be streamed."""

    streams_grain = True
    _is_count_checked = _is_size_checked = False
    _last_index: tuple[Position, bytes] | None = None  # of a shard

    def __init__(self, chunks: Chunks, metadata: Metadata, all_written: bool) -> None:
        self.chunks, self.metadata = chunks, metadata
        self.shape, self.dtype, self.grain = metadata.shape, metadata.dtype, metadata.chunk
        self.all_written = all_written or metadata.fill is None
        self.checksummed = metadata.crc or metadata.compression == "gzip"

    @property
    def is_remote(self) -> bool:  # type: ignore[override]
        return self.chunks.root.remote

    @property
    def _is_plain(self) -> bool:
        """As in our own store."""
        return self.metadata.crc and not self.metadata.compression and self.all_written

    def stream_shape(self, elements: int) -> Shape:
        """One plain chunk is handed on as it was read, where several would have to be copied together."""
        chunk = self.metadata.chunk
        return (
            regions.block_shape(self.shape, 1, chunk)
            if self._is_plain and 4 * prod(chunk) >= elements
            else super().stream_shape(elements)
        )

    def check_count(self) -> None:
        """Raises if visiting the chunks would be out of all proportion to what is stored."""
        metadata = self.metadata
        claimed = regions.count_cells(self.shape, metadata.chunk)
        if claimed > limits.FREE_CHUNKS and not self._is_count_checked:
            limits.check(claimed, 8 * limits.TENSORS, "the number of chunks", self.chunks)
            files = self.chunks.count(metadata.key((0,) * len(self.shape)).count("/"))
            stored = files * regions.count_cells(metadata.shard or metadata.chunk, metadata.chunk)
            if claimed > limits.FREE_CHUNKS + limits.CHUNKS_PER_STORED_CHUNK * stored:
                raise damaged(self.chunks, f"it claims {claimed:,} chunks, and nearly all of them are missing")
            self._is_count_checked = True

    def check_size(self) -> None:
        if self._is_size_checked:
            return
        self.check_count()
        unit = self.metadata.shard or self.metadata.chunk
        stored = 0
        ends: dict[Location, int] = {}
        for position in regions.cells(regions.whole(self.shape), unit):
            value = self._stored(position)
            stored += 0 if value is None else size_of(value)
            if isinstance(value, tuple) and self.chunks.listed is not None:
                ends[value[0]] = max(ends.get(value[0], 0), value[1] + value[2])
        self.chunks.root.each(lambda file: file.require(ends[file]), ends)
        expansion = limits.EXPANSION if self.metadata.compression or self.metadata.foreign else 1
        if self.nbytes > stored * expansion + (0 if self.all_written else _MOST_UNSTORED_BYTES):
            raise damaged(self.chunks, f"its chunks are truncated: {stored:,} bytes cannot hold {self.nbytes:,}")
        self._is_size_checked = True

    def stored_ranges(self, region: Region) -> Iterator[ByteRange]:
        self.check_count()
        chunk = self.metadata.chunk
        is_one_in_a_file = self.metadata.shard in (None, chunk)  # then a shard's index is best fetched along with it
        for position in regions.cells(region, chunk):
            value = self._stored(position) if is_one_in_a_file else self.find(position)
            if isinstance(value, tuple):
                cell = regions.cell_region(position, chunk)
                yield from self._ranges_in_chunk(*value, regions.relative(regions.intersect(region, cell) or (), cell))

    def _ranges_in_chunk(self, file: Location, offset: int, size: int, region: Region) -> Iterator[ByteRange]:
        metadata = self.metadata
        if size > BLOCK_BYTES:
            file.require(offset + size)
        if self.checksummed or metadata.foreign or (metadata.compression and size <= values.READ_AHEAD):
            yield file, offset, offset + size
        elif metadata.compression:  # decoded from its start, as far as the region goes
            yield file, offset, offset + size * regions.flat_span(metadata.chunk, region)[1] // prod(metadata.chunk)
        else:
            yield from flat_ranges(file, offset, metadata.chunk, self.dtype, region)

    def small_bytes(self, read: ReadRange) -> memoryview | None:
        """What is amiss is left for `scan` to report."""
        metadata = self.metadata
        if metadata.chunk != self.shape or metadata.shard or metadata.foreign or metadata.compression == "gzip":
            return None
        value = self.chunks.get(metadata.key((0,) * len(self.shape)))
        if value is None or size_of(value) > self.nbytes + _MOST_FRAMING_BYTES:
            return None
        try:
            data = value if isinstance(value, bytes) else read(*value)
            data = values.checked(data) if metadata.crc else data
            data = values.from_one_frame(data, self.nbytes) if metadata.compression else data
        except Malformed:
            return None
        return memoryview(data) if len(data) == self.nbytes else None

    def read_into(self, region: Region, out: np.ndarray) -> None:
        reader = _ChunkReader(self)
        reader.read_into(region, out)
        reader.finish()

    def scan(self, blocks: Sequence[Region]) -> Iterator[np.ndarray]:
        if self.suits(blocks) or self._is_in_one_chunk(regions.hull(blocks)):
            return self._scan_straight(blocks)
        return planned_scans.scan(self, blocks)

    def _is_in_one_chunk(self, region: Region) -> bool:
        spans = zip(region, self.metadata.chunk, strict=True)
        return all(start // size == (stop - 1) // size for (start, stop), size in spans)

    def _scan_straight(self, blocks: Sequence[Region]) -> Iterator[np.ndarray]:
        reader = _ChunkReader(self)
        chunk = self.metadata.chunk
        if self._is_plain and all(map(self._is_in_one_chunk, blocks)):  # no need to assemble anything
            for block in blocks:
                position = next(regions.cells(block, chunk))
                yield reader.checked_chunk(position)[regions.index(block, regions.cell_region(position, chunk))]
            return

        def read(block: Region, out: np.ndarray) -> None:
            reader.read_into(block, out)
            if block is blocks[-1]:
                reader.finish()

        yield from self.scan_with(read, blocks)

    def _stored(self, position: Position) -> Value | None:
        key = self.metadata.key(position)
        return self._unless_required(self.chunks.get(key), key)

    def _unless_required(self, value: Value | None, key: str) -> Value | None:
        if value is None and self.all_written:
            raise DamagedError(f"the chunk {key} of {self.chunks} is missing. Copy the whole checkpoint again")
        return value

    def find(self, position: Position) -> Value | None:
        shard, chunk = self.metadata.shard, self.metadata.chunk
        if shard is None:
            return self._stored(position)
        grid = [outer // inner for outer, inner in zip(shard, chunk, strict=True)]
        outer = tuple(at // count for at, count in zip(position, grid, strict=True))
        if (value := self._stored(outer)) is None:
            return None
        with parsing(self.file_of(value)):
            last = self._last_index
            if last is None or last[0] != outer:
                size = 16 * prod(grid) + 4
                index = values.checked(values.read(values.part_of(value, size_of(value) - size, size)))
                last = self._last_index = (outer, index)
            within = 0
            for at, count in zip(position, grid, strict=True):
                within = within * count + at % count
            offset, length = struct.unpack_from("<QQ", last[1], 16 * within)
            found = None if offset == _ABSENT else values.part_of(value, offset, length)
        return self._unless_required(found, self.metadata.key(outer))

    def file_of(self, value: Value) -> object:
        return self.chunks if isinstance(value, bytes) else value[0]

    def fill(self) -> np.ndarray:
        warn(f"{self.chunks} lacks chunks, which read as its fill value: its writer may leave out chunks of zeros")
        fill = self.metadata.fill
        dtype = dtypes.to_numpy(self.dtype)
        try:
            if isinstance(fill, list):
                fill = complex(*map(float, fill))
            value = np.array(float(fill) if isinstance(fill, str) else fill).astype(dtype).reshape(())
        except (ValueError, TypeError, OverflowError) as error:
            raise damaged(self.chunks, f"its fill value, {fill!r:.60}, is not a {self.dtype}") from error
        return value.view(dtypes.carrier(self.dtype))


class _ChunkReader:
    """One pass over an array. A compressed chunk stays open from block to block, so it is never held whole."""

    def __init__(self, array: _Array) -> None:
        array.check_count()
        self.array, self.metadata = array, array.metadata
        self.chunk_bytes = prod(self.metadata.chunk) * dtypes.ITEMSIZE[array.dtype]
        self.stream: tuple[Position, DecodedStream] | None = None
        self.scratch: np.ndarray | None = None
        self.in_scratch: Position | None = None

    def read_into(self, region: Region, out: np.ndarray) -> None:
        chunk = self.metadata.chunk
        for position in regions.cells(region, chunk):
            cell = regions.cell_region(position, chunk)
            common = regions.intersect(region, cell) or ()
            self._read_chunk(position, regions.relative(common, cell), out[regions.index(common, region)])

    def finish(self) -> None:
        if self.stream is not None and (self.array.checksummed or self.chunk_bytes <= values.READ_AHEAD):
            self.stream[1].drain()
        self.stream = None

    def checked_chunk(self, position: Position, value: Value | None = None) -> np.ndarray:
        if self.scratch is None or position != self.in_scratch:
            value = value or self.array.find(position) or b""
            with parsing(self.array.file_of(value)):
                self._check_length(value, self.chunk_bytes + 4)
                if self.scratch is None:
                    if self.chunk_bytes > BLOCK_BYTES and isinstance(value, tuple):
                        value[0].require(value[1] + value[2])
                    self.scratch = np.empty(self.chunk_bytes + 4, np.uint8)
                values.read_at(value, 0, self.scratch)
                values.checked(self.scratch.data)
            self.in_scratch = position
        return self.scratch[:-4].view(dtypes.carrier(self.array.dtype)).reshape(self.metadata.chunk)

    def _check_length(self, value: Value, wanted: int) -> None:
        if size_of(value) != wanted:
            raise Malformed(f"a chunk is truncated or overlong: {size_of(value):,} bytes instead of {wanted:,}")

    def _read_chunk(self, position: Position, region: Region, out: np.ndarray) -> None:
        if self.stream is not None and self.stream[0] != position:
            self.finish()
        metadata = self.metadata
        stream = self.stream[1] if self.stream else None
        value = stream.value if stream else self.array.find(position)
        if value is None:
            out[...] = self.array.fill()
        elif metadata.compression:
            if stream is None or stream.at > regions.flat_span(metadata.chunk, region)[0] * out.itemsize:
                stream = DecodedStream(
                    value, self.chunk_bytes, metadata.compression, metadata.crc, self.array.file_of(value)
                )
            read_flat(stream.read_at, metadata.chunk, region, out)
            self.stream = (position, stream)
            if stream.at == self.chunk_bytes:
                stream.drain()
                self.stream = None
        elif metadata.crc:
            out[...] = self.checked_chunk(position, value)[regions.index(region)]
        else:
            stored = value
            with parsing(self.array.file_of(value)):
                self._check_length(value, self.chunk_bytes)
            gap = WORTH_A_REQUEST if self.array.is_remote else 32 << 10
            read_flat(
                lambda at, flat: values.read_at(stored, at * flat.itemsize, flat), metadata.chunk, region, out, gap
            )


class _ThroughTensorStore(_Array):
    """Arrays with any other codec, such as blosc. A chunk is decoded whole."""

    streams_grain = False

    def scan(self, blocks: Sequence[Region]) -> Iterator[np.ndarray]:
        return self.scan_with(self.read_into, blocks) if self.suits(blocks) else planned_scans.scan(self, blocks)

    def read_into(self, region: Region, out: np.ndarray) -> None:
        self.check_count()
        for position in regions.cells(region, self.metadata.chunk):
            cell = regions.cell_region(position, self.metadata.chunk)
            common = regions.intersect(region, cell) or ()
            if (value := self.find(position)) is None:
                out[regions.index(common, region)] = self.fill()
            else:
                out[regions.index(common, region)] = self._decoded(value)[regions.index(common, cell)]

    def _decoded(self, value: Value) -> np.ndarray:
        """TensorStore is given the bytes, as an array of one chunk in memory, and so opens no file or bucket."""
        import tensorstore

        metadata = self.metadata
        if not hasattr(tensorstore, self.dtype):
            raise too_old("tensorstore", f"{self.dtype} in the codec of {self.chunks}")
        if prod(metadata.chunk) > size_of(value) * limits.EXPANSION:
            raise damaged(self.chunks, "a chunk is too small for its shape")
        described = metadata.of_one_chunk()
        driver = "zarr3" if described.get("zarr_format") == 3 else "zarr"
        spec = {"driver": driver, "kvstore": {"driver": "memory"}, "metadata": described}
        context = tensorstore.Context()
        memory = tensorstore.KvStore.open(spec["kvstore"], context=context).result()
        memory[metadata.key((0,) * len(self.shape))] = values.read(value)
        try:
            array = tensorstore.open(spec, context=context, open=True, assume_metadata=True).result()
            decoded: np.ndarray = array.read().result()
        except ValueError as error:  # TensorStore's word for bytes or metadata that do not decode
            raise damaged(self.chunks, str(error)[:300]) from error
        return decoded.view(dtypes.carrier(self.dtype))
