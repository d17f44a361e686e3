"""Reads an .npz archive: a zip file with one .npy member for each array."""

from __future__ import annotations

from functools import partial

from bridge.core import limits, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import Malformed
from bridge.core.sources import Source
from bridge.core.tensor import TensorRecord
from bridge.formats import tensor_marks, unreadable
from bridge.formats.npy import npy_record
from bridge.storage.extents import ExtentRange
from bridge.storage.location import Location
from bridge.storage.zip_archive import ZipArchive


def read(file: Location) -> CheckpointRecord:
    archive = ZipArchive(file, limits.TENSORS)
    tensors = []
    for name in archive.in_turn():
        key = name.removesuffix(".npy")
        source = unreadable.deferring(file, partial(_source, archive, name, key))
        aliases = (key.replace(".", "/"),) if "." in key else ()
        tensors.append(TensorRecord(key, source, tree.split(key), key, aliases, kind=npy_record.kind_of(source)))
    checkpoint = CheckpointRecord("npz", str(file), tensors, tree.arrange(tensors, file))
    marks = [tensor_marks.decoded(archive.comment_on(name), file) for name in archive.names]
    if any(marks):
        tensor_marks.restore_alone(marks, checkpoint)
    return checkpoint


def _source(archive: ZipArchive, name: str, key: str) -> Source:
    if not name.endswith(".npy"):
        return unreadable.unsupported(archive.file, key, "is a file in the archive that is not an array")
    member = archive.member(name)
    header = npy_record.read_header(archive.head_of(member))
    if header.nbytes is not None and header.length + header.nbytes != member.size:
        raise Malformed(f"the member {name!r} has the wrong size for its shape, {list(header.shape)}")
    return npy_record.source_of(header, partial(ExtentRange, member, header.length, is_alone=True), archive.file, key)
