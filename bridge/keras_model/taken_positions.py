"""The positions that a model takes of its data, as in `x[:, 1:4]`, in the same words for each form of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bridge.core import limits
from bridge.keras_model import need_order, static_digests
from bridge.keras_model.model_numbers import REVERSAL, Number, NumberUse, Standing
from bridge.keras_model.need_order import Node


class Taken(NamedTuple):
    """Of one axis. An open end is 0, and a size that is not known is too."""

    start: int
    stop: int
    stride: int = 1
    size: int = 0

    @property
    def is_all(self) -> bool:
        return self.start == 0 and self.stop in (0, self.size) and self.stride == 1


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


def bounds(owner: str, axes: Sequence[Taken], is_outer: bool) -> Iterator[Number]:
    """Among the weights, a stop is most often the inputs' length, so it does not count.

    JAX counts from the start of an axis, wherever the code did. The less likely way to write a bound has no owner.
    """
    standing = Standing.HELD if is_outer else Standing.INNER
    for start, stop, stride, size in axes:
        yield Number(owner, standing, NumberUse.COLUMN, f"by={stride}")
        for bound, position, counts in (("from", start, True), ("to", stop, is_outer and stride == 1)):
            ways = (position - size, position) if position >= size - 1 > 0 else (position, position - size)
            likely, other = (Number(owner, standing, NumberUse.COLUMN, f"{bound}={way}") for way in ways)
            yield likely if counts else likely.explaining()
            yield from [other.explaining()] if size else ()


class Choice(NamedTuple):
    """Where an operation's slice of an input starts, or the id that it finds in one. A weight's rows go by these."""

    owner: str
    position: int


def choice_of(owner: str, starts: Iterable[int]) -> Choice:
    return Choice(owner, max(starts, key=abs))


def in_order(
    results: Sequence[Node], operands_of: Callable[[Node], Sequence[Node]], choices: Mapping[Node, Choice]
) -> Iterator[Number]:
    """Each owner's, in the order in which the results need them."""
    positions: dict[str, list[int]] = defaultdict(list)
    for node, _ in need_order.depth_first(results if len(choices) > 1 else (), operands_of, set()):
        if node in choices:
            positions[choices[node].owner].append(choices[node].position)
    for owner, found in positions.items():
        yield from listed(owner, Standing.HELD, found)


def listed(owner: str, standing: Standing, positions: list[int]) -> Iterator[Number]:
    """It is of a kind with the other lists of its length. JAX would have counted a negative one from the start."""
    if len(positions) > 1 and min(positions) >= 0:
        yield Number(owner, standing, NumberUse.COLUMN, f"{len(positions)}={static_digests.of_tokens(positions)}")
