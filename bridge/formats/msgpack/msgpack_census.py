"""A count of the values in a msgpack file. It builds nothing, so a file over the limits is refused quickly."""

from __future__ import annotations

from bridge.core import limits
from bridge.storage.location import Location

MOST_VALUES = 4 * limits.TENSORS
_WINDOW_BYTES = 64 << 10
_LONGEST_HEAD = 6
_TUPLE = 4  # Flax's extension whose content is more values

# By a value's first byte: its whole size where that is fixed, or the width of the length that follows.
_SIZES = {
    **dict.fromkeys((*range(0x80), *range(0xC0, 0xC4), *range(0xE0, 0x100)), 1),
    **{0xA0 + length: 1 + length for length in range(32)},
    **{0xCA: 5, 0xCB: 9, 0xCC: 2, 0xCD: 3, 0xCE: 5, 0xCF: 9, 0xD0: 2, 0xD1: 3, 0xD2: 5, 0xD3: 9},
}
_SIZE_BY_CODE = [_SIZES.get(code, 0) for code in range(256)]
_TEXT_WIDTHS = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
_EXTENSION_WIDTHS = {0xC7: 1, 0xC8: 2, 0xC9: 4, **dict.fromkeys(range(0xD4, 0xD9), 0)}
_CONTAINER_WIDTHS = {0xDC: 2, 0xDD: 4, 0xDE: 2, 0xDF: 4}


def check_limits(file: Location) -> None:
    """Goes through the values as they lie, without following their nesting. Damage is left to the real parser."""
    size = file.size() or 0
    start = scalars = containers = keys = 0
    while start < size:
        window = file.read_range(start, min(_WINDOW_BYTES + _LONGEST_HEAD, size - start))
        end = min(_WINDOW_BYTES, len(window))
        at = 0
        while at < end:
            code = window[at]
            if step := _SIZE_BY_CODE[code]:
                scalars += 1
            elif code < 0xA0:  # a short map or list
                step = 1
                containers += 1
                keys += code - 0x80 if code < 0x90 else 0
            elif code in _CONTAINER_WIDTHS:
                step = 1 + _CONTAINER_WIDTHS[code]
                containers += 1
                keys += int.from_bytes(window[at + 1 : at + step]) if code >= 0xDE else 0
                limits.check(2 * keys, MOST_VALUES, "the number of values", file)
            else:
                step, is_leaf = _sized_value(window, at)
                scalars += is_leaf
            at += step
        start += at
        limits.check(scalars - keys, limits.TENSORS, "the number of tensors", file)
        limits.check(scalars + containers, MOST_VALUES, "the number of values", file)


def _sized_value(window: bytes, at: int) -> tuple[int, bool]:
    """How far it is from a text or an extension to the next value, and whether it is a leaf."""
    code = window[at]
    if code in _TEXT_WIDTHS:
        width = _TEXT_WIDTHS[code]
        return 1 + width + int.from_bytes(window[at + 1 : at + 1 + width]), True
    width = _EXTENSION_WIDTHS[code]
    if window[at + 1 + width : at + 2 + width] == bytes([_TUPLE]):
        return 2 + width, False
    length = int.from_bytes(window[at + 1 : at + 1 + width]) if width else 1 << (code - 0xD4)
    return 2 + width + length, True
