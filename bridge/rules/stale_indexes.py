"""A graph's constants that its old weights may have made, and that a checkpoint has nothing to compare with."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import prod

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.lazy import np
from bridge.core.static_state import CONSTANT, PREFIX
from bridge.core.tensor import TensorRecord
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import NumberUse, Sight
from bridge.reads import views
from bridge.rules.model_homes import Found

_MAY_BE_STALE = (
    "the graph computes with a constant {how}, and the checkpoint lacks it. If the old weights made it, as they do a "
    "retrieval index, export the model again. If not, say so with exclude={pattern!r}"
)
_FIRST_ROWS = 8  # some of which may be padding
_CHANNELS = 3


def problems(
    source: CheckpointRecord, found: Found, target_numbers: Sequence[str], compared: Collection[TensorRecord]
) -> list[tuple[str, str]]:
    """`compared` has the target's constants that the source's model has too."""
    if Sight.GRAPH not in target_numbers and Sight.COMPILED not in target_numbers:
        return []
    sizes = _sizes(target_numbers)
    sizes -= _sizes(source.numbers) if sizes else set()
    written = [leaf for leaf, tensors in found.items() if tensors and leaf.role is None and not leaf.is_fixed]
    widths = {leaf.shape[-1]: leaf.name for leaf in written if len(leaf.shape) > 1 and leaf.shape[-1] > _CHANNELS}
    result = []
    for leaf, tensors in found.items():
        owner, _, part = leaf.name.rpartition(PREFIX)
        if not leaf.is_fixed or part != CONSTANT or tensors or source.spares(leaf):
            continue
        if model_numbers.of_an_index(leaf.shape).value in sizes:
            how = "after its last weights"
        elif leaf not in compared and leaf.shape and leaf.shape[-1] in widths and _may_have_learned_rows(leaf):
            how = f"whose rows are as wide as the results of {widths[leaf.shape[-1]]}"
        else:
            continue
        result.append((leaf.name, _MAY_BE_STALE.format(how=how, pattern=f"{owner}{PREFIX}*")))
    return result


def _sizes(recorded: Sequence[str]) -> set[str]:
    return {number.value for number in model_numbers.parsed(recorded) if number.use is NumberUse.INDEX}


def _may_have_learned_rows(constant: TensorRecord) -> bool:
    """The first row of a mask, of sinusoids or of a Fourier basis has two values at most. Distances step evenly."""
    *outer, width = constant.shape
    count = prod(outer)
    if count < 2 or not dtypes.is_inexact(constant.source.dtype):
        return False
    rows = views.reshaped(constant.source, (count, width)).read(((0, min(count, _FIRST_ROWS)), (0, width)))
    first = next((row for row in rows.view(dtypes.to_numpy(constant.source.dtype)).real if row.any()), None)
    if first is None:
        return count > _FIRST_ROWS
    steps = np.diff(first.astype(np.float32))
    return len(np.unique(first)) > 2 and not np.allclose(steps, steps[0], rtol=1e-2, atol=0)
