"""Reads what `equinox.tree_serialise_leaves` writes: .npy records end to end, with no names."""

from __future__ import annotations

from functools import partial

from bridge.core import limits
from bridge.core.checkpoint import CheckpointRecord, of_tree
from bridge.core.errors import FormatError
from bridge.core.identity import WeightIdentity
from bridge.core.tensor import TensorRecord
from bridge.core.tree import Container
from bridge.formats import unreadable
from bridge.formats.foreign import PICKLE_ADVICE
from bridge.formats.npy import npy_record
from bridge.formats.ranges import FileRange
from bridge.storage.location import Location


def read(file: Location, start: int) -> CheckpointRecord:
    """The leaves are a list, so their names are their positions."""
    stream = file.open()
    size = file.size() or 0
    tensors: list[TensorRecord] = []
    at = start
    while at < size:
        position = len(tensors)
        limits.check(position, limits.TENSORS, "the number of tensors", file)
        stream.seek(at)
        header = npy_record.read_header(stream.read)
        if header.nbytes is None:  # then nothing tells where the next leaf starts
            what = f"a pickle, {PICKLE_ADVICE}" if header.is_pickle else "a structured array. Save its fields apart"
            raise FormatError(f"{file}: leaf {position} is {what}")
        stored = partial(FileRange, file, at + header.length)
        at += header.length + header.nbytes
        if at > size:  # and how many leaves are lost is unknown
            file.require(at)
        source = unreadable.deferring(file, partial(npy_record.source_of, header, stored, file, str(position)))
        tensors.append(TensorRecord("", source, (position,), identity=WeightIdentity(order=position)))
    checkpoint = of_tree("equinox", file, tensors, {(): Container.LIST})
    checkpoint.convention = "equinox"
    if start:
        checkpoint.notes = (f"the line of JSON that starts {file} is no tensor, and is left behind",)
    return checkpoint
