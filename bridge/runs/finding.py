"""From a path as a person typed it to the one checkpoint that is meant. Formats are told by content."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import BridgeError, FormatError, parsing
from bridge.formats import table
from bridge.formats.flax import Flax
from bridge.formats.orbax import files as orbax
from bridge.formats.protocol import Format
from bridge.formats.tensorflow import parts
from bridge.runs import choosing
from bridge.runs.choosing import Choice
from bridge.storage.location import Location
from bridge.storage.staging import PREVIOUS, UNFINISHED


class _Found(NamedTuple):
    format: Format
    at: Location
    wanted: Choice  # what the way there has not used up


def open_path(typed: Location, wanted: Choice, naming: Naming) -> CheckpointRecord:
    if not typed.remote and not typed.is_dir() and typed.suffixed(PREVIOUS).is_dir():
        typed = typed.suffixed(PREVIOUS)  # an overwrite was killed between its two renames
    with typed.unchanging():
        format, at, left = _find(typed, wanted)
        with parsing(at):
            checkpoint = format.read(at, naming)
    choosing.require_named(at.url, left)
    checkpoint.footprint = (typed.url, at.url)
    return checkpoint


def _find(at: Location, wanted: Choice) -> _Found:
    if format := table.of_prefix(at):
        return _Found(format, at, wanted)
    if at.is_file():
        return _from_file(at, wanted)
    if entries := at.names():
        return _from_folder(at, entries, wanted)
    beside = at.parent.names(at.name)
    for name in beside:
        if (shard := parts.V1_SHARD.fullmatch(name)) and shard[1] == at.name:
            return _from_file(at.parent / name, wanted)
    parts.refuse_data_without_index(at.parent, [name for name in beside if name.startswith(f"{at.name}.data-")])
    if at.is_dir():
        raise FormatError(f"{at} is an empty folder, not a checkpoint")
    near = [name.removesuffix(".index") for name in beside if name.endswith(".index")]
    hint = f"Did you mean {', '.join(near[:5])}?" if near else "Check the path"
    raise FormatError(f"{at} does not exist. {hint}")


def _from_file(file: Location, wanted: Choice) -> _Found:
    file.refuse_pointer(file.head())
    format = table.of_file(file)
    stands_alone = format is not None and not isinstance(format, Flax)  # old Orbax has a msgpack file in its folder
    if not stands_alone and any(file.name in other.members for other in table.FORMATS):
        return _from_folder(file.parent, file.parent.names(), wanted)
    if (prefix := parts.OF_A_PREFIX.sub("", file.name)) and prefix != file.name:
        return _find(file.parent / prefix, wanted)
    if format is not None:
        return _Found(format, file, wanted)
    from bridge.formats import foreign

    raise foreign.explain(file) or FormatError(
        f"{file} is not a checkpoint, or is truncated. These open: {table.titles()}"
    )


def _from_folder(folder: Location, entries: Sequence[str], wanted: Choice) -> _Found:
    if (UNFINISHED in folder.name and not folder.name.endswith(PREVIOUS)) or orbax.is_uncommitted(folder, entries):
        raise FormatError(f"{folder} is an unfinished checkpoint: its save is still running, or died. Use another step")
    if format := table.of_folder(folder, entries):
        return _Found(format, folder, wanted)
    found = choosing.candidates(folder, entries)
    if not found:
        raise _nothing_in(folder, entries)
    return _find(*choosing.choose(folder, entries, found, wanted))


def _nothing_in(folder: Location, entries: Sequence[str]) -> BridgeError:
    from bridge.formats import foreign

    parts.refuse_data_without_index(folder, entries)
    for name in entries[:100]:
        if (folder / name).is_file() and (error := foreign.explain(folder / name)):
            return error
    unfinished = " that is finished" if any(UNFINISHED in name for name in entries) else ""
    return FormatError(f"{folder} holds no checkpoint{unfinished}, only {', '.join(entries[:8])}. Check the path")
