"""The writers of safetensors. Either replaces both forms, since loaders prefer a whole file to an index."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, DeniedError, Malformed
from bridge.formats import destinations, one_file
from bridge.formats.one_file import OneFileWriter
from bridge.formats.safetensors import header, metadata_entries, shard_files
from bridge.formats.safetensors.shard_files import ShardFiles
from bridge.formats.writer_protocol import Draft, Order, Share, Task, Writer, Written
from bridge.reads import families
from bridge.storage import links
from bridge.storage.location import Location
from bridge.storage.task_files import receipt_for
from bridge.storage.transaction import FileTransaction, OtherForm


class WholeFileWriter(OneFileWriter):
    """The writer of one file, which takes the place of any shards of that name."""

    alias: Location | None = None

    def __init__(self, checkpoint: CheckpointRecord, order: Order, is_safetensors: Callable[[Location], bool]) -> None:
        header.refuse_unwritable(checkpoint)
        metadata = metadata_entries.for_transformers(checkpoint) | metadata_entries.ours(checkpoint)
        super().__init__(*header.laid_out(checkpoint.tensors, metadata), order, is_safetensors)
        self.files = shard_files.of_one_file(self.file)
        if self.files.whole != self.file:  # the index is a link, and the file goes beside the shards that it replaces
            self.alias = self.file
            self.file = self.files.whole
        index = OtherForm(self.files.index, is_preferred=False)
        self.transaction = destinations.file_transaction(self.file, self.check, self._replaced_shards, index)

    def check(self) -> None:
        super().check()
        with suppress(DeniedError):  # a bucket's policy may open one object alone
            destinations.check_file(self.files.index, self.order.overwrite, _is_json)

    def commit(self, draft: Draft, written: Written) -> None:
        if self.alias is None:
            super().commit(draft, written)
            return
        old_links = [self.alias, ShardFiles(self.alias).index, *ShardFiles(self.alias.parent / self.file.name).shards()]
        with links.renewed({self.alias: self.file}, lambda: old_links):
            super().commit(draft, written)

    def _replaced_shards(self) -> list[Location]:
        with suppress(DeniedError):
            if self.files.index.is_file():
                return self.files.shards()
        return [self.files.folder / name for name in self.transaction.leftovers() if self.files.is_shard(name)]


class ShardWriter(Writer):
    """The writer of shards, which their index commits. The draft's token is in their names.

    Locally it is empty, unless an old checkpoint still needs the plain names.
    """

    transaction: FileTransaction

    def __init__(
        self, checkpoint: CheckpointRecord, order: Order, shard_bytes: int, is_safetensors: Callable[[Location], bool]
    ) -> None:
        header.refuse_unwritable(checkpoint)
        self.checkpoint = checkpoint
        self.order = order
        self.is_safetensors = is_safetensors
        self.files = files = shard_files.behind(shard_files.as_typed(order.destination))
        self.groups = families.batches(checkpoint.tensors, lambda tensor: tensor.nbytes, shard_bytes)
        self.metadata = metadata_entries.for_transformers(checkpoint)
        whole = OtherForm(files.whole, is_preferred=True)
        self.transaction = destinations.file_transaction(files.index, self.check, files.shards, whole, files.is_shard)

    def check(self) -> None:
        files, overwrite = self.files, self.order.overwrite
        if files.folder.is_file():
            raise destinations.not_a_checkpoint(files.folder)
        destinations.check_file(files.index, overwrite, _is_json)
        destinations.check_file(files.whole, overwrite, self.is_safetensors)
        for shard in self._plain_shards():
            destinations.check_file(shard, overwrite, self.is_safetensors)

    def _plain_shards(self) -> list[Location]:
        """Those that are there, and not known for the leftovers of a write of ours."""
        leftovers = self.transaction.leftovers()
        shards = [shard for shard in self.files.shards() if not self.files.has_token(shard)]
        return [shard for shard in shards if shard.name not in leftovers]

    def token(self) -> str:
        if not self.files.folder.remote:
            in_use = {*_listed_in(self.files.index), *(shard.name for shard in self._plain_shards())}
            if not any(shard.name in in_use for shard in self.files.numbered(len(self.groups), "")):
                return ""
        return f"-{self.transaction.token}"

    def tasks(self, draft: Draft, share: Share) -> Sequence[Task]:
        tasks: list[Task] = []
        for shard, group in zip(self.files.numbered(len(self.groups), draft.token), self.groups, strict=True):
            start, tensors = header.laid_out(group, self.metadata)
            tasks += one_file.tasks_that_fill(self.task_file(draft, shard), start, tensors, self.order)
        return share.of(tasks, lambda task: task.nbytes)

    def commit(self, draft: Draft, written: Written) -> None:
        shards = self.files.numbered(len(self.groups), draft.token)
        index = destinations.readable(self._index_of(shards), self.files.index)
        data = {shard: receipt_for(shard, written) for shard in shards}
        alias = ShardFiles(shard_files.as_typed(self.order.destination))
        if not links.is_link(alias.index):
            self.transaction.commit(index, data)
            return
        aliases = {alias.folder / shard.name: shard for shard in shards}
        with links.renewed(aliases, ShardFiles(alias.folder / self.files.whole.name).shards):
            self.transaction.commit(index, data)

    def _index_of(self, shards: Sequence[Location]) -> bytes:
        shard_of: dict[str, str] = {}
        for shard, group in zip(shards, self.groups, strict=True):
            shard_of |= {tensor.name: shard.name for tensor in group}
        total = sum(tensor.nbytes for tensor in self.checkpoint.tensors)
        index = {"weight_map": shard_of, "metadata": {"total_size": total, **metadata_entries.ours(self.checkpoint)}}
        return json.dumps(index, indent=2).encode()


def _is_json(file: Location) -> bool:
    return file.head().lstrip().startswith(b"{")


def _listed_in(index: Location) -> Collection[str]:
    """Nothing where there is no index, or a damaged one, which may be overwritten too."""
    with suppress(BridgeError, Malformed, UnicodeError):
        return set(header.load_index(index)["weight_map"].values())
    return ()
