"""The constants that a graph scores its last results against, which its old weights may have made."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.static_state import CONSTANT, PREFIX
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import NumberUse, Sight
from bridge.rules.model_homes import Found

_MAY_BE_STALE = (
    "the graph computes with a constant after its last weights, and the checkpoint lacks it. If the old weights made "
    "it, as they do a retrieval index, export the model again. If not, say so with exclude={pattern!r}"
)


def problems(source: CheckpointRecord, found: Found, target_numbers: Sequence[str]) -> list[tuple[str, str]]:
    """Where the source's model has such a constant too, the two are compared."""
    if Sight.GRAPH not in target_numbers and Sight.COMPILED not in target_numbers:
        return []
    sizes = _sizes(target_numbers)
    sizes -= _sizes(source.numbers) if sizes else set()
    result = []
    for leaf, tensors in found.items():
        owner, _, part = leaf.name.rpartition(PREFIX)
        is_an_index = leaf.is_fixed and part == CONSTANT and model_numbers.of_an_index(leaf.shape).value in sizes
        if is_an_index and not (tensors or source.spares(leaf)):
            result.append((leaf.name, _MAY_BE_STALE.format(pattern=f"{owner}{PREFIX}*")))
    return result


def _sizes(recorded: Sequence[str]) -> set[str]:
    return {number.value for number in model_numbers.parsed(recorded) if number.use is NumberUse.INDEX}
