"""A run: all the finished steps in a folder, whatever their formats, and which of them is the latest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar, cast

from bridge.core.checkpoint import Naming
from bridge.core.errors import BridgeError, FormatError, StorageError, parsing, some
from bridge.core.user_warnings import warn
from bridge.formats import table
from bridge.formats.orbax import files as orbax
from bridge.formats.protocol import StoredAs
from bridge.formats.tensorflow import tf_files
from bridge.runs import step_names
from bridge.runs.step_names import Series, StepName
from bridge.runs.survey import FolderEntry, Survey, can_be_found
from bridge.storage import commits, overlap
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.storage.bucket_prefix import BucketPrefix

Say = Callable[[str], None]
Answer = TypeVar("Answer")
_LOOKS = 20
_STEPS_LOOKED_BACK_IN_A_BUCKET = 4


class Run:
    """A folder, seen as series of numbered steps. A step is looked into only when it is asked about."""

    def __init__(self, folder: Location, entries: Sequence[str]) -> None:
        self.folder, self.entries = folder, entries
        if folder.remote:
            _look_ahead(folder, entries)
        self.own_format = table.of_folder(folder, entries)  # the folder may itself be a checkpoint, too
        if self.own_format is not None:
            entries = [name for name in entries if name == tf_files.STATE_FILE or _is_a_managers_step(folder, name)]
        self.survey = Survey(folder, entries)
        self.numbered: dict[Series, list[StepName]] = {}  # finished or not, in ascending order
        if self.own_format is not None or orbax.STEP not in entries:  # a step's items may have numbers
            for name in sorted(filter(None, map(step_names.parse, self.survey.names))):
                self.numbered.setdefault(name.series, []).append(name)

    def entry(self, name: StepName) -> FolderEntry:
        found = self.survey.finished(name.text)
        assert found is not None
        return found

    def finished(self, series: Series) -> Iterator[StepName]:
        """From the highest down."""
        return (name for name in reversed(self.numbered[series]) if self.survey.finished(name.text))

    def numbered_as(self, step: int) -> list[StepName]:
        same = (name for names in self.numbered.values() for name in names if name.number == step)
        return [name for name in same if self.survey.finished(name.text)]

    def look_at_every_step(self) -> None:
        """In a bucket this is much quicker than coming to each in turn."""

        def look_at(name: StepName) -> None:
            step = self.folder / name.text
            overlap.ask_ahead(step, step.names, (step / orbax.STEP).head)
            self.survey.finished(name.text)

        if self.folder.remote:
            self.folder.each(look_at, [name for names in self.numbered.values() for name in names])

    def numbers(self) -> list[int | float]:
        return sorted({name.number for series in self.numbered for name in self.finished(series)})

    @cached_property
    def highest(self) -> list[StepName]:
        """Of each series that has a finished step."""
        return [name for series in self.numbered if (name := next(self.finished(series), None))]

    def heads(self, say: Say) -> list[StepName]:
        """The latest step of each writer, as its own library would choose: TF by its state file, others by number."""
        named = self.named_by_tf
        if named is None:
            return self.highest
        others = [name for name in self.highest if not self.is_tf(name.text)]
        head = step_names.parse(named)
        if head is None:
            return others
        for name in self.highest:
            if name not in others and name.series != head.series and name.number >= head.number:
                say(f"{self.folder} also holds {name.text}, but TF names {named} as the latest. item= can choose")
        return [*others, self._caught_up(head, say)]

    def main_item_up_to(self, last: StepName) -> tuple[StepName, str] | None:
        """The latest step that has a main item, and which. Other items may be saved first, or more often."""
        names = [name for name in reversed(self.numbered[last.series]) if name.number <= last.number]
        if self.folder.remote:
            names = names[:_STEPS_LOOKED_BACK_IN_A_BUCKET]
        for name in names:
            entries = commits.standing_for(self.folder / name.text).names()
            item = next((item for item in orbax.MAIN_ITEMS if item in entries), None)
            if item is not None and self.survey.finished(name.text):
                return name, item
        return None

    def is_one_run(self, heads: Sequence[StepName]) -> bool:
        """`gen-5` and `disc-5` are two models. `gen-5` and `200`, a manager's own name for a step, are one."""
        return len({head.series.prefix for head in heads if not head.series.is_default}) < 2

    def latest_of(self, names: Sequence[StepName], say: Say) -> StepName:
        number = max(name.number for name in names)
        tied = [name for name in names if name.number == number]
        if len(tied) == 1:
            return tied[0]
        newest = max(tied, key=lambda name: self.modified(name.text))
        texts = " and ".join(name.text for name in tied)
        say(f"{self.folder} has step {number} as {texts}. {newest.text} was written last, and is used")
        return newest

    def modified(self, name: str) -> float:
        return (self.folder / (f"{name}.index" if f"{name}.index" in self.entries else name)).modified()

    def is_tf(self, name: str) -> bool:
        entry = self.survey.finished(name)
        return entry is not None and entry.format is not None and entry.format.name in ("tf", "tf-v1")

    @cached_property
    def last_in_state_file(self) -> str:
        """Empty if there is no state file."""
        if tf_files.STATE_FILE not in self.entries or not (self.folder / tf_files.STATE_FILE).is_file():
            return ""
        from bridge.formats.tensorflow import state_file

        return state_file.latest(self.folder / tf_files.STATE_FILE)

    @property
    def named_by_tf(self) -> str | None:
        return self.last_in_state_file if self.survey.finished(self.last_in_state_file) else None

    def _caught_up(self, head: StepName, say: Say) -> StepName:
        """A save that was killed between its commit and the state file has finished all the same."""
        from bridge.formats.tensorflow import prefix_files, state_file

        top = next(self.finished(head.series))
        file = self.folder / tf_files.STATE_FILE
        if top.number <= head.number:
            return head
        if self.modified(top.text) < file.modified() or top.text in state_file.listed(file):
            return top if state_file.latest(file) == top.text else head  # a live trainer may just have named it
        is_ours = prefix_files.was_written_by_us(self.entry(top).at)
        if not is_ours and self.modified(top.text) == file.modified():
            return head
        used = top if is_ours else head
        say(f"{file} names {head.text} as the latest, but {top.text} is newer. {used.text} is used; step= can choose")
        return used

    def check_for_shards(self, head: StepName) -> None:
        """Shards are numbered from 0 or 1 without a gap. Steps can be too, so then there must be another sign."""
        names = self.numbered[head.series]
        numbers = [name.number for name in names]
        if len(names) < 2 or numbers[0] not in (0, 1) or numbers[-1] != numbers[0] + len(names) - 1:
            return
        last = self.survey.finished(names[-1].text)
        if last is None or self.named_by_tf == head.text:
            return
        is_file = last.format is not None and last.format.stored_as is StoredAs.FILE
        if last.format is not None and not is_file and head.series.speaks_of_steps:
            return
        before = self.survey.finished(names[-2].text)
        if before is None:
            return
        texts = some([name.text for name in names])
        if is_file and _share_no_name(before, last):
            raise FormatError(
                f"{self.folder} holds shards, not steps: {texts} have different tensors, and no index joins them. "
                "Fetch the index too, or give one shard's path"
            )
        holds_a_run = last.format is None and Run(last.at, last.at.names()).highest
        if holds_a_run or not head.series.speaks_of_steps:
            warn(f"{texts} in {self.folder} are taken for steps, so {head.text} is used. If they are not, give a path")


def ask(folder: Location, question: Callable[[Run], Answer]) -> Answer:
    """Asks again if a trainer pruned meanwhile: the latest step that was listed would seem not to have finished."""
    for _ in range(_LOOKS):
        before: Sequence[str] | None = None
        try:
            with folder.unchanging(anew=False):
                before = folder.names()
                run = Run(folder, before)
                answer = question(run)
        except BridgeError:
            if before is None or folder.names_now() == before:
                raise
        else:
            if folder.remote and not run.numbered:
                return answer
            if set(filter(can_be_found, before)) <= set(folder.names_now()):
                return answer
    raise StorageError(
        f"the steps of {folder} are removed faster than they can be listed. Give its writer a larger keep="
    )


def glance_at_all_steps(folder: Location) -> None:
    """One listing of a short run in a bucket spares three for each of its steps."""
    if folder.remote:
        overlap.ask_ahead(folder, folder.names, cast("BucketPrefix", folder).glance_below)


def _look_ahead(folder: Location, entries: Sequence[str]) -> None:
    """Nearly every question about a run leads to its last step."""
    if last := max(filter(None, map(step_names.parse, filter(can_be_found, entries))), default=None):
        step = folder / last.text
        items = [(step / item).names for item in orbax.MAIN_ITEMS]
        sniff = partial(table.of_folder, folder, entries)
        overlap.ask_ahead(folder, sniff, step.names, (step / orbax.STEP).head, *items)


def _is_a_managers_step(folder: Location, entry: str) -> bool:
    """Inside a checkpoint, where arrays and chunks have numbered names too."""
    name = step_names.parse(entry.removesuffix(".index"))
    if name is None or not name.series.speaks_of_steps:
        return False
    if (folder / entry).is_file():
        return entry.endswith(".index")
    return any((folder / entry / sign).is_file() for sign in (orbax.STEP, *tf_files.GRAPHS))


def _share_no_name(*files: FolderEntry) -> bool:
    names = []
    for at, format, _ in files:
        if format is not None:
            with parsing(at):
                names.append(set(format.read(at, Naming.AUTO)))
    return len(names) == 2 and all(names) and names[0].isdisjoint(names[1])
