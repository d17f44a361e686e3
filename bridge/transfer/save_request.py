"""The options of a save, validated, and what they ask to be written."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bridge.core import log
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError
from bridge.core.report import Report
from bridge.formats import table
from bridge.formats.protocol import Format, StoredAs, stepped
from bridge.formats.writer_protocol import Order
from bridge.reads.scheduler import Progress
from bridge.rules.target_fit import Fit
from bridge.runs import new_step, survey
from bridge.runs.retention import Retention
from bridge.storage import overlap
from bridge.storage.location import Location
from bridge.storage.paths import locate
from bridge.transfer import opener
from bridge.transfer.opener import Openable
from bridge.transfer.options import ReadOptions, SelectKeywords, whole_number
from bridge.transfer.output import Output
from bridge.transfer.task_runner import DEFAULT_MEMORY, Runner


class SaveKeywords(SelectKeywords, total=False):
    """The keyword arguments of `save`."""

    to: str | None
    like: Openable | None
    max_shard_size: int | str | None
    overwrite: bool
    step: int | None
    item: str | None
    metadata: Mapping[str, Any] | None
    keep: int | None
    partial: bool
    cast: bool
    resize: bool
    memory: int | str
    progress: Progress | None
    timeout: float
    collective: bool


@dataclass(frozen=True)
class SaveRequest:
    """One call of `save`: its path, and its options once they have been validated."""

    path: Location
    to: str | None
    like: Openable | None
    max_shard_size: int | str | None
    overwrite: bool
    step: int | None
    item: str | None
    metadata: dict[str, Any]
    keep: int | None
    fit: Fit
    reading: ReadOptions
    runner: Runner

    @classmethod
    def of(cls, path: Location, keywords: SaveKeywords) -> SaveRequest:
        step, keep = keywords.get("step"), keywords.get("keep")
        if keep is not None and step is None:
            raise BridgeError("keep= says how many steps to keep, so it needs step=")
        return cls(
            path,
            keywords.get("to"),
            keywords.get("like"),
            keywords.get("max_shard_size"),
            keywords.get("overwrite", False),
            None if step is None else whole_number("step", step),
            _item(keywords.get("item")),
            _metadata(keywords.get("metadata")),
            None if keep is None else whole_number("keep", keep, at_least=1),
            Fit(keywords.get("partial", False), keywords.get("cast", False), keywords.get("resize", False)),
            ReadOptions.of(
                {name: value for name, value in keywords.items() if name in SelectKeywords.__optional_keys__}
            ),
            Runner(keywords.get("memory", DEFAULT_MEMORY), path.remote, progress=keywords.get("progress")),
        )

    @property
    def _named(self) -> Location | None:
        """The path, if its suffix may pick the format. A run's name says nothing of its steps."""
        return self.path if self.step is None else None

    def place_for_scratch(self) -> Location:
        """What to name temporary files after. A bucket's policy may open nothing outside the destination."""
        inside = self.path / (self.item or "shards")
        if self.step is not None:
            return inside
        format = self._likely_format()
        is_folder = format is not None and format.stored_as is StoredAs.FOLDER
        return inside if self.path.remote and is_folder else self.path

    def _likely_format(self) -> Format | None:
        """The format of the output, as far as it is known before there is a checkpoint to write."""
        if self.like is not None:
            return table.named(opener.opened(self.like, self.reading.naming_only).format)
        if self.to is not None:
            return table.named(self.to)
        return table.of_suffix(self.path) or table.named(table.DEFAULT)

    def output(self, checkpoint: CheckpointRecord) -> tuple[Output, Order]:
        source = opener.opened(checkpoint, self.reading)
        output = Output.of(source, self.to, self.like, self.fit, self.reading, self._named, self.max_shard_size)
        output = replace(output, checkpoint=replace(output.checkpoint, metadata=self.metadata))
        format = output.format
        if self.metadata and not format.keeps_metadata:
            raise BridgeError(f"{format.title} has no place for metadata=. Leave it out, or put it in the tree")
        if self.item is not None and not format.holds_items:
            raise BridgeError(f"item= names a part of an Orbax step, and {format.title} has none. Leave it out")
        if self.step is not None:
            place = new_step.place_in_run(self.path, self.step, self.item, stepped(format))
            log.debug(f"step {self.step} of {self.path} goes to {place.step}, item {place.item or 'none'}")
        else:
            place = new_step.StepPlace(self.path) if self.item is None else new_step.place_of_item(self.path, self.item)
        order = self.runner.order(place.destination, self.overwrite)
        item = "" if place.is_addition else place.item
        return replace(output, place=place), replace(order, item=item, is_step=self.step is not None)

    def retention(self, output: Output) -> Retention | None:
        assert output.place is not None
        if self.step is None:
            return None
        return Retention(output.place, stepped(output.format), self.keep, output.template)

    def finish(self, output: Output, order: Order, retention: Retention | None = None) -> Report:
        """After the commit. In a bucket it is quicker with a `retention` that was made before."""
        place = output.place
        assert place is not None

        def add_item() -> None:
            if place.is_recorded_apart:
                stepped(output.format).add_item(place.step, place.item, self.metadata)

        added = overlap.meanwhile(place.step, add_item)
        if retention := retention or self.retention(output):
            retention.record(added, [locate(url) for url in output.checkpoint.footprint])
        added()
        return output.report("wrote", order.destination)


def _item(value: Any) -> str | None:
    if value is None:
        return None
    is_a_name = isinstance(value, str) and survey.can_be_found(value)
    if not (is_a_name and all(format.can_name_item(value) for format in table.choices().values())):
        raise BridgeError(f"item= is a folder's name such as 'state', and {value!r} cannot be one. Choose another")
    return str(value)


def _metadata(value: Any) -> dict[str, Any]:
    """A copy, so that a background save has it as it is now."""
    try:
        copy = {} if value is None else json.loads(json.dumps(dict(value)))
    except (TypeError, ValueError) as error:
        raise BridgeError(f"metadata= must be a dict that JSON can hold: {error}") from error
    if value and copy.keys() != value.keys():
        raise BridgeError("metadata= must be a dict that JSON can hold: its keys must be text")
    return dict(copy)
