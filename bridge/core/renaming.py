"""A checkpoint under the naming that a caller asked for."""

from __future__ import annotations

from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord, Naming


def renamed(checkpoint: CheckpointRecord, naming: Naming) -> CheckpointRecord:
    """The default naming leaves it as it is, and so does PATHS on a tree, whose names are its paths."""
    if naming in (Naming.AUTO, checkpoint.naming):
        return checkpoint
    if naming is Naming.KEYS:
        return _by_keys(checkpoint)
    return checkpoint if checkpoint.native is None else checkpoint.native.named(checkpoint, naming)


def _by_keys(checkpoint: CheckpointRecord) -> CheckpointRecord:
    key_of = {tensor.name: tensor.key for tensor in checkpoint.tensors}
    tensors = []
    for tensor in checkpoint.tensors:
        aliases = tuple(alias for alias in (tensor.name, *tensor.aliases) if alias != tensor.key)
        role = tensor.role
        if role and role.variable in key_of:
            role = role._replace(variable=key_of[role.variable])
        tensors.append(replace(tensor, name=tensor.key, path=(tensor.key,), aliases=aliases, box="", role=role))
    return replace(checkpoint, tensors=tensors, containers={}, naming=Naming.KEYS)
