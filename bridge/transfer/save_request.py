"""The options of a save, validated, and what they ask to be written."""

from __future__ import annotations

from dataclasses import dataclass, replace

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError
from bridge.core.report import Report
from bridge.formats import table
from bridge.formats.protocol import stepped
from bridge.formats.writing import Order
from bridge.rules.fitting import Fit
from bridge.runs import retention
from bridge.storage.location import Location
from bridge.transfer import opening
from bridge.transfer.opening import Openable
from bridge.transfer.options import ReadOptions, SelectKeywords, whole_number
from bridge.transfer.output import Output
from bridge.transfer.running import DEFAULT_MEMORY, Runner


class SaveKeywords(SelectKeywords, total=False):
    to: str | None
    like: Openable | None
    overwrite: bool
    step: int | None
    keep: int | None
    partial: bool
    cast: bool
    resize: bool
    memory: int | str
    timeout: float
    collective: bool


@dataclass(frozen=True)
class SaveRequest:
    path: Location
    to: str | None
    like: Openable | None
    overwrite: bool
    step: int | None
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
            keywords.get("overwrite", False),
            None if step is None else whole_number("step", step),
            None if keep is None else whole_number("keep", keep, at_least=1),
            Fit(keywords.get("partial", False), keywords.get("cast", False), keywords.get("resize", False)),
            ReadOptions.of(
                {name: value for name, value in keywords.items() if name in SelectKeywords.__optional_keys__}
            ),
            Runner(keywords.get("memory", DEFAULT_MEMORY), path.remote),
        )

    @property
    def needs_whole_tensors(self) -> bool:
        is_store = self.to in (None, table.DEFAULT) and self.like is None
        return not is_store or self.reading.rules is not None or self.reading.unreplicate

    def output(self, checkpoint: CheckpointRecord) -> tuple[Output, Order]:
        output = Output.of(opening.opened(checkpoint, self.reading), self.to, self.like, self.fit, self.reading)
        if self.step is None:
            return output, self.runner.order(self.path, self.overwrite)
        destination = retention.destination(self.path, self.step, stepped(output.format))
        return output, replace(self.runner.order(destination, self.overwrite), is_step=True)

    def finish(self, output: Output, order: Order) -> Report:
        if self.step is not None:
            retention.record(self.path, self.step, stepped(output.format), self.keep)
        return output.report("wrote", order.destination)
