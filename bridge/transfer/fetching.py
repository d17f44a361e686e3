"""Reads tensors into buffers that a framework can adopt, one buffer for each device."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from math import prod

from bridge.core import dtypes, regions
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import BLOCK_BYTES, SCRATCH_BYTES, Source
from bridge.core.tensor import TensorRecord, reading
from bridge.core.warning import for_the_caller
from bridge.formats.writing import batches
from bridge.storage import system
from bridge.transfer.running import thread_count

Request = tuple[TensorRecord, Sequence[Region]]

_BATCH_BYTES = 16 << 20
_ALIGNMENT = 64  # what JAX and TF need to adopt a buffer without copying it


def fetch(requests: Sequence[Request], remote: bool) -> Iterator[list[np.ndarray]]:
    """The buffers of each request, in order. Only a few batches are read ahead, so a GPU load holds little here."""
    threads = thread_count(remote)
    groups = batches(requests, lambda request: request[0].nbytes + (1 << 20 if remote else 0), _BATCH_BYTES)
    ahead: deque[Future[list[list[np.ndarray]]]] = deque()
    read_group = for_the_caller(_read_group)
    pool = ThreadPoolExecutor(threads, "bridge")
    try:
        for group in groups:
            ahead.append(pool.submit(read_group, group))
            if len(ahead) > 4 * threads:
                yield from ahead.popleft().result()
        while ahead:
            yield from ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _read_group(group: Sequence[Request]) -> list[list[np.ndarray]]:
    results = []
    for tensor, wanted in group:
        with reading(tensor.name):
            results.append([buffer.view(tensor.dtype) for buffer in _read(tensor.source, wanted)])
    return results


def _read(source: Source, wanted: Sequence[Region]) -> list[np.ndarray]:
    """Replicas get buffers of their own, since a framework may update one in place."""
    if source.nbytes > BLOCK_BYTES:
        source.check_size()
    buffers = _aligned_empty([regions.extent(region) for region in wanted], source.dtype)
    first: dict[Region, np.ndarray] = {}
    for region, buffer in zip(wanted, buffers, strict=True):
        if buffer.size:
            first.setdefault(region, buffer)
    if len(first) == 1:
        source.read_into(*next(iter(first.items())))
    elif first:
        _scatter(source, first)
    for region, buffer in zip(wanted, buffers, strict=True):
        if buffer.size and first[region] is not buffer:
            buffer[...] = first[region]
    return buffers


def _scatter(source: Source, buffers: dict[Region, np.ndarray]) -> None:
    """One pass over the stored blocks that any region touches, so no byte is read twice however they are cut."""
    cell = source.natural_unit or regions.block_shape(source.shape, SCRATCH_BYTES // dtypes.ITEMSIZE[source.dtype])
    takers: dict[tuple[int, ...], list[Region]] = {}
    for region in buffers:
        for position in regions.cells(region, cell):
            takers.setdefault(position, []).append(region)
    positions, whole = sorted(takers), regions.whole(source.shape)
    blocks = [regions.intersect(regions.cell_region(position, cell), whole) or () for position in positions]
    for position, block, values in zip(positions, blocks, source.scan(blocks), strict=True):
        for region in takers[position]:
            common = regions.intersect(block, region) or ()
            buffers[region][regions.index(common, region)] = values[regions.index(common, block)]


def _aligned_empty(shapes: Sequence[Shape], dtype: str) -> list[np.ndarray]:
    """Buffers that a framework can adopt, cut from one allocation."""
    if dtype in dtypes.OPAQUE:
        return [np.empty(shape, object) for shape in shapes]
    sizes = [prod(shape) * dtypes.ITEMSIZE[dtype] for shape in shapes]
    nbytes = sum(sizes) + _ALIGNMENT * len(sizes)
    if nbytes < SCRATCH_BYTES:
        room = np.empty(nbytes, np.uint8)
    else:
        room = np.frombuffer(system.ordinary_pages(nbytes), np.uint8)
    address, start, buffers = room.ctypes.data, 0, []
    for shape, size in zip(shapes, sizes, strict=True):
        start += -(address + start) % _ALIGNMENT
        buffers.append(room[start : start + size].view(dtypes.carrier(dtype)).reshape(shape))
        start += size
    return buffers
