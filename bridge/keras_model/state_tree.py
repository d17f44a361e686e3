"""Keras's `get_state_tree()`, which its OrbaxCheckpoint callback saves. Names stay, and gain aliases and roles."""

from __future__ import annotations

from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.tensor import Purpose, Role
from bridge.keras_model import slot_names
from bridge.keras_model.variables import KerasVariable, named_tensors

_WEIGHTS = ("trainable_variables", "non_trainable_variables")
_STATE = "optimizer_variables"
_METRICS = "metrics_variables"


def recognised(checkpoint: CheckpointRecord) -> CheckpointRecord:
    """Unchanged if it is some other tree."""
    if not {tensor.path[0] for tensor in checkpoint.tensors} <= {*_WEIGHTS, _STATE, _METRICS}:
        return checkpoint
    weights, state = [], []
    for tensor in checkpoint.tensors:
        collection, _, path = tensor.name.partition("/")
        entry = KerasVariable(tensor.name, tensor.source, path)
        if collection == _METRICS or path.endswith("seed_generator_state"):
            tensor.role = Role(Purpose.BOOKKEEPING)
        if collection in _WEIGHTS:
            entry.aliases = (path.partition("/")[2],) if path.count("/") > 1 else ()
            weights.append((path, entry))
        elif collection == _STATE:
            state.append((path, entry))
    # The tree is sorted, and `tie` tells RMSprop from Adam by which slot was made first.
    state.sort(key=lambda named: not (named[0].startswith(("rmsprop", "rm_sprop")) and named[0].endswith("velocity")))
    slot_names.tie(state, weights)
    scope = next((path.rpartition("/")[0] for path, entry in state if entry.is_slot), "")
    for known in named_tensors([entry for _, entry in (*weights, *state)], Naming.AUTO):
        tensor = checkpoint.by_name[known.key]
        if "/_variables/" not in known.name:
            tensor.aliases = (*tensor.aliases, known.name, *known.aliases)
        tensor.role = tensor.role or known.role
    for _, entry in state:
        if entry.role and entry.is_slot:
            checkpoint.by_name[entry.key].role = entry.role._replace(optimizer=f"{_STATE}/{scope}")
    return replace(checkpoint, convention="keras")
