"""The vocabularies that weights go by, where a checkpoint or a rules file does not hold them.

Each is kept as a line: a digest, and its layer's name. An open checkpoint has it as a tensor that is set aside.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from bridge.core import dtypes, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.lazy import np
from bridge.core.sources import InMemory, Source
from bridge.core.static_state import DIGEST, KEYS, PREFIX, VALUES, is_static
from bridge.core.tensor import TensorRecord


def tokens(source: Source) -> tuple[bytes, ...]:
    """Alike for all the ways in which files hold a token: a vocabulary file has integers as text."""
    values = source.read().reshape(-1)
    if dtypes.is_inexact(source.dtype):
        values = values.astype(np.float32).view(np.uint32)
    return tuple(item if isinstance(item, bytes) else str(item).encode() for item in values.tolist())


def digest(keys: Source, values: Source) -> str:
    """Of a table's rows, which are in no order."""
    rows = set(zip(tokens(keys), tokens(values), strict=False))
    return hashlib.sha256(repr(sorted(rows)).encode()).hexdigest()[:16]


def has_any(tensors: Iterable[TensorRecord]) -> bool:
    return any(tensor.name.endswith((PREFIX + KEYS, PREFIX + DIGEST)) for tensor in tensors)


def lines(tensors: Iterable[TensorRecord]) -> list[str]:
    """For each table and each digest among them."""
    by_name = {tensor.name: tensor for tensor in tensors if is_static(tensor)}
    found = []
    for name, tensor in by_name.items():
        start, _, part = name.rpartition(PREFIX)
        values = by_name.get(start + PREFIX + VALUES)
        if part == DIGEST:
            found.append(f"{tokens(tensor.source)[0].decode()} {start.removesuffix('/')}")
        elif part == KEYS and values is not None and values.nbytes:
            found.append(f"{digest(tensor.source, values.source)} {start.removesuffix('/')}")
    return found


def as_tensors(recorded: Iterable[str]) -> tuple[TensorRecord, ...]:
    found = []
    for line in recorded:
        text, _, layer = line.partition(" ")
        name = f"{layer}/{PREFIX}{DIGEST}".removeprefix("/")
        found.append(TensorRecord(name, InMemory(np.array(text.encode(), object), "string"), tree.split(name), name))
    return tuple(found)


def remembered(checkpoint: CheckpointRecord, recorded: Sequence[str]) -> CheckpointRecord:
    """Unless the checkpoint knows its vocabularies itself."""
    if not recorded or has_any((*checkpoint.tensors, *checkpoint.set_aside)):
        return checkpoint
    return replace(checkpoint, set_aside=(*checkpoint.set_aside, *as_tensors(recorded)))
