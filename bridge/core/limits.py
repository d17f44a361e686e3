"""Bounds on what a file may claim, far above real use. docs/formats.md states them."""

from __future__ import annotations

from collections.abc import Iterable

from bridge.core.errors import FormatError, Malformed

TENSORS = 2_000_000
NESTING = 128
NAME_LENGTH = 8192
RANK = 32
METADATA_BYTES = 512 << 20
ELEMENTS = 1 << 56
EXPANSION = 1 << 16  # decoded bytes per stored byte; zstd itself stops near 32,768
# What a file may claim for next to nothing; beyond that, claims must be in proportion to what it stores.
FREE_CHUNKS, CHUNKS_PER_STORED_CHUNK = 20_000, 100
FREE_KEYS, KEYS_PER_STORED_BYTE = 200_000, 16
FREE_INDEX_BYTES, INDEX_EXPANSION = 128 << 20, 4096


def check(amount: int, limit: int, what: str, where: object) -> None:
    if amount > limit:
        raise FormatError(
            f"{where}: {what} is {amount:,}, over the limit of {limit:,}. Unless that is meant, suspect damage"
        )


def checked_shape(dims: Iterable[object]) -> tuple[int, ...]:
    """A shape from a file. Raises Malformed, for `errors.parsing` to report."""
    shape = []
    volume = 1
    for dim in dims:
        if type(dim) is not int or dim < 0:
            raise Malformed(f"a shape has the dimension {dim!r}")
        shape.append(dim)
        volume *= dim or 1
        if len(shape) > RANK or volume > ELEMENTS:
            raise Malformed(f"the shape that starts {shape} is over the limit of {RANK} axes and 2**56 elements")
    return tuple(shape)
