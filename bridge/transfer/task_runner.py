"""The runner of a write's tasks, on the scheduler's threads or on a caller's executor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

from bridge.core import dtypes, log
from bridge.core.cancellation import Tick, stopped_by
from bridge.core.errors import BridgeError, counted
from bridge.core.report import parse_size
from bridge.core.sources import Source
from bridge.core.tensor import reading
from bridge.formats.writer_protocol import Item, Order, Share, Task, TensorTask, Writer, Written
from bridge.reads import families
from bridge.reads.budget import Budget
from bridge.reads.planned_scans import Scan
from bridge.reads.scheduler import Batch, Progress, Scheduler, ignore_ticks
from bridge.storage.bucket_upload import PART_BYTES
from bridge.storage.location import Location

DEFAULT_MEMORY = "256MiB"

_LARGEST_BLOCK = 8 << 20
_BLOCKS_PER_THREAD = 6  # one read, one being written, and the scratch space of whatever decodes or rearranges them
_BLOCKS_PER_TASK = 3  # one read, one being written, and one open stream; its plan may hold more
_REMOTE_BLOCK = 4 << 20  # the rest of a thread's share is left to requests in flight
_PARTS_PER_UPLOAD = 2  # one being filled, and one on its way; more travel while the budget has room
_TASK_BYTES = 64 << 20
_ATTEMPTS = 3


class Runner:
    """Runs a writer's tasks, here or on `executor`, and chooses sizes for them that keep to the memory budget."""

    def __init__(
        self, memory: int | str, remote: bool, executor: Executor | None = None, progress: Progress | None = None
    ) -> None:
        self.scheduler = Scheduler(parse_size(memory), remote, progress, _BLOCKS_PER_THREAD * _LARGEST_BLOCK)
        self.largest_block = _REMOTE_BLOCK if remote else _LARGEST_BLOCK
        self.executor = executor

    @property
    def progress(self) -> Progress | None:
        return self.scheduler.progress

    @progress.setter
    def progress(self, progress: Progress | None) -> None:
        self.scheduler.progress = progress

    def order(self, destination: Location, overwrite: bool) -> Order:
        thread_bytes = self.scheduler.bytes_per_thread
        block_bytes = max(4096, min(self.largest_block, thread_bytes // _BLOCKS_PER_THREAD))
        return Order(destination, overwrite, block_bytes, _TASK_BYTES, scattered=self.executor is not None)

    def write(self, writer: Writer) -> None:
        with writer.staged() as draft:
            writer.commit(draft, self.run(writer.tasks(draft, Share())))

    def run(self, tasks: Sequence[Task]) -> Written:
        jobs = [_WriteJob(task, [item.source for item in _items(task)], task.nbytes) for task in tasks]
        if self.executor is None:
            return merged(self.scheduler.run(jobs, lambda batch, tick: self._chain(batch)(tick)))
        for job in jobs:
            for source in job.sources:
                source.check_shared_checksum()  # or else every task would read all that it covers
        chains = [self._chain(batch) for batch in self.scheduler.batches(jobs, 0)]
        log.debug(f"plan: {counted(len(chains), 'task')} for {type(self.executor).__name__}")
        return merged(_on_executor(self.executor, chains, self.scheduler.ticker(sum(job.nbytes for job in jobs))))

    def _chain(self, batch: Batch[_WriteJob]) -> _Chain:
        return _Chain([job.task for family in batch for job in family], self.scheduler.budget)


class _WriteJob(NamedTuple):
    task: Task
    sources: Sequence[Source]
    nbytes: int


@dataclass(frozen=True)
class _Chain:
    """Tasks that read the same stored tensors. They run in turn, under one plan."""

    tasks: Sequence[Task]
    budget: Budget

    @property
    def nbytes(self) -> int:
        return sum(task.nbytes for task in self.tasks)

    def __call__(self, tick: Tick) -> Written:
        readers = [task for task in self.tasks if isinstance(task, TensorTask)]
        block_bytes = max((task.block_bytes for task in readers), default=0)
        buffer_bytes = _BLOCKS_PER_TASK * block_bytes
        if any(task.folder.remote for task in readers):
            buffer_bytes += _PARTS_PER_UPLOAD * PART_BYTES
        folder = next((task.folder.url for task in readers if not task.folder.remote), None)
        with stopped_by(tick), self.budget.reading(_scans(readers), buffer_bytes, tick, folder):
            return merged(task(tick) for task in self.tasks)


def _items(task: Task) -> Sequence[Item]:
    return task.items if isinstance(task, TensorTask) else ()


def _scans(tasks: Sequence[TensorTask]) -> list[list[Scan]]:
    """Leaves out what a plan cannot help: strings, and small local tensors that are read once."""
    shared = families.shared([item.source for task in tasks for item in task.items])
    scans: list[list[Scan]] = []
    for task in tasks:
        for item in task.items:
            source = item.source
            is_simple = item.nbytes <= task.block_bytes and not source.inputs and id(source) not in shared
            if (source.is_remote or not is_simple) and source.dtype not in dtypes.OPAQUE:
                with reading(item.name):
                    scans.append([(source, item.blocks(task.block_bytes))])
    return scans


def merged(results: Iterable[Written]) -> Written:
    return {key: value for written in results for key, value in written.items()}


def _run_task(task: _Chain) -> Any:
    return task(ignore_ticks)


def _on_executor(executor: Executor, tasks: Sequence[_Chain], tick: Tick) -> list[Any]:
    """A task that fails for a reason other than its data, such as a lost worker, is tried again."""
    results: list[Any] = [None] * len(tasks)
    pending: dict[Future[Any], tuple[int, int]] = {}
    try:
        for number, task in enumerate(tasks):
            pending[executor.submit(_run_task, task)] = (number, 1)
        while pending:
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                number, attempt = pending.pop(future)
                error = CancelledError() if future.cancelled() else future.exception()
                if error is None:
                    results[number] = future.result()
                    tick(tasks[number].nbytes)
                elif isinstance(error, BridgeError) or attempt == _ATTEMPTS:
                    raise error
                else:
                    pending[executor.submit(_run_task, tasks[number])] = (number, attempt + 1)
    except BridgeError:
        raise
    except Exception as error:
        raise BridgeError(f"the executor failed, and nothing was committed: {error!r}. Run it again") from error
    finally:
        wait([future for future in pending if not future.cancel()], timeout=60)
    return results
