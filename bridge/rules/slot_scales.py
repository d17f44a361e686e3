"""The factor of each `[[slot]]`, with the learning rates of one checkpoint put in."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import RuleError
from bridge.core.tensor import TensorRecord
from bridge.rules.language import Rules
from bridge.rules.learning_rates import LearningRate

Results = Callable[[], Mapping[str, TensorRecord]]  # what the rules make, by name


def with_rates(checkpoint: CheckpointRecord, rules: Rules, results: Results) -> tuple[CheckpointRecord, Rules]:
    """Rules whose slots have plain scales, and the checkpoint with what those require of a target."""
    if not any(move.divide_by_rate or move.multiply_by_rate for move in rules.slots):
        return checkpoint, rules

    made = cache(results)

    def lookup(name: str) -> TensorRecord | None:
        return checkpoint.by_name.get(name) or made().get(name)

    moves = []
    presumed: dict[str, LearningRate] = {}
    for move in rules.slots:
        scale = move.scale
        if rate := move.divide_by_rate:
            value = rate.in_source(lookup, checkpoint.path)
            if value is None and rate.tensor:
                raise RuleError(
                    f"{move.source} is to be divided by {rate.tensor}, which is not in {checkpoint.path}. "
                    "Use a checkpoint that has it, or draft the rules from this one"
                )
            scale /= value or rate.value
        if rate := move.multiply_by_rate:
            value = rate.in_source(lookup, checkpoint.path)
            if value is None and rate.tensor:
                presumed[rate.tensor] = rate
            scale *= value or rate.value
        moves.append(move._replace(scale=scale, divide_by_rate=None, multiply_by_rate=None))
    return _holding(checkpoint, presumed.values()), replace(rules, slots=moves)


def _holding(checkpoint: CheckpointRecord, rates: Collection[LearningRate]) -> CheckpointRecord:
    """A target must confirm a rate that the source lacks. With no target, the rate goes along with its momentum."""
    if not rates:
        return checkpoint
    tensors = [*checkpoint.tensors, *(rate.as_tensor() for rate in rates)]
    requirements = (*checkpoint.requirements, *(rate.require_in_target for rate in rates))
    return replace(checkpoint, tensors=tensors, requirements=requirements)
