"""The commit of a save, in the order of the calls: one that a signal handler interrupted never undoes the handler's."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from bridge.core.errors import DestinationError
from bridge.core.report import Report
from bridge.core.user_warnings import warn
from bridge.formats.writer_protocol import Draft, Order, Writer, Written
from bridge.runs.retention import Retention
from bridge.storage.remembered_answers import BucketAnswers
from bridge.transfer.output import Output
from bridge.transfer.pending_saves import PendingSave, SavedPlace
from bridge.transfer.save_request import SaveRequest


@dataclass
class OrderedCommit:
    """A save whose output is decided, in the process that is to commit it."""

    turn: PendingSave
    request: SaveRequest
    output: Output
    order: Order

    @property
    def place(self) -> SavedPlace:
        place = self.output.place
        assert place is not None
        return SavedPlace(place.step.resolved().url, place.item, self.request.path.resolved().url, self.request.step)

    def write(self, writer: Writer, run_tasks: Callable[[Draft], Written]) -> Report:
        """Stages, has the tasks run and commits, unless a newer state has been saved in the same place meanwhile."""
        place = self.place
        try:
            with ExitStack() as staging:
                draft = self.turn.uninterrupted(lambda: self._stage(writer, staging))
                written = run_tasks(draft)
                report = self.turn.uninterrupted(lambda: self._commit(writer, draft, written, staging, place))
        except DestinationError:
            if not self._is_replaced(place):
                raise
            summary = f"a signal handler saved a newer state to {self.order.destination}, so this one was not written"
            warn(summary)
            return Report(summary)
        self.turn.note_saved(place)
        return report

    def _stage(self, writer: Writer, staging: ExitStack) -> Draft:
        assert self.output.place is not None
        with (self.output.place.known or BucketAnswers()).remembered():
            return staging.enter_context(writer.staged())

    def _commit(self, writer: Writer, draft: Draft, written: Written, staging: ExitStack, place: SavedPlace) -> Report:
        with staging.pop_all() as staged:
            if self._is_replaced(place):
                raise DestinationError(f"{self.order.destination} holds a newer state")
            retention = self.request.retention(self.output)
            writer.commit(draft, written)
            if not self.order.destination.remote:  # a bucket is cleared up while the rest goes on
                staged.close()
            return self._finish(place, retention)

    def _finish(self, place: SavedPlace, retention: Retention | None) -> Report:
        later_step = self._later_step(place)
        if later_step is None:
            return self.request.finish(self.output, self.order, retention)
        warn(
            f"step {place.step} is saved below step {later_step} of {place.run}, which a signal handler saved meanwhile"
        )
        # With no step, the run's manager is not told that this one is the latest, and nothing is pruned.
        return replace(self.request, step=None).finish(self.output, self.order)

    def _is_replaced(self, place: SavedPlace) -> bool:
        for newer in self.turn.saved_since:
            are_other_items = newer.item and place.item and newer.item != place.item
            if newer.url == place.url and not are_other_items:
                return True
        return False

    def _later_step(self, place: SavedPlace) -> int | None:
        steps = [newer.step for newer in self.turn.saved_since if newer.run == place.run and newer.step is not None]
        if place.step is not None and steps and max(steps) > place.step:
            return max(steps)
        return None
