"""The conversion of a run, step by step, into another run: `ckpt-bridge convert --all-steps`."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import dataclass, replace

from bridge.core.errors import DestinationError, FormatError
from bridge.core.report import Report
from bridge.core.static_state import is_static
from bridge.core.tensor import TensorRecord
from bridge.formats.protocol import SteppedFormat
from bridge.reads.scheduler import Progress
from bridge.rules.fixed_leaves import are_identical
from bridge.rules.target_fit import Fit
from bridge.runs import new_step, retention, step_names
from bridge.runs.new_step import StepPlace
from bridge.runs.step_choice import StepChoice
from bridge.storage import locks
from bridge.storage.local import LocalPath
from bridge.storage.location import Location
from bridge.transfer import opener, run_steps
from bridge.transfer.options import ReadOptions
from bridge.transfer.output import Output
from bridge.transfer.task_runner import Runner


@dataclass(frozen=True)
class RunConversion:
    """The options are those of `bridge.convert`. Each step appears whole or not at all, so the work can be resumed."""

    source: Location
    destination: Location
    reading: ReadOptions
    to: str | None
    like: str | None
    max_shard_size: str | None
    fit: Fit
    overwrite: bool
    dry_run: bool
    memory: str
    executor: Executor | None

    def steps(self) -> list[int]:
        if self.source.resolved() == self.destination.resolved():
            raise DestinationError(f"{self.destination} is the source run itself. Give another folder")
        numbers = run_steps.steps(self.source.url)
        if not numbers:
            raise FormatError(f"{self.source} holds no finished step. Check the path, or leave out --all-steps")
        if odd := [number for number in numbers if number < 0 or number != int(number)]:
            raise FormatError(f"{self.source} has a step {odd[0]}, which is no count. Convert each step by its path")
        return [int(number) for number in numbers]

    def convert(self, step: int, progress: Progress | None) -> Report:
        output = self._output(step)
        place = self._place(step, output)
        runner = Runner(self.memory, self.destination.remote or self.source.remote, self.executor, progress)
        order = runner.order(place.destination, self.overwrite)
        writer = output.writer(replace(order, item="" if place.is_addition else place.item))
        if self.dry_run:
            writer.check()
            return output.report("would write", place.destination)
        runner.write(writer)
        _announce(step, place, output)
        return output.report("wrote", place.destination)

    def resume_after(self, step: int) -> None:
        """For the last step that is done, since a kill may have come between its commit and the news of it."""
        output = self._output(step)
        place = self._place(step, output)
        self._require_same_tensors(step, output, place)
        if self.dry_run:
            return
        if isinstance(output.format, SteppedFormat):
            output.format.complete_after_kill(place.step)
        if output.format.sniff_prefix(place.step):
            _announce(step, place, output)
        if isinstance(folder := place.step.parent, LocalPath) and folder.is_dir():
            with locks.locked(folder):
                retention.clear_abandoned(folder)

    def _require_same_tensors(self, step: int, output: Output, place: StepPlace) -> None:
        """With other rules or options than the last time, the run would be half one thing and half another."""
        choice = StepChoice(step, place.item or None)
        done = opener.opened(self.destination.url, replace(self.reading.naming_only, choice=choice))
        old, new = ({t.name: t for t in side.tensors if _is_written(t)} for side in (done, output.checkpoint))
        if old.keys() != new.keys() or not all(are_identical(old[name], new[name]) for name in old):
            raise DestinationError(
                f"step {step} of {self.destination} has other tensors than these options would give it. Convert with "
                "the rules and options that it was written with, or to another folder"
            )

    def _output(self, step: int) -> Output:
        reading = replace(self.reading, choice=replace(self.reading.choice, step=step))
        source = opener.opened(self.source.url, reading)
        return Output.of(source, self.to, self.like, self.fit, reading, None, self.max_shard_size)

    def _place(self, step: int, output: Output) -> StepPlace:
        """Where the format's own manager looks. A format that has none gets a folder for each step."""
        if isinstance(output.format, SteppedFormat):
            return new_step.place_in_run(self.destination, step, None, output.format)
        suffix = output.format.suffixes[0] if output.format.suffixes else ""
        return StepPlace(self.destination / str(step) / f"model{suffix}")


def _is_written(tensor: TensorRecord) -> bool:
    return not tensor.is_fixed and not is_static(tensor)


def _announce(step: int, place: StepPlace, output: Output) -> None:
    def is_newer(name: str) -> bool:
        other = step_names.parse(name)
        return other is not None and other.number > step

    if isinstance(output.format, SteppedFormat):
        if place.is_recorded_apart:
            output.format.add_item(place.step, place.item, output.checkpoint.metadata)
        with locks.locked(place.step.parent):
            output.format.announce(place.step, [], is_newer)
