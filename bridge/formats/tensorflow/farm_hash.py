"""FarmHash's Fingerprint64, with which TF fingerprints a SavedModel.

No library will do: pyfarmhash needs a compiler off x86 Linux, and cityhash needs one from Python 3.14 on and overwrites
pyfarmhash's module, which TFX users have. The input is one small index, so plain Python is fast enough.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_MASK = (1 << 64) - 1
_SEED = 81


def fingerprint64(data: bytes) -> int:
    if len(data) > 64:
        return _of_blocks(data)
    if len(data) > 16:
        return _of_words(data)
    return _of_a_few_bytes(data)


def _of_a_few_bytes(data: bytes) -> int:
    size = len(data)
    factor = _K2 + 2 * size
    if size >= 8:
        a = _word(data[:8]) + _K2
        b = _word(data[-8:])
        return _merge(_rotate(b, 37) * factor + a, (_rotate(a, 25) + b) * factor, factor)
    if size >= 4:
        return _merge(size + (_word(data[:4]) << 3), _word(data[-4:]), factor)
    if size:
        return _fold((data[0] + (data[size // 2] << 8)) * _K2 ^ (size + (data[-1] << 2)) * _K0) * _K2 & _MASK
    return _K2


def _of_words(data: bytes) -> int:
    factor = _K2 + 2 * len(data)
    a = _word(data[:8]) * (_K2 if len(data) > 32 else _K1)
    b = _word(data[8:16])
    c = _word(data[-8:]) * factor
    d = _word(data[-16:-8]) * _K2
    y = _rotate(a + b, 43) + _rotate(c, 30) + d
    z = _merge(y, a + _rotate(b + _K2, 18) + c, factor)
    if len(data) <= 32:
        return z
    e = _word(data[16:24]) * factor
    f = _word(data[24:32])
    g = (y + _word(data[-32:-24])) * factor
    h = (z + _word(data[-24:-16])) * factor
    return _merge(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, factor)


def _of_blocks(data: bytes) -> int:
    """Blocks of 64 bytes. The last ends where the data does, and is mixed in with other factors."""
    x, y = _SEED * _K2 + _word(data[:8]), _SEED * _K1 + 113
    z = _fold(y * _K2 + 113) * _K2 & _MASK
    v0 = v1 = w0 = w1 = 0
    factor, weight = _K1, 1
    last = len(data) - 64
    for start in (*range(0, last, 64), last):
        if start == last:
            factor, weight = _K1 + 2 * (z & 0xFF), 9
            w0 += (len(data) - 1) % 64
            v0 += w0
            w0 += v0
        words = struct.unpack_from("<8Q", data, start)
        x = _rotate(x + y + v0 + words[1], 37) * factor ^ w1 * weight
        y = _rotate(y + v1 + words[6], 42) * factor + v0 * weight + words[5]
        z = _rotate(z + w0, 33) * factor
        v0, v1 = _stir(words[:4], v1 * factor, x + w0)
        w0, w1 = _stir(words[4:], z + w1, y + words[2])
        x, z = z, x
    return _merge(_merge(v0, w0, factor) + _fold(y) * _K0 + z, _merge(v1, w1, factor) + x, factor)


def _stir(words: Sequence[int], a: int, b: int) -> tuple[int, int]:
    a += words[0]
    total = a + words[1] + words[2]
    return (total + words[3]) & _MASK, (_rotate(b + a + words[3], 21) + _rotate(total, 44) + a) & _MASK


def _merge(u: int, v: int, factor: int) -> int:
    return _fold((v ^ _fold((u ^ v) * factor)) * factor) * factor & _MASK


def _fold(value: int) -> int:
    value &= _MASK
    return value ^ value >> 47


def _rotate(value: int, bits: int) -> int:
    value &= _MASK
    return (value >> bits | value << 64 - bits) & _MASK


def _word(data: bytes) -> int:
    return int.from_bytes(data, "little")
