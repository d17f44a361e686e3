"""A save among workers that each hold the whole state, as those of a MultiWorkerMirroredStrategy do.

Any of them may call, and none waits for another to do so. Of those that ask to save the same values in the same place,
the first writes its own copy whole, and the others return what came of that.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, FormatError
from bridge.core.report import Report
from bridge.hosts import channel, save_identity
from bridge.hosts.channel import Channel, HostGroup, Runtime
from bridge.storage.location import Location
from bridge.storage.paths import locate
from bridge.transfer import live_save, opener
from bridge.transfer.live_save import Saver, Write
from bridge.transfer.options import ReadOptions
from bridge.transfer.ordered_commit import OrderedCommit
from bridge.transfer.pending_saves import PendingSave, SavedPlace
from bridge.transfer.save_request import SaveRequest

_calls: Counter[str] = Counter()  # how often this process has asked for each save, by its digest


@dataclass
class MirroredSaver(Saver):
    """Writes a save only if no other worker has taken it on."""

    runtime: Runtime
    timeout: float

    def prepare(self, checkpoint: CheckpointRecord, request: SaveRequest, turn: PendingSave) -> Write:
        channel.refuse_forked_child()
        return partial(self._write_or_wait, checkpoint, request, turn)

    def _write_or_wait(self, checkpoint: CheckpointRecord, request: SaveRequest, turn: PendingSave) -> Report:
        digest = save_identity.identity_of(request, checkpoint).digest
        _calls[digest] += 1
        folder = f"{channel.KEYS}/mirrored/{digest}/{_calls[digest]}/"
        writer = int(self.runtime.first_value(f"{folder}writer", str(self.runtime.rank), self.timeout))
        with HostGroup(self.runtime, self.timeout) as group:
            group.lines[writer] = Channel(self.runtime, folder, peer=writer)
            group.log(f"process {writer} writes {request.path} for every worker that saves this state there")
            if writer == self.runtime.rank:
                request.runner.progress = group.watching(request.runner.progress)
                outcome = _written(checkpoint, request, turn)
                group.send("committed", writer, outcome)
            else:
                outcome = channel.value_of(group.receive("committed", writer), writer)
        if writer != self.runtime.rank and not _is_in_view(request, outcome):
            outcome = _written(checkpoint, request, turn)  # the path is on another machine's own disk
        turn.note_saved(SavedPlace(*outcome["place"]))
        return Report(**{name: _as_tuples(value) for name, value in outcome["report"].items()})


def _written(checkpoint: CheckpointRecord, request: SaveRequest, turn: PendingSave) -> dict[str, Any]:
    """Writes the checkpoint, and returns what the other workers need to know of it."""
    output, order = request.output(checkpoint)
    commit = OrderedCommit(turn, request, output, order)
    report = live_save.write_alone(commit)
    opens_as = order.destination / order.item if order.item else order.destination
    if request.max_shard_size is not None:
        opens_as = opens_as.parent
    return {"report": asdict(report), "place": commit.place, "opens as": opens_as.url, "written": _written_at(opens_as)}


def _is_in_view(request: SaveRequest, outcome: dict[str, Any]) -> bool:
    """Whether this worker sees what another wrote, or a later save that has replaced or pruned it."""
    places = [locate(outcome["opens as"]), request.path]
    return any(_written_at(place) >= outcome["written"] for place in places)


def _written_at(path: Location) -> float:
    if path.remote:
        return 0  # a bucket is the same for all
    try:
        files = opener.opened(path.url, ReadOptions.of({})).footprint[1:]
    except FormatError:
        return -math.inf
    except BridgeError:  # it is being replaced
        return math.inf
    return max(locate(url).modified() for url in files)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
