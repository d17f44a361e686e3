"""The writer of a TF prefix. The index is the commit: until it is in place, the old checkpoint is what opens."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import DestinationError
from bridge.formats import destinations
from bridge.formats.tensorflow import bundle, prefix_files, sstable, state_file, tf_files
from bridge.formats.tensorflow.bundle_plan import BundlePlan
from bridge.formats.writer_protocol import Draft, Order, Share, Task, Writer, Written
from bridge.storage import links
from bridge.storage.location import Location
from bridge.storage.task_files import receipt_for
from bridge.storage.transaction import Content, FileTransaction

_FILLER = b"\0"  # for a shard that no entry uses


class BundleWriter(Writer):
    """Data files have the count of shards in their names, so another count leaves the old ones untouched.

    That count is the draft's token.
    """

    transaction: FileTransaction

    def __init__(self, checkpoint: CheckpointRecord, order: Order) -> None:
        self.order = order
        self.plan = BundlePlan(checkpoint, order)
        self.prefix = prefix_files.behind(order.destination)
        self.shards = 0
        self.transaction = destinations.file_transaction(
            self.prefix.suffixed(".index"),
            self.check,
            self._removable,
            is_data_file=partial(prefix_files.is_data_file, self.prefix),
        )

    def check(self) -> None:
        prefix, index = self.prefix, self.transaction.destination
        if prefix.is_dir():
            raise DestinationError(f"{prefix} is a folder, and a TF destination is a prefix. Use {prefix}/ckpt")
        if prefix.is_file() or index.is_dir():
            raise destinations.not_a_checkpoint(prefix)
        destinations.check_file(index, self.order.overwrite, sstable.is_table)
        state = self.order.destination.parent / tf_files.STATE_FILE
        if self.order.is_step and (state.is_dir() or not state_file.is_state(state)):
            raise DestinationError(f"{state} is not TF's list of steps, which needs that name. Use another folder")

    def token(self) -> str:
        needed = self.plan.file_count
        if self.prefix.remote:
            self.shards = prefix_files.reserve(self.prefix, needed + 1)
        else:
            self.shards = needed + 1 if prefix_files.shard_count(self.prefix) == needed else needed
        return str(self.shards)

    def _removable(self) -> list[Location]:
        """In a bucket counts only rise, and one above ours may be taken again once its files are gone."""
        found = prefix_files.data_files(self.prefix)
        return [file for file, shards in found.items() if shards <= self.shards or not file.remote]

    def _files(self, draft: Draft) -> list[Location]:
        return [bundle.data_file(self.prefix, shard, int(draft.token)) for shard in range(self.plan.file_count)]

    def tasks(self, draft: Draft, share: Share) -> Sequence[Task]:
        return self.plan.tasks([self.task_file(draft, file) for file in self._files(draft)], share)

    def commit(self, draft: Draft, written: Written) -> None:
        data: dict[Location, Content] = {file: receipt_for(file, written) for file in self._files(draft)}
        index = self.plan.index(self.shards, written)
        last = bundle.data_file(self.prefix, self.shards - 1, self.shards)
        if last.remote:
            self.transaction.commit(index, data, reserved=[last])
            return
        data.setdefault(last, _FILLER)
        alias = links.followed(self.order.destination)  # it differs from the prefix if its index is a link
        aliases = {alias.suffixed(file.name.removeprefix(self.prefix.name)): file for file in data}
        with links.renewed(aliases, lambda: list(prefix_files.data_files(alias))):
            self.transaction.commit(index, data)
