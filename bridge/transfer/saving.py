"""What `bridge.jax.save` and `bridge.tf.save` do with live objects: now or in the background, alone or together."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import BridgeError
from bridge.core.report import Report
from bridge.core.sources import InMemory, Mosaic, Source
from bridge.core.warning import for_the_caller
from bridge.formats import table
from bridge.formats.protocol import stepped
from bridge.formats.writing import Order
from bridge.rules.fitting import Fit
from bridge.runs import retention
from bridge.storage.location import Location
from bridge.storage.paths import PathLike, locate
from bridge.transfer import hosts, opening
from bridge.transfer.messaging import Group, Runtime
from bridge.transfer.opening import Openable
from bridge.transfer.options import ReadOptions, SelectKeywords, refuse_unknown, whole_number
from bridge.transfer.output import Output
from bridge.transfer.running import DEFAULT_MEMORY, Runner

Present = Callable[[Naming], CheckpointRecord]
_DEFAULT_TIMEOUT = 60


class SaveKeywords(SelectKeywords, total=False):
    to: str | None
    like: Openable | None
    overwrite: bool
    step: int | None
    keep: int | None
    partial: bool
    cast: bool
    resize: bool
    memory: int | str
    timeout: float


@dataclass(frozen=True)
class _Request:
    path: Location
    to: str | None
    like: Openable | None
    overwrite: bool
    step: int | None
    keep: int | None
    fit: Fit
    reading: ReadOptions
    runner: Runner

    @classmethod
    def of(cls, path: Location, keywords: SaveKeywords) -> _Request:
        step, keep = keywords.get("step"), keywords.get("keep")
        if keep is not None and step is None:
            raise BridgeError("keep= says how many steps to keep, so it needs step=")
        return cls(
            path,
            keywords.get("to"),
            keywords.get("like"),
            keywords.get("overwrite", False),
            None if step is None else whole_number("step", step),
            None if keep is None else whole_number("keep", keep, at_least=1),
            Fit(keywords.get("partial", False), keywords.get("cast", False), keywords.get("resize", False)),
            ReadOptions.of(
                {name: value for name, value in keywords.items() if name in SelectKeywords.__optional_keys__}
            ),
            Runner(keywords.get("memory", DEFAULT_MEMORY), path.remote),
        )

    @property
    def needs_whole_tensors(self) -> bool:
        is_store = self.to in (None, table.DEFAULT) and self.like is None
        return not is_store or self.reading.rules is not None or self.reading.unreplicate

    def output(self, checkpoint: CheckpointRecord) -> tuple[Output, Order]:
        output = Output.of(opening.opened(checkpoint, self.reading), self.to, self.like, self.fit, self.reading)
        if self.step is None:
            return output, self.runner.order(self.path, self.overwrite)
        destination = retention.destination(self.path, self.step, stepped(output.format))
        return output, replace(self.runner.order(destination, self.overwrite), is_step=True)

    def finish(self, output: Output, order: Order) -> Report:
        if self.step is not None:
            retention.record(self.path, self.step, stepped(output.format), self.keep)
        return output.report("wrote", order.destination)


_turn = threading.Lock()  # one save at a time: they finish in order, and at most one snapshot is held
_numbers: Iterator[int] = itertools.count()


def save(
    path: PathLike, present: Present, wait: bool, keywords: SaveKeywords, runtime: Runtime | None
) -> Report | Future[Report]:
    refuse_unknown(keywords, SaveKeywords.__optional_keys__)
    request = _Request.of(locate(path), keywords)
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


def _in_background(present: Callable[[], CheckpointRecord], request: _Request, group: Group | None) -> Future[Report]:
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


def _run(present: Callable[[], CheckpointRecord], request: _Request, group: Group | None) -> Report:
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
