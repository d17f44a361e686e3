"""The state of Keras's LossScaleOptimizer, which has a count and a rate of its own that never change."""

from __future__ import annotations

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.tensor import Purpose, TensorRecord
from bridge.migration.conventions.forms import SECOND

_INNER = "/inner_optimizer/"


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
