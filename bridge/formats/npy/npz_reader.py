"""Reads an .npz archive: a zip file with one .npy member for each array."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from functools import partial
from typing import BinaryIO

from bridge.core import limits, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import Malformed
from bridge.core.sources import Source
from bridge.core.tensor import TensorRecord
from bridge.formats import unreadable
from bridge.formats.npy import npy_record
from bridge.formats.npy.zip_members import Member, MemberArray, inflate
from bridge.storage.location import Location

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, then the lengths of the name and the extra field
_END = struct.Struct("<4s6xH10x")  # the signature, then the number of members
_ENCRYPTED = 1
_MOST_DEFLATE_EXPANSION = 1032
_HEAD_BYTES = 1 << 17  # holds any .npy header that is allowed


def read(file: Location) -> CheckpointRecord:
    stream, size = file.open(), file.size() or 0
    try:
        members = zipfile.ZipFile(stream).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, OverflowError, struct.error) as error:
        raise Malformed(f"it is truncated, or its list of members does not parse ({error})") from error
    limits.check(len(members), limits.TENSORS, "the number of tensors", file)
    _check_count(file, size, len(members))
    by_key = {info.filename.removesuffix(".npy"): info for info in members if not info.filename.endswith("/")}
    tensors = []
    for key, info in by_key.items():
        source = unreadable.deferring(file, partial(_source, file, stream, size, info, key))
        aliases = (key.replace(".", "/"),) if "." in key else ()
        tensors.append(TensorRecord(key, source, tree.split(key), key, aliases, kind=npy_record.kind_of(source)))
    return CheckpointRecord("npz", str(file), tensors, tree.arrange(tensors, file))


def _check_count(file: Location, size: int, found: int) -> None:
    """zipfile does not, so a damaged length in the list of members would hide those after it."""
    signature, count = _END.unpack(file.read_range(size - _END.size, _END.size))
    if signature == b"PK\x05\x06" and count not in (found % 0x10000, 0xFFFF):  # or there is a comment, or zip64
        raise Malformed(f"it lists {found:,} of its {count:,} members")


def _source(file: Location, stream: BinaryIO, size: int, info: zipfile.ZipInfo, key: str) -> Source:
    if not info.filename.endswith(".npy"):
        return unreadable.unsupported(file, key, "is a file in the archive that is not an array")
    if info.flag_bits & _ENCRYPTED or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return unreadable.unsupported(file, key, "is encrypted, or compressed in a way that NumPy does not write")
    member = _member(file, stream, size, info)
    stream.seek(member.offset)
    if member.is_deflated:
        start = stream.read(min(member.stored_size, _HEAD_BYTES))
        stream = io.BytesIO(inflate(zlib.decompressobj(-zlib.MAX_WBITS), start, _HEAD_BYTES))
    header = npy_record.read_header(stream.read)
    if header.nbytes is not None and header.length + header.nbytes != member.size:
        raise Malformed(f"the member {info.filename!r} has the wrong size for its shape, {list(header.shape)}")
    return npy_record.source_of(header, partial(MemberArray, member, header.length), file, key)


def _member(file: Location, stream: BinaryIO, size: int, info: zipfile.ZipInfo) -> Member:
    if not 0 <= info.header_offset <= size - _LOCAL_HEADER.size:
        raise Malformed(f"the member {info.filename!r} is placed outside the archive")
    stream.seek(info.header_offset)
    signature, name_length, extra_length = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    offset = info.header_offset + _LOCAL_HEADER.size + name_length + extra_length
    # No checksum covers a name, but it is stored twice.
    name = info.orig_filename.encode("utf-8" if info.flag_bits & 0x800 else "cp437")
    if signature != b"PK\x03\x04" or stream.read(name_length) != name:
        raise Malformed(f"the member {info.filename!r} is not where the archive lists it")
    is_deflated = info.compress_type == zipfile.ZIP_DEFLATED
    room = info.compress_size * (_MOST_DEFLATE_EXPANSION if is_deflated else 1)
    if offset + info.compress_size > size or info.file_size > room:
        raise Malformed(f"the member {info.filename!r} is truncated")
    return Member(file, offset, info.compress_size, info.file_size, is_deflated, info.CRC)
