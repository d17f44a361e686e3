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
from bridge.mapping import slots

Patterns = str | Sequence[str] | None


def selected(checkpoint: Checkpoint, include: Patterns, exclude: Patterns, optimizer: bool) -> Checkpoint:
    kept = _matching(checkpoint, include, "include") if include else set(checkpoint._tensors)
    kept -= _matching(checkpoint, exclude, "exclude")
    if not optimizer:
        checkpoint = replace(checkpoint, _target_only=slots.is_optimizer_state)
        kept -= {*filter(slots.is_optimizer_state, kept), *slots.find(checkpoint)}
    tensors = [replace(tensor) for tensor in checkpoint._tensors if tensor in kept]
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
