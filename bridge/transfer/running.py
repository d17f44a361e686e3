"""Runs tasks on threads or on a caller's executor, sized so that together they keep to the memory budget."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, wait
from typing import Any, TypeVar

from bridge.core.errors import BridgeError
from bridge.core.report import parse_size
from bridge.formats.writing import Job, Task, Tick

T = TypeVar("T")
Progress = Callable[[int, int], None]
DEFAULT_MEMORY = "256MiB"

_LARGEST_BLOCK = 8 << 20
_BLOCKS_PER_THREAD = 6  # one read, one being written, and the scratch space of whatever decodes or rearranges them
_LOCAL_TASK_BYTES = 64 << 20
_ATTEMPTS = 3


def thread_count(remote: bool = False) -> int:
    """More than the cores, since a thread often waits for the disk or the network."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 16 if remote else min(2 * cores, 16)


def make_job(
    memory: int | str, remote: bool, overwrite: bool, executor: Executor | None = None, progress: Progress | None = None
) -> Job:
    budget = parse_size(memory)
    threads = max(1, min(thread_count(remote), budget // (_BLOCKS_PER_THREAD * _LARGEST_BLOCK)))
    share = budget // threads

    def run(tasks: Sequence[Task]) -> list[Any]:
        tick = _ticker(progress, sum(task.nbytes for task in tasks))
        if executor is not None:
            return _on_executor(executor, tasks, tick)
        # An object too large for one thread's share is written with no other in memory.
        fitting = [task for task in tasks if task.held_bytes <= share // 3]
        results = dict(zip(map(id, fitting), on_threads(fitting, threads, tick), strict=True))
        return [results[id(task)] if id(task) in results else task(tick) for task in tasks]

    block_bytes = max(4096, min(_LARGEST_BLOCK, share // _BLOCKS_PER_THREAD))
    return Job(run, overwrite, block_bytes, share // 3 if remote else _LOCAL_TASK_BYTES, executor is not None)


def _ticker(progress: Progress | None, total: int) -> Tick:
    if progress is None:
        return _ignore
    lock, done = threading.Lock(), 0

    def tick(nbytes: int) -> None:
        nonlocal done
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
            worker = threading.Thread(target=work, name="bridge")
            worker.start()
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
