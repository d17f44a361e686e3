"""What follows the commit of a step: telling the run's manager, and pruning our older steps and our remnants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import NamedTuple

from bridge.core import log
from bridge.core.errors import BridgeError, StorageError
from bridge.core.user_warnings import warn
from bridge.formats import table
from bridge.formats.protocol import SteppedFormat, StoredAs
from bridge.formats.tensorflow.tf_files import OF_A_PREFIX
from bridge.runs import step_names
from bridge.runs.new_step import StepPlace
from bridge.runs.run import Run, glance_at_all_steps
from bridge.runs.step_names import StepName
from bridge.storage import commits, folder_moves, links, locks, overlap, staging
from bridge.storage.local import LocalPath
from bridge.storage.location import Location
from bridge.storage.remembered_answers import BucketAnswers


class _Findings(NamedTuple):
    """What a look at a run has shown, beside a new step."""

    higher: list[StepName]
    pruned: list[Location]
    remnants: list[Location]
    latest: list[Location]  # of the other steps, one in each series


class Retention:
    """One save's. Steps that others wrote, or that we wrote in another format, are neither counted nor removed.

    It is made just before the commit. In a bucket it looks at the run meanwhile, and changes nothing until `record`.
    """

    def __init__(self, place: StepPlace, format: SteppedFormat, keep: int | None, template: Location | None) -> None:
        self.place = place
        self.format = format
        self.keep = keep
        self.template = template
        self.folder = place.step.parent
        new = step_names.parse(place.step.name)
        assert new is not None
        self.new = new
        self._known = BucketAnswers()
        self._findings = overlap.meanwhile(self.folder, self._look)

    def record(self, added: Callable[[], None], in_use: Sequence[Location]) -> None:
        """`added` waits until the step has its item. `in_use` are the files that the save read, as its template's."""
        folder = self.folder
        if not self._counts_already():
            added()
        with locks.locked(folder):
            try:
                higher, pruned, remnants, latest = self._findings()
                if pruned:
                    pruned = _unwanted(pruned, self.format, [*in_use, *links.targets_in(folder)])
                with self._known.remembered():
                    folder.each(self.format.withdraw, [*pruned, *remnants])
                    folder.each(self.format.complete_after_kill, [step for step in latest if step not in pruned])
            except BridgeError as error:
                added()  # the new step is whole, whatever becomes of the others
                raise StorageError(f"step {self.new.number} is saved, but none is pruned: {error}") from error
            added()
            self.format.announce(self.place.step, pruned, partial(_is_above, max(self.new.number, self.place.highest)))
            with self._known.remembered():
                folder.each(self._remove, [*pruned, *remnants])
            if isinstance(folder, LocalPath):
                clear_abandoned(folder)
        if higher:
            _warn_of_higher(folder, self.new, max(higher))

    def _counts_already(self) -> bool:
        """In a bucket a new step opens once its item has committed. One that another writer began may not."""
        if not self.folder.remote or self.place.known is None:
            return False
        with self.place.known.remembered():
            return not self.place.step.names()

    def _remove(self, step: Location) -> None:
        log.debug(f"pruning {step}, for keep={self.keep}")
        self.format.remove(step)

    def _look(self) -> _Findings:
        with self._known.remembered():
            if self.keep is not None and self.format.stored_as is StoredAs.FOLDER:
                glance_at_all_steps(self.folder)
            others = [entry for entry in self.folder.names() if OF_A_PREFIX.sub("", entry) != self.new.text]
            run = Run(self.folder, others)
            pruned, remnants = ([], []) if self.keep is None else self._to_remove(run, self.keep)
            higher = [name for name in run.highest if name.number > self.new.number]
            latest = [self.folder / name.text for name in run.highest if run.entry(name).format is self.format]
            return _Findings(higher, pruned, remnants, latest)

    def _to_remove(self, run: Run, keep: int) -> tuple[list[Location], list[Location]]:
        """Finished steps of ours beyond `keep`; and, in a bucket, unfinished ones that are older than all that stay."""
        folder, new = self.folder, self.new
        new_items = overlap.meanwhile(folder, partial(self.format.items_of, self.place.step))
        run.look_at_every_step()
        names = filter(None, (step_names.parse(OF_A_PREFIX.sub("", entry)) for entry in run.entries))
        older = sorted({name for name in names if name.series == new.series and name.number < new.number})
        finished = [name for name in older if run.survey.finished(name.text)]
        are_ours = folder.each(lambda name: _is_ours(folder / name.text, self.format, self.template), finished)
        ours = list(compress(finished, are_ours))
        steps = [folder / name.text for name in ours]
        pruned = _superseded(steps, self.format, keep - 1, new_items() | {self.place.item})
        if not folder.remote:
            return pruned, []
        oldest_kept = [*ours, new][-keep:][0]
        unfinished = [folder / name.text for name in older if name not in finished and name < oldest_kept]
        return pruned, [step for step in unfinished if _is_remnant(step, self.format, self.template)]


def _is_above(number: float, name: str) -> bool:
    step = step_names.parse(name)
    return step is not None and step.number > number


def _is_ours(step: Location, format: SteppedFormat, template: Location | None) -> bool:
    """A link that is named as a step is the user's."""
    with suppress(BridgeError):
        return not (links.is_link(step) or links.is_link(step.suffixed(".index"))) and format.is_ours(step, template)
    return False


def _is_remnant(step: Location, format: SteppedFormat, template: Location | None) -> bool:
    with suppress(BridgeError):
        is_folder = format.stored_as is StoredAs.FOLDER and step.is_dir()
        return (is_folder and commits.is_vacant(step)) or format.is_remnant(step, template)
    return False


def _unwanted(steps: Sequence[Location], format: SteppedFormat, wanted: Sequence[Location]) -> list[Location]:
    """The steps that hold none of `wanted`."""
    unwanted = []
    for step in steps:
        if any(file.resolved() == step.resolved() or format.replaces(step, file) for file in wanted):
            log.debug(f"sparing {step}: this save reads from it, or a link points to it")
        else:
            unwanted.append(step)
    return unwanted


def _superseded(steps: list[Location], format: SteppedFormat, keep: int, new_items: set[str]) -> list[Location]:
    """All but the last `keep`, and but those that hold the last copy of an item."""
    if len(steps) <= keep:
        return []
    saved_later = set(new_items)
    superseded = []
    for age, step in enumerate(reversed(steps)):
        items = format.items_of(step)
        if age >= keep and items <= saved_later:
            superseded.append(step)
        saved_later |= items
    return superseded[::-1]


def clear_abandoned(folder: LocalPath) -> None:
    """Removes the staging folders of dead writers and of pruned steps, and what those left at their destinations."""
    for scratch, name in staging.abandoned(folder).items():
        if step_names.parse(name):
            if (folder / name).is_dir():
                folder_moves.clear(folder / name, LocalPath(scratch.url))
            for format in table.FORMATS:
                if isinstance(format, SteppedFormat):
                    format.clear_after_kill(folder / name)
        scratch.remove()


def _warn_of_higher(folder: Location, new: StepName, highest: StepName) -> None:
    with folder.unchanging():
        heads = Run(folder, folder.names()).heads(say=lambda message: None)
    latest = max(heads, default=new)
    warn(
        f"step {new.number} is saved below step {highest.number} of {folder}, and loading the run gives step "
        f"{latest.number}. If the job has started over, remove the later steps or use a new folder"
    )
