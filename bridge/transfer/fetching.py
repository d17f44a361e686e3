"""Reads tensors into buffers that a framework can adopt, one buffer for each device."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import closing
from math import prod

from bridge.core import dtypes, families, regions
from bridge.core.lazy import np
from bridge.core.read_plan import ReadPlan
from bridge.core.regions import Region, Shape
from bridge.core.report import parse_size
from bridge.core.sources import BLOCK_BYTES, SCRATCH_BYTES, Source
from bridge.core.tensor import TensorRecord, reading
from bridge.core.warning import for_the_caller
from bridge.formats.writing import Tick, batches
from bridge.storage import system
from bridge.transfer.budget import Budget
from bridge.transfer.running import Progress, check_progress, thread_count, ticker

Request = tuple[TensorRecord, Sequence[Region]]

_BATCH_BYTES = 16 << 20
_ALIGNMENT = 64  # what JAX and TF need to adopt a buffer without copying it
_SECONDS_TO_STOP = 0.5  # a thread that the network holds up for longer stops by itself, later


def fetch(
    requests: Sequence[Request], remote: bool, *, progress: Progress | None = None, memory: int | str | None = None
) -> Iterator[list[np.ndarray]]:
    """The buffers of each request, in order.

    Requests that are cut from one stored tensor are read together. Beyond those that the next request needs, at most
    `memory` is read ahead, and never more than a few batches. `progress` is called from any thread.
    """
    check_progress(progress)
    threads, sizes = thread_count(remote), [_size(request) for request in requests]
    report, stopped = ticker(progress, sum(sizes)), threading.Event()
    budget = Budget(sys.maxsize if memory is None else parse_size(memory))

    def tick(nbytes: int) -> None:
        if stopped.is_set():
            raise CancelledError
        report(nbytes)

    def read_batch(batch: Sequence[Sequence[int]]) -> dict[int, list[np.ndarray]]:
        read: dict[int, list[np.ndarray]] = {}
        for family in batch:
            read.update(zip(family, _read([requests[n] for n in family], budget, tick), strict=True))
        return read

    waiting = deque(
        batches(
            families.grouped([[tensor.source] for tensor, _ in requests]),
            lambda family: sum(sizes[n] for n in family) + (1 << 20 if remote else 0),
            min(_BATCH_BYTES, budget.nbytes // threads),
        )
    )
    ahead: deque[Future[dict[int, list[np.ndarray]]]] = deque()
    ready: dict[int, list[np.ndarray]] = {}
    held, work = 0, for_the_caller(read_batch)
    pool = ThreadPoolExecutor(threads, "bridge")
    try:
        for number in range(len(requests)):
            while number not in ready:
                while waiting and len(ahead) <= 4 * threads:
                    size = sum(sizes[n] for family in waiting[0] for n in family)
                    if ahead and held + size > budget.nbytes:
                        break
                    ahead.append(pool.submit(work, waiting.popleft()))
                    held += size
                ready |= ahead[0].result()
                ahead.popleft()
            yield ready.pop(number)
            held -= sizes[number]
    finally:
        stopped.set()
        pool.shutdown(wait=False, cancel_futures=True)
        wait([future for future in ahead if not future.cancelled()], _SECONDS_TO_STOP)


def _size(request: Request) -> int:
    tensor, wanted = request
    return sum(map(regions.volume, wanted)) * dtypes.ITEMSIZE[tensor.source.dtype]


def _read(family: Sequence[Request], budget: Budget, tick: Tick) -> list[list[np.ndarray]]:
    """Replicas get buffers of their own, since a framework may update one in place."""
    results, replicas = [], []
    reads: list[tuple[Source, Region, np.ndarray]] = []
    for tensor, wanted in family:
        source = tensor.source
        with reading(tensor.name):
            if prod(source.shape) * dtypes.ITEMSIZE[source.dtype] > BLOCK_BYTES:
                source.check_size()
            buffers = _aligned_empty([regions.extent(region) for region in wanted], source.dtype)
        first: dict[Region, np.ndarray] = {}
        for region, buffer in zip(wanted, buffers, strict=True):
            if buffer.size and first.setdefault(region, buffer) is not buffer:
                replicas.append((buffer, first[region]))
        reads += [(source, region, buffer) for region, buffer in first.items()]
        results.append([buffer.view(tensor.dtype) for buffer in buffers])
    left = sum(out.nbytes for _, _, out in reads)

    def tick_stored(nbytes: int) -> None:
        """Rules can make more bytes than are stored, or fewer."""
        nonlocal left
        nbytes = min(nbytes, left)
        left -= nbytes
        tick(nbytes)

    with reading(family[0][0].name):
        if len(reads) == 1 and not reads[0][0].inputs and left <= _BATCH_BYTES:
            source, region, out = reads[0]
            source.read_into(region, out)
        else:
            plan = ReadPlan([[(source, region) for source, region, _ in reads]], budget.nbytes)
            plan.tick = tick_stored
            with closing(plan), budget.holding(plan.held_bytes):
                plan.fill(zip(plan.wants[0], [out for _, _, out in reads], strict=True))
    tick(left)
    for buffer, original in replicas:
        buffer[...] = original
        tick(buffer.nbytes)
    return results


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
