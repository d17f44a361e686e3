"""Writes an .npz archive as `numpy.savez` does, but a block at a time."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bridge.core import limits
from bridge.core.cancellation import Tick
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, MismatchError
from bridge.core.lazy import np
from bridge.core.sources import raw_bytes
from bridge.core.tensor import Kind, TensorRecord, reading
from bridge.formats import tensor_marks
from bridge.formats.npy import npy_record
from bridge.formats.one_file import Appending, OneFileWriter
from bridge.formats.writer_protocol import FileTask, Order, Stored, Task, Written
from bridge.reads import planned_scans
from bridge.storage.location import Location
from bridge.storage.task_files import TaskFile


class NpzWriter(OneFileWriter):
    """The writer of an .npz archive."""

    def __init__(self, checkpoint: CheckpointRecord, order: Order, is_same_format: Callable[[Location], bool]) -> None:
        if problems := [(tensor.name, problem) for tensor in checkpoint.tensors if (problem := _problem(tensor))]:
            raise MismatchError(f"{checkpoint.path} cannot be written as npz", problems)
        if not checkpoint.tensors and not order.destination.name.endswith(".npz"):
            raise BridgeError(f"{checkpoint.path} has no tensors, and an empty npz opens only if its name ends in .npz")
        super().__init__(b"", checkpoint.tensors, order, is_same_format)
        self.comments = [tensor_marks.encoded(marks) if marks else b"" for marks in tensor_marks.alone(checkpoint)]

    def tasks_for(self, file: TaskFile) -> Sequence[Task]:
        """One task, since the list of members at the end needs every checksum."""
        return [_WriteArchive(file, self.tensors, self.comments, self.order.block_bytes)]


def _problem(tensor: TensorRecord) -> str | None:
    if re.search("[\0\ud800-\udfff]", tensor.name):
        return "a zip file cannot hold this name; rename it with a rule"
    if tensor.name.count("/") >= limits.NESTING:
        return f"its slashes would nest it over {limits.NESTING} deep; rename it with a rule"
    if tensor.source.dtype == "string":
        if any(item.endswith(b"\0") for item in tensor.read().flat):
            return "NumPy drops the zero bytes at the end of a string; leave it out with --exclude"
    elif npy_record.descr_of(tensor.source.dtype) is None:
        return f"npz has no {tensor.source.dtype}; leave it out with --exclude, or cast it with a rule"
    return None


@dataclass(frozen=True)
class _WriteArchive(FileTask):
    """The whole archive."""

    file: TaskFile
    tensors: Sequence[TensorRecord]
    comments: Sequence[bytes]  # NumPy ignores a member's comment, so that is where its marks go
    block_bytes: int

    @property
    def items(self) -> Sequence[Stored]:
        return [Stored(tensor.name, tensor.name, tensor.source, tensor.nbytes) for tensor in self.tensors]

    def __call__(self, tick: Tick) -> Written:
        written: dict[str, Any] = {}
        with self.file.sink(written, 0, self.block_bytes) as sink, zipfile.ZipFile(Appending(sink), "w") as archive:
            for tensor, comment in zip(self.tensors, self.comments, strict=True):
                info = zipfile.ZipInfo(f"{tensor.name}.npy")
                info.comment = comment
                with archive.open(info, "w", force_zip64=True) as member:
                    self._write(tensor, member.write, tick)
        return written

    def _write(self, tensor: TensorRecord, write: Callable[[Any], int], tick: Tick) -> None:
        source = tensor.source
        if (descr := npy_record.descr_of(source.dtype)) is None:
            values = tensor.read()
            strings = np.array(tensor.as_saved(values)) if tensor.kind is Kind.STR else values.astype(bytes)
            write(npy_record.header_for(strings.dtype.str, strings.shape) + strings.tobytes())
            tick(tensor.nbytes)
            return
        write(npy_record.header_for(descr, source.shape))
        with reading(tensor.name):
            for block in planned_scans.scan(source, source.slabs(self.block_bytes)):
                tick(write(raw_bytes(block).data))
