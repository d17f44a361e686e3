"""Drops the leading axis that pmap gives every array of a training state."""

from __future__ import annotations

from dataclasses import replace

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import MismatchError
from bridge.core.layout import shard_shape
from bridge.core.tensor import Kind, TensorRecord, reading
from bridge.reads import shard_regions, views


def unreplicated(checkpoint: CheckpointRecord) -> CheckpointRecord:
    """Layouts tell which tensors have the axis. Where none has a layout, all that have any axis must."""
    arrays = [t for t in checkpoint.tensors if len(t.shape) > (1 if t.kind is Kind.PRNG_KEY else 0)]
    arrays = [t for t in arrays if t.source.dtype not in dtypes.OPAQUE]
    if any(tensor.layout for tensor in arrays):
        arrays = [t for t in arrays if t.layout and shard_shape(t.layout, t.shape) == (1, *t.shape[1:])]
    if not arrays:
        raise MismatchError(f"{checkpoint.path} has no tensor with a replica axis. Leave out unreplicate=True")
    count = arrays[0].shape[0]
    shard_regions.require_values([tensor.source for tensor in arrays])
    problems = [(tensor.name, problem) for tensor in arrays if (problem := _problem(tensor, count))]
    if problems:
        raise MismatchError(f"the replica axis of {checkpoint.path} cannot be dropped without losing values", problems)
    dropped = {t: replace(t, source=views.picked(t.source, 0, 0), layout=None) for t in arrays}
    return replace(checkpoint, tensors=[dropped.get(tensor, tensor) for tensor in checkpoint.tensors])


def _problem(tensor: TensorRecord, count: int) -> str | None:
    if tensor.shape[0] != count or not count:
        return f"is {tensor.signature}, where others have {count} replicas   (leave it out with exclude=)"
    with reading(tensor.name):
        replica = views.first_unlike([views.picked(tensor.source, 0, replica) for replica in range(count)])
    if replica is None:
        return None
    return f"replica {replica} differs from replica 0   (average them first, or keep the axis)"
