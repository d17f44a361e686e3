"""Reads a tensor bundle: PREFIX.index and its PREFIX.data-* files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from bridge.core import dtypes, limits, regions
from bridge.core.byte_codecs import crc32c, masked
from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import FormatError, Malformed, damaged, parsing
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import BLOCK_BYTES, SCRATCH_BYTES, ByteRange, ReadRange, Source, raw_bytes
from bridge.core.tensor import reading
from bridge.formats import unreadable
from bridge.formats.ranges import FileRange, Packed
from bridge.formats.tensorflow import object_graph, protobufs, slices, sstable, tf_keys
from bridge.formats.tensorflow.tile_checksums import TileReader, Tiling
from bridge.storage.location import Location

VERSION = 1


def data_file(prefix: Location, shard: int, shards: int) -> Location:
    return prefix.suffixed(f".data-{shard:05d}-of-{shards:05d}")


class BundleEntry(FileRange):
    """TF's checksum covers a whole entry. Without a tiling, the first read of a part streams through all of it."""

    checksummed = True
    crc = 0
    tiling: Tiling | None = None
    tile_crcs = b""
    _verified = False

    @property
    def _is_fetched_whole(self) -> bool:
        """In a bucket, a small entry is not fetched once for its checksum and again for a part."""
        return self.file.remote and self.nbytes <= BLOCK_BYTES and not self._verified

    def stored_ranges(self, region: Region) -> Iterable[ByteRange]:
        if self.tiling is not None:
            self.check_size()
            spans = self.tiling.spans_of_bands(self.shape, region)
            return [(self.file, self.offset + start, self.offset + stop) for start, stop in spans]
        return super().stored_ranges(regions.whole(self.shape) if self._is_fetched_whole else region)

    def small_bytes(self, read: ReadRange) -> memoryview:
        data = super().small_bytes(read)
        self._check(crc32c(data))
        return data

    def read_into(self, region: Region, out: np.ndarray) -> None:
        if out.nbytes == self.nbytes and out.flags.c_contiguous:
            flat = out.reshape(-1)
            crc = 0
            step = BLOCK_BYTES // out.itemsize
            for start in range(0, flat.size, step):
                self.read_at(start, flat[start : start + step])
                crc = crc32c(flat[start : start + step].view(np.uint8), crc)
            self._check(crc)
            return
        if self.tiling is not None:
            TileReader(self, self.tiling, self.tile_crcs, [region]).read_into(region, out)
            return
        if not self._verified:
            if self._is_fetched_whole:
                out[...] = self.read()[regions.index(region)]
                return
            from bridge.storage import read_ahead

            with read_ahead.expecting([(self.file, self.offset, self.offset + self.nbytes)]):
                for _ in self.scan(self.blocks(SCRATCH_BYTES)):
                    pass
        super().read_into(region, out)

    def scan(self, blocks: Sequence[Region]) -> Iterator[np.ndarray]:
        if len(blocks) < 2:
            return super().scan(blocks)
        if not self._is_one_pass(blocks):
            reader = self if self.tiling is None else TileReader(self, self.tiling, self.tile_crcs, blocks)
            return self.scan_with(reader.read_into, blocks)
        crc = done = 0

        def read(_: Region, out: np.ndarray) -> None:
            nonlocal crc, done
            self.read_at(done // out.itemsize, out.reshape(-1))
            crc = crc32c(raw_bytes(out), crc)
            done += out.nbytes
            if done == self.nbytes:
                self._check(crc)

        return self.scan_with(read, blocks)

    def _is_one_pass(self, blocks: Sequence[Region]) -> bool:
        at = 0
        for block in blocks:
            end = at + regions.volume(block)
            if regions.flat_span(self.shape, block) != (at, end):
                return False
            at = end
        return at * dtypes.ITEMSIZE[self.dtype] == self.nbytes

    def _check(self, crc: int) -> None:
        if masked(crc) != self.crc:
            self.file.refuse_pointer(self.file.head())
            raise damaged(self.file, "the CRC-32C checksum does not match")
        self._verified = True


def read(prefix: Location, naming: Naming) -> CheckpointRecord:
    index = prefix.suffixed(".index")
    with parsing(index):
        header, sources = _read_index(prefix, index)
        graph = _pop_graph(sources, index)
        if not header.description:
            return tf_keys.from_keys("tf", str(prefix), sources, graph, naming)
        from bridge.formats import description

        described = description.loads(header.description, index, {"tf_names": bool, "tensors": [{"key": str}]})
        if sorted(entry["key"] for entry in described["tensors"]) != sorted(sources):
            raise Malformed("its header describes other tensors than it holds")
        checkpoint = description.rebuild(described, "tf", prefix, lambda entry: (entry["key"], sources[entry["key"]]))
        tf_keys.attach(checkpoint, graph, described["tf_names"])
        return checkpoint


def _pop_graph(sources: dict[str, Source], index: Location) -> bytes | None:
    stored = sources.get(object_graph.KEY)
    if isinstance(stored, unreadable.Unreadable):  # every name depends on it
        raise Malformed("the entry of its object graph cannot be read")
    if not isinstance(stored, Packed):
        return None
    del sources[object_graph.KEY]
    limits.check(stored.nbytes, limits.METADATA_BYTES, "the size of the object graph", index)
    with reading(object_graph.KEY):
        items = stored.items()
    if len(items) != 1:
        raise Malformed("its object graph is not one string")
    return items[0] or None


def _read_index(prefix: Location, index: Location) -> tuple[Any, dict[str, Source]]:
    records = sstable.read_all(index)
    if b"" not in records:
        raise Malformed("it has no header")
    header = protobufs.parse(protobufs.Header, records.pop(b""))
    if header.big_endian or header.version.min_consumer > VERSION:
        raise FormatError(f"{index} is big-endian or of a newer bundle version. Load it and save it again with TF")

    @cache
    def file_of(shard: int) -> Location:
        file = data_file(prefix, shard, header.shards)
        file.size()  # its bytes are read later, and must be those of this version
        return file

    def stored(key: str, entry: Any, shape: Shape, dtype: str) -> Source:
        if not 0 <= entry.shard < header.shards or entry.offset < 0 or entry.size < 0:
            raise Malformed(f"tensor {key!r} is placed outside the data files")
        file = file_of(entry.shard)
        if dtype in dtypes.OPAQUE:
            return Packed(FileRange(file, entry.offset, (entry.size,), "uint8"), shape, dtype, file, entry.crc)
        source = BundleEntry(file, entry.offset, shape, dtype)
        source.crc = entry.crc
        if entry.HasField("tiles"):
            source.tiling = Tiling.recorded(entry.tiles, shape, dtype)
            source.tile_crcs = entry.tiles.crcs
        if source.nbytes != entry.size:
            raise Malformed(f"tensor {key!r} is {dtypes.describe(dtype, shape)} but has {entry.size:,} bytes")
        return source

    def sliced(key: str, name: bytes, entry: Any, shape: Shape, dtype: str) -> Source:
        parts: dict[Region, Source] = {}
        for piece in entry.slices:
            if (record := records.get(slices.key_of(name, piece))) is not None:
                part = protobufs.parse(protobufs.Entry, record)
                if part.dtype != entry.dtype:
                    raise Malformed(f"a slice of tensor {key!r} has another dtype than the whole")
                parts[slices.region_of(piece, shape)] = stored(key, part, _shape_of(part), dtype)
        return slices.assembled(key, shape, dtype, list(parts.items()))

    def source_of(key: str, name: bytes, record: bytes) -> Source:
        shape: Shape = ()
        dtype = dtypes.UNKNOWN
        try:
            entry = protobufs.parse(protobufs.Entry, record)
            shape = _shape_of(entry)
            if entry.dtype not in protobufs.DTYPES:
                return unreadable.of_unknown_dtype(index, key, entry.dtype, shape)
            dtype = protobufs.DTYPES[entry.dtype]
            return sliced(key, name, entry, shape, dtype) if entry.slices else stored(key, entry, shape, dtype)
        except Malformed as error:
            return unreadable.broken(index, str(error), shape, dtype)

    sources = {}
    for name, record in records.items():
        if name[0]:  # slices are filed under keys that start with a zero byte
            key = name.decode("utf-8", "surrogateescape")
            sources[key] = source_of(key, name, record)
    return header, sources


def _shape_of(entry: Any) -> Shape:
    return limits.checked_shape([dim.size for dim in entry.shape.dims])
