"""What a conversion or a save is to write, where and how."""

from __future__ import annotations

from dataclasses import dataclass, replace

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, counted
from bridge.core.report import Report, format_size
from bridge.core.warning import warn
from bridge.formats import table
from bridge.formats.protocol import WrittenFormat
from bridge.formats.writing import Order, Writer
from bridge.rules import fitting
from bridge.rules.fitting import Fit
from bridge.runs.joining import Place
from bridge.storage.location import Location
from bridge.storage.paths import locate
from bridge.transfer import guarding, opening
from bridge.transfer.opening import Openable
from bridge.transfer.options import ReadOptions


@dataclass(frozen=True)
class Output:
    """Making one has matched it against any template."""

    checkpoint: CheckpointRecord
    format: WrittenFormat
    template: Location | None = None
    missing: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    place: Place | None = None  # of a save

    @classmethod
    def of(
        cls, source: CheckpointRecord, to: str | None, like: Openable | None, fit: Fit, options: ReadOptions
    ) -> Output:
        asked = table.chosen(table.DEFAULT if to is None else to)
        if like is None:
            fit.warn_of_no_target()
            return cls(source, asked)
        template = opening.opened(like, options.naming_only)
        format = _format_of(template)
        if to is not None and asked.name != format.name:
            overridden = f"the output takes the format of its template, {template.format}. Leave out to={to!r}"
            if to != table.DEFAULT and (to, format.name) != ("tf", "saved_model"):
                raise BridgeError(overridden)
            warn(overridden)
        found = fitting.match(source, template, "written", fit)
        filled = fitting.into_template(found, template)
        return cls(filled, format, locate(template.path), tuple(found.missing), tuple(found.unused))

    def writer(self, order: Order) -> Writer:
        guarding.spare_the_source(self.checkpoint.footprint, order, self.format.stored_as)
        guarding.require_readable(self.checkpoint)
        return self.format.plan(self.checkpoint, replace(order, template=self.template))

    def report(self, verb: str, destination: Location) -> Report:
        tensors = self.checkpoint.tensors
        nbytes = sum(tensor.nbytes for tensor in tensors)
        return Report(
            f"{verb} {counted(len(tensors), 'tensor')}, {format_size(nbytes)}, to {destination} ({self.format.name})",
            len(tensors),
            nbytes,
            tuple((tensor.origin or tensor.key or tensor.name, tensor.name) for tensor in tensors),
            self.missing,
            self.unused,
            notes=(*self.checkpoint.notes, *self._left_behind()),
        )

    def _left_behind(self) -> list[str]:
        parts = list(self.checkpoint.left_behind)
        if self.checkpoint.metadata and not self.format.keeps_metadata:
            parts.append(f"the custom metadata, for which {self.format.title} has no place")
        return [f"left behind: {', '.join(parts)}"] if parts else []


def _format_of(template: CheckpointRecord) -> WrittenFormat:
    stored = table.named(template.format)
    written = None if stored is None else stored.as_template()
    if written is None:
        raise BridgeError(f"{template.path} is in the format {template.format}, which is not written. Convert it first")
    return written
