"""Sliced entries: their regions, and the keys under which a table files them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from bridge.core import regions
from bridge.core.errors import Malformed, some
from bridge.core.regions import Region, Shape
from bridge.core.sources import Mosaic, Source

_FULL = -1
_MOST_GAPS = 64
_MOST_AXES = 8
_REASSEMBLED = {
    "bool", "int8", "int16", "int32", "int64", "uint8", "bfloat16", "float32", "float64", "complex64", "complex128",
    "qint8", "quint8", "qint32",
}  # fmt: skip


def can_be_sliced(source: Source) -> bool:
    """Whether every release of TF can put such a tensor together from slices."""
    return source.dtype in _REASSEMBLED and len(source.shape) <= _MOST_AXES


def add_to(entry: Any, region: Region) -> Any:
    """Lists a slice in the entry of its whole tensor, and returns it."""
    piece = entry.slices.add()
    for start, stop in region:
        piece.extents.add(start=start, length=stop - start)
    return piece


def _extents(piece: Any) -> list[tuple[int, int]]:
    return [(extent.start, extent.length if extent.HasField("length") else _FULL) for extent in piece.extents]


def region_of(piece: Any, shape: Shape) -> Region:
    if len(piece.extents) != len(shape):
        raise Malformed("a slice has another rank than its tensor")
    spans = zip(_extents(piece), shape, strict=True)
    return tuple((0, dim) if length == _FULL else (start, start + length) for (start, length), dim in spans)


def key_of(name: bytes, piece: Any) -> bytes:
    """In TF's order-preserving code: zero, the name, the rank, then each start and length."""
    escaped = re.sub(b"[\x00\xff]", lambda found: b"\x00\xff" if found[0] == b"\x00" else b"\xff\x00", name)
    extents = _extents(piece)
    rank = bytes([1, len(extents)]) if extents else b"\x00"
    return b"\x00" + escaped + b"\x00\x01" + rank + b"".join(_signed(n) for extent in extents for n in extent)


def _signed(number: int) -> bytes:
    width = max(number, ~number).bit_length() // 7 + 1
    marker = ((1 << width) - 1) << (7 * width)
    return ((number % (1 << 8 * width)) ^ marker).to_bytes(width, "big")


def assembled(key: str, shape: Shape, dtype: str, parts: Sequence[tuple[Region, Source]]) -> Source:
    if any(part.dtype != dtype or part.shape != regions.extent(region) for region, part in parts):
        raise Malformed(f"a slice of tensor {key!r} has another shape or dtype than its place in the whole")
    places = [region for region, _ in parts]
    if not regions.partitions(shape, places):
        gaps = [as_text(gap) for gap in _gaps(shape, places)]
        missing = f": nothing holds {some(gaps)}" if gaps else ""
        raise Malformed(f"the slices of tensor {key!r} leave gaps or overlap{missing}")
    return parts[0][1] if len(parts) == 1 and parts[0][1].shape == shape else Mosaic(shape, dtype, parts)


def as_text(region: Region) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in region)}]"


def _gaps(shape: Shape, places: Sequence[Region]) -> list[Region]:
    """Boxes that no slice covers: all of them, unless they are very many."""
    gaps = [regions.whole(shape)]
    for place in sorted(places):
        gaps = [piece for gap in gaps for piece in _without(gap, place)][:_MOST_GAPS]
    return sorted(gaps)


def _without(box: Region, hole: Region) -> Iterator[Region]:
    common = regions.intersect(box, hole)
    if common is None:
        yield box
        return
    for axis, ((start, stop), (cut_start, cut_stop)) in enumerate(zip(box, common, strict=True)):
        for span in ((start, cut_start), (cut_stop, stop)):
            if span[0] < span[1]:
                yield (*common[:axis], span, *box[axis + 1 :])
