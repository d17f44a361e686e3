"""Chooses one of a folder's checkpoints by step and item, and says what else there could have been meant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from bridge.core.errors import FormatError, some
from bridge.core.user_warnings import warn
from bridge.formats.orbax import files as orbax
from bridge.formats.tensorflow.tf_files import FLAX_PART, STATE_FILE
from bridge.runs import step_names
from bridge.runs.run import Run
from bridge.runs.step_names import StepName
from bridge.runs.survey import FolderEntry, Survey
from bridge.storage import commits
from bridge.storage.location import Location

_NO_RIVALS = ("export", "metadata")  # which managers make beside their steps


@dataclass(frozen=True)
class StepChoice:
    """What is left of `step` and `item` to apply."""

    step: int | None
    item: str | None


def require_named(path: str, wanted: StepChoice) -> None:
    """A step or an item that has nothing left to choose is an error, unless the path already names it."""
    numbers = [name.number for name in map(step_names.parse, path.split("/")[-2:]) if name]
    if wanted.step is not None and wanted.step not in numbers:
        raise FormatError(f"{path} is one checkpoint, with no step {wanted.step}. Leave out --step, or give its run")
    if wanted.item is not None and not path.endswith(f"/{wanted.item}"):
        raise FormatError(f"{path} is one checkpoint, with no item {wanted.item!r}. Leave out --item")


def choose(run: Run, wanted: StepChoice) -> tuple[Location, StepChoice] | None:
    """None if the folder has no checkpoint inside it."""
    first, _, rest = (wanted.item or "").partition("/")
    named = run.survey.finished(first)
    if named and not (named.is_side_item and run.highest):
        return named.at, StepChoice(wanted.step, rest or None)
    if wanted.step is not None and run.highest:
        return _model_in(run.entry(_numbered(run, wanted.step))), StepChoice(None, wanted.item)
    if run.last_in_state_file and run.named_by_tf is None:
        lost = run.last_in_state_file
        warn(f"{run.folder / STATE_FILE} names {lost!r} as the latest checkpoint, but that one is not in the folder")
    name = _latest(run, wanted) or _only(run, wanted.item)
    entry = run.survey.finished(name or "")
    return None if entry is None else (_model_in(entry), wanted)


def _model_in(entry: FolderEntry) -> Location:
    is_prefix = entry.format is not None and entry.format.name == "tf"
    return entry.at.suffixed(FLAX_PART) if is_prefix and entry.at.suffixed(FLAX_PART).is_file() else entry.at


def _numbered(run: Run, step: int) -> StepName:
    matching = run.numbered_as(step)
    if not matching:
        raise FormatError(f"{run.folder} has no finished step {step}. Its steps are {some(run.numbers(), 40)}")
    if not run.is_one_run(matching):
        raise several(run.folder, [name.text for name in matching])
    return run.latest_of(matching, warn)


def _latest(run: Run, wanted: StepChoice) -> str | None:
    """None if the folder is not clearly a run."""
    heads = run.heads(warn)
    if heads and not run.is_one_run(heads):
        return None
    head = run.latest_of(heads, warn) if heads else None
    chosen = head.text if head else run.named_by_tf
    if chosen is None:
        return None
    rivals = _rivals(run, chosen)
    if rivals and chosen != run.named_by_tf and not (head and head.series.speaks_of_steps):
        return None
    if rivals:
        warn(f"{run.folder} also holds {some(rivals)}, with no step. {chosen} is used; item= can choose another")
    if head:
        run.check_for_shards(head)
        _warn_of_later(run, head)
        if wanted.item is None:
            _require_main_item(run, head)
    return chosen


def _rivals(run: Run, chosen: str) -> list[str]:
    """The checkpoints that have no step, and so could be newer. TF's state file speaks for TF's own."""
    unnumbered = [name for name in run.survey.names if name not in (chosen, *_NO_RIVALS) and not step_names.parse(name)]
    rivals = [name for name in unnumbered if (entry := run.survey.finished(name)) and not entry.is_side_item]
    if run.named_by_tf is not None:
        rivals = [name for name in rivals if name == run.named_by_tf or not run.is_tf(name)]
    if run.own_format is not None:
        own = [name for name in run.entries if name in run.own_format.members and name != STATE_FILE]
        if max(map(run.modified, own), default=0) > run.modified(chosen):
            rivals.append(f"a newer checkpoint of its own (open {run.folder / own[0]})")
    return rivals


def _warn_of_later(run: Run, head: StepName) -> None:
    for series, names in run.numbered.items():
        if series == head.series or (series.is_default and not series.suffix):
            for name in names:
                if name.number > head.number and not run.survey.finished(name.text):
                    warn(f"{run.folder / name.text} is not a finished checkpoint, so step {head.number} is used")


def _require_main_item(run: Run, head: StepName) -> None:
    """Items can be saved one by one, and a job can die between them."""
    entry = run.entry(head)
    entries = commits.contents(commits.standing_for(entry.at))
    if not {*orbax.MAIN_ITEMS, *orbax.PYTREE_SIGNS}.isdisjoint(entries):
        return
    # In a bucket an item of ours commits before the step has its record.
    might_have_items = entry.at.remote and entry.format is None
    has_item_of_ours = might_have_items and any((entry.at / name / orbax.SIDECAR).is_file() for name in entries[:8])
    if orbax.STEP not in entries and not has_item_of_ours:
        return
    if found := run.main_item_up_to(head):
        before, item = found
        raise FormatError(
            f"{entry.at} lacks the item {item!r}, which step {before.number} has. Choose with --step or --item"
        )


def _only(run: Run, item: str | None) -> str | None:
    """In a step, or any other folder that is not a run."""
    if run.own_format is not None and not run.highest:
        return None
    found = list(run.survey.checkpoints())
    if not found and orbax.STEP in run.entries:
        found = run.survey.side_items()
    _refuse_shards(run.survey, found)
    if len(found) < 2:
        return found[0] if found else None
    if item is None and (main := main_item(run.entries, found)):
        return main
    raise several(run.folder, [*found, *run.survey.side_items()] if item else found, item)


def main_item(entries: Sequence[str], items: Sequence[str]) -> str | None:
    """The one that Orbax's managers restore when they are not told which."""
    defaults = orbax.MAIN_ITEMS if orbax.STEP in entries else (orbax.DEFAULT_ITEM,)
    return next((item for item in defaults if item in items), None)


def _refuse_shards(survey: Survey, found: Sequence[str]) -> None:
    if found and all(step_names.shard_count(name) > 1 for name in found):
        raise FormatError(
            f"{survey.folder} holds {len(found)} of {step_names.shard_count(found[0])} shards, such as {found[0]}, and "
            "no index that joins them. Fetch the whole release, or give one shard's path"
        )


def several(folder: Location, names: Sequence[str], item: str | None = None) -> FormatError:
    start = f"{folder} has no item {item!r}; it holds" if item else f"{folder} holds several checkpoints:"
    return FormatError(f"{start} {some(names, 40)}. Choose one with --item (item=), or give its path")
