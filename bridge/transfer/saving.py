"""What `bridge.jax.save` and `bridge.tf.save` do with live objects: now or in the background, alone or together."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.report import Report
from bridge.core.sources import InMemory, Mosaic, Source
from bridge.core.warning import for_the_caller
from bridge.storage.location import Location
from bridge.storage.paths import PathLike, locate
from bridge.transfer import hosts
from bridge.transfer.messaging import Group, Runtime
from bridge.transfer.options import refuse_unknown
from bridge.transfer.save_request import SaveKeywords, SaveRequest

Present = Callable[[Naming], CheckpointRecord]
_DEFAULT_TIMEOUT = 60


_turn = threading.Lock()  # one save at a time: they finish in order, and at most one snapshot is held
_numbers: Iterator[int] = itertools.count()


def save(
    path: PathLike, present: Present, wait: bool, keywords: SaveKeywords, runtime: Runtime | None
) -> Report | Future[Report]:
    refuse_unknown(keywords, SaveKeywords.__optional_keys__)
    request = SaveRequest.of(locate(path), keywords)
    _turn.acquire()
    is_handed_over = False
    try:
        group = None if runtime is None else Group(runtime, next(_numbers), keywords.get("timeout", _DEFAULT_TIMEOUT))
        if wait:
            return _run(lambda: present(request.reading.naming), request, group)
        future = _in_background(_frozen(present, request.reading.naming), request, group)
        is_handed_over = True
        return future
    finally:
        if not is_handed_over:
            _turn.release()


def _frozen(present: Present, naming: Naming) -> Callable[[], CheckpointRecord]:
    """Copies the values now. An error waits too, so that the other processes hear of it."""
    outcome: Future[CheckpointRecord] = Future()
    try:
        checkpoint = present(naming)
        for tensor in checkpoint.tensors:
            tensor.source = _copied(tensor.source)
        outcome.set_result(checkpoint)
    except Exception as error:
        outcome.set_exception(error)
    return outcome.result


def _copied(source: Source) -> Source:
    if isinstance(source, Mosaic):
        source.parts = [(region, _copied(part)) for region, part in source.parts]
        return source
    return InMemory(source.read(), source.dtype)


def _in_background(
    present: Callable[[], CheckpointRecord], request: SaveRequest, group: Group | None
) -> Future[Report]:
    future: Future[Report] = Future()
    future.set_running_or_notify_cancel()
    pending = [present]

    def work() -> None:
        outcome: Report | BaseException
        try:
            outcome = _run(pending.pop(), request, group)
        except BaseException as error:
            outcome = error
        _turn.release()
        if isinstance(outcome, Report):
            future.set_result(outcome)
        else:
            future.set_exception(outcome)
            _tell_of_failure(request.path, outcome)

    threading.Thread(
        target=for_the_caller(work), name="bridge-save"
    ).start()  # not a daemon: the interpreter waits for it
    return future


def _tell_of_failure(path: Location, error: BaseException) -> None:
    """Nobody may ever ask the future."""
    import logging

    logging.getLogger("bridge").error("the background save to %s failed: %s", path, error)


def _run(present: Callable[[], CheckpointRecord], request: SaveRequest, group: Group | None) -> Report:
    if group is None:
        output, order = request.output(present())
        request.runner.write(output.writer(order))
        return request.finish(output, order)
    with group.taking_part():
        with ExitStack() as stack:
            checkpoint, is_pooled = present(), request.needs_whole_tensors
            if is_pooled:
                beside = request.path if request.step is None else request.path / "shards"
                checkpoint = stack.enter_context(hosts.pooled(group, checkpoint, beside, request.runner))
            output, order = request.output(checkpoint)
            writer = output.writer(replace(order, scattered=True))
            facts = [order.destination.url, output.format.name]
            if is_pooled:  # the processes must then cut the same tasks
                facts.append(f"memory for tasks of {order.task_bytes:,} bytes")
            hosts.agree(group, facts, output.checkpoint, values=not is_pooled)
            hosts.write(group, writer, request.runner, hosts=group.runtime.size if is_pooled else 1)
            report = request.finish(output, order) if group.is_leader else output.report("wrote", order.destination)
        group.broadcast()  # so that the save has committed wherever it returns
    return report
