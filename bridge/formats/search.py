"""Looks through a folder for checkpoints, and chooses one by step and item."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from bridge.core.errors import FormatError, warn
from bridge.formats.orbax import files as orbax
from bridge.storage.location import LFS_POINTER, Location
from bridge.storage.staging import UNFINISHED

SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
STATE_FILE = "checkpoint"
ARRAY_FILES = (".zarray", "zarr.json")
V1_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})")

_NUMBERED = re.compile(r"(.*?)(\d+)((?:\.[A-Za-z]\w*)*)")
_UNFINISHED = re.compile(rf"{re.escape(UNFINISHED)}|\.tmp-\d+$|^temp-\d+$|_temp(_[0-9a-f]+)?$|[_.-]tmp$")
_NOT_A_CANDIDATE = re.compile(r"\.data-\d+-of-\d+|\.meta$|^events\.out\.|^\.|\.(txt|md|py|log|csv)$")
_DEPTH = 3


@dataclass(frozen=True)
class Choice:
    """What is left of `step` and `item` to apply."""

    step: int | None
    item: str | None


def is_msgpack_tree(head: bytes) -> bool:
    """A map whose first key is text, or an empty map and nothing else."""
    if head[:1] in (b"\xde", b"\xdf"):
        head = b"\x81" + head[3 if head[0] == 0xDE else 5 :]
    return head == b"\x80" or (
        len(head) > 1 and 0x80 < head[0] <= 0x8F and (0xA0 <= head[1] <= 0xBF or head[1] == 0xD9)
    )


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and head[5:8] == bytes(3)


def file_format(file: Location) -> str | None:
    from bridge.formats.tensorflow import table

    head = file.head()
    if is_safetensors(head):
        return "safetensors"
    if table.is_table(file):
        return "table"
    if is_msgpack_tree(head):
        return "msgpack"
    if file.name.endswith(".json") and (b'"weight_map"' in head or file.name.endswith("safetensors.index.json")):
        return "safetensors-index"
    return None


def folder_format(folder: Location, names: Sequence[str]) -> str | None:
    """The format of a folder that is itself one checkpoint."""
    if any(name in names for name in SAVED_MODELS):
        return "saved_model"
    if not orbax.PYTREE_SIGNS.isdisjoint(names):
        return "orbax"
    if any(name in names for name in ARRAY_FILES):
        return "zarr"
    if orbax.AGGREGATE in names and is_msgpack_tree((folder / orbax.AGGREGATE).head()):
        return "orbax"
    if not any(name.endswith(".index") for name in names):
        for name in names[:16]:
            if any((folder / name / file).is_file() for file in ARRAY_FILES):
                return "orbax"
    return None


def candidates(folder: Location, names: Sequence[str], depth: int = _DEPTH) -> dict[str, Location]:
    """What in a folder could be meant, by the name that `item` would give. A TF prefix is led to by its index."""
    found: dict[str, Location] = {}
    has_shard_index = any(name.endswith("safetensors.index.json") for name in names)
    for name in names:
        child = folder / name
        if _NOT_A_CANDIDATE.search(name) or _UNFINISHED.search(name):
            continue
        if name.endswith(".index") and child.is_file():
            found[name.removesuffix(".index")] = child
        elif child.is_file():
            is_shard = has_shard_index and re.search(r"-of-\d+\.safetensors$", name)
            is_other_index = name.endswith(".index.json") and not name.endswith("safetensors.index.json")
            if not (is_shard or is_other_index) and (file_format(child) or _is_pointer_to_weights(child)):
                found.setdefault(shard[1] if (shard := V1_SHARD.fullmatch(name)) else name, child)
        elif depth and _holds_checkpoint(child, depth - 1):
            found[name] = child
    return found


def _is_pointer_to_weights(file: Location) -> bool:
    return file.name.endswith((".safetensors", ".msgpack", ".mpk")) and file.head().startswith(LFS_POINTER)


def _holds_checkpoint(folder: Location, depth: int) -> bool:
    names = folder.names()
    if orbax.is_uncommitted(folder, names):
        return False
    return bool(names) and bool(folder_format(folder, names) or candidates(folder, names, depth))


def step_of(name: str) -> int | None:
    found = _NUMBERED.fullmatch(name)
    return int(found[2]) if found else None


def choose(
    folder: Location, names: Sequence[str], found: dict[str, Location], wanted: Choice
) -> tuple[Location, Choice]:
    step, item = wanted.step, wanted.item
    first, _, rest = (item or "").partition("/")
    if first in found:
        return found[first], Choice(step, rest or None)
    series: dict[tuple[str, str], dict[int, list[str]]] = {}
    for name in found if orbax.STEP not in names else ():  # a step's items may have numbers, but are not steps
        if numbered := _NUMBERED.fullmatch(name):
            series.setdefault((numbered[1], numbered[3]), {}).setdefault(int(numbered[2]), []).append(name)
    if step is not None and series:
        matching = [name for steps in series.values() for name in steps.get(step, ())]
        if len(matching) == 1:
            return found[matching[0]], Choice(None, item)
        if matching:
            raise _several(folder, matching)
        known = sorted({number for steps in series.values() for number in steps})
        raise FormatError(f"{folder} has no finished step {step}. Its steps are {_listed(known)}")
    if (latest := _named_by_state_file(folder, names, found)) is not None:
        return latest, wanted
    if len(series) == 1:
        ((pattern, steps),) = series.items()
        in_series = {name for same in steps.values() for name in same}
        # Beside TF prefixes or step folders, a folder such as `export` is not a rival; another file would be.
        if len(steps[max(steps)]) == 1 and all(name in in_series or name in ("export", "metadata") for name in found):
            _warn_of_later(folder, names, pattern, max(steps))
            return found[steps[max(steps)][0]], wanted
    if len(found) == 1:
        return next(iter(found.values())), wanted
    if item is None and orbax.DEFAULT_ITEM in found:
        return found[orbax.DEFAULT_ITEM], wanted
    raise _several(folder, list(found), item)


def _warn_of_later(folder: Location, names: Sequence[str], pattern: tuple[str, str], step: int) -> None:
    for name in names:
        numbered = _NUMBERED.fullmatch(name)
        if numbered and (numbered[1], numbered[3]) == pattern and int(numbered[2]) > step:
            warn(f"{folder / name} is not a finished checkpoint, so step {step} is used")


def _several(folder: Location, names: Sequence[str], item: str | None = None) -> FormatError:
    start = f"{folder} has no item {item!r}; it holds" if item else f"{folder} holds several checkpoints:"
    return FormatError(f"{start} {_listed(names)}. Choose one with --item (item=), or give its path")


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:40])) + (f" and {len(items) - 40} more" if len(items) > 40 else "")


def _named_by_state_file(folder: Location, names: Sequence[str], found: dict[str, Location]) -> Location | None:
    if STATE_FILE not in names or not (folder / STATE_FILE).is_file():
        return None
    from bridge.formats.tensorflow import state

    name = state.latest(folder / STATE_FILE)
    if name and name not in found:
        warn(f"{folder / STATE_FILE} names {name!r} as the latest checkpoint, but that one is not in the folder")
    return found.get(name)
