"""Writes a Keras file as a copy of its template, with other bytes where the template has its tensors."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

from bridge.core.cancellation import Tick
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, DestinationError, damaged
from bridge.core.lazy import np
from bridge.core.sources import Source, raw_bytes
from bridge.core.tensor import TensorRecord, reading
from bridge.formats import destinations
from bridge.formats.keras import METADATA, WEIGHTS
from bridge.formats.keras.keras_file import KerasFile
from bridge.formats.one_file import Appending, OneFileWriter
from bridge.formats.writer_protocol import Draft, FileTask, Order, Share, Stored, Task, Writer, Written
from bridge.reads import planned_scans
from bridge.storage import commits
from bridge.storage.extents import Extent, ExtentRange
from bridge.storage.location import Location, Sink
from bridge.storage.task_files import TaskFile, receipt_for
from bridge.storage.transaction import FolderTransaction

_SUFFIXES = (".keras", ".weights.h5", ".h5", ".hdf5", ".weights.json")


class _Patch(NamedTuple):
    """A tensor, and where in the HDF5 file its bytes go."""

    offset: int
    tensor: Stored


@dataclass(frozen=True)
class _WriteFile(FileTask):
    """The template's HDF5 file with patches over it. With `members`, an archive of those, which hold that file."""

    file: TaskFile
    weights: Extent
    patches: Sequence[_Patch]
    members: Mapping[str, Extent]
    block_bytes: int

    @property
    def items(self) -> Sequence[Stored]:
        return [patch.tensor for patch in self.patches]

    def __call__(self, tick: Tick) -> Written:
        written: dict[str, Any] = {}
        with self.file.sink(written, 0, min(self.block_bytes, self.nbytes)) as sink:
            if self.members:
                self._write_archive(sink, tick)
            else:
                self._write_weights(sink, tick)
        return written

    def _write_archive(self, sink: Sink, tick: Tick) -> None:
        with zipfile.ZipFile(Appending(sink), "w") as zipped:
            for name, member in self.members.items():
                info = zipfile.ZipInfo(name)
                info.file_size = member.size  # which tells whether it needs ZIP64
                with zipped.open(info, "w") as stream:
                    if name == WEIGHTS:
                        self._write_weights(cast(Sink, stream), tick)
                    else:
                        _copy(member, 0, member.size, cast(Sink, stream))

    def _write_weights(self, sink: Sink, tick: Tick) -> None:
        at = 0
        for offset, tensor in self.patches:
            _copy(self.weights, at, offset, sink)
            with reading(tensor.name):
                for block in planned_scans.scan(tensor.source, tensor.blocks(self.block_bytes)):
                    sink.write(raw := raw_bytes(block))
                    tick(raw.size)
            at = offset + tensor.nbytes
        _copy(self.weights, at, self.weights.size, sink)


def _copy(extent: Extent, start: int, stop: int, sink: Sink) -> None:
    for block in extent.blocks(start, stop):
        sink.write(block)


def planned(checkpoint: CheckpointRecord, order: Order, is_keras: Callable[[Location], bool]) -> Writer:
    """An archive or a folder can give either an archive or a `.weights.h5`. The destination's suffix says which."""
    model, template = checkpoint.native, order.template
    assert template is not None
    if not isinstance(model, KerasFile):
        raise BridgeError(f"rules have renamed the tensors of the template {template}. Give its path as like=")
    patches = _patches(checkpoint, model, template)
    task = partial(_WriteFile, weights=model.weights, patches=patches, members={}, block_bytes=order.block_bytes)
    own = ".keras" if model.members else ".weights.h5" if model.is_by_position else ".h5"
    asked = _suffix_of(order.destination)
    if asked == ".weights.h5" and model.is_by_position:
        return _FileWriter(task, order, is_keras)
    if asked not in ("", own, _suffix_of(template)):
        raise DestinationError(
            f"{order.destination} would be a {own} file, as its template is, and Keras goes by a file's suffix. "
            f"End its name in {own}, or use a {asked} template"
        )
    if not asked and checkpoint.format == "keras_folder":
        return _FolderWriter(task, order, model.members)
    return _FileWriter(partial(task, members=model.members), order, is_keras)


class _FileWriter(OneFileWriter):
    """The writer of an archive or an HDF5 file."""

    def __init__(self, task: Callable[[TaskFile], Task], order: Order, is_keras: Callable[[Location], bool]) -> None:
        super().__init__(b"", (), order, is_keras)
        self.task = task

    def tasks_for(self, file: TaskFile) -> Sequence[Task]:
        return [self.task(file)]


class _FolderWriter(Writer):
    """The writer of an unzipped archive."""

    transaction: FolderTransaction

    def __init__(self, task: Callable[[TaskFile], Task], order: Order, members: Mapping[str, Extent]) -> None:
        self.task = task
        self.order = order
        self.members = members
        self.weights = order.destination / WEIGHTS
        self.transaction = destinations.folder_transaction(order.destination, self.check)

    def check(self) -> None:
        order = self.order
        destinations.check_folder(order.destination, order.overwrite, self._strangers, lambda got: METADATA not in got)

    def _strangers(self, folder: Location) -> list[str]:
        """Keras records nowhere which assets it wrote, so only those that the template has too are the model's."""
        folder = commits.standing_for(folder)
        names = commits.contents(folder)
        if WEIGHTS not in names:
            return names
        return sorted(path for path in folder.files() if path not in self.members and not commits.is_bookkeeping(path))

    def tasks(self, draft: Draft, share: Share) -> Sequence[Task]:
        return share.of([self.task(self.task_file(draft, self.weights))], lambda task: task.nbytes)

    def commit(self, draft: Draft, written: Written) -> None:
        self.transaction.add(WEIGHTS, receipt_for(self.weights, written))
        for name, member in self.members.items():
            if name != WEIGHTS:
                with self.transaction.file(name).sink() as sink:
                    _copy(member, 0, member.size, sink)
        self.transaction.commit(METADATA)


def _suffix_of(file: Location) -> str:
    return next((suffix.replace(".hdf5", ".h5") for suffix in _SUFFIXES if file.name.lower().endswith(suffix)), "")


def _patches(checkpoint: CheckpointRecord, model: KerasFile, template: Location) -> list[_Patch]:
    stored, patches, end = {entry.key: entry.source for entry in model.entries}, [], 0
    for tensor in checkpoint.tensors:
        own = stored[tensor.key]
        if isinstance(own, ExtentRange) and (own.shape, own.dtype) == (tensor.shape, tensor.source.dtype):
            own.check_size()
            if own.nbytes:
                patches.append(_Patch(own.offset, Stored(tensor.key, tensor.name, tensor.source, own.nbytes)))
        elif not _is_unchanged(tensor, own):
            raise BridgeError(
                f"the template {template} holds {tensor.name!r} compressed, as strings or in some other way "
                "that cannot be written over. Load the template with Keras, and save it again"
            )
    patches.sort(key=lambda patch: patch.offset)
    for offset, (_, name, _, nbytes) in patches:
        if offset < end:
            raise damaged(template, f"{name!r} shares its bytes with another tensor")
        end = offset + nbytes
    return patches


def _is_unchanged(tensor: TensorRecord, own: Source) -> bool:
    return tensor.source is own or (own.dtype == "string" and np.array_equal(tensor.read(), own.read()))
