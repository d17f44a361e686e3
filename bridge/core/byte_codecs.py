"""Byte-level helpers that several formats share: CRC-32C, varints, and TF's layout for string tensors."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any

from fastcrc import crc32

from bridge.core.errors import Malformed
from bridge.core.lazy import np


def crc32c(data: Any, so_far: int = 0) -> int:
    return int(crc32.iscsi(data, so_far))


def crc32c_of_each(pieces: Iterable[Any]) -> np.ndarray:
    return np.fromiter(map(crc32.iscsi, pieces), "<u4")


def masked(crc: int) -> int:
    """The form in which TF stores a CRC."""
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def varints(values: Iterable[int]) -> bytes:
    out = bytearray()
    for value in values:
        while value > 0x7F:
            out.append(value & 0x7F | 0x80)
            value >>= 7
        out.append(value)
    return bytes(out)


class Cursor:
    """Reads through untrusted bytes. Running off the end raises Malformed."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data = data
        self.at = at

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise Malformed("a field runs past the end of its record")
        return self.data[start : self.at]

    def varints(self, count: int) -> list[int]:
        data, at = self.data, self.at
        if count > len(data) - at:
            raise Malformed("a count is larger than its record")
        values = []
        try:
            for _ in range(count):
                value = byte = data[at]
                at += 1
                shift = 7
                while byte > 0x7F:
                    byte = data[at]
                    at += 1
                    value += (byte - 1) << shift  # the -1 clears the previous byte's continuation bit
                    shift += 7
                    if shift > 70:
                        raise Malformed("a number is longer than 64 bits")
                values.append(value)
        except IndexError:
            raise Malformed("a number runs past the end of its record") from None
        self.at = at
        return values

    def varint(self) -> int:
        return self.varints(1)[0]


def pack(dtype: str, items: Sequence[bytes]) -> tuple[bytes, int]:
    """A string or variant tensor as a TF bundle holds it, and the CRC that TF computes for it."""
    if dtype == "string":
        sizes = [len(item) for item in items]
        crc = crc32c(b"".join(size.to_bytes(4 if size < 1 << 32 else 8, "little") for size in sizes))
        body = b"".join([struct.pack("<I", masked(crc)), *items])
        return varints(sizes) + body, crc32c(body, crc)
    pieces = []
    crc = 0
    for item in items:
        crc = crc32c(item, crc32c(struct.pack("<Q", len(item)), crc))
        check = struct.pack("<I", masked(crc))
        crc = crc32c(check, crc)
        pieces += [varints([len(item)]), item, check]
    return b"".join(pieces), crc


def unpack(dtype: str, data: bytes, count: int) -> tuple[list[bytes], int]:
    cursor = Cursor(data)
    if dtype == "string":
        sizes = cursor.varints(count)
        cursor.take(4)
        items = [cursor.take(size) for size in sizes]
    else:
        items = [cursor.take(cursor.varint() + 4)[:-4] for _ in range(count)]
    again, crc = pack(dtype, items)
    if again != data:
        raise Malformed(f"the lengths and checksums inside a {dtype} tensor disagree")
    return items, crc
