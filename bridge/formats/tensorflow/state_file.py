"""The text file `checkpoint`, in which TF's managers list a run's checkpoints."""

from __future__ import annotations

import codecs
import re
import time
from collections.abc import Callable, Collection
from typing import Any

from google.protobuf import text_format

from bridge.formats.tensorflow import protobufs
from bridge.storage import overlap
from bridge.storage.location import Location

_FIRST_FIELD = b"model_checkpoint_path"
_HEAD_BYTES = 4096


def _read(file: Location) -> Any:
    try:
        return text_format.Parse(file.read().decode("utf-8-sig"), protobufs.State(), allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError):
        return protobufs.State()


def _base_name(path: str) -> str:
    """Only the last part of a path counts: the rest may be from another machine, and must not lead outside."""
    return re.split(r"[/\\]", path)[-1].removesuffix("-?????-of-00001")


def is_state(file: Location) -> bool:
    """Whether a file may be rewritten as one. So may one that a crash has cut short or filled with zeros."""
    text = file.head(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r\n")
    return _FIRST_FIELD.startswith(text) or _FIRST_FIELD in text


def latest(file: Location) -> str:
    return _base_name(_read(file).model_checkpoint_path)


def listed(file: Location) -> list[str]:
    return [_base_name(path) for path in _read(file).all_model_checkpoint_paths]


def record(file: Location, name: str, removed: Collection[str], is_newer: Callable[[str], bool]) -> None:
    """Lists `name`, and makes it the latest unless the one that is there `is_newer`. Starts again after a race."""
    while True:
        with file.unchanging():
            overlap.ask_ahead(file, file.head)  # which tells the version too
            version = file.version()
            old = protobufs.State() if version is None else _read(file)
        named = _base_name(old.model_checkpoint_path)
        is_latest = not (is_newer(named) and (file.parent / f"{named}.index").is_file())
        if file.publish(text_format.MessageToString(_with(old, name, removed, is_latest)).encode(), version):
            return


def _with(old: Any, name: str, removed: Collection[str], is_latest: bool) -> Any:
    """A CheckpointManager takes over only those listed with a time after its last sweep. The latest is listed last."""
    now = time.time()
    times = [*old.all_model_checkpoint_timestamps, *[0.0] * len(old.all_model_checkpoint_paths)]
    listed = zip(old.all_model_checkpoint_paths, times, strict=False)
    kept = [(path, when) for path, when in listed if _base_name(path) not in (name, *removed)]
    if is_latest or not kept:
        kept.append((name, now))
    else:
        kept.insert(-1, (name, kept[-1][1]))
    return protobufs.State(
        model_checkpoint_path=kept[-1][0],
        all_model_checkpoint_paths=[path for path, _ in kept],
        all_model_checkpoint_timestamps=[when for _, when in kept],
        last_preserved_timestamp=old.last_preserved_timestamp or now - 1,
    )
