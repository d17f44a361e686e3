"""`bridge.convert`, and the writing that every save shares with it."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

from bridge.core.checkpoint import Checkpoint
from bridge.core.errors import BridgeError, DestinationError, counted
from bridge.core.report import Report, format_size
from bridge.formats.writing import Job
from bridge.mapping import matching
from bridge.storage.location import Location, PathLike, locate
from bridge.transfer import opening
from bridge.transfer.collector import collector_paused
from bridge.transfer.opening import Openable, Selection
from bridge.transfer.running import DEFAULT_MEMORY, Progress, make_job

if TYPE_CHECKING:
    from bridge.mapping.rules import Rules

FORMATS = ("orbax", "tf", "safetensors")
_WRITTEN_AS = {"saved_model": "saved_model", "tf": "tf", "tf-v1": "tf", "orbax": "orbax", "safetensors": "safetensors"}


def convert(
    src: Openable,
    dst: PathLike,
    *,
    to: str = "orbax",
    like: PathLike | Checkpoint | None = None,
    rules: Rules | PathLike | None = None,
    overwrite: bool = False,
    memory: int | str = DEFAULT_MEMORY,
    executor: Executor | None = None,
    step: int | None = None,
    item: str | None = None,
    names: str = "auto",
    partial: bool = False,
    cast: bool = False,
    resize: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    **selection: Unpack[Selection],
) -> Report:
    """Writes `src` as `to`: "orbax" (a folder), "tf" (a prefix) or "safetensors" (a file).

    With `like`, a template checkpoint or SavedModel, the output takes its format, keys and graph instead.
    `progress` is called, from any thread, with the bytes done and the bytes in all.
    """
    with collector_paused():
        source = opening.open(src, step=step, item=item, names=names, rules=rules, **selection)
        output = Output.plan(source, locate(dst), to, like, names, partial=partial, cast=cast, resize=resize)
        job = make_job(memory, output.destination.remote, overwrite, executor, progress)
        if dry_run:
            output.check(overwrite)
        else:
            output.write(job)
        return output.report("would write" if dry_run else "wrote")


@dataclass(frozen=True)
class Output:
    """What is to be written, where and how. Making one has matched it against any template."""

    checkpoint: Checkpoint
    destination: Location
    format: str
    template: Location | None = None
    missing: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    is_step: bool = False

    @classmethod
    def plan(
        cls, source: Checkpoint, at: Location, to: str, like: PathLike | Checkpoint | None, names: str, **fit: bool
    ) -> Output:
        if to not in FORMATS:
            raise BridgeError(f"to={to!r} is not one of {', '.join(FORMATS)}")
        if like is None:
            return cls(source, at, to)
        template = opening.open(like, names=names)
        format = _WRITTEN_AS.get(template.format)
        if format is None:
            raise BridgeError(f"{template.path} is a {template.format} file, which is not written. Convert it first")
        if to not in ("orbax", "tf" if format == "saved_model" else format):
            raise BridgeError(f"the output takes the format of its template, {template.format}. Leave out to={to!r}")
        found = matching.match(source, template, "written", **fit)
        filled = matching.into_template(found, template)
        return cls(filled, at, format, locate(template.path), tuple(found.missing), tuple(found.unused))

    def check(self, overwrite: bool) -> None:
        self._refuse_overlap()
        if self.format == "orbax":
            from bridge.formats.orbax import writer

            writer.check(self.destination, overwrite)
        elif self.format == "tf":
            from bridge.formats.tensorflow import writer as tf_writer

            tf_writer.check(self.checkpoint, self.destination, overwrite)
        elif self.format == "safetensors":
            from bridge.formats import safetensors

            safetensors.check(self.checkpoint, self.destination, overwrite)
        else:
            from bridge.formats.tensorflow import saved_model

            saved_model.check(self.destination, overwrite)

    def write(self, job: Job) -> None:
        self._refuse_overlap()
        if self.format == "orbax":
            from bridge.formats.orbax import writer

            writer.write(self.checkpoint, self.destination, job, self.is_step)
        elif self.format == "tf":
            from bridge.formats.tensorflow import writer as tf_writer

            tf_writer.write(self.checkpoint, self.destination, job)
        elif self.format == "safetensors":
            from bridge.formats import safetensors

            safetensors.write(self.checkpoint, self.destination, job)
        else:
            from bridge.formats.tensorflow import saved_model

            saved_model.write(self.checkpoint, self.template or self.destination, self.destination, job)

    def _refuse_overlap(self) -> None:
        is_folder = self.format in ("orbax", "saved_model")
        for url in self.checkpoint._footprint:
            source = locate(url)
            if source.contains(self.destination) or (is_folder and self.destination.contains(source)):
                raise DestinationError(
                    f"{self.destination} is, holds or is inside the source {source}, and a source is never modified. "
                    "Choose another destination"
                )

    def report(self, verb: str) -> Report:
        tensors = self.checkpoint._tensors
        nbytes = sum(tensor.nbytes for tensor in tensors)
        return Report(
            f"{verb} {counted(len(tensors), 'tensor')}, {format_size(nbytes)}, to {self.destination} ({self.format})",
            len(tensors),
            nbytes,
            tuple((tensor._origin or tensor.key or tensor.name, tensor.name) for tensor in tensors),
            self.missing,
            self.unused,
            notes=self.checkpoint._notes,
        )
