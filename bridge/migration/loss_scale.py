"""A dynamic loss scale, and the rest of Keras's LossScaleOptimizer: a count and a rate that never change."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.tensor import Purpose, TensorRecord
from bridge.migration import given_rules
from bridge.migration.conventions.forms import SECOND
from bridge.rules.language import Rule, Rules
from bridge.rules.patterns import literal

_INNER = "/inner_optimizer/"
_SCALE = re.compile(r"(.*/)?(dynamic_scale|(current_)?loss_scale|scale)")
_GOOD_STEPS = ("step_counter", "good_steps", "fin_steps")  # Keras 3's, tf-keras's and Flax's


class LossScale(NamedTuple):
    """The names of a scale, and of the count of steps since it changed."""

    scale: str
    good_steps: str


def by_names(checkpoint: CheckpointRecord) -> LossScale | None:
    found = []
    for tensor in checkpoint.tensors:
        if not tensor.shape and (named := _SCALE.fullmatch(tensor.name)):
            counts = [f"{named[1] or ''}{count}" for count in _GOOD_STEPS]
            found += [LossScale(tensor.name, count) for count in counts if count in checkpoint.by_name]
    return found[0] if len(found) == 1 else None


def added_to(
    given: Rules, source: CheckpointRecord, ours: LossScale | None, target: CheckpointRecord, theirs: LossScale | None
) -> Rules:
    """The rules with those of a loss scale, unless they have some. Gradients do not depend on it, so one may stay."""
    if ours is None and theirs is None:
        return given
    if not given_rules.correspondence(given, source, target).is_open(ours or (), theirs or ()):
        return given
    if ours is None or theirs is None:
        left = [*given.source_only, *map(literal, ours or ())]
        return replace(given, source_only=left, target_only=[*given.target_only, *map(literal, theirs or ())])
    rules = [Rule(literal(name), literal(other)) for name, other in zip(ours, theirs, strict=True)]
    return replace(given, rules=[*given.rules, *rules])


def wrapper_state(checkpoint: CheckpointRecord) -> set[TensorRecord]:
    """All that is not the inner optimizer's. In a `.keras` file, that includes a copy of what is."""
    state = [tensor for tensor in checkpoint.tensors if tensor.is_for(Purpose.OPTIMIZER, Purpose.SLOT)]
    wrappers = _wrappers(checkpoint)
    found = set()
    for tensor in state:
        owner, _, own_name = tensor.name.rpartition("/")
        if tensor.name.startswith(wrappers) and _INNER not in tensor.name:
            found.add(tensor)
        # An .h5 has both optimizers in one list, so the inner one's scalars are the second of their names.
        is_flat = (
            f"{owner}/dynamic_scale" in checkpoint.by_name and f"{owner}/_iterations{SECOND}" in checkpoint.by_name
        )
        if is_flat and own_name in ("_iterations", "_learning_rate"):
            found.add(tensor)
    return found


def copies_in_files(checkpoint: CheckpointRecord) -> list[str]:
    """Where a `.keras` file of this model numbers the wrapper's variables, which a live model names."""
    return [f"{wrapper}_variables" for wrapper in _wrappers(checkpoint)]


def _wrappers(checkpoint: CheckpointRecord) -> tuple[str, ...]:
    names = (tensor.name for tensor in checkpoint.tensors if tensor.is_for(Purpose.OPTIMIZER))
    return tuple(dict.fromkeys(f"{name.partition(_INNER)[0]}/" for name in names if _INNER in name))
