"""Checks the sizes of an HDF5 file's strings. The library trusts them, and Keras's layout has no checksums."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from bridge.core import limits
from bridge.core.errors import damaged
from bridge.storage.extents import Paged

_HEAP_HEADER = struct.Struct("<4s4xQ")
_HEAP_OBJECT = struct.Struct("<H6xQ")
_OBJECT_HEADER = struct.Struct("<B7xI4x")  # its version, and the size of its first block of messages
_MESSAGE = struct.Struct("<HH4x")  # its kind and its size
_NEXT_BLOCK = struct.Struct("<QQ")
_ATTRIBUTE = struct.Struct("<BxHHH")  # its version, and the sizes of its name, its type and its shape
_OF_AN_ATTRIBUTE, _OF_A_NEXT_BLOCK = 0x0C, 0x10
_VARIABLE_LENGTH = b"\x19"  # the first byte of such a type
_REFERENCE = np.dtype([("length", "<u4"), ("heap", "<u8"), ("number", "<u4")])
_USUAL_START = b"\x89HDF\r\n\x1a\n\0\0\0\0\0\x08\x08"  # with addresses of eight bytes


class Guarded(Paged):
    def readinto(self, buffer: Any) -> int:
        """HDF5 never returns from a heap whose sizes do not add up, so each is checked as it is fetched."""
        start = self.at
        count = super().readinto(buffer)
        if count >= _HEAP_HEADER.size and bytes(buffer[:5]) == b"GCOL\1":
            size = _HEAP_HEADER.unpack(bytes(buffer[: _HEAP_HEADER.size]))[1]
            if size > min(self.extent.size - start, limits.METADATA_BYTES):
                raise damaged(self.extent.file, "a heap of strings is larger than the file")
            heap, at = bytes(buffer[:size]) if size <= count else self.extent.read(start, size), _HEAP_HEADER.size
            while at + _HEAP_OBJECT.size <= size:
                number, length = _HEAP_OBJECT.unpack_from(heap, at)
                step = _HEAP_OBJECT.size + _padded(length) if number else length
                if not 0 < step <= size - at:
                    raise damaged(self.extent.file, "the sizes in a heap of strings do not add up")
                at += step
        return count

    def check_attributes(self, address: int) -> None:
        """Of an object that HDF5 has opened, so its blocks are sound. Its attributes are not yet decoded."""
        for kind, message in self._messages(address):
            if kind == _OF_AN_ATTRIBUTE and len(message) >= _ATTRIBUTE.size:
                version, *sizes = _ATTRIBUTE.unpack_from(message)
                if version == 1 and message.startswith(_VARIABLE_LENGTH, _ATTRIBUTE.size + _padded(sizes[0])):
                    self._check_lengths(message[_ATTRIBUTE.size + sum(map(_padded, sizes)) :])

    def check_dataset(self, address: int, size: int) -> None:
        if self._is_usual():
            self._check_lengths(self._bytes_at(address, size))

    def _check_lengths(self, references: bytes) -> None:
        """HDF5 fills up to 4 GiB of memory for a string before it looks at the heap."""
        lengths = np.frombuffer(references, _REFERENCE, len(references) // _REFERENCE.itemsize)["length"]
        if lengths.sum(dtype=np.uint64) > self.extent.size:
            raise damaged(self.extent.file, "its strings are longer than the file")

    def _messages(self, address: int) -> Iterator[tuple[int, bytes]]:
        version, size = _OBJECT_HEADER.unpack(self._bytes_at(address, _OBJECT_HEADER.size))
        blocks = [(address + _OBJECT_HEADER.size, size)] if version == 1 and self._is_usual() else []
        for start, size in blocks:
            block = self._bytes_at(start, size)
            end = 0
            while end + _MESSAGE.size <= len(block):
                kind, length = _MESSAGE.unpack_from(block, end)
                end += _MESSAGE.size + length
                if kind == _OF_A_NEXT_BLOCK:
                    blocks.append(_NEXT_BLOCK.unpack_from(block, end - length))
                yield kind, block[end - length : end]

    def _is_usual(self) -> bool:
        return self._bytes_at(0, len(_USUAL_START)) == _USUAL_START

    def _bytes_at(self, address: int, size: int) -> bytes:
        self.seek(address)
        found = bytearray(min(size, self.extent.size))
        return bytes(found[: super().readinto(found)])


def _padded(size: int) -> int:
    return size + -size % 8
