"""Keeps some of a checkpoint's tensors: include, exclude and optimizer=False."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import translate

from bridge.core import tree
from bridge.core.checkpoint import Checkpoint, closest
from bridge.core.errors import RuleError
from bridge.core.tensor import Tensor

Patterns = str | Sequence[str] | None
_OPTIMIZER_KEYS = frozenset({"opt_state", "optimizer_state", "param_states"})


def is_optimizer_state(tensor: Tensor) -> bool:
    """TF's files say so. In a pytree it goes by the usual names; T5X keeps its weights under `optimizer/target`."""
    parts = tensor.name.split("/")
    by_name = not _OPTIMIZER_KEYS.isdisjoint(parts) or (
        parts[0] == "optimizer" and parts[1:2] not in (["target"], ["model"])
    )
    return tensor._is("slot", "optimizer") or (by_name and "_trainable_variables" not in parts)


def selected(checkpoint: Checkpoint, include: Patterns, exclude: Patterns, optimizer: bool) -> Checkpoint:
    kept = _matching(checkpoint, include, "include") if include else set(checkpoint._tensors)
    kept -= _matching(checkpoint, exclude, "exclude")
    tensors = [replace(t) for t in checkpoint._tensors if t in kept and (optimizer or not is_optimizer_state(t))]
    if not tensors and len(checkpoint):
        raise RuleError(f"the selection leaves nothing of {checkpoint.path}. Check include and exclude")
    if len(tensors) == len(checkpoint):
        return checkpoint
    containers = tree.arrange(tensors, checkpoint.path, checkpoint._containers)
    return replace(checkpoint, _tensors=tensors, _containers=containers)


def _matching(checkpoint: Checkpoint, patterns: Patterns, option: str) -> set[Tensor]:
    """A pattern is a shell's, with `*` crossing slashes, and takes all that is under the names that it matches."""
    found: set[Tensor] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
        glob = re.sub(r"\{\w+\*?\}", "*", pattern).rstrip("/")
        matches = re.compile(f"{translate(glob)}|{translate(glob + '/*')}").match
        hits = {tensor for tensor in checkpoint._tensors if matches(tensor.name) or tensor.name == pattern}
        if not hits:
            near = closest(pattern, list(checkpoint))
            raise RuleError(
                f"{option}={pattern!r} matches nothing in {checkpoint.path}" + (f"; closest: {near}" if near else "")
            )
        found |= hits
    return found
