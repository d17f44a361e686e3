"""The CRC-32 of a run of bytes, put together from pieces that were read in any order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from fastcrc import crc32

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # bits are reflected


class Crc32Pieces:
    """The CRCs of the pieces so far. Several threads may add to it."""

    def __init__(self) -> None:
        self._crcs: dict[tuple[int, int], int] = {}  # by offset and length

    def add(self, offset: int, data: Any) -> None:
        self._crcs[offset, len(data)] = crc32.iso_hdlc(data)

    def total(self, size: int, fetch: Callable[[int, int], Iterator[bytes]]) -> int:
        """The CRC of all `size` bytes. `fetch(start, stop)` gives those that no piece covers."""
        crc = at = 0
        for (offset, length), own in [*sorted(self._crcs.copy().items()), ((size, 0), 0)]:
            if offset >= at:
                for block in fetch(at, offset):
                    crc = crc32.iso_hdlc(block, crc)
                crc = _product(_shift(length), crc) ^ own if crc and length else crc ^ own
                at = offset + length
        return crc


@lru_cache(1024)
def _shift(length: int) -> int:
    """What appending this many bytes multiplies a CRC by: x to the power of their bits."""
    if length < 2:
        return _ONE >> 8 * length
    half = _shift(length // 2)
    return _product(_product(half, half), _shift(length % 2))


def _product(a: int, b: int) -> int:
    result = 0
    for power in range(32):
        if a & _ONE >> power:
            result ^= b
        b = b >> 1 ^ _POLYNOMIAL if b & 1 else b >> 1
    return result
