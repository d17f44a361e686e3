"""The ways to read through a plan: some scans that are known beforehand, one scan, or one region."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar

from bridge.core import dtypes, regions
from bridge.core.lazy import np
from bridge.core.regions import Region
from bridge.core.sources import Source
from bridge.core.user_warnings import warn
from bridge.reads import families
from bridge.reads.read_plan import ReadPlan
from bridge.reads.streams import Read, Want
from bridge.storage.small_reads import SmallReads

Scan = tuple[Source, Sequence[Region]]
DEFAULT_MEMORY = 256 << 20
_SMALL_BYTES = 16 << 10


class Scans:
    """Scans that one thread will make. While this is `current`, `scan` makes them share their reads.

    Each entry of `steps` is one scan, or several with as many blocks that advance together.
    """

    def __init__(self, steps: Sequence[Sequence[Scan]], memory: int, folder: str | None = None) -> None:
        self.memory = memory
        self.folder = folder
        self._steps = steps
        shared = families.shared([source for step in steps for source, _ in step])
        turns: list[list[Read]] = []
        self._turns: dict[object, deque[range]] = defaultdict(deque)
        for step in steps:
            planned = [(source, blocks) for source, blocks in step if id(source) in shared or not source.suits(blocks)]
            start = len(turns)
            for together in zip(*(blocks for _, blocks in planned), strict=True):
                for (source, _), block in zip(planned, together, strict=True):
                    turns.append([(source, block)])
            for number, (source, blocks) in enumerate(planned):
                self._turns[id(source), *blocks].append(range(start + number, len(turns), len(planned)))
        self.plan = ReadPlan(turns, memory, folder)
        self.source_ids = {id(source) for step in steps for source, _ in step}
        self.small_reads = SmallReads()

    def reads(self) -> Iterator[Read]:
        """In the order in which they will be made. For a scan that is in the plan, those that go to a bucket."""
        of_turns = iter(self.plan.remote_reads)
        for step in self._steps:
            are_planned = [(id(source), *blocks) in self._turns for source, blocks in step]
            for together in zip(*(blocks for _, blocks in step), strict=True):
                for (source, _), block, is_planned in zip(step, together, are_planned, strict=True):
                    yield from next(of_turns) if is_planned else [(source, block)]

    @contextmanager
    def current(self) -> Iterator[None]:
        """A scan that was planned and is not made was made in some other way, so that is reported."""
        token = _current.set(self)
        try:
            yield
            if any(self._turns.values()):
                warn("a read missed its plan, which costs time and memory. This is a bug of ours; please report it")
        finally:
            _current.reset(token)
            self.plan.close()

    def take(self, source: Source, blocks: Sequence[Region]) -> Iterator[np.ndarray] | None:
        """None for a scan that is not in the plan, as one that gains nothing from it is not."""
        if self._turns and (waiting := self._turns.get((id(source), *blocks))):
            return _filled(self.plan, [self.plan.wants[turn][0] for turn in waiting.popleft()], source, blocks)
        return None


_current: ContextVar[Scans | None] = ContextVar("scans", default=None)


def scan(source: Source, blocks: Sequence[Region]) -> Iterator[np.ndarray]:
    """As `source.scan`, but in one pass over what is stored, however the blocks are cut and ordered."""
    scans = _current.get()
    if scans is not None and (planned := scans.take(source, blocks)) is not None:
        return planned
    return source.scan(blocks) if source.suits(blocks) else _alone(source, blocks)


def small_bytes(source: Source, nbytes: int) -> memoryview | None:
    """A short way for a writer to get a whole tensor. None where it must scan."""
    scans = _current.get()
    if scans is None or not 0 < nbytes < _SMALL_BYTES or id(source) in scans.source_ids:
        return None
    return source.small_bytes(scans.small_reads.read)


def read_into(source: Source, region: Region, out: np.ndarray) -> None:
    with closing(_plan([[(source, region)]])) as plan:
        plan.fill([(plan.wants[0][0], out)])


def read_together(sources: Sequence[Source]) -> list[np.ndarray]:
    """As `read` of each, in one pass over what they are made from."""
    for source in sources:
        source.check_size()
    arrays = [np.empty(source.shape, dtypes.carrier(source.dtype)) for source in sources]
    filled = [(source, out) for source, out in zip(sources, arrays, strict=True) if out.size]
    with closing(_plan([[(source, regions.whole(source.shape)) for source, _ in filled]])) as plan:
        plan.fill(zip(plan.wants[0], [out for _, out in filled], strict=True))
    return arrays


def _plan(turns: Sequence[Sequence[Read]]) -> ReadPlan:
    scans = _current.get()
    return ReadPlan(turns, DEFAULT_MEMORY) if scans is None else ReadPlan(turns, scans.memory, scans.folder)


def _alone(source: Source, blocks: Sequence[Region]) -> Iterator[np.ndarray]:
    with closing(_plan([[(source, block)] for block in blocks])) as plan:
        yield from _filled(plan, [wants for (wants,) in plan.wants], source, blocks)


def _filled(
    plan: ReadPlan, wants: Sequence[list[Want]], source: Source, blocks: Sequence[Region]
) -> Iterator[np.ndarray]:
    in_turn = iter(wants)
    return source.scan_with(lambda _, out: plan.fill([(next(in_turn), out)]), blocks)
