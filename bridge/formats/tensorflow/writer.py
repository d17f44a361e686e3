"""Writes a tensor bundle. The index is the commit: until it is in place, the old checkpoint is what opens."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from bridge.core.checkpoint import Checkpoint
from bridge.core.errors import BridgeError, DamagedError, DestinationError, MismatchError
from bridge.core.packing import masked
from bridge.core.sources import InMemory, Source, objects
from bridge.formats import description, writing
from bridge.formats.tensorflow import bundle, graph, messages, table
from bridge.formats.writing import AppendTensors, Job
from bridge.storage import staging
from bridge.storage.local import LocalPath
from bridge.storage.location import Location

_FILLER = b"\0"  # for a shard that no entry uses; some servers refuse an empty object
_DATA_SUFFIX = re.compile(r"\.data-\d{5,}-of-(\d{5,})")


def check(checkpoint: Checkpoint, prefix: Location, overwrite: bool) -> None:
    unsupported = [t for t in checkpoint._tensors if t._source.dtype not in messages.DTYPE_NUMBERS]
    if unsupported:
        problems = [(t.name, f"TF has no {t._source.dtype}; cast it with a rule") for t in unsupported]
        raise MismatchError(f"{checkpoint.path} cannot be written for TF", problems)
    _check_destination(prefix, overwrite)


def _check_destination(prefix: Location, overwrite: bool) -> None:
    index = prefix.suffixed(".index")
    if prefix.is_dir():
        raise DestinationError(f"{prefix} is a folder, and a TF destination is a prefix. Use {prefix}/ckpt")
    if prefix.is_file() or index.is_dir():
        raise writing.not_a_checkpoint(prefix)
    if index.is_file():
        if not table.is_table(index):
            raise writing.not_a_checkpoint(index)
        if not overwrite:
            raise writing.taken(prefix)


def write(checkpoint: Checkpoint, prefix: Location, job: Job) -> None:
    check(checkpoint, prefix, job.overwrite)
    contents = _Contents(checkpoint, job, one_file=not (prefix.remote or job.scattered))
    if prefix.remote:
        _write_to_bucket(contents, prefix, job)
        return
    with staging.staging(prefix) as folder:
        files = [folder / str(shard) for shard in range(contents.files)]
        contents.write_data(files)
        with staging.locked(prefix.parent):
            _check_destination(prefix, job.overwrite)  # another writer may have finished first
            in_use = _shard_count(prefix)
            # Data files carry the shard count in their names, so another count leaves the old ones untouched.
            if in_use == len(files):
                files.append(folder / "spare")
                files[-1].write(_FILLER)
            (folder / "index").write(contents.index(len(files)))
            try:
                for shard, file in enumerate(files):
                    file.rename(bundle.data_file(prefix, shard, len(files)))
                LocalPath(prefix.parent.url).sync()
                (folder / "index").rename(prefix.suffixed(".index"))
                LocalPath(prefix.parent.url).sync()
            finally:
                with suppress(BridgeError):
                    remove_data(prefix, but=_shard_count(prefix))


def _write_to_bucket(contents: _Contents, prefix: Location, job: Job) -> None:
    """An unused last shard, created only if absent, reserves a shard count and with it a set of names."""
    in_use = {_shard_count(prefix), *_data_files(prefix).values()}
    shards = contents.files + 1
    while shards in in_use or not bundle.data_file(prefix, shards - 1, shards).publish(_FILLER, replace=False):
        shards += 1
    files = [bundle.data_file(prefix, shard, shards) for shard in range(shards)]
    contents.write_data(files)
    for spare in files[contents.files : -1]:
        spare.write(_FILLER)
    # A writer that commits removes all other data, starting with the reservations.
    if not files[-1].is_file() or not prefix.suffixed(".index").publish(contents.index(shards), job.overwrite):
        for file in files:
            file.remove()
        raise DestinationError(f"another writer finished {prefix} first, and its checkpoint stands")
    if _shard_count(prefix) == shards:
        remove_data(prefix, but=shards)


def _data_files(prefix: Location) -> dict[Location, int]:
    """The data files beside a prefix, each with the shard count in its name."""
    names = prefix.parent.names(f"{prefix.name}.data-")
    found = ((name, _DATA_SUFFIX.fullmatch(name, len(prefix.name))) for name in names)
    return {prefix.parent / name: int(suffix[1]) for name, suffix in found if suffix}


def remove_data(prefix: Location, but: int | None = None) -> None:
    for file, shards in reversed(_data_files(prefix).items()):
        if shards != but and file.is_file():
            file.remove()


def _header(prefix: Location) -> Any:
    """An empty one where there is no index, or a damaged one, which may be overwritten too."""
    index = prefix.suffixed(".index")
    with suppress(ValueError, LookupError, StopIteration, DamagedError):
        _, header = next(table.read_block(index, table.block_handles(index)[0][1]))
        return messages.parse(messages.Header, header)
    return messages.Header()


def _shard_count(prefix: Location) -> int:
    return int(_header(prefix).shards)


def is_ours(prefix: Location) -> bool:
    return bool(_header(prefix).HasField("description"))


class _Contents:
    """The entries of a bundle, and the tasks that write their bytes."""

    def __init__(self, checkpoint: Checkpoint, job: Job, one_file: bool) -> None:
        self.job, self.one_file = job, one_file
        object_graph, keys = _graph_and_keys(checkpoint)
        entries = [(key, t.name, t._source) for key, t in zip(keys, checkpoint._tensors, strict=True)]
        if object_graph:
            entries.append((graph.KEY, graph.KEY, InMemory(objects([object_graph], ()))))
        sized = [(key, name, source, source.nbytes) for key, name, source in entries]
        self.groups = writing.batches(sized, lambda entry: entry[3], job.task_bytes) or [[]]
        self.files = 1 if one_file else len(self.groups)
        self.records: list[tuple[bytes, bytes]] = []
        self.description = b""
        if not checkpoint._tf_names or any(tensor.layout for tensor in checkpoint._tensors):
            described = description.describe(checkpoint)
            described["tf_names"] = checkpoint._tf_names
            for entry, key in zip(described["tensors"], keys, strict=True):
                entry["key"] = key
            self.description = description.dumps(described)

    def write_data(self, files: Sequence[Location]) -> None:
        tasks: list[AppendTensors] = []
        for number, group in enumerate(self.groups):
            tensors = [(name, source) for _, name, source, _ in group]
            task = AppendTensors(files[0], 0, tensors, sum(entry[3] for entry in group), self.job.block_bytes)
            if tasks and self.one_file:
                task = replace(task, offset=tasks[-1].offset + tasks[-1].nbytes)
            tasks.append(task if self.one_file else replace(task, file=files[number]))
        for number, (task, crcs) in enumerate(zip(tasks, self.job.run(tasks), strict=True)):
            offset = task.offset
            for (key, _, source, size), crc in zip(self.groups[number], crcs, strict=True):
                record = _record(source, 0 if self.one_file else number, offset, size, crc)
                self.records.append((key.encode("utf-8", "surrogateescape"), record))
                offset += size

    def index(self, shards: int) -> bytes:
        header = messages.Header(shards=shards, description=self.description)
        header.version.producer = bundle.VERSION
        return table.build([(b"", header.SerializeToString()), *sorted(self.records)])


def _graph_and_keys(checkpoint: Checkpoint) -> tuple[bytes, list[str]]:
    if checkpoint._tf_graph is not None:
        return checkpoint._tf_graph, [tensor.key for tensor in checkpoint._tensors]
    try:
        object_graph, keys = graph.for_tree(checkpoint)
        if any(key[0] == "\0" for key in keys):
            raise ValueError("a name starts with a zero byte, which TF keeps for slices")
    except ValueError as error:
        raise BridgeError(f"{checkpoint.path} cannot be written for TF: {error}. Rename it") from error
    return object_graph, keys


def _record(source: Source, shard: int, offset: int, size: int, crc: int) -> bytes:
    entry = messages.Entry(
        dtype=messages.DTYPE_NUMBERS[source.dtype], shard=shard, offset=offset, size=size, crc=masked(crc)
    )
    entry.shape.SetInParent()
    for dim in source.shape:
        entry.shape.dims.add(size=dim)
    return bytes(entry.SerializeToString())
