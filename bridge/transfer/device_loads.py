"""Reads tensors into one buffer for each device, and hands them to a framework within a budget of host memory."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain
from math import prod
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from bridge.core import dtypes, regions
from bridge.core.cancellation import Tick, stopped_by
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.report import parse_size
from bridge.core.sources import BLOCK_BYTES, SCRATCH_BYTES, Source
from bridge.core.tensor import TensorRecord, reading
from bridge.core.user_warnings import for_the_caller
from bridge.reads.budget import Budget
from bridge.reads.families import batches
from bridge.reads.read_plan import ReadPlan
from bridge.reads.scheduler import Batch, Progress, Scheduler, check_progress
from bridge.reads.streams import Read, size_of, wants_of
from bridge.storage import system

_DEFAULT_MEMORY = 1 << 30
_BATCH_BYTES = 16 << 20
_REMOTE_BATCH_BYTES = 40 << 20  # nothing is fetched for a batch until its thread comes to it
_WORKING_BYTES = 8 << 20  # a thread's cell and decoder
_ALIGNMENT = 64  # what JAX and TF need to adopt a buffer without copying it
_SECONDS_TO_STOP = 0.3  # a thread that the network holds up for longer stops by itself, later
_SECONDS_BETWEEN_LOOKS = 0.05
Message = TypeVar("Message")


@dataclass(frozen=True)
class LoadOptions:
    """A load's own options."""

    remote: bool = False
    progress: Progress | None = None
    memory: int | str | None = None

    def __post_init__(self) -> None:
        check_progress(self.progress)

    @property
    def budget_bytes(self) -> int:
        return _DEFAULT_MEMORY if self.memory is None else parse_size(self.memory)


class BufferUse(Enum):
    """What becomes of a request's buffers."""

    KEPT = auto()  # they are the result, so they do not count against the budget
    SWAPPED = auto()  # all together, they take the place of as much host memory
    COPIED = auto()  # each goes to a device and is dropped, so replicas can share one


class Request(NamedTuple):
    """The regions of a tensor that devices want, and how to give them their buffers.

    `put` gets some positions in `regions` with their buffers, and gives a part for each. `finish` gets all parts.
    """

    tensor: TensorRecord
    regions: Sequence[Region]
    use: BufferUse = BufferUse.KEPT
    put: Callable[[list[int], list[np.ndarray]], Sequence[Any]] = lambda positions, buffers: buffers
    finish: Callable[[list[Any]], Any] = lambda parts: parts

    @property
    def nbytes(self) -> int:
        return sum(size_of(self.tensor.source, region) for region in self.regions)


class _Portion(NamedTuple):
    """What is handed over at one time: a whole request, or one distinct shard of it."""

    number: int
    request: Request
    positions: dict[Region, list[int]]

    @property
    def held_bytes(self) -> int:
        if self.request.use is BufferUse.COPIED:
            return sum(size_of(self.request.tensor.source, region) for region in self.positions)
        return self.request.nbytes if self.request.use is BufferUse.SWAPPED else 0


_Filled = list[tuple[int, list[int], list["np.ndarray"]]]  # a request's number, positions in it, and their buffers


class _LoadJob(NamedTuple):
    number: int
    request: Request
    sources: Sequence[Source]
    nbytes: int


def fetch(requests: Sequence[Request], options: LoadOptions) -> list[Any]:
    """What `finish` gives for each request. It and `put` run on this thread, in the order in which reads end."""
    scheduler = Scheduler(options.budget_bytes, options.remote, options.progress)
    jobs = [_LoadJob(n, request, [request.tensor.source], request.nbytes) for n, request in enumerate(requests)]
    stopped = threading.Event()
    inbox: SimpleQueue[tuple[_Filled, threading.Event] | BaseException | None] = SimpleQueue()

    def read_batch(batch: Batch[_LoadJob], report: Tick) -> None:
        def tick(nbytes: int) -> None:
            if stopped.is_set():
                raise CancelledError
            report(nbytes)

        def hand_over(filled: _Filled) -> None:
            taken = threading.Event()
            inbox.put((filled, taken))
            while not taken.wait(_SECONDS_BETWEEN_LOOKS):
                tick(0)

        _read_batch(batch, scheduler.budget, hand_over, tick)

    def read_all() -> None:
        try:
            batch_bytes = _REMOTE_BATCH_BYTES if options.remote else _BATCH_BYTES
            scheduler.run(jobs, read_batch, min(batch_bytes, scheduler.bytes_per_thread))
            inbox.put(None)
        except BaseException as error:
            inbox.put(error)

    # No read happens on this thread, so Ctrl-C waits for none. A daemon does not hold up the exit either.
    reader = threading.Thread(target=for_the_caller(read_all), name="bridge", daemon=True)
    results: dict[int, Any] = {}
    parts: dict[int, dict[int, Any]] = defaultdict(dict)
    try:
        reader.start()
        while (message := _next_in(inbox)) is not None:
            if isinstance(message, BaseException):
                raise message
            filled, taken = message
            while filled:
                _take(requests, *filled.pop(), parts, results)
            taken.set()
    finally:
        stopped.set()
        if reader.is_alive():
            reader.join(_SECONDS_TO_STOP)
    return [results[number] for number in range(len(requests))]


def _next_in(inbox: SimpleQueue[Message]) -> Message:
    """A Ctrl-C that lands on another thread does not end a wait, and is only seen after it."""
    while True:
        with suppress(Empty):
            return inbox.get(timeout=_SECONDS_BETWEEN_LOOKS)


def _take(
    requests: Sequence[Request],
    number: int,
    positions: list[int],
    buffers: list[np.ndarray],
    parts: dict[int, dict[int, Any]],
    results: dict[int, Any],
) -> None:
    request = requests[number]
    parts[number].update(zip(positions, request.put(positions, buffers), strict=True))
    if len(parts[number]) == len(request.regions):
        results[number] = request.finish([part for _, part in sorted(parts.pop(number).items())])


def _read_batch(batch: Batch[_LoadJob], budget: Budget, hand_over: Callable[[_Filled], None], tick: Tick) -> None:
    """Small families are handed over together, and a large one turn by turn."""
    with stopped_by(tick):  # planning can take long too
        loads = [_FamilyLoad(family, budget, tick) for family in batch]
    held = sum(load.held_bytes for load in loads)
    reads = [read for load in loads for read in load.remote_reads]
    if reads:
        held += budget.request_bytes
    with stopped_by(tick), budget.holding(held + _WORKING_BYTES), budget.fetching(reads):
        if len(loads) == 1:
            with closing(loads[0].filled()) as turns:
                for filled in turns:
                    hand_over(filled)
        else:
            together: _Filled = []
            for load in loads:
                together += chain.from_iterable(load.filled())
            hand_over(together)


class _FamilyLoad:
    """Requests that are cut from the same stored tensors. If they do not fit the budget together, they take turns."""

    def __init__(self, family: Sequence[_LoadJob], budget: Budget, tick: Tick) -> None:
        memory = budget.nbytes
        if family[0].request.tensor.source.is_remote:
            memory -= budget.in_flight.downloads.nbytes
        self.name = family[0].request.tensor.name
        self.tick = tick
        for job in family:
            source = job.request.tensor.source
            if prod(source.shape) * dtypes.ITEMSIZE[source.dtype] > BLOCK_BYTES:
                with reading(job.request.tensor.name):
                    source.check_size()
        self.turns = [[_Portion(job.number, job.request, _distinct(job.request.regions)) for job in family]]
        self.held_bytes = _held_by(self.turns[0])
        if self.held_bytes > memory - memory // 8:
            portions = sorted((part for whole in self.turns[0] for part in _split(whole)), key=_stored_place)
            self.turns = batches(portions, lambda portion: portion.held_bytes, memory // 4)
            self.held_bytes = max(map(_held_by, self.turns))
        reads = [_reads_of(turn) for turn in self.turns]
        every = [read for turn in reads for read in turn]
        self.left = sum(size_of(*read) for read in every)
        self.remote_reads = [read for read in every if read[0].is_remote]
        self.plan = None
        if len(every) > 1 or self.left > _BATCH_BYTES or any(source.inputs for source, _ in every):
            with reading(self.name):
                self.plan = ReadPlan(reads, max(memory - self.held_bytes, memory // 8))
            self.held_bytes += self.plan.held_bytes
            self.remote_reads = list(chain.from_iterable(self.plan.remote_reads))

    def filled(self) -> Generator[_Filled]:
        with ExitStack() as cleanup:
            if self.plan is not None:
                self.plan.tick = self._tick_stored
                cleanup.callback(self.plan.close)
            for turn in range(len(self.turns)):
                with reading(self.name):
                    filled = self._fill(turn)
                yield filled
        self.tick(self.left)
        self.plan = None

    def _fill(self, turn: int) -> _Filled:
        """Unless they are copied, replicas get buffers of their own, since a framework may update one in place."""
        filled = []
        reads = []
        replicas = []
        for number, request, places in self.turns[turn]:
            source = request.tensor.source
            positions = []
            buffers = []
            counts = {region: 1 if request.use is BufferUse.COPIED else len(own) for region, own in places.items()}
            fresh = _aligned_empty([regions.extent(r) for r in places for _ in range(counts[r])], source.dtype)
            for region, own in places.items():
                first, *others = [next(fresh) for _ in range(counts[region])]
                if first.size:
                    reads.append((source, region, first))
                    replicas += [(other, first) for other in others]
                    self.tick(first.nbytes * (len(own) - counts[region]))
                positions += own
                buffers += [first, *others] if others else [first] * len(own)
            filled.append((number, positions, [buffer.view(request.tensor.dtype) for buffer in buffers]))
        if self.plan is None:
            for source, region, out in reads:
                source.read_into(region, out)
        else:
            self.plan.fill(zip(self.plan.wants[turn], [out for _, _, out in reads], strict=True))
        for replica, first in replicas:
            for block in regions.blocks(first.shape, _BATCH_BYTES // first.itemsize):
                replica[regions.index(block)] = first[regions.index(block)]
                self.tick(regions.volume(block) * first.itemsize)
        return filled

    def _tick_stored(self, nbytes: int) -> None:
        """Rules can make more bytes than are stored, or fewer."""
        nbytes = min(nbytes, self.left)
        self.left -= nbytes
        self.tick(nbytes)


def _distinct(wanted: Sequence[Region]) -> dict[Region, list[int]]:
    positions: dict[Region, list[int]] = {}
    for position, region in enumerate(wanted):
        positions.setdefault(region, []).append(position)
    return positions


def _reads_of(turn: Sequence[_Portion]) -> list[Read]:
    reads = []
    for portion in turn:
        source = portion.request.tensor.source
        reads += [(source, region) for region in portion.positions if regions.volume(region)]
    return reads


def _held_by(turn: Sequence[_Portion]) -> int:
    return sum(portion.held_bytes for portion in turn)


def _split(whole: _Portion) -> list[_Portion]:
    if whole.request.use is not BufferUse.COPIED or not whole.positions:
        return [whole]
    return [whole._replace(positions={region: own}) for region, own in whole.positions.items()]


def _stored_place(portion: _Portion) -> Region:
    """Taken in this order, few portions are read before their turn."""
    source = portion.request.tensor.source
    wants = [want for region in portion.positions if regions.volume(region) for want in wants_of(source, region)]
    return min((want.region for want in wants), default=())


def _aligned_empty(shapes: Sequence[Shape], dtype: str) -> Iterator[np.ndarray]:
    """Buffers that a framework can adopt, cut from one allocation."""
    if dtype in dtypes.OPAQUE:
        yield from (np.empty(shape, object) for shape in shapes)
        return
    sizes = [prod(shape) * dtypes.ITEMSIZE[dtype] for shape in shapes]
    nbytes = sum(sizes) + _ALIGNMENT * len(sizes)
    if nbytes < SCRATCH_BYTES:
        room = np.empty(nbytes, np.uint8)
    else:
        room = np.frombuffer(system.ordinary_pages(nbytes, at_once=True), np.uint8)
    address = room.ctypes.data
    start = 0
    for shape, size in zip(shapes, sizes, strict=True):
        start += -(address + start) % _ALIGNMENT
        yield room[start : start + size].view(dtypes.carrier(dtype)).reshape(shape)
        start += size
