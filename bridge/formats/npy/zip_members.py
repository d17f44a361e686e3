"""An array inside a member of a zip archive, stored or deflated, read as a stream and checked against its CRC-32."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fastcrc import crc32

from bridge.core.cancellation import stop_if_asked
from bridge.core.errors import Malformed, parsing
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import BLOCK_BYTES, SCRATCH_BYTES, Source, read_flat
from bridge.storage.location import Location


class Member(NamedTuple):
    file: Location
    offset: int
    stored_size: int
    size: int
    is_deflated: bool
    crc: int


class MemberArray(Source):
    """One checksum covers a whole member, so the first read of only a part of it streams through all of it."""

    checksummed = True

    def __init__(self, member: Member, start: int, shape: Shape, dtype: str) -> None:
        self.member, self.start, self.shape, self.dtype = member, start, shape, dtype
        self.is_remote, self.is_verified = member.file.remote, False
        self._paused: list[_Pass] = []  # so that reading on, as a view does, need not inflate from the start

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_paused": []}

    def check_size(self) -> None:
        self.member.file.require(self.member.offset + self.member.stored_size)

    def read_into(self, region: Region, out: np.ndarray) -> None:
        try:
            through = self._paused.pop()
        except IndexError:
            through = _Pass(self)
        with parsing(self.member.file):
            through.read_region(region, out)
            through.verify()
        if self.member.is_deflated and through.at < self.member.size:
            self._paused[:] = [through]

    def scan(self, blocks: Sequence[Region]) -> Iterator[np.ndarray]:
        through, left = _Pass(self), len(blocks)

        def read(block: Region, out: np.ndarray) -> None:
            nonlocal left
            left -= 1
            with parsing(self.member.file):
                through.read_region(block, out)
                if not left:
                    through.verify()

        return self.scan_with(read, blocks)


class _Pass:
    """Moves forward through a member. Until the checksum has been seen to match, no byte is skipped."""

    def __init__(self, array: MemberArray) -> None:
        self.array, self.member = array, array.member
        self._rewind()

    def _rewind(self) -> None:
        self.at = self.fed = self.crc = 0
        self.inflater = zlib.decompressobj(-zlib.MAX_WBITS) if self.member.is_deflated else None

    def read_region(self, region: Region, out: np.ndarray) -> None:
        read_flat(self._read_at, self.array.shape, region, out, 8 << 20 if self.member.file.remote else 32 << 10)

    def verify(self) -> None:
        if not self.array.is_verified:
            self._skip_to(self.member.size)
        # Another thread may have verified the array meanwhile, and then this pass may have skipped bytes.
        if not self.array.is_verified and self.crc != self.member.crc:
            raise Malformed("the CRC-32 checksum does not match")
        self.array.is_verified = True

    def _read_at(self, element: int, flat: np.ndarray) -> None:
        offset = self.array.start + element * flat.itemsize
        if offset < self.at:
            self.verify()
            self._rewind()
        self._skip_to(offset)
        self._fill(flat.view(np.uint8).data)

    def _skip_to(self, offset: int) -> None:
        if self.array.is_verified and self.inflater is None:
            self.at = offset
        while self.at < offset:
            self._fill(memoryview(bytearray(min(offset - self.at, SCRATCH_BYTES))))

    def _fill(self, view: memoryview) -> None:
        while view:
            stop_if_asked()
            if self.inflater is None:
                count = min(len(view), BLOCK_BYTES)
                self.member.file.read_into(self.member.offset + self.at, view[:count])
            else:
                data = self._inflated(self.inflater, min(len(view), SCRATCH_BYTES))
                count = len(data)
                view[:count] = data
            if not self.array.is_verified:
                self.crc = crc32.iso_hdlc(view[:count], self.crc)
            self.at, view = self.at + count, view[count:]

    def _inflated(self, inflater: Any, most: int) -> bytes:
        member, data = self.member, inflater.unconsumed_tail
        if not data:
            step = SCRATCH_BYTES if member.file.remote else SCRATCH_BYTES // 4
            data = member.file.read_range(member.offset + self.fed, min(step, member.stored_size - self.fed))
            self.fed += len(data)
        found = inflate(inflater, data, most)
        if not found and (inflater.eof or not data):
            raise Malformed("a deflated array is truncated")
        return found


def inflate(inflater: Any, data: bytes, most: int) -> bytes:
    try:
        return bytes(inflater.decompress(data, most))
    except zlib.error as error:
        raise Malformed(f"an array does not decompress ({error})") from error
