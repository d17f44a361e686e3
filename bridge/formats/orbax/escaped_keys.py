"""The keys under which Orbax sees each leaf. It joins them with dots, unescaped, so some must be changed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from bridge.core.tensor import Path
from bridge.core.tree import SEQUENCES, Containers
from bridge.storage.location import stays_inside

_RISKY = re.compile("[%./\0\ud800-\udfff]")
_UNUSABLE = re.compile("[\ud800-\udfff]")


def for_orbax(paths: Sequence[Path], containers: Containers) -> list[tuple[str, ...]]:
    """Keys stay as they are wherever they can, so that the caller's own tree still fits as a target."""
    keys = [tuple(map(str, path)) for path in paths]
    if not (troubled := _troubled(keys)):
        return keys
    escaped = {paths[i][:depth] for i in troubled for depth in range(1, len(paths[i]) + 1)}
    keys = [_escape_some(path, escaped) for path in paths]
    if not _troubled(keys) and _nodes_stay_apart(paths, keys):
        return keys
    sequences = {path for path, kind in containers.items() if kind in SEQUENCES}
    return [_escape_all(path, sequences) for path in paths]


def _escape_some(path: Path, escaped: set[Path]) -> tuple[str, ...]:
    return tuple(_escape(key) if path[: depth + 1] in escaped else str(key) for depth, key in enumerate(path))


def _escape_all(path: Path, sequences: set[Path]) -> tuple[str, ...]:
    """A dict's integer key is marked, so that it differs from the same digits as text."""
    keys = []
    for depth, key in enumerate(path):
        is_integer_in_dict = isinstance(key, int) and path[:depth] not in sequences
        keys.append(f"%i{key}" if is_integer_in_dict else _escape(key))
    return tuple(keys)


def _nodes_stay_apart(paths: Sequence[Path], keys: Sequence[tuple[str, ...]]) -> bool:
    """Whether no two nodes of the tree have come to share their keys."""
    path_of: dict[tuple[str, ...], Path] = {}
    for path, key in zip(paths, keys, strict=True):
        for depth in range(len(path) + 1):
            if path_of.setdefault(key[:depth], path[:depth]) != path[:depth]:
                return False
    return True


def _troubled(keys: Sequence[tuple[str, ...]]) -> list[int]:
    names = [".".join(key) for key in keys]
    uses = Counter(names)
    return [
        i
        for i, name in enumerate(names)
        if uses[name] > 1 or "" in keys[i] or not stays_inside(name) or (not name.isascii() and _UNUSABLE.search(name))
    ]


def _escape(key: str | int) -> str:
    text = _RISKY.sub(lambda found: "".join(f"%{b:02X}" for b in found[0].encode("utf-8", "surrogatepass")), str(key))
    return text or "%"
