"""What a conversion or a save is to write, where and how."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from bridge.core import log
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, counted
from bridge.core.report import Report, format_size, parse_size
from bridge.core.static_state import is_static
from bridge.core.user_warnings import warn
from bridge.formats import foreign_suffixes, table, unreadable
from bridge.formats.protocol import Format, WrittenFormat
from bridge.formats.writer_protocol import Order, Writer
from bridge.keras_model import static_digests
from bridge.rules import target_fit
from bridge.rules.target_fit import Fit
from bridge.runs import destination_names
from bridge.runs.new_step import StepPlace
from bridge.storage.location import Location
from bridge.storage.paths import locate
from bridge.transfer import opener, static_strings, write_guards
from bridge.transfer.opener import Openable
from bridge.transfer.options import ReadOptions


@dataclass(frozen=True)
class Output:
    """The checkpoint to write and its format, after it has been matched against any template."""

    checkpoint: CheckpointRecord
    format: WrittenFormat
    template: Location | None = None
    missing: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    place: StepPlace | None = None  # of a save

    @classmethod
    def of(
        cls,
        source: CheckpointRecord,
        to: str | None,
        like: Openable | None,
        fit: Fit,
        options: ReadOptions,
        destination: Location | None = None,
        max_shard_size: int | str | None = None,
    ) -> Output:
        """Where `to` is None, the suffix of `destination` picks the format."""
        asked = table.chosen(table.DEFAULT if to is None else to)
        implied = table.of_suffix(destination) if to is None and destination is not None else None
        if like is None:
            fit.warn_of_no_target()
            output = cls(source, asked if implied is None else _written_alone(implied, destination))
        else:
            template = _template(like, options)
            format = _format_of(template)
            if to is not None:
                _compare_with_template(asked, format, template)
            elif implied is not None and not format.can_be_named_as(implied):
                raise BridgeError(
                    f"{destination} is named as {implied.title}, but the output takes the format of its template, "
                    f"{template.format}. Change the name, or the template"
                )
            if not format.needs_template:  # it is no program, and only remembers one
                template = replace(template, numbers=())
            found = target_fit.match(source, template, "written", fit)
            filled = target_fit.into_template(found, template)
            filled.numbers = () if template.numbers else source.numbers
            placed = set(found.values.values())
            unplaced = tuple(t for t in (*source.tensors, *source.set_aside) if is_static(t) and t not in placed)
            format.check_template(replace(filled, set_aside=unplaced), locate(template.path))
            if remembered := static_digests.unknown_to(template.tensors, unplaced):
                filled.set_aside = remembered
            output = cls(filled, format, locate(template.path), tuple(found.missing), tuple(found.unused))
        if to is None and implied is None and destination is not None:
            _refuse_foreign_suffix(destination, output.template)
        unreadable.refuse_any(output.checkpoint.tensors)
        if not output.format.holds_string_arrays:
            output = replace(output, checkpoint=static_strings.as_bytes(output.checkpoint))
        if max_shard_size is None:
            return output
        return replace(output, format=output.format.in_shards(_shard_bytes(max_shard_size)))

    def writer(self, order: Order) -> Writer:
        write_guards.spare_the_source(self.checkpoint.footprint, order, self.format)
        if not order.is_step:
            destination_names.require_findable(order.destination, self.format)
        write_guards.require_readable(self.checkpoint)
        log.debug(f"writing {order.destination} as {self.format.name}")
        writer = self.format.plan(self.checkpoint, replace(order, template=self.template))
        if not order.is_step:
            writer.transaction.check_name = partial(destination_names.require_unshared, order.destination, self.format)
        return writer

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


def _template(like: Openable, options: ReadOptions) -> CheckpointRecord:
    """If it was found in a run, only its own step is a source. The others may be written."""
    template = opener.opened(like, options.naming_only)
    own = [url for url in template.footprint if not template.path.startswith(f"{url}/")]
    return replace(template, footprint=tuple(own))


def _shard_bytes(size: int | str) -> int:
    try:
        return parse_size(size)
    except BridgeError:
        raise BridgeError(f"max_shard_size={size!r} is not a size; write it like 500MB or 2GiB") from None


def _written_alone(implied: Format, destination: Location | None) -> WrittenFormat:
    if implied.name not in table.choices():
        how = "only through a template. Pass like=" if implied.as_template() else "by no conversion. Change the name"
        raise BridgeError(f"{destination} is named as {implied.title}, which is written {how}, or choose with to=")
    return table.chosen(implied.name)


def _refuse_foreign_suffix(destination: Location, template: Location | None) -> None:
    """A template of that suffix shows that the user keeps this format under it."""
    suffix = foreign_suffixes.suffix_of(destination)
    if suffix and (template is None or foreign_suffixes.suffix_of(template) != suffix):
        raise BridgeError(
            f"{destination} is named as {foreign_suffixes.kind_of(destination)}, which no conversion writes. Change "
            f"the name, or choose one of {', '.join(table.choices())} with to="
        )


def _compare_with_template(asked: WrittenFormat, format: WrittenFormat, template: CheckpointRecord) -> None:
    if asked.is_variant_of(template, format):
        return
    overridden = f"the output takes the format of its template, {template.format}. Leave out to={asked.name!r}"
    if asked.name not in (table.DEFAULT, format.wraps):
        raise BridgeError(overridden)
    warn(overridden)


def _format_of(template: CheckpointRecord) -> WrittenFormat:
    stored = table.named(template.format)
    written = None if stored is None else stored.as_template()
    if written is None:
        raise BridgeError(f"{template.path} is in the format {template.format}, which is not written. Convert it first")
    return written
