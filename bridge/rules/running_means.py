"""Gradients that one side accumulates as a sum, and the other as a running mean. Rules move them as sums."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import RuleError
from bridge.core.tensor import TensorRecord
from bridge.reads import shard_regions, views
from bridge.rules.learning_rates import value_of
from bridge.rules.name_index import AnyOf

Means = Mapping[str, str]  # a pattern of tensors, and the name of the count of gradients that they are the mean of


def as_sums(checkpoint: CheckpointRecord, means: Means) -> CheckpointRecord:
    return _times_counts(checkpoint, means, power=1)


def as_means(checkpoint: CheckpointRecord, means: Means) -> CheckpointRecord:
    return _times_counts(checkpoint, means, power=-1)


def _times_counts(checkpoint: CheckpointRecord, means: Means, power: int) -> CheckpointRecord:
    if not means:
        return checkpoint
    scaled: dict[TensorRecord, TensorRecord] = {}
    for text, counter in means.items():
        is_mean = AnyOf([text, f"{text}/value"])
        tensors = [tensor for tensor in checkpoint.tensors if is_mean(tensor)]
        if not tensors:
            raise RuleError(f"the running means {text!r} match nothing in {checkpoint.path}")
        count = _count(checkpoint, counter)
        for tensor in tensors if count > 1 else ():
            origin = f"{tensor.origin or tensor.name} ({'times' if power > 0 else 'over'} {count:g})"
            scaled[tensor] = replace(tensor, source=views.Scaled(tensor.source, count**power), origin=origin)
    return replace(checkpoint, tensors=[scaled.get(tensor, tensor) for tensor in checkpoint.tensors])


def _count(checkpoint: CheckpointRecord, name: str) -> float:
    tensor = checkpoint.by_name.get(name) or checkpoint.by_name.get(f"{name}/value")
    if tensor is not None:
        shard_regions.require_values([tensor.source])
    count = value_of(tensor)
    if count is None:
        raise RuleError(
            f"accumulated gradients cannot be converted without the count {name}: {checkpoint.path} has none"
        )
    return count
