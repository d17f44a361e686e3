"""A zip archive's list of members, checked against the file. `.keras` and `.npz` files are such archives."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator

from bridge.core import limits
from bridge.core.errors import FormatError, Malformed
from bridge.storage.location import READ_AHEAD_BYTES, Location, is_litter
from bridge.storage.zip_members import DeflatedMember, Member, StoredMember, ZipEntry, inflate

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, then the lengths of the name and the extra field
_END = struct.Struct("<4s6xH10x")  # the signature, then the number of members
_OF_MACOS = (b"\0\5\x16\7", b"\0\0\0\1Bud1")  # how AppleDouble files and .DS_Store start
_IS_ENCRYPTED = 1
_HAS_UTF8_NAME = 0x800
_MOST_DEFLATE_EXPANSION = 1032
_HEAD_BYTES = 1 << 17
_HEADS_AT_A_TIME = 128


class ZipArchive:
    """An open archive. `names` lists its files, and one of them that is bad does not keep the others from opening."""

    def __init__(self, file: Location, most_members: int) -> None:
        self.file = file
        self._stream = file.open()
        self._size = self._stream.seek(0, io.SEEK_END)
        try:
            listed = zipfile.ZipFile(self._stream).infolist()
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, OverflowError, struct.error) as error:
            raise Malformed(f"it is truncated, or its list of members does not parse ({error})") from error
        limits.check(len(listed), most_members, "the number of members", file)
        self._check_count(len(listed))
        if len({info.filename for info in listed}) < len(listed):
            raise Malformed("two members have one name")
        if sum(info.compress_size for info in listed) > self._size:
            raise Malformed("its members are together larger than it is")
        self._infos = {info.filename: info for info in listed if not info.filename.endswith("/")}
        self.names = [name for name in self._infos if not self._is_litter(name)]

    def _is_litter(self, name: str) -> bool:
        """Whether a member is one of macOS's own files. An array may have such a name, so its content decides."""
        return any(map(is_litter, name.split("/"))) and self.head_of(self.member(name))(8).startswith(_OF_MACOS)

    def in_turn(self) -> Iterator[str]:
        """The names, for a caller who will look at the start of each member."""
        for first in range(0, len(self.names), _HEADS_AT_A_TIME):
            names = self.names[first : first + _HEADS_AT_A_TIME]
            offsets = (self._infos[name].header_offset for name in names)
            self.file.prefetch(range(offset, offset + READ_AHEAD_BYTES) for offset in offsets)
            yield from names

    def comment_on(self, name: str) -> bytes:
        return self._infos[name].comment

    def member(self, name: str) -> Member:
        info = self._infos[name]
        if info.flag_bits & _IS_ENCRYPTED or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(
                f"{self.file}: {name!r} is encrypted, or compressed by another method than deflate. Extract the "
                "archive, and zip its files again in the ordinary way"
            )
        start = self._start_of(info)
        is_stored = info.compress_type == zipfile.ZIP_STORED
        room = info.compress_size if is_stored else info.compress_size * _MOST_DEFLATE_EXPANSION
        if start + info.compress_size > self._size or info.file_size > room:
            raise Malformed(f"the member {name!r} is truncated, or not as large as the archive says")
        entry = ZipEntry(name, start, info.compress_size, info.file_size, info.CRC)
        return StoredMember(self.file, entry) if is_stored else DeflatedMember(self.file, entry)

    def head_of(self, member: Member) -> Callable[[int], bytes]:
        """A `read` for up to 128 KiB at the start of a member, which shares its requests with the members nearby."""
        self._stream.seek(member.start)
        if isinstance(member, DeflatedMember):
            stored = self._stream.read(min(member.entry.stored_size, _HEAD_BYTES))
            return io.BytesIO(inflate(self.file, zlib.decompressobj(-zlib.MAX_WBITS), stored, _HEAD_BYTES)).read

        def read(size: int) -> bytes:
            offset = self._stream.tell() - member.start
            data = self._stream.read(min(size, member.size - offset))
            member.remember(offset, data)
            return data

        return read

    def _check_count(self, found: int) -> None:
        """zipfile does not, so a damaged length in the list of members would hide those after it."""
        self._stream.seek(self._size - _END.size)
        signature, count = _END.unpack(self._stream.read(_END.size))
        if signature == b"PK\x05\x06" and count not in (found % 0x10000, 0xFFFF):  # or there is a comment, or zip64
            raise Malformed(f"it lists {found:,} of its {count:,} members")

    def _start_of(self, info: zipfile.ZipInfo) -> int:
        if not 0 <= info.header_offset <= self._size - _LOCAL_HEADER.size:
            raise Malformed(f"the member {info.filename!r} is placed outside the archive")
        self._stream.seek(info.header_offset)
        signature, name_length, extra_length = _LOCAL_HEADER.unpack(self._stream.read(_LOCAL_HEADER.size))
        # No checksum covers a name, but it is stored twice.
        name = info.orig_filename.encode("utf-8" if info.flag_bits & _HAS_UTF8_NAME else "cp437")
        if signature != b"PK\x03\x04" or self._stream.read(name_length) != name:
            raise Malformed(f"the member {info.filename!r} is not where the archive lists it")
        return int(info.header_offset + _LOCAL_HEADER.size + name_length + extra_length)
