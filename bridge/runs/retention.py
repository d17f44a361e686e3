"""What follows the commit of a step: telling the run's manager, and pruning our older steps and our remnants."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from bridge.core.errors import BridgeError
from bridge.core.user_warnings import warn
from bridge.formats import table
from bridge.formats.protocol import SteppedFormat
from bridge.formats.tensorflow.tf_files import OF_A_PREFIX
from bridge.runs import step_names
from bridge.runs.run import Run
from bridge.runs.step_names import StepName
from bridge.storage import locks, staging
from bridge.storage.location import Location


def record(step: Location, format: SteppedFormat, keep: int | None, template: Location | None) -> None:
    """Steps that others wrote, or that we wrote in another format, are neither counted nor removed."""
    folder, new = step.parent, step_names.parse(step.name)
    assert new is not None
    with locks.locked(folder):
        with folder.unchanging():
            run = Run(folder, folder.names())
            higher = [name for name in run.highest if name.number > new.number]
            pruned, remnants = ([], []) if keep is None else _to_remove(run, new, format, keep, template)
        format.announce(step, pruned)
        for old in (*pruned, *remnants):
            format.remove(old)
        if not folder.remote:
            _clear_after_kills(folder)
    if higher:
        _warn_of_higher(folder, new, max(higher))


def _to_remove(
    run: Run, new: StepName, format: SteppedFormat, keep: int, template: Location | None
) -> tuple[list[Location], list[Location]]:
    """Finished steps of ours beyond `keep`; and, in a bucket, unfinished ones that are older than all that stay."""
    names = filter(None, (step_names.parse(OF_A_PREFIX.sub("", entry)) for entry in run.entries))
    older = sorted({name for name in names if name.series == new.series and name.number < new.number})
    finished = [name for name in older if run.survey.finished(name.text)]
    ours = [name for name in finished if _holds(format.is_ours, run.folder / name.text, template)] + [new]
    unfinished = [name for name in older if run.folder.remote and name not in finished and name < ours[-keep:][0]]
    remnants = [run.folder / name.text for name in unfinished]
    pruned = _superseded([run.folder / name.text for name in ours], format, keep)
    return pruned, [step for step in remnants if _holds(format.is_remnant, step, template)]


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


def _holds(question: Callable[[Location, Location | None], bool], step: Location, template: Location | None) -> bool:
    with suppress(BridgeError):
        return question(step, template)
    return False


def _clear_after_kills(folder: Location) -> None:
    for scratch, name in staging.abandoned(folder).items():
        for format in table.FORMATS:
            if isinstance(format, SteppedFormat) and step_names.parse(name):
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
