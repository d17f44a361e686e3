"""The positions that a model takes of its data, as in `x[:, 1:4]`, in the same words for each form of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bridge.core import limits
from bridge.keras_model import static_digests
from bridge.keras_model.model_numbers import REVERSAL, Number, NumberUse, Standing

NOT_KNOWN = 1 << 62


class Taken(NamedTuple):
    """Of one axis. An open end is 0, and a size that is not known is too."""

    start: int
    stop: int
    stride: int = 1
    size: int = 0

    @property
    def is_all(self) -> bool:
        return self.start == 0 and self.stop in (0, self.size) and self.stride == 1

    def ways(self, bound: int) -> list[int]:
        """JAX counts from the start of an axis, wherever the code did."""
        return [bound, bound - self.size] if self.size else [bound]


class WrittenSlice(NamedTuple):
    """Each has an integer for each axis. One that is not known has none, or something else."""

    starts: list[Any]
    stops: list[Any]
    strides: list[Any]

    def axes(self) -> list[Taken]:
        """Those that it takes a part of."""
        are_known = all(map(_are_known, self)) and len(set(map(len, self))) == 1
        return [axis for axis in map(Taken, *self) if axis.stride > 0 and not axis.is_all] if are_known else []

    def numbers(self, owner: str, standing: Standing) -> Iterator[Number]:
        """Its spelling, which also shows its axes. Only forms that keep that have these."""
        is_reversed = len(self.strides) > 1 and self.strides[-1] == -1
        if is_reversed:
            yield Number(owner, standing, NumberUse.TEXT, REVERSAL)
        if standing is Standing.INNER or (is_reversed and not any((*self.starts, *self.stops))):
            return
        for bound, positions in zip(("", "stop=", "stride="), self, strict=True):
            if _are_known(positions):
                digest = static_digests.of_tokens(positions)
                yield Number(owner, Standing.INNER, NumberUse.COLUMN, bound + digest, len(positions))


def _are_known(positions: list[Any]) -> bool:
    return 0 < len(positions) <= limits.RANK and all(type(position) is int for position in positions)


def parts(starts: Sequence[int]) -> list[Taken]:
    """Those of a split, after its first. Not every form shows where they stop."""
    are_in_order = list(starts) == sorted(starts) and min(starts, default=0) > 0
    return [Taken(start, NOT_KNOWN) for start in starts if are_in_order]


def bounds(owner: str, axes: Sequence[Taken], is_outer: bool) -> Iterator[Number]:
    """Among the weights, a stop is most often the inputs' length, so it has no owner."""
    standing = Standing.HELD if is_outer else Standing.INNER
    for axis in axes:
        start, stop = ("|".join(map(str, axis.ways(bound))) for bound in (axis.start, axis.stop))
        yield Number(owner, standing, NumberUse.COLUMN, f"from={start}")
        yield Number(owner, standing, NumberUse.COLUMN, f"by={axis.stride}")
        has_a_stop = is_outer and axis.stride == 1 and axis.stop != NOT_KNOWN
        yield Number(owner if has_a_stop else "", standing, NumberUse.COLUMN, f"to={stop}")
