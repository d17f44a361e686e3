"""The factor of each `[[slot]]`, with the learning rates of one checkpoint put in."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import RuleError
from bridge.core.tensor import TensorRecord
from bridge.rules.language import Rules

Destinations = Callable[[CheckpointRecord, Rules], Mapping[str, Sequence[str]]]


def with_rates(
    checkpoint: CheckpointRecord, rules: Rules, destinations: Destinations
) -> tuple[CheckpointRecord, Rules]:
    """Rules whose slots have plain scales, and the checkpoint with what those require of a target."""
    if not any(move.divide_by_rate or move.multiply_by_rate for move in rules.slots):
        return checkpoint, rules

    @cache
    def origins() -> dict[str, str]:
        return {new: old for old, names in destinations(checkpoint, rules).items() for new in names}

    def lookup(name: str) -> TensorRecord | None:
        return checkpoint.by_name.get(name) or checkpoint.by_name.get(origins().get(name, ""))

    moves = []
    requirements = list(checkpoint.requirements)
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
            if value is None:
                requirements.append(rate.require_in_target)
            scale *= value or rate.value
        moves.append(move._replace(scale=scale, divide_by_rate=None, multiply_by_rate=None))
    return replace(checkpoint, requirements=tuple(requirements)), replace(rules, slots=moves)
