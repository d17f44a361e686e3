"""Writes safetensors in shards. The index is the commit: until it is in place, the old checkpoint is what opens."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, DestinationError, parsing
from bridge.formats import destinations, shard_index
from bridge.formats.one_file import OneFileWriter
from bridge.formats.safetensors import header, metadata_entries
from bridge.formats.writer_protocol import Draft, Order, Share, Task, Writer, Written
from bridge.reads import families
from bridge.storage import locks, staging
from bridge.storage.local import LocalPath
from bridge.storage.location import Location
from bridge.storage.paths import locate

_SUFFIX = ".safetensors"


class ShardWriter(Writer):
    """A draft's root is the folder that tasks write in, and its token is in the names that they write.

    Local shards lose the token as they move into place, unless an old checkpoint still needs the plain names.
    """

    def __init__(
        self, checkpoint: CheckpointRecord, order: Order, shard_bytes: int, is_safetensors: Callable[[Location], bool]
    ) -> None:
        header.refuse_unwritable(checkpoint)
        self.checkpoint, self.order, self.is_safetensors = checkpoint, order, is_safetensors
        self.whole = _unsharded(order.destination)
        self.folder, self.stem = self.whole.parent, self.whole.name.removesuffix(_SUFFIX)
        self.index = self.whole.suffixed(shard_index.SUFFIX)
        self.groups = families.batches(checkpoint.tensors, lambda tensor: tensor.nbytes, shard_bytes)
        for group in self.groups:
            order.destination.check_fits(sum(tensor.nbytes for tensor in group))
        self.metadata = metadata_entries.for_transformers(checkpoint)

    def check(self) -> None:
        if self.folder.is_file():
            raise destinations.not_a_checkpoint(self.folder)
        shards = self._shards_there()
        for file in (self.index, self.whole, *shards):
            if any(source.contains(file) for source in map(locate, self.checkpoint.footprint)):
                raise DestinationError(
                    f"{file} is part of the source, and a source is never modified. Choose another destination"
                )
        overwrite = self.order.overwrite
        destinations.check_file(self.index, overwrite, lambda file: file.head().lstrip().startswith(b"{"))
        # Loaders prefer an unsharded file to an index, so one cannot stay. A shard with a token is a dead write's.
        for file in (self.whole, *(shard for shard, has_token in shards.items() if not has_token)):
            destinations.check_file(file, overwrite, self.is_safetensors)

    @contextmanager
    def staged(self) -> Iterator[Draft]:
        self.check()
        token = f"-{os.urandom(4).hex()}"
        if self.folder.remote:
            with self._removing_on_failure(self._names(token)):
                yield Draft(self.folder.url, token)
        else:
            with staging.staging(self.index) as folder:
                yield Draft(folder.url, token)

    def tasks(self, draft: Draft, share: Share) -> Sequence[Task]:
        tasks: list[Task] = []
        for name, group in zip(self._names(draft.token), self.groups, strict=True):
            start, tensors = header.laid_out(group, self.metadata)
            shard = OneFileWriter(start, tensors, self.order, self.is_safetensors)
            tasks += shard.tasks(Draft((locate(draft.root) / name).url), Share())
        return share.of(tasks, lambda task: task.nbytes)

    def commit(self, draft: Draft, written: Written) -> None:
        with locks.locked(self.folder):
            if self.folder.remote:
                self._publish(self._names(draft.token))
            else:
                self._commit_locally(draft)
            self._remove_unlisted([self.whole, *self._shards_there()])

    def _commit_locally(self, draft: Draft) -> None:
        staging.check_intact(LocalPath(draft.root))
        self.check()  # another writer may have finished first
        staged, names = self._names(draft.token), self._names("")
        if any((self.folder / name).is_file() for name in names):
            names = staged
        with self._removing_on_failure(names):
            for old, new in zip(staged, names, strict=True):
                (LocalPath(draft.root) / old).rename(self.folder / new)
            LocalPath(self.folder.url).sync()
            self._publish(names)

    def _publish(self, names: Sequence[str]) -> None:
        is_whole = all((self.folder / name).is_file() for name in names)  # a writer that commits removes the others'
        if not (is_whole and self.index.publish(self._index_of(names), self.order.overwrite)):
            raise DestinationError(f"another writer finished {self.index} first, and its checkpoint stands")

    @contextmanager
    def _removing_on_failure(self, names: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(BridgeError):
                self._remove_unlisted([self.folder / name for name in names])
            raise

    def _names(self, token: str) -> list[str]:
        count = len(self.groups)
        return [f"{self.stem}{token}-{number:05d}-of-{count:05d}{_SUFFIX}" for number in range(1, count + 1)]

    def _index_of(self, names: Sequence[str]) -> bytes:
        total = sum(tensor.nbytes for tensor in self.checkpoint.tensors)
        shard_of = {tensor.name: name for name, group in zip(names, self.groups, strict=True) for tensor in group}
        index = {"weight_map": shard_of, "metadata": {"total_size": total, **metadata_entries.ours(self.checkpoint)}}
        return json.dumps(index, indent=2).encode()

    def _shards_there(self) -> dict[Location, bool]:
        """Each with whether its name has a token."""
        pattern = re.compile(re.escape(self.stem) + r"(-[0-9a-f]{8})?-\d{5,}-of-\d{5,}" + re.escape(_SUFFIX))
        found = filter(None, map(pattern.fullmatch, self.folder.names(self.stem)))
        return {self.folder / name[0]: bool(name[1]) for name in found}

    def _remove_unlisted(self, files: Sequence[Location]) -> None:
        with parsing(self.index):
            listed = set(header.load_index(self.index)["weight_map"].values()) if self.index.is_file() else set()
        for file in files:
            if file.name not in listed and file.is_file():
                file.remove()


def _unsharded(destination: Location) -> Location:
    """The file that the shards stand for. A destination may name it, its index or its folder."""
    name = destination.name.removesuffix(shard_index.SUFFIX)
    return destination.parent / name if name.endswith(_SUFFIX) else destination / f"model{_SUFFIX}"
