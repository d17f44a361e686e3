"""What `bridge.jax.save` and `bridge.tf.save` do with live objects: now or in the background, alone or together."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from bridge.core.checkpoint import Checkpoint
from bridge.core.errors import BridgeError
from bridge.core.report import Report
from bridge.core.sources import InMemory, Mosaic, Source
from bridge.formats.writing import Job
from bridge.storage.location import Location, PathLike
from bridge.transfer import collective, opening, steps
from bridge.transfer.collector import collector_paused
from bridge.transfer.converting import Output
from bridge.transfer.group import Group, Runtime
from bridge.transfer.opening import Selection
from bridge.transfer.running import DEFAULT_MEMORY, make_job

if TYPE_CHECKING:
    from bridge.mapping.rules import Rules


class SaveOptions(Selection, total=False):
    """The keywords of both `save` functions that are not in their signatures. docs/api.md describes them."""

    names: str
    partial: bool
    cast: bool
    resize: bool
    memory: int | str
    timeout: float


@dataclass(frozen=True)
class Request:
    path: Location
    to: str
    like: PathLike | Checkpoint | None
    rules: Rules | PathLike | None
    overwrite: bool
    step: int | None
    keep: int | None
    options: SaveOptions


_turn = threading.Lock()  # one save at a time: they finish in order, and at most one snapshot is held
_numbers: Iterator[int] = itertools.count()


def save(present: Callable[[], Checkpoint], request: Request, wait: bool, runtime: Runtime | None) -> Any:
    """A report or, without `wait`, a future of one."""
    if unknown := request.options.keys() - SaveOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if request.step is not None:
        if not hasattr(request.step, "__index__") or request.step < 0:
            raise BridgeError(f"step= must be a whole number, not {request.step!r}")
        request = replace(request, step=int(request.step))
    if request.keep is not None and (request.step is None or request.keep < 1):
        raise BridgeError("keep= says how many steps to keep, so it needs step=, and must be at least 1")
    _turn.acquire()
    is_handed_over = False
    try:
        group = None if runtime is None else Group(runtime, next(_numbers), request.options.get("timeout", 60))
        if wait:
            with collector_paused():
                return _run(present, request, group)
        future = _in_background(_frozen(present), request, group)
        is_handed_over = True
        return future
    finally:
        if not is_handed_over:
            _turn.release()


def _frozen(present: Callable[[], Checkpoint]) -> Callable[[], Checkpoint]:
    """Copies the values now. An error waits too, so that the other processes hear of it."""
    outcome: Future[Checkpoint] = Future()
    try:
        checkpoint = present()
        for tensor in checkpoint._tensors:
            tensor._source = _copied(tensor._source)
        outcome.set_result(checkpoint)
    except Exception as error:
        outcome.set_exception(error)
    return outcome.result


def _copied(source: Source) -> Source:
    if isinstance(source, Mosaic):
        source.parts = [(region, _copied(part)) for region, part in source.parts]
        return source
    return InMemory(source.read(), source.dtype)


def _in_background(present: Callable[[], Checkpoint], request: Request, group: Group | None) -> Future[Report]:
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

    threading.Thread(target=work, name="bridge-save").start()  # not a daemon: the interpreter waits for it
    return future


def _tell_of_failure(path: Location, error: BaseException) -> None:
    """Nobody may ever ask the future."""
    import logging

    logging.getLogger("bridge").error("the background save to %s failed: %s", path, error)


def _run(present: Callable[[], Checkpoint], request: Request, group: Group | None) -> Report:
    job = make_job(request.options.get("memory", DEFAULT_MEMORY), request.path.remote, request.overwrite)
    if group is None:
        return _write_alone(present(), request, job)
    with group.taking_part():
        checkpoint, reports = present(), []
        is_direct = request.to == "orbax" and request.like is request.rules is None
        if is_direct and not request.options.get("unreplicate"):
            output = _output(checkpoint, request)
            collective.write_store(group, output.checkpoint, output.destination, job, output.is_step)
            reports.append(_finished(output, request) if group.is_leader else Report(""))
        else:
            beside = request.path if request.step is None else request.path / "shards"
            collective.write_through_store(
                group, checkpoint, beside, job, lambda whole: reports.append(_write_alone(whole, request, job))
            )
        fields = group.broadcast(asdict(replace(reports[0], mapping=())) if group.is_leader else None)
    if group.is_leader:
        return reports[0]
    fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    return Report(**fields)


def _output(checkpoint: Checkpoint, request: Request) -> Output:
    options: dict[str, Any] = dict(request.options)
    selection = {name: options[name] for name in options.keys() & Selection.__annotations__.keys()}
    fit = {name: options.get(name, False) for name in ("partial", "cast", "resize")}
    source = opening.open(checkpoint, rules=request.rules, **selection)
    output = Output.plan(source, request.path, request.to, request.like, options.get("names", "auto"), **fit)
    if request.step is None:
        return output
    return replace(output, destination=steps.destination(request.path, request.step, output.format), is_step=True)


def _write_alone(checkpoint: Checkpoint, request: Request, job: Job) -> Report:
    output = _output(checkpoint, request)
    output.write(job)
    return _finished(output, request)


def _finished(output: Output, request: Request) -> Report:
    if request.step is not None:
        steps.record(request.path, request.step, output.format, request.keep)
    return output.report("wrote")
