"""The scheduler of every write, load and comparison: what is read together, on how many threads, in what memory."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Protocol, TypeVar

from bridge.core import deferred_checks, log
from bridge.core.cancellation import Tick
from bridge.core.errors import BridgeError, counted
from bridge.core.report import format_size
from bridge.core.sources import Source
from bridge.core.user_warnings import for_the_caller
from bridge.reads import families
from bridge.reads.budget import Budget
from bridge.storage import system

_MOST_THREADS = 16


class ReadJob(Protocol):
    """A piece of work that reads tensors."""

    @property
    def sources(self) -> Sequence[Source]: ...

    @property
    def nbytes(self) -> int: ...


T = TypeVar("T")
J = TypeVar("J", bound=ReadJob)
Batch = Sequence[Sequence[J]]  # the work of one thread at one time: some small families of jobs, or one of any size
Progress = Callable[[int, int], None]


class Scheduler:
    """Runs jobs on threads. Those that read the same stored tensors stay together, so that they can share one plan.

    Each batch claims room in `budget` for what it holds. A thread that needs `thread_bytes` is only started if the
    budget has that for it.
    """

    def __init__(self, memory: int, is_remote: bool, progress: Progress | None = None, thread_bytes: int = 0) -> None:
        check_progress(progress)
        self.budget = Budget(memory)
        self.progress = progress
        # More than the cores, since a thread often waits for the disk or the network.
        self.threads = _MOST_THREADS if is_remote else min(2 * system.core_count(), _MOST_THREADS)
        if thread_bytes:
            self.threads = max(1, min(self.threads, memory // thread_bytes))

    @property
    def bytes_per_thread(self) -> int:
        return self.budget.nbytes // self.threads

    def batches(self, jobs: Sequence[J], batch_bytes: int) -> list[list[list[J]]]:
        """The jobs by family, and the families in batches of about `batch_bytes`. With 0, each family is a batch."""

        def cost(family: Sequence[J]) -> int:
            return sum(job.nbytes for job in family)

        linked = families.grouped([job.sources for job in jobs])
        by_family = [[jobs[number] for number in numbers] for numbers in linked]
        return families.batches(by_family, cost, batch_bytes) if batch_bytes else [[family] for family in by_family]

    def run(self, jobs: Sequence[J], work: Callable[[Batch[J], Tick], T], batch_bytes: int = 0) -> list[T]:
        """What `work` gives for each batch. Checksums that cover many tensors are checked at the end."""
        batches = self.batches(jobs, batch_bytes)
        nbytes = sum(job.nbytes for job in jobs)
        log.debug(
            f"plan: {format_size(nbytes)} in {counted(len(jobs), 'job')}, on {counted(self.threads, 'thread')}, "
            f"within {format_size(self.budget.nbytes)} of memory"
        )
        checks: deferred_checks.Checks = set()

        def run_batch(batch: Batch[J], tick: Tick) -> T:
            with deferred_checks.collected_in(checks):
                return work(batch, tick)

        results = on_threads([partial(run_batch, batch) for batch in batches], self.threads, self.ticker(nbytes))
        for check in checks:
            check()
        return results

    def ticker(self, total: int) -> Tick:
        """Adds up the ticks of all threads for the caller's `progress`."""
        progress = self.progress
        if progress is None:
            return ignore_ticks
        lock = threading.Lock()
        done = 0

        def tick(nbytes: int) -> None:
            nonlocal done
            if nbytes or not total:
                with lock:
                    done = min(total, done + nbytes)
                    progress(done, total)

        return tick


def check_progress(progress: Progress | None) -> None:
    if progress is not None and not callable(progress):
        raise BridgeError(f"progress= is a function of the bytes done and the bytes in all, not {progress!r}")


def ignore_ticks(nbytes: int) -> None:
    return None


def on_threads(tasks: Sequence[Callable[[Tick], T]], threads: int, tick: Tick = ignore_ticks) -> list[T]:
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
