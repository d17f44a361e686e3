"""The ranges of a bucket's objects that lie under some reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress

from bridge.core import regions
from bridge.core.cancellation import stop_if_asked
from bridge.core.errors import DamagedError, FormatError, Malformed
from bridge.core.sources import ByteRange, Source
from bridge.reads.streams import Read
from bridge.storage import read_ahead


def fetched_ahead(reads: Iterable[Read]) -> AbstractContextManager[None]:
    """Within this, the thread will make these reads in turn. Where a caller has said what it will read, that stands."""
    if read_ahead.current() is None and (ranges := list(_ranges_of(reads))):
        return read_ahead.expecting(ranges)
    return nullcontext()


def whole_of(sources: Iterable[Source]) -> Iterator[Read]:
    return ((source, regions.whole(source.shape)) for source in sources if source.is_remote)


def _ranges_of(reads: Iterable[Read]) -> Iterator[ByteRange]:
    for source, region in reads:
        if not source.is_remote or not regions.volume(region):
            continue
        stop_if_asked()
        with suppress(DamagedError, FormatError, Malformed):  # the read itself will say so, and name the tensor
            if not source.inputs:
                yield from source.stored_ranges(region)
            elif (links := source.forward(region)) is not None:
                yield from _ranges_of((link.source, link.region) for link in links)
            else:
                yield from _ranges_of(source.needs(region))
