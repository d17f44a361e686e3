"""Writes a Keras file as a copy of its template, with other bytes where the template has its tensors."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, cast

from bridge.core import limits
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, DestinationError, damaged, parsing
from bridge.core.lazy import np
from bridge.core.sources import Source, raw_bytes
from bridge.core.tensor import TensorRecord, reading
from bridge.formats import destinations
from bridge.formats.keras import archive, extents
from bridge.formats.keras.entries import KerasModel, keras_model_of
from bridge.formats.keras.extents import Extent, ExtentRange
from bridge.formats.keras.member_names import ASSETS, CONFIG, METADATA, WEIGHTS
from bridge.formats.writing import Draft, Order, Share, Task, Tick, Writer, Written
from bridge.storage import committing
from bridge.storage.location import Location, Sink
from bridge.storage.paths import locate

_SUFFIXES = (".keras", ".weights.h5", ".h5", ".hdf5", ".weights.json")


@dataclass(frozen=True)
class _Patched:
    """An HDF5 file, and the tensors that replace its own, by offset."""

    template: Extent
    tensors: Sequence[tuple[int, str, Source]]
    block_bytes: int

    def write(self, sink: Sink, tick: Tick) -> None:
        at = 0
        for offset, name, source in self.tensors:
            _copy(self.template, at, offset, sink)
            with reading(name):
                for block in source.scan(source.slabs(self.block_bytes)):
                    sink.write(raw := raw_bytes(block))
                    tick(raw.size)
            at = offset + source.nbytes
        _copy(self.template, at, self.template.size, sink)


@dataclass(frozen=True)
class _WriteFile:
    """With `members`, an archive of those. The one that is None is the weights."""

    file: Location
    weights: _Patched
    members: Mapping[str, Extent | None]

    @property
    def nbytes(self) -> int:
        return sum(source.nbytes for _, _, source in self.weights.tensors)

    @property
    def held_bytes(self) -> int:
        return self.weights.template.size if self.file.remote else 0

    def __call__(self, tick: Tick) -> Written:
        with self.file.sink(0, min(self.weights.block_bytes, self.nbytes)) as sink:
            if not self.members:
                self.weights.write(sink, tick)
                return {}
            with zipfile.ZipFile(cast(IO[bytes], _Stream(sink)), "w") as zipped:
                for name, member in self.members.items():
                    info = zipfile.ZipInfo(name)
                    info.file_size = (member or self.weights.template).size  # which tells whether it needs ZIP64
                    with zipped.open(info, "w") as stream:
                        if member is None:
                            self.weights.write(cast(Sink, stream), tick)
                        else:
                            _copy(member, 0, member.size, cast(Sink, stream))
                    if member is not None and member.checksum is not None and member.checksum.expected != info.CRC:
                        raise damaged(member.file, f"the CRC-32 of {name!r} does not match")
        return {}


class _Stream:
    """A sink as `zipfile` takes one. It cannot seek, so each member's checksum follows its data."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink

    def write(self, data: Any) -> int:
        self.sink.write(data)
        return len(data)

    def flush(self) -> None:
        return None


def _copy(extent: Extent, start: int, stop: int, sink: Sink) -> None:
    for block in extent.blocks(start, stop):
        sink.write(block)


class FileWriter(Writer):
    """An archive or an HDF5 file. Any template in the layout of a `.weights.h5` can give one of those."""

    def __init__(
        self, checkpoint: CheckpointRecord, order: Order, is_archive: bool, is_keras: Callable[[Location], bool]
    ) -> None:
        assert order.template is not None
        model = _model_of(checkpoint, order.template)
        self.order, self.is_keras, self.weights = order, is_keras, _patched(checkpoint, model, order)
        self.members: dict[str, Extent | None] = {}
        own = ".keras" if is_archive else ".weights.h5" if model.is_by_position else ".h5"
        asked = _suffix_of(order.destination)
        if asked == ".weights.h5" and model.is_by_position:
            return
        if asked not in ("", own, _suffix_of(order.template)):
            raise DestinationError(
                f"{order.destination} would be a {own} file, as its template is, and Keras goes by a file's suffix. "
                f"End its name in {own}, or use a {asked} template"
            )
        if is_archive:
            with parsing(order.template):
                members = archive.members(order.template)
            self.members = {n: None if m.start == self.weights.template.start else m for n, m in members.items()}

    def check(self) -> None:
        destinations.check_file(self.order.destination, self.order.overwrite, self.is_keras)

    @contextmanager
    def staged(self) -> Iterator[Draft]:
        with committing.new_file(self.order.destination, self.check) as file:
            yield Draft(file.url)

    def tasks(self, draft: Draft, share: Share) -> Sequence[Task]:
        return share.of([_WriteFile(locate(draft.root), self.weights, self.members)], lambda task: task.nbytes)

    def commit(self, draft: Draft, written: Written) -> None:
        """The one task has written all of it."""


class FolderWriter(Writer):
    def __init__(self, checkpoint: CheckpointRecord, order: Order) -> None:
        assert order.template is not None
        self.order, self.template = order, order.template
        self.weights = _patched(checkpoint, _model_of(checkpoint, order.template), order)

    def check(self) -> None:
        destination = self.order.destination
        if destination.remote and (names := destination.names()) and (METADATA in names or not self.order.overwrite):
            raise destinations.not_in_a_bucket(destination)
        destinations.check_folder(destination, self.order.overwrite, self._strangers)

    def _strangers(self, folder: Location) -> list[str]:
        names = folder.names()
        return [name for name in names if WEIGHTS not in names or name not in (CONFIG, METADATA, WEIGHTS, ASSETS)]

    @contextmanager
    def staged(self) -> Iterator[Draft]:
        with committing.new_folder(self.order.destination, self.check) as folder:
            yield Draft(folder.url)

    def tasks(self, draft: Draft, share: Share) -> Sequence[Task]:
        return share.of([_WriteFile(locate(draft.root) / WEIGHTS, self.weights, {})], lambda task: task.nbytes)

    def commit(self, draft: Draft, written: Written) -> None:
        """The metadata comes last: in a bucket, it is what makes the folder a model."""
        for name in (ASSETS, CONFIG, METADATA):
            _copy_tree(self.template / name, locate(draft.root) / name, 0)


def _copy_tree(source: Location, destination: Location, depth: int) -> None:
    limits.check(depth, limits.RANK, "the nesting of folders", source)
    if source.is_file():
        with destination.sink() as sink:
            _copy(extent := extents.whole(source), 0, extent.size, sink)
    elif source.is_dir():
        destination.make_dir()
        for name in source.names():
            _copy_tree(source / name, destination / name, depth + 1)


def _suffix_of(file: Location) -> str:
    return next((suffix.replace(".hdf5", ".h5") for suffix in _SUFFIXES if file.name.endswith(suffix)), "")


def _model_of(checkpoint: CheckpointRecord, template: Location) -> KerasModel:
    model = keras_model_of(checkpoint)
    if model is None:
        raise BridgeError(f"rules have renamed the tensors of the template {template}. Give its path as like=")
    return model


def _patched(checkpoint: CheckpointRecord, model: KerasModel, order: Order) -> _Patched:
    assert model.weights is not None
    stored, tensors, end = {entry.key: entry.source for entry in model.entries}, [], 0
    for tensor in checkpoint.tensors:
        own = stored[tensor.key]
        if isinstance(own, ExtentRange) and (own.shape, own.dtype) == (tensor.shape, tensor.source.dtype):
            own.check_size()
            tensors += [(own.offset, tensor.name, tensor.source)] if own.nbytes else []
        elif not _is_unchanged(tensor, own):
            raise BridgeError(
                f"the template {order.template} holds {tensor.name!r} compressed, as strings or in some other way "
                "that cannot be written over. Load the template with Keras, and save it again"
            )
    tensors.sort(key=lambda placed: placed[0])
    for offset, name, source in tensors:
        if offset < end:
            raise damaged(order.template, f"{name!r} shares its bytes with another tensor")
        end = offset + source.nbytes
    return _Patched(model.weights, tensors, order.block_bytes)


def _is_unchanged(tensor: TensorRecord, own: Source) -> bool:
    return tensor.source is own or (own.dtype == "string" and np.array_equal(tensor.read(), own.read()))
