"""The plan of a tensor bundle: its entries, the tasks that write them, and the index that records where they went."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

from bridge.core import dtypes, limits, regions
from bridge.core.byte_codecs import masked
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, Malformed, MismatchError
from bridge.core.regions import Region, Shape
from bridge.core.sources import InMemory, Source, objects
from bridge.formats import description, destinations
from bridge.formats.tensorflow import bundle, object_graph, protobufs, slices, sstable
from bridge.formats.tensorflow.entry_task import WriteEntries
from bridge.formats.tensorflow.tf_keys import tf_keys_of
from bridge.formats.tensorflow.tile_checksums import Tiling
from bridge.formats.writer_protocol import Order, Share, Stored, Written
from bridge.reads import families
from bridge.reads.shard_regions import Divided, Elsewhere
from bridge.storage.task_files import TaskFile

_SLICE_KEY_BYTES = 256  # more than the key of a slice adds to that of its tensor


class _PlannedEntry(NamedTuple):
    """A tensor or a slice of one. Its `stored` has a key that no other has."""

    key: str
    whole: Source
    stored: Stored
    region: Region | None = None  # of a slice
    rank: int = 0  # that writes it


class _EntryGroup(NamedTuple):
    """The entries of one task, and where they go."""

    rank: int
    shard: int
    offset: int
    tensors: list[Stored]


class BundlePlan:
    """Which task writes each entry, and where. The driver's own threads fill one local data file together."""

    def __init__(self, checkpoint: CheckpointRecord, order: Order) -> None:
        unsupported = [t for t in checkpoint.tensors if t.source.dtype not in protobufs.DTYPE_NUMBERS]
        if unsupported:
            problems = [(t.name, f"TF has no {t.source.dtype}; cast it with a rule") for t in unsupported]
            raise MismatchError(f"{checkpoint.path} cannot be written for TF", problems)
        self.order = order
        graph, keys = _graph_and_keys(checkpoint)
        entries = []
        for key, tensor in zip(keys, checkpoint.tensors, strict=True):
            entries += _entries(key, tensor.name, tensor.source)
        _refuse_long_keys(entries, checkpoint.path)
        if graph is not None:
            entries += _entries(object_graph.KEY, object_graph.KEY, InMemory(objects([graph], ())))
        self.entries = {entry.stored.key: entry for entry in entries}
        self.groups = _groups(entries, order)
        self.file_count = self.groups[-1].shard + 1
        self.description = _description(checkpoint, keys)

    def tasks(self, files: Sequence[TaskFile], share: Share) -> list[WriteEntries]:
        own = [group for group in self.groups if group.rank == share.rank]
        return [WriteEntries(files[group.shard], group.offset, group.tensors, self.order.block_bytes) for group in own]

    def index(self, shards: int, written: Written) -> bytes:
        header = protobufs.Header(shards=shards, description=self.description, is_no_step=not self.order.is_step)
        header.version.producer = bundle.VERSION
        index = sstable.build([(b"", header.SerializeToString()), *self._records(written)])
        return destinations.readable(index, self.order.destination)

    def _records(self, written: Written) -> list[tuple[bytes, bytes]]:
        records: dict[bytes, Any] = {}
        for _, shard, offset, tensors in self.groups:
            for stored in tensors:
                entry = self.entries[stored.key]
                key = entry.key.encode("utf-8", "surrogateescape")
                if entry.region is not None:
                    if key not in records:
                        records[key] = _shaped(entry.whole.shape, entry.whole.dtype)
                    key = slices.key_of(key, slices.add_to(records[key], entry.region))
                records[key] = _record(stored, shard, offset, *written[stored.key])
                offset += stored.nbytes
        return sorted((key, record.SerializeToString()) for key, record in records.items())


def _entries(key: str, name: str, source: Source) -> list[_PlannedEntry]:
    if not isinstance(source, Divided):
        return [_PlannedEntry(key, source, Stored(key, name, source, source.nbytes))]
    own = dict(source.parts)
    entries = []
    for number, (region, rank) in enumerate(source.writers):
        part = own.get(region) or Elsewhere(regions.extent(region), source.dtype)
        stored = Stored(f"\0{number} {key}", name, part, regions.volume(region) * dtypes.ITEMSIZE[source.dtype])
        entries.append(_PlannedEntry(key, source, stored, region if len(source.writers) > 1 else None, rank))
    return entries


def _groups(entries: Sequence[_PlannedEntry], order: Order) -> list[_EntryGroup]:
    has_own_files = order.scattered or order.destination.remote
    groups: list[_EntryGroup] = []
    offset = 0
    for rank, tensors in _batches(entries, order.task_bytes) or [(0, [])]:
        if has_own_files:
            groups.append(_EntryGroup(rank, len(groups), 0, tensors))
        else:
            groups.append(_EntryGroup(rank, 0, offset, tensors))
            offset += sum(stored.nbytes for stored in tensors)
    return groups


def _batches(entries: Sequence[_PlannedEntry], task_bytes: int) -> list[tuple[int, list[Stored]]]:
    """The entries of each task, after the rank that runs it."""
    if not any(isinstance(entry.whole, Divided) for entry in entries):
        tensors = [entry.stored for entry in entries]
        return [(0, batch) for batch in families.batches(tensors, lambda stored: stored.nbytes, task_bytes)]
    by_rank: dict[int, list[_PlannedEntry]] = {}
    for entry in entries:
        by_rank.setdefault(entry.rank, []).append(entry)
    batches = []
    for rank in sorted(by_rank):
        # These go by size alone, since each process knows the sources of only its own.
        for batch in families.batches(by_rank[rank], lambda entry: entry.stored.nbytes, task_bytes):
            batches.append((rank, [entry.stored for entry in batch]))
    return batches


def _refuse_long_keys(entries: Sequence[_PlannedEntry], where: str) -> None:
    advice = f"its key in TF would be over {limits.NAME_LENGTH:,} bytes; rename it with a rule"
    long = {
        entry.stored.name[:200]: advice
        for entry in entries
        if len(entry.key.encode("utf-8", "replace")) + (_SLICE_KEY_BYTES if entry.region else 0) > limits.NAME_LENGTH
    }
    if long:
        raise MismatchError(f"{where} cannot be written for TF", list(long.items()))


def _description(checkpoint: CheckpointRecord, keys: Sequence[str]) -> bytes:
    """Empty where the keys and the graph already say everything."""
    tf_keys = tf_keys_of(checkpoint)
    names_follow = tf_keys is not None and tf_keys.names_follow
    has_marks = any(tensor.layout or tensor.quantization or tensor.lora for tensor in checkpoint.tensors)
    remembers = checkpoint.strays or checkpoint.metadata or checkpoint.set_aside or checkpoint.numbers
    if names_follow and not (has_marks or remembers):
        return b""
    described = description.describe(checkpoint)
    described["tf_names"] = names_follow
    for entry, key in zip(described["tensors"], keys, strict=True):
        entry["key"] = key
    return description.dumps(described)


def _graph_and_keys(checkpoint: CheckpointRecord) -> tuple[bytes | None, list[str]]:
    if (tf_keys := tf_keys_of(checkpoint)) is not None:
        return tf_keys.graph, [tensor.key for tensor in checkpoint.tensors]
    try:
        graph, keys = object_graph.for_tree(checkpoint)
        if any(key[0] == "\0" for key in keys):
            raise Malformed("a name starts with a zero byte, which TF keeps for slices")
    except ValueError as error:
        raise BridgeError(f"{checkpoint.path} cannot be written for TF: {error}. Rename it") from error
    return graph, keys


def _shaped(shape: Shape, dtype: str) -> Any:
    record = protobufs.Entry(dtype=protobufs.DTYPE_NUMBERS[dtype])
    record.shape.SetInParent()
    for dim in shape:
        record.shape.dims.add(size=dim)
    return record


def _record(stored: Stored, shard: int, offset: int, crc: int, tile_crcs: str) -> Any:
    record = _shaped(stored.source.shape, stored.source.dtype)
    record.shard = shard
    record.offset = offset
    record.size = stored.nbytes
    record.crc = masked(crc)
    if (tiling := Tiling.of(stored.source.shape, stored.source.dtype)) is not None:
        record.tiles.axis, record.tiles.height, record.tiles.width = tiling.axis, tiling.height, tiling.width
        record.tiles.crcs = base64.b64decode(tile_crcs)
    return record
