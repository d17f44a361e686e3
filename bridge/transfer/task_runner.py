"""Runs tasks on threads or on a caller's executor, sized so that together they keep to the memory budget."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from bridge.core import dtypes
from bridge.core.errors import BridgeError
from bridge.core.report import parse_size
from bridge.core.tensor import reading
from bridge.core.user_warnings import for_the_caller
from bridge.formats.writer_protocol import Item, Order, Share, Task, TensorTask, Tick, Writer, Written
from bridge.reads import families
from bridge.reads.budget import Budget
from bridge.reads.planned_scans import Scan
from bridge.storage import system
from bridge.storage.location import Location

T = TypeVar("T")
Progress = Callable[[int, int], None]
DEFAULT_MEMORY = "256MiB"

_LARGEST_BLOCK = 8 << 20
_BLOCKS_PER_THREAD = 6  # one read, one being written, and the scratch space of whatever decodes or rearranges them
_BLOCKS_PER_TASK = 3  # one read, one being written, and one open stream; its plan may hold more
_COPIES_PER_UPLOAD = 3  # a bucket's client copies what it uploads
_LOCAL_TASK_BYTES = 64 << 20
_ATTEMPTS = 3


def thread_count(remote: bool = False) -> int:
    """More than the cores, since a thread often waits for the disk or the network."""
    return 16 if remote else min(2 * system.core_count(), 16)


class Runner:
    def __init__(
        self, memory: int | str, remote: bool, executor: Executor | None = None, progress: Progress | None = None
    ) -> None:
        check_progress(progress)
        budget = parse_size(memory)
        self.remote, self.executor, self.progress = remote, executor, progress
        self.threads = max(1, min(thread_count(remote), budget // (_BLOCKS_PER_THREAD * _LARGEST_BLOCK)))
        self.thread_bytes = budget // self.threads
        self.object_bytes = self.thread_bytes // _COPIES_PER_UPLOAD
        self.budget = Budget(budget)

    def order(self, destination: Location, overwrite: bool) -> Order:
        block_bytes = max(4096, min(_LARGEST_BLOCK, self.thread_bytes // _BLOCKS_PER_THREAD))
        task_bytes = self.object_bytes if self.remote else _LOCAL_TASK_BYTES
        return Order(destination, overwrite, block_bytes, task_bytes, scattered=self.executor is not None)

    def write(self, writer: Writer) -> None:
        with writer.staged() as draft:
            writer.commit(draft, self.run(writer.tasks(draft, Share())))

    def run(self, tasks: Sequence[Task]) -> Written:
        tick = ticker(self.progress, sum(task.nbytes for task in tasks))
        linked = families.grouped([[item.source for item in _items(task)] for task in tasks])
        chains = [_Chain([tasks[number] for number in numbers], self.budget) for numbers in linked]
        if self.executor is not None:
            return merged(_on_executor(self.executor, chains, tick))
        return merged(on_threads(chains, self.threads, tick))


@dataclass(frozen=True)
class _Chain:
    """Tasks that read the same stored tensors. They run in turn, under one plan."""

    tasks: Sequence[Task]
    budget: Budget

    @property
    def nbytes(self) -> int:
        return sum(task.nbytes for task in self.tasks)

    @property
    def held_bytes(self) -> int:
        return max(task.held_bytes for task in self.tasks)

    def __call__(self, tick: Tick) -> Written:
        readers = [task for task in self.tasks if isinstance(task, TensorTask)]
        block_bytes = max((task.block_bytes for task in readers), default=0)
        buffer_bytes = max(_BLOCKS_PER_TASK * block_bytes, _COPIES_PER_UPLOAD * self.held_bytes)
        folder = next((task.folder.url for task in readers if not task.folder.remote), None)
        with self.budget.reading(_scans(readers), buffer_bytes, tick, folder):
            return merged(task(tick) for task in self.tasks)


def _items(task: Task) -> Sequence[Item]:
    return task.items if isinstance(task, TensorTask) else ()


def _scans(tasks: Sequence[TensorTask]) -> list[list[Scan]]:
    """Leaves out what a plan cannot help: strings, and small stored tensors that are read once."""
    shared = families.shared([item.source for task in tasks for item in task.items])
    scans: list[list[Scan]] = []
    for task in tasks:
        for item in task.items:
            source = item.source
            is_simple = item.nbytes <= task.block_bytes and not source.inputs and id(source) not in shared
            if not is_simple and source.dtype not in dtypes.OPAQUE:
                with reading(item.name):
                    scans.append([(source, item.blocks(task.block_bytes))])
    return scans


def merged(results: Iterable[Written]) -> Written:
    return {key: value for written in results for key, value in written.items()}


def check_progress(progress: Progress | None) -> None:
    if progress is not None and not callable(progress):
        raise BridgeError(f"progress= is a function of the bytes done and the bytes in all, not {progress!r}")


def ticker(progress: Progress | None, total: int) -> Tick:
    if progress is None:
        return _ignore
    lock, done = threading.Lock(), 0

    def tick(nbytes: int) -> None:
        nonlocal done
        if nbytes or not total:
            with lock:
                done = min(total, done + nbytes)
                progress(done, total)

    return tick


def _ignore(nbytes: int) -> None:
    return None


def on_threads(tasks: Sequence[Callable[[Tick], T]], threads: int, tick: Tick = _ignore) -> list[T]:
    """The first error, or Ctrl-C, stops the others at their next tick. None is still running when this returns."""
    if len(tasks) < 2 or threads < 2:
        return [task(tick) for task in tasks]
    # Plain threads, because a pool refuses work once the interpreter is exiting, as it may be under a background save.
    results: dict[int, T] = {}
    failures: list[BaseException] = []
    queue = deque(enumerate(tasks))

    def checked_tick(nbytes: int) -> None:
        if failures:
            raise CancelledError
        tick(nbytes)

    def work() -> None:
        while not failures:
            try:
                number, task = queue.popleft()
            except IndexError:
                return
            try:
                results[number] = task(checked_tick)
            except BaseException as error:
                failures.append(error)

    workers = []
    try:
        for _ in range(min(threads, len(tasks)) - 1):
            worker = threading.Thread(target=for_the_caller(work), name="bridge")
            try:
                worker.start()
            except RuntimeError:  # from Python 3.12 on, no thread starts once the interpreter is exiting
                break
            workers.append(worker)
        work()
        for worker in workers:
            worker.join()
    except BaseException as error:
        failures.insert(0, error)
        for worker in workers:
            worker.join()
    if failures:
        raise failures[0]
    return [results[number] for number in range(len(tasks))]


def _run_task(task: Task) -> Any:
    return task(_ignore)


def _on_executor(executor: Executor, tasks: Sequence[Task], tick: Tick) -> list[Any]:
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
