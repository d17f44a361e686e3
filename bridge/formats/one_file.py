"""The writer of any format that is one file: a header, then tensors back to back."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from typing import Any

from bridge.core.tensor import TensorRecord
from bridge.formats import destinations, writer_protocol
from bridge.formats.writer_protocol import AppendTensors, Draft, Order, Share, Stored, Task, Writer, Written
from bridge.reads import families
from bridge.storage import links
from bridge.storage.location import Location, Sink
from bridge.storage.task_files import Isolation, TaskFile, receipt_for
from bridge.storage.transaction import FileTransaction


class OneFileWriter(Writer):
    """Writes `header` and then the tensors. `is_same_format` tells whether a file that is there may be replaced."""

    transaction: FileTransaction

    def __init__(
        self, header: bytes, tensors: Sequence[TensorRecord], order: Order, is_same_format: Callable[[Location], bool]
    ) -> None:
        self.header = destinations.readable(header, order.destination)
        self.tensors = tensors
        self.order = order
        self.is_same_format = is_same_format
        self.file = links.followed(order.destination)
        self.transaction = destinations.file_transaction(self.file, self.check)

    def check(self) -> None:
        destinations.check_file(self.file, self.order.overwrite, self.is_same_format)

    def tasks(self, draft: Draft, share: Share) -> Sequence[Task]:
        return share.of(self.tasks_for(self.task_file(draft, self.file)), lambda task: task.nbytes)

    def tasks_for(self, file: TaskFile) -> Sequence[Task]:
        return tasks_that_fill(file, self.header, self.tensors, self.order)

    def commit(self, draft: Draft, written: Written) -> None:
        self.transaction.commit(receipt_for(self.file, written), {})


def tasks_that_fill(
    file: TaskFile, header: bytes, tensors: Sequence[TensorRecord], order: Order
) -> list[AppendTensors]:
    """Several where the driver's threads can share the file, and otherwise one."""
    stored = [Stored(tensor.name, tensor.name, tensor.source, tensor.nbytes) for tensor in tensors]
    groups = [stored]
    if stored and file.isolation is Isolation.NONE and not file.remote:
        groups = families.batches(stored, lambda tensor: tensor.nbytes, order.task_bytes)
    return writer_protocol.back_to_back(file, groups, order, header)


class Appending(io.RawIOBase):
    """A sink as a file that cannot seek. zipfile then puts each member's checksum after its data."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink

    def write(self, data: Any) -> int:
        self.sink.write(data)
        return len(data)
