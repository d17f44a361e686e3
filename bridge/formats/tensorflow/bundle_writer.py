"""Writes a tensor bundle. The index is the commit: until it is in place, the old checkpoint is what opens."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

from bridge.core import dtypes, limits, regions
from bridge.core.byte_codecs import masked
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, DestinationError, Malformed, MismatchError
from bridge.core.regions import Region, Shape
from bridge.core.sources import InMemory, Source, objects
from bridge.formats import description, destinations, writer_protocol
from bridge.formats.tensorflow import bundle, object_graph, prefix_files, protobufs, slices, sstable
from bridge.formats.tensorflow.entry_task import WriteEntries
from bridge.formats.tensorflow.tf_keys import tf_keys_of
from bridge.formats.tensorflow.tile_checksums import Tiling
from bridge.formats.writer_protocol import Draft, Order, Share, Stored, Writer, Written
from bridge.reads import families
from bridge.reads.shard_regions import Divided, Elsewhere
from bridge.storage import locks, staging
from bridge.storage.local import LocalPath
from bridge.storage.location import Location
from bridge.storage.paths import locate

_FILLER = b"\0"  # for a shard that no entry uses; some servers refuse an empty object
_SLICE_KEY_BYTES = 256  # more than the key of a slice adds to that of its tensor


class _PlannedEntry(NamedTuple):
    """A tensor or a slice of one. Its `stored` has a key that no other has."""

    key: str
    whole: Source
    stored: Stored
    region: Region | None = None  # of a slice
    rank: int = 0  # that writes it


class BundleWriter(Writer):
    """A draft's root is the prefix. Its token is the staging folder or, in a bucket, the reserved shard count."""

    def __init__(self, checkpoint: CheckpointRecord, order: Order) -> None:
        unsupported = [t for t in checkpoint.tensors if t.source.dtype not in protobufs.DTYPE_NUMBERS]
        if unsupported:
            problems = [(t.name, f"TF has no {t.source.dtype}; cast it with a rule") for t in unsupported]
            raise MismatchError(f"{checkpoint.path} cannot be written for TF", problems)
        self.order = order
        graph, keys = _graph_and_keys(checkpoint)
        named = zip(keys, checkpoint.tensors, strict=True)
        entries = [entry for key, tensor in named for entry in _entries(key, tensor.name, tensor.source)]
        _refuse_long_keys(entries, checkpoint.path)
        if graph is not None:
            entries += _entries(object_graph.KEY, object_graph.KEY, InMemory(objects([graph], ())))
        order.destination.check_fits(max((entry.stored.nbytes for entry in entries), default=0))
        self.entries = {entry.stored.key: entry for entry in entries}
        self.ranks, self.groups = zip(*_groups(entries, order.task_bytes) or [(0, [])], strict=True)
        self.file_count = len(self.groups) if order.destination.remote or order.scattered else 1
        self.description = _description(checkpoint, keys)

    def check(self) -> None:
        _check_prefix(self.order.destination, self.order.overwrite)

    def staged(self) -> AbstractContextManager[Draft]:
        return self.staged_at(self.order.destination)

    @contextmanager
    def staged_at(self, prefix: Location) -> Iterator[Draft]:
        _check_prefix(prefix, self.order.overwrite)
        if prefix.remote:
            yield Draft(prefix.url, str(prefix_files.reserve(prefix, self.file_count + 1)))
        else:
            with staging.staging(prefix) as folder:
                yield Draft(prefix.url, folder.url)

    def tasks(self, draft: Draft, share: Share) -> list[WriteEntries]:
        return [task for task, rank in zip(self._all_tasks(draft), self.ranks, strict=True) if rank == share.rank]

    def commit(self, draft: Draft, written: Written) -> None:
        prefix, records = locate(draft.root), self._records(draft, written)
        if prefix.remote:
            self._commit_in_bucket(prefix, int(draft.token), records)
        else:
            self._commit_locally(prefix, LocalPath(draft.token), records)

    def _files(self, draft: Draft) -> list[Location]:
        prefix = locate(draft.root)
        if prefix.remote:
            return [bundle.data_file(prefix, shard, int(draft.token)) for shard in range(self.file_count)]
        return [LocalPath(draft.token) / str(shard) for shard in range(self.file_count)]

    def _all_tasks(self, draft: Draft) -> list[WriteEntries]:
        files, block_bytes = self._files(draft), self.order.block_bytes
        if len(files) == 1:
            tasks = writer_protocol.back_to_back(files[0], self.groups, self.order)
            return [WriteEntries(task.file, task.offset, task.tensors, block_bytes) for task in tasks]
        return [WriteEntries(file, 0, group, block_bytes) for file, group in zip(files, self.groups, strict=True)]

    def _records(self, draft: Draft, written: Written) -> list[tuple[bytes, bytes]]:
        shard_of = {file: shard for shard, file in enumerate(self._files(draft))}
        records: dict[bytes, Any] = {}
        for task in self._all_tasks(draft):
            shard, offset = shard_of[task.file], task.offset
            for stored in task.tensors:
                entry = self.entries[stored.key]
                key = entry.key.encode("utf-8", "surrogateescape")
                if entry.region is not None:
                    if key not in records:
                        records[key] = _shaped(entry.whole.shape, entry.whole.dtype)
                    key = slices.key_of(key, slices.add_to(records[key], entry.region))
                records[key] = _record(stored, shard, offset, *written[stored.key])
                offset += stored.nbytes
        return sorted((key, record.SerializeToString()) for key, record in records.items())

    def _index(self, shards: int, records: Sequence[tuple[bytes, bytes]]) -> bytes:
        header = protobufs.Header(shards=shards, description=self.description)
        header.version.producer = bundle.VERSION
        return sstable.build([(b"", header.SerializeToString()), *records])

    def _commit_locally(self, prefix: Location, folder: LocalPath, records: Sequence[tuple[bytes, bytes]]) -> None:
        files = [folder / str(shard) for shard in range(self.file_count)]
        with locks.locked(prefix.parent):
            staging.check_intact(folder)
            _check_prefix(prefix, self.order.overwrite)  # another writer may have finished first
            # Data files carry the shard count in their names, so another count leaves the old ones untouched.
            if prefix_files.shard_count(prefix) == len(files):
                files.append(folder / "spare")
                files[-1].write(_FILLER)
            (folder / "index").write(self._index(len(files), records))
            try:
                for shard, file in enumerate(files):
                    file.rename(bundle.data_file(prefix, shard, len(files)))
                LocalPath(prefix.parent.url).sync()
                (folder / "index").rename(prefix.suffixed(".index"))
                LocalPath(prefix.parent.url).sync()
            finally:
                with suppress(BridgeError):
                    prefix_files.remove_data(prefix, but=prefix_files.shard_count(prefix))

    def _commit_in_bucket(self, prefix: Location, shards: int, records: Sequence[tuple[bytes, bytes]]) -> None:
        files = [bundle.data_file(prefix, shard, shards) for shard in range(shards)]
        for spare in files[self.file_count : -1]:
            spare.write(_FILLER)
        # A writer that commits removes all other data, starting with the reservations.
        is_reserved = files[-1].is_file()
        if not (is_reserved and prefix.suffixed(".index").publish(self._index(shards, records), self.order.overwrite)):
            for file in files:
                file.remove()
            raise DestinationError(f"another writer finished {prefix} first, and its checkpoint stands")
        if prefix_files.shard_count(prefix) == shards:
            prefix_files.remove_data(prefix, but=shards)


def _entries(key: str, name: str, source: Source) -> list[_PlannedEntry]:
    if not isinstance(source, Divided):
        return [_PlannedEntry(key, source, Stored(key, name, source, source.nbytes))]
    own, entries = dict(source.parts), []
    for number, (region, rank) in enumerate(source.writers):
        part = own.get(region) or Elsewhere(regions.extent(region), source.dtype)
        stored = Stored(f"\0{number} {key}", name, part, regions.volume(region) * dtypes.ITEMSIZE[source.dtype])
        entries.append(_PlannedEntry(key, source, stored, region if len(source.writers) > 1 else None, rank))
    return entries


def _groups(entries: Sequence[_PlannedEntry], task_bytes: int) -> list[tuple[int, list[Stored]]]:
    """The entries of each task, after the rank that runs it."""
    if not any(isinstance(entry.whole, Divided) for entry in entries):
        return [(0, group) for group in families.batches([e.stored for e in entries], lambda s: s.nbytes, task_bytes)]
    by_rank: dict[int, list[_PlannedEntry]] = {}
    for entry in entries:
        by_rank.setdefault(entry.rank, []).append(entry)
    # These go by size alone, since each process knows the sources of only its own.
    return [
        (rank, [entry.stored for entry in group])
        for rank in sorted(by_rank)
        for group in families.batches(by_rank[rank], lambda entry: entry.stored.nbytes, task_bytes)
    ]


def _refuse_long_keys(entries: Sequence[_PlannedEntry], where: str) -> None:
    advice = f"its key in TF would be over {limits.NAME_LENGTH:,} bytes; rename it with a rule"
    long = {
        entry.stored.name[:200]: advice
        for entry in entries
        if len(entry.key.encode("utf-8", "replace")) + (_SLICE_KEY_BYTES if entry.region else 0) > limits.NAME_LENGTH
    }
    if long:
        raise MismatchError(f"{where} cannot be written for TF", list(long.items()))


def _check_prefix(prefix: Location, overwrite: bool) -> None:
    index = prefix.suffixed(".index")
    if prefix.is_dir():
        raise DestinationError(f"{prefix} is a folder, and a TF destination is a prefix. Use {prefix}/ckpt")
    if prefix.is_file() or index.is_dir():
        raise destinations.not_a_checkpoint(prefix)
    destinations.check_file(index, overwrite, sstable.is_table)


def _description(checkpoint: CheckpointRecord, keys: Sequence[str]) -> bytes:
    """Empty where the keys and the graph already say everything."""
    tf_keys = tf_keys_of(checkpoint)
    names_follow = tf_keys is not None and tf_keys.names_follow
    has_more = checkpoint.strays or checkpoint.metadata or any(tensor.layout for tensor in checkpoint.tensors)
    has_more = has_more or any(tensor.quantization or tensor.lora_scale for tensor in checkpoint.tensors)
    if names_follow and not has_more:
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
    record.shard, record.offset, record.size, record.crc = shard, offset, stored.nbytes, masked(crc)
    if (tiling := Tiling.of(stored.source.shape, stored.source.dtype)) is not None:
        record.tiles.axis, record.tiles.height, record.tiles.width = tiling.axis, tiling.height, tiling.width
        record.tiles.crcs = base64.b64decode(tile_crcs)
    return record
