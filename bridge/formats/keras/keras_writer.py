"""Writes a Keras file as a copy of its template, with other bytes where the template has its tensors."""

from __future__ import annotations

import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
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

    def task(file: TaskFile, weights: Extent = model.weights, is_zipped: bool = False) -> Task:
        return _WriteFile(file, weights, patches[weights], model.members if is_zipped else {}, order.block_bytes)

    own = ".keras" if model.members else ".weights.h5" if model.is_by_position else ".h5"
    asked = _suffix_of(order.destination)
    if not asked and checkpoint.format in ("keras_folder", "keras_shards"):
        return _FolderWriter(task, order, model)
    if list(model.parts) != [WEIGHTS]:
        raise DestinationError(
            f"the template {template} has its weights in several files, so the output is a folder of them. "
            f"Name one that does not end in {asked}"
        )
    if asked == ".weights.h5" and model.is_by_position:
        return _FileWriter(task, order, is_keras)
    if asked not in ("", own, _suffix_of(template)):
        raise DestinationError(
            f"{order.destination} would be a {own} file, as its template is, and Keras goes by a file's suffix. "
            f"End its name in {own}, or use a {asked} template"
        )
    return _FileWriter(partial(task, is_zipped=True), order, is_keras)


class _FileWriter(OneFileWriter):
    """The writer of an archive or an HDF5 file."""

    def __init__(self, task: Callable[[TaskFile], Task], order: Order, is_keras: Callable[[Location], bool]) -> None:
        super().__init__(b"", (), order, is_keras)
        self.task = task

    def tasks_for(self, file: TaskFile) -> Sequence[Task]:
        return [self.task(file)]


class _FolderWriter(Writer):
    """The writer of an unzipped archive, a preset, or shards with their index."""

    transaction: FolderTransaction

    def __init__(self, task: Callable[[TaskFile, Extent], Task], order: Order, template: KerasFile) -> None:
        self.task = task
        self.order = order
        self.members = template.members
        self.parts = template.parts
        self.marker = METADATA if METADATA in self.members else next(iter(self.members))  # or the index
        if nested := [name for name in self.parts if "/" in name or "\\" in name]:
            raise BridgeError(f"the template {order.template} has a shard in another folder: {nested[0]}")
        self.transaction = destinations.folder_transaction(order.destination, self.check)

    def check(self) -> None:
        order = self.order
        destinations.check_folder(
            order.destination, order.overwrite, self._strangers, lambda entries: self.marker not in entries
        )

    def _strangers(self, folder: Location) -> list[str]:
        """Keras records nowhere which assets it wrote, so only those that the template has too are the model's."""
        folder = commits.standing_for(folder)
        names = commits.contents(folder)
        if set(self.parts).isdisjoint(names):
            return names
        return sorted(path for path in folder.files() if path not in self.members and not commits.is_bookkeeping(path))

    def tasks(self, draft: Draft, share: Share) -> Sequence[Task]:
        files = {name: self.task_file(draft, self.order.destination / name) for name in self.parts}
        return share.of([self.task(file, self.members[name]) for name, file in files.items()], lambda task: task.nbytes)

    def commit(self, draft: Draft, written: Written) -> None:
        for name, member in self.members.items():
            if name in self.parts:
                self.transaction.add(name, receipt_for(self.order.destination / name, written))
            else:
                with self.transaction.file(name).sink() as sink:
                    _copy(member, 0, member.size, sink)
        self.transaction.commit(self.marker)


def _suffix_of(file: Location) -> str:
    return next((suffix.replace(".hdf5", ".h5") for suffix in _SUFFIXES if file.name.lower().endswith(suffix)), "")


def _patches(checkpoint: CheckpointRecord, model: KerasFile, template: Location) -> dict[Extent, list[_Patch]]:
    """For each of the template's HDF5 files, in order."""
    stored = {entry.key: entry.source for entry in model.entries}
    patches: dict[Extent, list[_Patch]] = defaultdict(list)
    for tensor in checkpoint.tensors:
        own = stored[tensor.key]
        if isinstance(own, ExtentRange) and (own.shape, own.dtype) == (tensor.shape, tensor.source.dtype):
            own.check_size()
            if own.nbytes:
                patch = _Patch(own.offset, Stored(tensor.key, tensor.name, tensor.source, own.nbytes))
                patches[own.extent].append(patch)
        elif not _is_unchanged(tensor, own):
            raise BridgeError(
                f"the template {template} holds {tensor.name!r} compressed, as strings or in some other way "
                "that cannot be written over. Load the template with Keras, and save it again"
            )
    files = {model.weights, *(model.members.get(name) for name in model.parts)}
    assert files.issuperset(patches), "a tensor lies in none of the files that are written"
    for in_file in patches.values():
        in_file.sort(key=lambda patch: patch.offset)
        for before, patch in pairwise(in_file):
            if patch.offset < before.offset + before.tensor.nbytes:
                raise damaged(template, f"{patch.tensor.name!r} shares its bytes with another tensor")
    return patches


def _is_unchanged(tensor: TensorRecord, own: Source) -> bool:
    return tensor.source is own or (own.dtype == "string" and np.array_equal(tensor.read(), own.read()))
