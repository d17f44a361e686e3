"""Equinox saves a tree's leaves in order, with no names, so they pair with a target's by position."""

from __future__ import annotations

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.tensor import TensorRecord

HINT = "an Equinox file has no names: load it with bridge.jax.load(like=model), or name its leaves with rules"


def are_all_it_has(source: CheckpointRecord) -> bool:
    """True of an Equinox file, and of whatever it was converted to, until a rule gives it names."""
    return source.convention == "equinox" and len(source) > 0 and all(map(str.isdecimal, source))


def apply(source: CheckpointRecord, target: CheckpointRecord) -> bool:
    """Only a live pytree has JAX's order. In any other target, two leaves of one shape might swap unnoticed."""
    return (target.format, target.path) == ("pytree", "the pytree") and are_all_it_has(source)


def paired(source: CheckpointRecord, target: CheckpointRecord) -> dict[TensorRecord, list[TensorRecord]]:
    """A target's strings are left out, as Equinox leaves them out of its files."""
    leaves = [leaf for leaf in target.tensors if leaf.source.dtype != "string"]
    return {leaf: [source[str(n)]] if str(n) in source.by_name else [] for n, leaf in enumerate(leaves)}
