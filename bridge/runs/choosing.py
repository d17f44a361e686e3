"""Looks through a folder for checkpoints, and chooses one by step and item."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from bridge.core.errors import FormatError, some
from bridge.core.warning import warn
from bridge.formats import table
from bridge.formats.orbax import files as orbax
from bridge.formats.tensorflow.parts import STATE_FILE, V1_SHARD
from bridge.storage.location import LFS_POINTER, Location
from bridge.storage.staging import UNFINISHED

_NUMBERED = re.compile(r"(.*?)(\d{1,256})((?:\.[A-Za-z]\w*)*)")
_UNFINISHED = re.compile(rf"{re.escape(UNFINISHED)}|\.tmp-\d+$|^temp-\d+$|_temp(_[0-9a-f]+)?$|[_.-]tmp$")
_NOT_A_CANDIDATE = re.compile(r"\.data-\d+-of-\d+|\.meta$|^events\.out\.|^\.|\.(txt|md|py|log|csv)$")
_DEPTH = 3


@dataclass(frozen=True)
class Choice:
    """What is left of `step` and `item` to apply."""

    step: int | None
    item: str | None


def candidates(folder: Location, names: Sequence[str], depth: int = _DEPTH) -> dict[str, Location]:
    """What in a folder could be meant, by the name that `item` would give. A TF prefix is led to by its index."""
    found: dict[str, Location] = {}
    for name in names:
        child = folder / name
        if _NOT_A_CANDIDATE.search(name) or _UNFINISHED.search(name):
            continue
        if name.endswith(".index") and child.is_file():
            found[name.removesuffix(".index")] = child
        elif child.is_file():
            is_shard = any(format.is_shard(name, names) for format in table.FORMATS)
            is_other_index = name.endswith(".index.json") and not name.endswith("safetensors.index.json")
            if not (is_shard or is_other_index) and (table.of_file(child) or _is_pointer_to_weights(child)):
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
    return bool(names) and bool(table.of_folder(folder, names) or candidates(folder, names, depth))


def step_of(name: str) -> int | None:
    found = _NUMBERED.fullmatch(name)
    return int(found[2]) if found else None


def require_named(path: str, wanted: Choice) -> None:
    """A step or an item that has nothing left to choose is an error, unless the path already names it."""
    if wanted.step is not None and wanted.step not in map(step_of, path.split("/")[-2:]):
        raise FormatError(f"{path} is one checkpoint, with no step {wanted.step}. Leave out --step, or give its run")
    if wanted.item is not None and not path.endswith(f"/{wanted.item}"):
        raise FormatError(f"{path} is one checkpoint, with no item {wanted.item!r}. Leave out --item")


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
        raise FormatError(f"{folder} has no finished step {step}. Its steps are {some(known, 40)}")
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
    return FormatError(f"{start} {some(names, 40)}. Choose one with --item (item=), or give its path")


def _named_by_state_file(folder: Location, names: Sequence[str], found: dict[str, Location]) -> Location | None:
    if STATE_FILE not in names or not (folder / STATE_FILE).is_file():
        return None
    from bridge.formats.tensorflow import state_file

    name = state_file.latest(folder / STATE_FILE)
    if name and name not in found:
        warn(f"{folder / STATE_FILE} names {name!r} as the latest checkpoint, but that one is not in the folder")
    return found.get(name)
