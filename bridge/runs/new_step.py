"""Where a new step goes, so that the manager which began the run can resume from it."""

from __future__ import annotations

import math
from typing import NamedTuple

from bridge.core.errors import DestinationError
from bridge.core.user_warnings import warn
from bridge.formats.orbax import files as orbax
from bridge.formats.orbax import ownership
from bridge.formats.protocol import SteppedFormat, StoredAs
from bridge.runs.run import Run
from bridge.runs.step_choice import main_item
from bridge.runs.step_names import StepName
from bridge.runs.survey import Survey
from bridge.storage import commits
from bridge.storage.location import Location
from bridge.storage.remembered_answers import BucketAnswers


class StepPlace(NamedTuple):
    """Where a save goes: a step, and perhaps an item of it."""

    step: Location
    item: str = ""  # none, if the step is itself the checkpoint
    is_addition: bool = False  # the step is there, with other items that stay
    highest: float = -math.inf  # the number of the highest finished step when the save began
    known: BucketAnswers | None = None  # what a bucket said of the run then

    @property
    def is_recorded_apart(self) -> bool:
        """Whether the item commits by itself, and is then added to the step's record."""
        return self.is_addition or (bool(self.item) and self.step.remote)

    @property
    def destination(self) -> Location:
        return self.step / self.item if self.is_addition else self.step


def place_in_run(folder: Location, step: int, item: str | None, format: SteppedFormat) -> StepPlace:
    known = BucketAnswers()
    with known.remembered():
        run = Run(folder, folder.names())
        if run.own_format is not None and not run.highest:
            warn(
                f"{folder} is itself a checkpoint, and readers other than bridge will not see the step saved inside it"
            )
        model = _model(run, step, format)
        at = folder / (f"{format.step_prefix}{step}" if model is None else model.with_number(step))
        if item is None and format.holds_items:
            item = orbax.DEFAULT_ITEM if model is None else _item_of(run, model, step)
        place = place_of_item(at, item) if item else StepPlace(at)
        highest = max((name.number for name in run.highest), default=-math.inf)
        return place._replace(highest=highest, known=known)


def place_of_item(step: Location, item: str) -> StepPlace:
    return StepPlace(step, item, is_addition=ownership.has_items_besides(step, item))


def _model(run: Run, step: int, format: SteppedFormat) -> StepName | None:
    """The step whose name the new one follows: the same step if it is there, or else its writer's latest."""
    heads = [name for name in run.heads(say=_ignore) if _is_kin(run, name, format)]
    if not heads or not run.is_one_run(heads):
        return None
    same = [name for name in run.numbered_as(step) if _is_kin(run, name, format)]
    if same and run.is_one_run(same):
        return same[0]
    head = max(heads)
    return head._replace(width=max(name.width for name in run.numbered[head.series]))


def _is_kin(run: Run, name: StepName, format: SteppedFormat) -> bool:
    found = run.entry(name).format
    if name.series.suffix and format.stored_as is StoredAs.FOLDER:
        return False
    is_word = name.series.prefix[-1:].isalpha() and not name.series.speaks_of_steps  # as in resnet50
    return (found.name if found else "orbax") in format.continues and not is_word


def _item_of(run: Run, model: StepName, number: int) -> str:
    step = commits.standing_for(run.entry(model).at)
    entries = step.names()
    if step.is_file() or Run(step, entries).own_format is not None:
        # Flax's steps are trees. Under bare numbers, only a CheckpointManager could resume, and it wants an item.
        return "" if model.series.prefix else orbax.DEFAULT_ITEM
    items = list(Survey(step, entries).checkpoints())
    if main := main_item(entries, items):
        return main
    if orbax.STEP in entries and (found := run.main_item_up_to(model)):
        return found[1]
    if len(items) == 1 and (step / items[0]).is_dir():
        if model.number == number and len(run.numbered[model.series]) == 1:
            raise DestinationError(
                f"{step} holds only the item {items[0]!r}. Pass item={items[0]!r} to replace that, or "
                f"item={orbax.DEFAULT_ITEM!r} to add to it"
            )
        return items[0]
    if orbax.STEP in entries and items:
        warn(f"{step} has the items {', '.join(items)}, so the new step's is {orbax.DEFAULT_ITEM!r}. item= can choose")
    return orbax.DEFAULT_ITEM


def _ignore(message: str) -> None:
    return None
