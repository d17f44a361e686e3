"""Static state: vocabularies, statistics, constants and files that a model keeps outside its variables.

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
KEYS, VALUES, DEFAULT, BUCKETS = "keys", "values", "default", "buckets"  # of a table
ROWS = "rows"  # both, of a table that has left only a digest
CONSTANT, STRINGS, CONTENT = "constant", "strings", "content"  # an array of numbers or of text, and a file's bytes
Group = tuple[str, dict[str, Source]]  # a layer's name, and its parts


def is_static(tensor: TensorRecord) -> bool:
    return PREFIX in tensor.name and tensor.name.rpartition("/")[2].startswith(PREFIX)


def added(checkpoint: CheckpointRecord, groups: Sequence[Group]) -> CheckpointRecord:
    """A statistic also answers to the name of the variable that could have held it."""
    listed = list(checkpoint.tensors)
    for owner, (_, parts) in zip(tree.distinct(owner for owner, _ in groups), groups, strict=True):
        start = f"{owner}/" if owner else ""
        for part, source in parts.items():
            aliases = (start + part,) if part in ("mean", "variance") else ()
            if (name := start + PREFIX + part) not in checkpoint.by_name:
                role = Role(Purpose.BOOKKEEPING)
                listed.append(TensorRecord(name, source, tree.split(name), name, aliases, role=role, is_fixed=True))
    if len(listed) == len(checkpoint):
        return checkpoint
    return replace(checkpoint, tensors=listed, containers=tree.arrange(listed, checkpoint.path, checkpoint.containers))
