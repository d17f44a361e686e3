"""The text file `checkpoint`, in which TF's managers list a run's checkpoints."""

from __future__ import annotations

import re
import time
from collections.abc import Collection
from typing import Any

from google.protobuf import text_format

from bridge.formats.tensorflow import protobufs
from bridge.storage.location import Location


def _read(file: Location) -> Any:
    try:
        return text_format.Parse(file.read().decode("utf-8-sig"), protobufs.State(), allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError):
        return protobufs.State()


def _base_name(path: str) -> str:
    """Only the last part of a path counts: the rest may be from another machine, and must not lead outside."""
    return re.split(r"[/\\]", path)[-1].removesuffix("-?????-of-00001")


def latest(file: Location) -> str:
    return _base_name(_read(file).model_checkpoint_path)


def listed(file: Location) -> list[str]:
    return [_base_name(path) for path in _read(file).all_model_checkpoint_paths]


def record(file: Location, name: str, removed: Collection[str]) -> None:
    """Makes `name` the latest. A CheckpointManager takes over only those listed with a time after its last sweep."""
    old, now = _read(file) if file.is_file() else protobufs.State(), time.time()
    times = [*old.all_model_checkpoint_timestamps, *[0.0] * len(old.all_model_checkpoint_paths)]
    listed = zip(old.all_model_checkpoint_paths, times, strict=False)
    kept = [(path, when) for path, when in listed if _base_name(path) not in (name, *removed)]
    paths, timestamps = zip(*kept, (name, now), strict=True)
    new = protobufs.State(
        model_checkpoint_path=name,
        all_model_checkpoint_paths=paths,
        all_model_checkpoint_timestamps=timestamps,
        last_preserved_timestamp=old.last_preserved_timestamp or now - 1,
    )
    file.publish(text_format.MessageToString(new).encode())
