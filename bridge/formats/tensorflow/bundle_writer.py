"""Writes a tensor bundle. The index is the commit: until it is in place, the old checkpoint is what opens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

from bridge.core import limits
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, DestinationError, Malformed, MismatchError
from bridge.core.packing import masked
from bridge.core.sources import InMemory, Source, objects
from bridge.formats import description, destinations, writing
from bridge.formats.tensorflow import bundle, messages, object_graph, prefix_files, sstable
from bridge.formats.tensorflow.native import tf_keys_of
from bridge.formats.writing import AppendTensors, Draft, Order, Share, Stored, Writer, Written
from bridge.storage import locks, staging
from bridge.storage.local import LocalPath
from bridge.storage.location import Location
from bridge.storage.paths import locate

_FILLER = b"\0"  # for a shard that no entry uses; some servers refuse an empty object


class BundleWriter(Writer):
    """A draft's root is the prefix. Its token is the staging folder or, in a bucket, the reserved shard count."""

    def __init__(self, checkpoint: CheckpointRecord, order: Order) -> None:
        unsupported = [t for t in checkpoint.tensors if t.source.dtype not in messages.DTYPE_NUMBERS]
        if unsupported:
            problems = [(t.name, f"TF has no {t.source.dtype}; cast it with a rule") for t in unsupported]
            raise MismatchError(f"{checkpoint.path} cannot be written for TF", problems)
        self.order = order
        graph, keys = _graph_and_keys(checkpoint)
        entries = [Stored(key, t.name, t.source, t.nbytes) for key, t in zip(keys, checkpoint.tensors, strict=True)]
        _refuse_long_keys(entries, checkpoint.path)
        if graph is not None:
            source = InMemory(objects([graph], ()))
            entries.append(Stored(object_graph.KEY, object_graph.KEY, source, source.nbytes))
        order.destination.check_fits(max((entry.nbytes for entry in entries), default=0))
        self.groups = writing.batches(entries, lambda entry: entry.nbytes, order.task_bytes) or [[]]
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

    def tasks(self, draft: Draft, share: Share) -> list[AppendTensors]:
        return share.of(self._all_tasks(draft), lambda task: task.nbytes)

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

    def _all_tasks(self, draft: Draft) -> list[AppendTensors]:
        files = self._files(draft)
        if len(files) == 1:
            return writing.back_to_back(files[0], self.groups, self.order)
        return [
            AppendTensors(file, 0, group, self.order.block_bytes)
            for file, group in zip(files, self.groups, strict=True)
        ]

    def _records(self, draft: Draft, crcs: Written) -> list[tuple[bytes, bytes]]:
        shard_of = {file: shard for shard, file in enumerate(self._files(draft))}
        records = []
        for task in self._all_tasks(draft):
            shard, offset = shard_of[task.file], task.offset
            for key, _, source, size in task.tensors:
                records.append(
                    (key.encode("utf-8", "surrogateescape"), _record(source, shard, offset, size, crcs[key]))
                )
                offset += size
        return sorted(records)

    def _index(self, shards: int, records: Sequence[tuple[bytes, bytes]]) -> bytes:
        header = messages.Header(shards=shards, description=self.description)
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


def _refuse_long_keys(entries: Sequence[Stored], where: str) -> None:
    advice = f"its key in TF would be over {limits.NAME_LENGTH:,} bytes; rename it with a rule"
    long = [entry for entry in entries if len(entry.key.encode("utf-8", "replace")) > limits.NAME_LENGTH]
    if long:
        raise MismatchError(f"{where} cannot be written for TF", [(entry.name[:200], advice) for entry in long])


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


def _record(source: Source, shard: int, offset: int, size: int, crc: int) -> bytes:
    entry = messages.Entry(
        dtype=messages.DTYPE_NUMBERS[source.dtype], shard=shard, offset=offset, size=size, crc=masked(crc)
    )
    entry.shape.SetInParent()
    for dim in source.shape:
        entry.shape.dims.add(size=dim)
    return bytes(entry.SerializeToString())
