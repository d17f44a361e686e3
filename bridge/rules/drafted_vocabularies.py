"""The vocabularies that rules were drafted beside. A tree of parameters has none, but its rows still go by them."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import MismatchError
from bridge.rules import fixed_leaves

_DIFFERS = (
    "it has another vocabulary than the model that the rules were drafted with. Use a target with that vocabulary or, "
    "if the weights were trained on this one's ids, draft the rules again with this target"
)


def of(checkpoint: CheckpointRecord) -> tuple[str, ...]:
    """Each as a digest and its layer's name."""
    found = []
    for layer, rows in fixed_leaves.vocabularies(checkpoint).items():
        found.append(f"{hashlib.sha256(repr(sorted(rows)).encode()).hexdigest()[:16]} {layer}")
    return tuple(found)


def required(checkpoint: CheckpointRecord, drafted: Sequence[str]) -> CheckpointRecord:
    """Of any target, unless the checkpoint has vocabularies of its own to compare."""
    if not drafted or fixed_leaves.vocabularies(checkpoint):
        return checkpoint
    return replace(checkpoint, requirements=(*checkpoint.requirements, partial(_require, drafted)))


def _require(drafted: Sequence[str], target: CheckpointRecord) -> None:
    digests = {line.partition(" ")[2]: line.partition(" ")[0] for line in drafted}
    problems = []
    for line in of(target):
        digest, _, layer = line.partition(" ")
        if digest != digests.get(layer) and (layer in digests or digest not in digests.values()):
            problems.append((layer, _DIFFERS))
    if problems:
        raise MismatchError(f"{target.path} would give tokens the rows of others, so nothing was changed", problems)
