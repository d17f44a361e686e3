"""Writes a SavedModel: new variables, in a copy of a template's other files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import DamagedError, parsing
from bridge.core.sources import BLOCK_BYTES
from bridge.formats import destinations
from bridge.formats.tensorflow import bundle, protobufs, spare_copies, tf_files
from bridge.formats.tensorflow.bundle_plan import BundlePlan
from bridge.formats.tensorflow.farm_hash import fingerprint64
from bridge.formats.writer_protocol import Draft, Order, Share, Task, Writer, Written
from bridge.storage import commits
from bridge.storage.location import Location
from bridge.storage.task_files import receipt_for
from bridge.storage.transaction import FolderTransaction

_MOST_DEPTH = 32


class SavedModelWriter(Writer):
    """The writer of a SavedModel. In a bucket, the graph is what makes the folder one."""

    transaction: FolderTransaction

    def __init__(self, checkpoint: CheckpointRecord, order: Order) -> None:
        self.order = order
        self.plan = BundlePlan(spare_copies.renewed(checkpoint), order)
        self.prefix = order.destination / tf_files.VARIABLES
        shards = self.plan.file_count
        self.files = [bundle.data_file(self.prefix, shard, shards) for shard in range(shards)]
        self.transaction = destinations.folder_transaction(order.destination, self.check)

    def check(self) -> None:
        strangers = partial(tf_files.strangers_in_saved_model, template=self.order.template)
        destinations.check_folder(self.order.destination, self.order.overwrite, strangers, _has_no_graph)

    def tasks(self, draft: Draft, share: Share) -> Sequence[Task]:
        return self.plan.tasks([self.task_file(draft, file) for file in self.files], share)

    def commit(self, draft: Draft, written: Written) -> None:
        template, variables = self.order.template, self.prefix.parent.name
        assert template is not None
        for file in self.files:
            self.transaction.add(f"{variables}/{file.name}", receipt_for(file, written))
        index = self.plan.index(len(self.files), written)
        self.transaction.write({f"{tf_files.VARIABLES}.index": index})
        names = set(commits.contents(template)) - {variables, ".git"}
        for name in names:
            if name == tf_files.FINGERPRINT:
                self.transaction.write({name: _fingerprint(template / name, index)})
            else:
                self._copy(template, name)
        graph = next(name for name in tf_files.GRAPHS if name in names)
        self.transaction.commit(graph, lambda path: path.startswith(tf_files.VARIABLES))

    def _copy(self, template: Location, path: str) -> None:
        source = template / path
        size = source.size()
        if size is not None:
            source.refuse_pointer(source.head())
            with self.transaction.file(path).sink() as sink:
                for offset in range(0, size, BLOCK_BYTES):
                    sink.write(source.read_range(offset, min(BLOCK_BYTES, size - offset)))
        elif path.count("/") > _MOST_DEPTH or not source.is_dir():
            raise DamagedError(f"{source} is a broken or circular link. Mend the template")
        else:
            self.transaction.make_dir(path)
            for name in source.names():
                self._copy(template, f"{path}/{name}")


def _has_no_graph(entries: Sequence[str]) -> bool:
    return not any(graph in entries for graph in tf_files.GRAPHS)


def _fingerprint(old: Location, index: bytes) -> bytes:
    """TF loads a stale one without a word, and tools then take the new model for the old."""
    with parsing(old):
        fingerprint = protobufs.parse(protobufs.Fingerprint, old.read())
    fingerprint.checkpoint_hash = fingerprint64(index)
    fingerprint.uuid = str(int.from_bytes(os.urandom(8)))
    return bytes(fingerprint.SerializeToString())
