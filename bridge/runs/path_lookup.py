"""From a path as a person typed it to the one checkpoint that is meant. Formats are told by content."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from bridge.core import log
from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import BridgeError, DeniedError, FormatError, parsing
from bridge.core.user_warnings import warn
from bridge.formats import table
from bridge.formats.msgpack.flax_format import Flax
from bridge.formats.orbax import files as orbax
from bridge.formats.protocol import Format
from bridge.formats.tensorflow import tf_files
from bridge.formats.zarr.file_names import MANIFEST
from bridge.runs import exports, step_choice, step_names
from bridge.runs.run import ask
from bridge.runs.step_choice import StepChoice
from bridge.runs.survey import is_unfinished
from bridge.storage import commits, links, overlap
from bridge.storage.location import Location
from bridge.storage.staging import UNFINISHED

_READ_FIRST = (orbax.STEP, orbax.SIDECAR, orbax.TREE, MANIFEST)


class _Found(NamedTuple):
    """The one checkpoint that a path leads to."""

    format: Format
    at: Location
    wanted: StepChoice  # what the way there has not used up


def open_path(typed: Location, wanted: StepChoice, naming: Naming) -> CheckpointRecord:
    with typed.unchanging():
        if typed.remote:
            step_record = typed.parent / orbax.STEP
            index, flax_part = typed.suffixed(".index"), typed.suffixed(tf_files.FLAX_PART)
            overlap.ask_ahead(typed, typed.head, typed.names, index.head, flax_part.is_file, step_record.head)
        format, at, left = _find(typed, wanted)
        log.debug(f"opening {typed}: {at} is chosen, and read as {format.name}")
        pinned = at.pinned()
        try:
            with parsing(at):
                checkpoint = format.read(pinned, naming)
        finally:
            pinned.check_pins()  # files of two saves can look damaged, or worse, whole
        if checkpoint.convention == "keras" and not checkpoint.numbers:
            from bridge.formats.keras import json_beside

            json_beside.remember(checkpoint)
        _tell_of_other_parts(checkpoint, at, is_named=typed == at)
    step_choice.require_named(at.url.replace(f"/{commits.ARRIVING}", ""), left)
    checkpoint.footprint = (typed.url, at.url, *(pinned.versions.seen if pinned.versions else ()))
    return checkpoint


def _tell_of_other_parts(checkpoint: CheckpointRecord, at: Location, is_named: bool) -> None:
    if checkpoint.format != "tf-v1" and (count := step_names.shard_count(at.name)) > 1:
        warn(f"{at} is one of {count} shards, so only its own tensors are read. For them all, open their index")
    with suppress(DeniedError):
        if checkpoint.format == "tf" and (model := at.suffixed(tf_files.FLAX_PART)).is_file():
            checkpoint.left_behind += (f"the model in {model}",)
            if is_named:
                warn(f"{model} was saved together with {at}, and is not read. Open that file for the model")
        index = at.parent / f"{at.name.removesuffix(tf_files.FLAX_PART)}.index"
        if at.name.endswith(tf_files.FLAX_PART) and index.is_file():
            checkpoint.left_behind += (f"TF's part of the save, {index}",)


def _find(at: Location, wanted: StepChoice) -> _Found:
    # A bucket's policy may open one object alone, or only what is inside one folder.
    with suppress(DeniedError):
        if format := table.of_prefix(at):
            return _Found(format, at, wanted)
    is_file = False
    with suppress(DeniedError):
        is_file = at.is_file()
    if is_file:
        return _from_file(at, wanted)
    at = commits.standing_for(at)
    if entries := at.names():
        return _from_folder(at, entries, wanted)
    if links.is_link(at) and not at.is_dir() and not links.is_link(at.resolved()):  # as to a TF prefix, or to shards
        return _find(at.resolved(), wanted)
    beside = []
    with suppress(DeniedError):
        beside = at.parent.names(at.name)
    for name in beside:
        if (shard := tf_files.V1_SHARD.fullmatch(name)) and shard[1] == at.name:
            return _from_file(at.parent / name, wanted)
    tf_files.refuse_data_without_index(at.parent, [name for name in beside if name.startswith(f"{at.name}.data-")])
    if at.is_dir():
        raise FormatError(f"{at} is an empty folder, not a checkpoint")
    near = [name.removesuffix(".index") for name in beside if name.endswith(".index")]
    hint = f"Did you mean {', '.join(near[:5])}?" if near else "Check the path"
    raise FormatError(f"{at} does not exist. {hint}")


def _from_file(file: Location, wanted: StepChoice) -> _Found:
    file.refuse_pointer(file.head())
    format = table.of_file(file)
    stands_alone = format is not None and not isinstance(format, Flax)  # old Orbax has a msgpack file in its folder
    if not stands_alone and any(file.name in other.members for other in table.FORMATS):
        folder = commits.standing_for(file.parent)
        return _from_folder(folder, folder.names(), wanted, with_steps=False)
    if (prefix := tf_files.OF_A_PREFIX.sub("", file.name)) and prefix != file.name:
        return _find(file.parent / prefix, wanted)
    if format is not None:
        return _Found(format, file, wanted)
    from bridge.formats import foreign

    raise foreign.explain(file) or FormatError(
        f"{file} is not a checkpoint, or is truncated. These open: {table.titles()}"
    )


def _from_folder(folder: Location, entries: Sequence[str], wanted: StepChoice, with_steps: bool = True) -> _Found:
    folder.prefetch_starts(name for name in _READ_FIRST if name in entries)
    if is_unfinished(folder, entries):
        raise FormatError(f"{folder} is an unfinished checkpoint: its save is still running, or died. Use another step")
    if not with_steps and (own_format := table.of_folder(folder, entries)):
        return _Found(own_format, folder, wanted)
    own_format, chosen = ask(folder, lambda run: (run.own_format, step_choice.choose(run, wanted)))
    if chosen:
        return _find(*chosen)
    if own_format is None and (export := exports.chosen(folder, entries, wanted.item)):
        return _find(export, StepChoice(wanted.step, None))
    if own_format is None:
        raise _nothing_in(folder, entries)
    return _Found(own_format, folder, wanted)


def _nothing_in(folder: Location, entries: Sequence[str]) -> BridgeError:
    from bridge.formats import foreign

    tf_files.refuse_data_without_index(folder, entries)
    for name in entries[:100]:
        if (folder / name).is_file() and (error := foreign.explain(folder / name)):
            return error
    unfinished = " that is finished" if any(UNFINISHED in name for name in entries) else ""
    return FormatError(f"{folder} holds no checkpoint{unfinished}, only {', '.join(entries[:8])}. Check the path")
