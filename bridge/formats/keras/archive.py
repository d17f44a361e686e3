"""The members of a `.keras` archive."""

from __future__ import annotations

import struct
import zipfile
import zlib

from bridge.core import limits
from bridge.core.errors import FormatError, Malformed
from bridge.formats.keras.extents import Deflated, Extent
from bridge.formats.keras.member_checksum import MemberChecksum
from bridge.storage.location import Location

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_IS_ENCRYPTED = 1
_DEFLATE_EXPANSION = 1032  # the most that the method can reach
_MEMBERS = 100_000


def members(file: Location) -> dict[str, Extent]:
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            listed = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, OverflowError, struct.error) as error:
        raise Malformed(f"it is truncated, or its list of members is wrong ({error})") from error
    limits.check(len(listed), _MEMBERS, "the number of members", file)
    if len({info.filename for info in listed}) < len(listed):
        raise Malformed("two members have one name")
    if sum(info.compress_size for info in listed) > (file.size() or 0):
        raise Malformed("its members are together larger than it is")
    return {info.filename: _extent(file, info) for info in listed if not info.filename.endswith("/")}


def _extent(file: Location, info: zipfile.ZipInfo) -> Extent:
    if info.flag_bits & _IS_ENCRYPTED or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FormatError(
            f"{file}: {info.filename!r} is encrypted, or compressed by another method than deflate. Extract the "
            "archive, and open the folder"
        )
    size = file.size() or 0
    if not 0 <= info.header_offset <= size - _LOCAL_HEADER.size:
        raise Malformed(f"the member {info.filename!r} is outside it")
    magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(file.read_range(info.header_offset, _LOCAL_HEADER.size))
    start = info.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
    is_stored = info.compress_type == zipfile.ZIP_STORED
    largest = info.compress_size if is_stored else info.compress_size * _DEFLATE_EXPANSION
    if magic != b"PK\3\4" or start + info.compress_size > size or info.file_size > largest:
        raise Malformed(f"the member {info.filename!r} is not where, or as large as, the archive says")
    checksum = MemberChecksum(info.CRC, info.file_size)
    if is_stored:
        return Extent(file, start, info.file_size, checksum)
    return Deflated(file, start, info.file_size, checksum, info.compress_size)


def metadata_in(member: Extent) -> bytes:
    """A whole small member, checked."""
    limits.check(member.size, limits.METADATA_BYTES, "the size of the metadata", member.file)
    data = member.read(0, member.size)
    if member.checksum is not None and zlib.crc32(data) != member.checksum.expected:
        raise Malformed("the CRC-32 of its configuration does not match")
    return data
