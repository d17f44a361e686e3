"""The writer of any format that is one file: a header, then tensors back to back."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bridge.core.tensor import TensorRecord
from bridge.formats import destinations, writer_protocol
from bridge.formats.writer_protocol import Draft, Order, Share, Stored, Task, Writer, Written
from bridge.reads import families
from bridge.storage import commits
from bridge.storage.location import Location, Sink
from bridge.storage.paths import locate


class OneFileWriter(Writer):
    def __init__(
        self, header: bytes, tensors: Sequence[TensorRecord], order: Order, is_same_format: Callable[[Location], bool]
    ) -> None:
        self.header, self.order, self.is_same_format = header, order, is_same_format
        self.stored = [Stored(tensor.name, tensor.name, tensor.source, tensor.nbytes) for tensor in tensors]
        order.destination.check_fits(len(header) + sum(tensor.nbytes for tensor in self.stored))

    def check(self) -> None:
        destinations.check_file(self.order.destination, self.order.overwrite, self.is_same_format)

    @contextmanager
    def staged(self) -> Iterator[Draft]:
        with commits.new_file(self.order.destination, self.check) as file:
            yield Draft(file.url)

    def tasks(self, draft: Draft, share: Share) -> Sequence[Task]:
        file, groups = locate(draft.root), [self.stored]
        if self.stored and not (file.remote or self.order.scattered):
            groups = families.batches(self.stored, lambda tensor: tensor.nbytes, self.order.task_bytes)
        return share.of(writer_protocol.back_to_back(file, groups, self.order, self.header), lambda task: task.nbytes)

    def commit(self, draft: Draft, written: Written) -> None:
        """The header went first, so nothing is left to write."""


class Appending(io.RawIOBase):
    """A sink as a file that cannot seek. zipfile then puts each member's checksum after its data."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink

    def write(self, data: Any) -> int:
        self.sink.write(data)
        return len(data)
