"""What `bridge.jax.save` and `bridge.tf.save` do with live objects: now or in the background, alone or together."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any, NoReturn

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import BridgeError
from bridge.core.report import Report
from bridge.core.sources import InMemory, Mosaic, Shards, Source
from bridge.hosts import collective_write, rendezvous, save_identity
from bridge.hosts.channel import HostGroup, Runtime
from bridge.hosts.save_identity import Identity
from bridge.reads.scheduler import Progress
from bridge.storage.paths import PathLike, locate
from bridge.transfer import background_saves, pending_saves
from bridge.transfer.options import flag, refuse_unknown
from bridge.transfer.save_request import SaveKeywords, SaveRequest

Present = Callable[[Naming], CheckpointRecord]
Meet = Callable[[Identity], HostGroup]
_DEFAULT_TIMEOUT = 60


def save(
    path: PathLike, present: Present, wait: bool, keywords: SaveKeywords, runtime: Runtime | None
) -> Report | Future[Report]:
    meet = _meeting(keywords, runtime)
    is_interrupting = pending_saves.is_interrupting()
    with pending_saves.turn() as turn:
        try:
            refuse_unknown(keywords, SaveKeywords.__optional_keys__)
            request = SaveRequest.of(locate(path), keywords)
        except Exception as error:
            _tell_the_others(meet, None, error)
            raise
        turn.path = request.path
        if wait:
            return _prepared(present, request, meet)()
        try:
            write = _prepared(lambda naming: _frozen(present(naming)), request, meet)
        except Exception as error:
            write = partial(_raise, error)
        return background_saves.start(turn, write, at_once=is_interrupting)


def _meeting(keywords: SaveKeywords, runtime: Runtime | None) -> Meet | None:
    """None where this process saves alone."""
    collective: Any = keywords.get("collective")
    if (collective is not None and not flag("collective", collective)) or runtime is None:
        return None
    timeout: Any = keywords.get("timeout", _DEFAULT_TIMEOUT)
    if not isinstance(timeout, Real) or not 0 < float(timeout) < math.inf:
        raise BridgeError(f"timeout= is a positive number of seconds, not {timeout!r:.60}")
    return partial(rendezvous.meet, runtime, float(timeout))


def _prepared(present: Present, request: SaveRequest, meet: Meet | None) -> Callable[[], Report]:
    """Everything before the first byte is written.

    Even a background save meets here, in the caller's thread. A call that was left waiting while training went on
    could meet another process's call of the next step.
    """
    if meet is None:
        return partial(_write_alone, _all_ours(present(request.reading.naming), request), request)
    try:
        checkpoint = present(request.reading.naming)
        call = save_identity.identity_of(request, checkpoint)
    except Exception as error:
        _tell_the_others(meet, request, error)
        raise
    return partial(_write_together, checkpoint, request, meet(call))


def _tell_the_others(meet: Meet | None, request: SaveRequest | None, error: Exception) -> None:
    if meet is not None:
        with suppress(BridgeError):
            meet(save_identity.identity_of_failure(request, error))


def _raise(error: Exception) -> NoReturn:
    raise error


def _frozen(checkpoint: CheckpointRecord) -> CheckpointRecord:
    for tensor in checkpoint.tensors:
        tensor.source = _copied(tensor.source)
    return checkpoint


def _copied(source: Source) -> Source:
    if isinstance(source, Mosaic):
        source.parts = [(region, _copied(part)) for region, part in source.parts]
        return source
    return InMemory(source.read(), source.dtype)


def _all_ours(checkpoint: CheckpointRecord, request: SaveRequest) -> CheckpointRecord:
    """A process that saves alone writes every shard, even one that it would leave to the holder of another replica."""
    if not any(save_identity.is_spread(tensor.source) for tensor in checkpoint.tensors):
        return checkpoint
    for tensor in save_identity.chosen(request, checkpoint).tensors:
        if not save_identity.is_held_whole(tensor.source):
            raise BridgeError(
                f"{tensor.name!r} has shards that only other processes hold, so this one cannot save it alone. "
                "Leave it out, or call save in every process without collective=False"
            )
        if isinstance(tensor.source, Shards):
            tensor.source.owned = None
    return checkpoint


def _write_alone(checkpoint: CheckpointRecord, request: SaveRequest) -> Report:
    output, order = request.output(checkpoint)
    request.runner.write(output.writer(order))
    return request.finish(output, order)


def _write_together(checkpoint: CheckpointRecord, request: SaveRequest, group: HostGroup) -> Report:
    with group:
        request.runner.progress = partial(_note_progress, group, request.runner.progress)
        report = collective_write.write(group, checkpoint, request)
        group.broadcast("committed")  # so that the save has committed wherever it returns
    return report


def _note_progress(group: HostGroup, callers: Progress | None, done: int, total: int) -> None:
    group.note_progress()
    if callers is not None:
        callers(done, total)
