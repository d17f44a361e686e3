"""An archive has one CRC-32 for all the weights. It is checked from the pieces that were read, once they all were."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from fastcrc import crc32

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # bits are reflected


class MemberChecksum:
    def __init__(self, expected: int, size: int) -> None:
        self.expected, self.size = expected, size
        self.tensor_bytes = size  # how much must be read before the rest is fetched
        self._pieces: dict[int, tuple[int, int]] = {}  # each one's length and CRC, by its offset
        self._seen, self._lock = 0, threading.Lock()
        self._verdict: bool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process sees only some of the pieces."""
        return MemberChecksum, (self.expected, self.size)

    def agrees(self, offset: int, data: Any, fetch: Callable[[int, int], Iterator[bytes]]) -> bool:
        """Takes note of a piece. False once the whole is known to be wrong."""
        if self._verdict is None:
            crc = crc32.iso_hdlc(data)
            with self._lock:
                known = self._pieces.get(offset, (0, 0))[0]
                if len(data) > known:
                    self._pieces[offset] = len(data), crc
                    self._seen += len(data) - known
                if self._verdict is None and self._seen >= self.tensor_bytes:
                    self._verdict = self._of_all(fetch) == self.expected
        return self._verdict is not False

    def _of_all(self, fetch: Callable[[int, int], Iterator[bytes]]) -> int:
        crc = at = 0
        for offset, (length, own) in [*sorted(self._pieces.items()), (self.size, (0, 0))]:
            if offset >= at:
                for block in fetch(at, offset):
                    crc = crc32.iso_hdlc(block, crc)
                crc, at = _product(_shift(length), crc) ^ own, offset + length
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
