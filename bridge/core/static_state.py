"""Static state: vocabularies, tables and statistics that a model keeps outside its variables.

Its names tell it, as in `lookup/static-keys`, so that it is known again in every format and in a pytree.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from bridge.core import tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.sources import Source
from bridge.core.tensor import Purpose, Role, TensorRecord

PREFIX = "static-"
KEYS, VALUES = "keys", "values"


def is_static(tensor: TensorRecord) -> bool:
    return PREFIX in tensor.name and tensor.name.rpartition("/")[2].startswith(PREFIX)


def record(owner: str, part: str, source: Source) -> TensorRecord:
    """A statistic also answers to the name of the variable that could have held it."""
    start = f"{owner}/" if owner else ""
    name = start + PREFIX + part
    aliases = () if part in (KEYS, VALUES) else (start + part,)
    return TensorRecord(name, source, tree.split(name), name, aliases, role=Role(Purpose.BOOKKEEPING), is_fixed=True)


def added(checkpoint: CheckpointRecord, tensors: Sequence[TensorRecord]) -> CheckpointRecord:
    new = [tensor for tensor in tensors if tensor.name not in checkpoint.by_name]
    if not new:
        return checkpoint
    listed = [*checkpoint.tensors, *new]
    return replace(checkpoint, tensors=listed, containers=tree.arrange(listed, checkpoint.path, checkpoint.containers))
