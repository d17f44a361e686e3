"""What follows the commit of a step: telling the run's manager, and pruning our older steps and our remnants."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import compress

from bridge.core import log
from bridge.core.errors import BridgeError
from bridge.core.user_warnings import warn
from bridge.formats import table
from bridge.formats.protocol import SteppedFormat, StoredAs
from bridge.formats.tensorflow.tf_files import OF_A_PREFIX
from bridge.runs import step_names
from bridge.runs.new_step import StepPlace
from bridge.runs.run import Run
from bridge.runs.step_names import StepName
from bridge.storage import commits, folder_moves, links, locks, staging
from bridge.storage.local import LocalPath
from bridge.storage.location import Location


def record(
    place: StepPlace, format: SteppedFormat, keep: int | None, template: Location | None, in_use: Sequence[Location]
) -> None:
    """Steps that others wrote, or that we wrote in another format, are neither counted nor removed.

    `in_use` are the files that the save read, such as its template's.
    """
    folder = place.step.parent
    new = step_names.parse(place.step.name)
    assert new is not None
    with locks.locked(folder):
        pruned: list[Location] = []
        remnants: list[Location] = []
        with folder.unchanging():
            run = Run(folder, folder.names())
            if keep is not None:
                run.look_at_every_step()
            higher = [name for name in run.highest if name.number > new.number]
            if keep is not None:
                pruned, remnants = _to_remove(run, new, format, keep, template)
        if pruned:
            pruned = _unwanted(pruned, format, [*in_use, *links.targets_in(folder)])
        format.announce(place.step, pruned, partial(_is_above, max(new.number, place.highest)))
        for old in (*pruned, *remnants):
            log.debug(f"pruning {old}, for keep={keep}")
            format.remove(old)
        if isinstance(folder, LocalPath):
            _clear_abandoned(folder)
    if higher:
        _warn_of_higher(folder, new, max(higher))


def _is_above(number: float, name: str) -> bool:
    step = step_names.parse(name)
    return step is not None and step.number > number


def _to_remove(
    run: Run, new: StepName, format: SteppedFormat, keep: int, template: Location | None
) -> tuple[list[Location], list[Location]]:
    """Finished steps of ours beyond `keep`; and, in a bucket, unfinished ones that are older than all that stay."""
    names = filter(None, (step_names.parse(OF_A_PREFIX.sub("", entry)) for entry in run.entries))
    older = sorted({name for name in names if name.series == new.series and name.number < new.number})
    finished = [name for name in older if run.survey.finished(name.text)]
    are_ours = run.folder.each(lambda name: _is_ours(run.folder / name.text, format, template), finished)
    ours = [*compress(finished, are_ours), new]
    pruned = _superseded([run.folder / name.text for name in ours], format, keep)
    if not run.folder.remote:
        return pruned, []
    unfinished = [run.folder / name.text for name in older if name not in finished and name < ours[-keep:][0]]
    return pruned, [step for step in unfinished if _is_remnant(step, format, template)]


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


def _superseded(steps: list[Location], format: SteppedFormat, keep: int) -> list[Location]:
    """All but the last `keep`, and but those that hold the last copy of an item."""
    if len(steps) <= keep:
        return []
    saved_later = {item for step in steps[-keep:] for item in format.items_of(step)}
    superseded = []
    for step in reversed(steps[:-keep]):
        items = format.items_of(step)
        if items <= saved_later:
            superseded.append(step)
        saved_later |= items
    return superseded[::-1]


def _clear_abandoned(folder: LocalPath) -> None:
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
