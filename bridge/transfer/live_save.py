"""A save of live objects, now or in the background. `Saver` writes in one process, and `hosts/` has those for many."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NoReturn

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import BridgeError
from bridge.core.report import Report
from bridge.core.sources import InMemory, Mosaic, Shards, Source
from bridge.formats.writer_protocol import Share
from bridge.reads.shard_regions import is_held_whole, is_spread
from bridge.storage.paths import PathLike, locate
from bridge.transfer import background_saves, opener, pending_saves
from bridge.transfer.options import refuse_unknown
from bridge.transfer.ordered_commit import OrderedCommit
from bridge.transfer.pending_saves import PendingSave
from bridge.transfer.save_request import SaveKeywords, SaveRequest

Present = Callable[[Naming], CheckpointRecord]  # gives the caller's objects as a checkpoint
Write = Callable[[], Report]


class Saver:
    """The way in which a save is carried out: here, by this process alone."""

    def prepare(self, checkpoint: CheckpointRecord, request: SaveRequest, turn: PendingSave) -> Write:
        """Does what must be done in the caller's thread, even for a background save, and returns the rest."""
        take_every_shard(checkpoint, request)
        return partial(_write, checkpoint, request, turn)

    def tell_of_failure(self, request: SaveRequest | None, error: Exception) -> None:
        """Called in place of `prepare`, if the options or the objects cannot be saved."""


def save(path: PathLike, present: Present, wait: bool, keywords: SaveKeywords, saver: Saver) -> Report | Future[Report]:
    with pending_saves.turn() as turn:
        if turn.is_nested:  # a signal handler must not inherit the read plan or cached listings of other work
            return contextvars.Context().run(_save_in_turn, path, present, wait, keywords, saver, turn)
        return _save_in_turn(path, present, wait, keywords, saver, turn)


def _save_in_turn(
    path: PathLike, present: Present, wait: bool, keywords: SaveKeywords, saver: Saver, turn: PendingSave
) -> Report | Future[Report]:
    try:
        refuse_unknown(keywords, SaveKeywords.__optional_keys__)
        request = SaveRequest.of(locate(path), keywords)
    except Exception as error:
        saver.tell_of_failure(None, error)
        raise
    turn.path = request.path
    if wait:
        return _prepared(present, request, saver, turn)()
    try:
        write = _prepared(lambda naming: _snapshot(present(naming)), request, saver, turn)
    except Exception as error:
        write = partial(_raise, error)
    return background_saves.start(turn, write)


def selected(checkpoint: CheckpointRecord, request: SaveRequest) -> CheckpointRecord:
    """The tensors that the request does not leave out, as this process holds them."""
    return opener.opened(checkpoint, replace(request.reading, rules=None, unreplicate=False))


def take_every_shard(checkpoint: CheckpointRecord, request: SaveRequest) -> None:
    """A process that saves alone writes every shard, even one that it would leave to the holder of another replica."""
    if not any(is_spread(tensor.source) for tensor in checkpoint.tensors):
        return
    for tensor in selected(checkpoint, request).tensors:
        if not is_held_whole(tensor.source):
            raise BridgeError(
                f"{tensor.name!r} has shards that only other processes hold, so this one cannot save it alone. "
                "Leave it out, or call save in every process without collective=False"
            )
        if isinstance(tensor.source, Shards):
            tensor.source.owned = None


def write_alone(commit: OrderedCommit) -> Report:
    with closing(commit.output.writer(commit.order)) as writer:
        return commit.write(writer, lambda draft: commit.request.runner.run(writer.tasks(draft, Share())))


def _write(checkpoint: CheckpointRecord, request: SaveRequest, turn: PendingSave) -> Report:
    output, order = request.output(checkpoint)
    return write_alone(OrderedCommit(turn, request, output, order))


def _prepared(present: Present, request: SaveRequest, saver: Saver, turn: PendingSave) -> Write:
    try:
        checkpoint = present(request.reading.naming)
    except Exception as error:
        saver.tell_of_failure(request, error)
        raise
    return saver.prepare(checkpoint, request, turn)


def _raise(error: Exception) -> NoReturn:
    raise error


def _snapshot(checkpoint: CheckpointRecord) -> CheckpointRecord:
    for tensor in checkpoint.tensors:
        tensor.source = _copied(tensor.source)
    return checkpoint


def _copied(source: Source) -> Source:
    if isinstance(source, Mosaic):
        source.parts = [(region, _copied(part)) for region, part in source.parts]
        return source
    return InMemory(source.read(), source.dtype)
