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
    keys = [tuple(_escape(k) if p[: n + 1] in escaped else str(k) for n, k in enumerate(p)) for p in paths]
    prefixes = {(p[:n], k[:n]) for p, k in zip(paths, keys, strict=True) for n in range(len(p) + 1)}
    if not _troubled(keys) and len(prefixes) == len({key for _, key in prefixes}):
        return keys
    in_sequence = {path for path, kind in containers.items() if kind in SEQUENCES}
    return [
        tuple(f"%i{k}" if isinstance(k, int) and p[:n] not in in_sequence else _escape(k) for n, k in enumerate(p))
        for p in paths
    ]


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
