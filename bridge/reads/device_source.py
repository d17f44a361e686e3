"""Arrays in an accelerator's memory, as sources."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

from bridge.core import dtypes, regions
from bridge.core.lazy import np
from bridge.core.regions import Region
from bridge.core.sources import BLOCK_BYTES, SCRATCH_BYTES, Source

Copying = Callable[[], "np.ndarray"]  # waits for a copy, and returns it


class OnDevice(Source):
    """Is copied to the host a block at a time, as it is read.

    A framework keeps a host copy for as long as the array that it was asked of lives. So each copy is asked of an array
    that is made for the purpose, and then dropped.
    """

    is_at_hand = True
    can_be_cut = True  # on the device

    @abstractmethod
    def start_copying(self, region: Region) -> Copying: ...

    def read_into(self, region: Region, out: np.ndarray) -> None:
        blocks = regions.blocks_of(region, BLOCK_BYTES // dtypes.ITEMSIZE[self.dtype])
        for block, values in zip(blocks, self.scan(blocks), strict=True):
            out[regions.index(block, region)] = values

    def scan(self, blocks: Sequence[Region]) -> Iterator[np.ndarray]:
        """The next block is on its way while the caller has this one."""
        if not blocks:
            return
        carrier = dtypes.carrier(self.dtype)
        if self.nbytes <= SCRATCH_BYTES or not self.can_be_cut:  # a cut may have to be compiled first
            whole = self.start_copying(regions.whole(self.shape))().view(carrier)
            yield from (whole[regions.index(block)] for block in blocks)
            return
        copying = self.start_copying(blocks[0])
        for following in blocks[1:]:
            values, copying = copying(), self.start_copying(following)
            yield values.view(carrier)
        yield copying().view(carrier)
