"""The CRC-32 of a run of bytes, put together from pieces that were read in any order."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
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

    def total(self, size: int, fetch: Callable[[list[range]], dict[range, int]]) -> int:
        """The CRC of all `size` bytes. `fetch` is given the gaps between the pieces, and gives the CRC of each."""
        pieces = self._without_overlaps()
        gaps = []
        at = 0
        for piece in [*pieces, range(size, size)]:
            if piece.start > at:
                gaps.append(range(at, piece.start))
            at = piece.stop
        crcs = {piece: self._crcs[piece.start, len(piece)] for piece in pieces} | fetch(gaps)
        crc = 0
        for piece in sorted(crcs, key=attrgetter("start")):
            crc = _product(_shift(len(piece)), crc) ^ crcs[piece]
        return crc

    def _without_overlaps(self) -> list[range]:
        """Of two pieces that overlap, the longer is kept."""
        kept: list[range] = []
        for offset, length in sorted(self._crcs.copy()):
            if not kept or offset >= kept[-1].stop:
                kept.append(range(offset, offset + length))
            elif length > len(kept[-1]):
                kept[-1] = range(offset, offset + length)
        return kept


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
