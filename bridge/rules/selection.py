"""Keeps some of a checkpoint's tensors: include, exclude and optimizer=False."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import translate
from functools import partial

from bridge.core import static_state, tree
from bridge.core.checkpoint import CheckpointRecord, hint_closest
from bridge.core.errors import RuleError
from bridge.core.sources import Abstract
from bridge.core.tensor import TensorRecord
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import NumberUse, Standing
from bridge.rules import slot_trees
from bridge.rules.name_index import NameIndex
from bridge.rules.patterns import GAP

_WILDCARD = re.compile(r"[*?]|\[.*\]", re.DOTALL)


def selected(
    checkpoint: CheckpointRecord, include: Sequence[str], exclude: Sequence[str], optimizer: bool
) -> CheckpointRecord:
    kept = _matching(checkpoint, include, "include") if include else set(checkpoint.tensors)
    kept -= _matching(checkpoint, exclude, "exclude")
    if not optimizer:
        checkpoint = replace(checkpoint, target_only=(*checkpoint.target_only, slot_trees.is_optimizer_state))
        kept -= {*filter(slot_trees.is_optimizer_state, kept), *slot_trees.find(checkpoint)}
    tensors = [replace(tensor) for tensor in checkpoint.tensors if tensor in kept]
    if not tensors and len(checkpoint):
        raise RuleError(f"the selection leaves nothing of {checkpoint.path}. Check include and exclude")
    if len(tensors) == len(checkpoint):
        return checkpoint
    containers = tree.arrange(tensors, checkpoint.path, checkpoint.containers)
    return replace(checkpoint, tensors=tensors, containers=containers)


def without_waived(checkpoint: CheckpointRecord, exclude: Sequence[str]) -> CheckpointRecord:
    """To exclude static state by its own name says that a target is meant to have other."""
    patterns = [pattern for pattern in exclude if static_state.PREFIX in pattern]
    if not patterns:
        return checkpoint
    held = {name for number in model_numbers.parsed(checkpoint.numbers) for name in number.names}
    names = named_by(patterns, held | {tensor.name for tensor in checkpoint.set_aside})
    if names.isdisjoint(tensor.name for tensor in checkpoint.set_aside):  # a layer's name may follow its model's
        names |= named_by([f"*/{pattern}" for pattern in patterns], (tensor.name for tensor in checkpoint.set_aside))
    numbers = model_numbers.waiving(checkpoint.numbers, lambda number: not names.isdisjoint(number.names))
    for_the_target = [model_numbers.mark(pattern, NumberUse.PATTERN, Standing.WAIVED).line for pattern in patterns]
    return replace(
        checkpoint,
        set_aside=tuple(tensor for tensor in checkpoint.set_aside if tensor.name not in names),
        numbers=model_numbers.marked(numbers, *for_the_target),
        target_only=(*checkpoint.target_only, partial(_is_waived, patterns)),
    )


def _is_waived(patterns: Sequence[str], leaf: TensorRecord) -> bool:
    return static_state.is_static(leaf) and leaf.name in named_by(patterns, [leaf.name])


def named_by(patterns: Sequence[str], names: Iterable[str]) -> set[str]:
    index = NameIndex.of(names if patterns else ())
    return {name for pattern in patterns for name in (*_names(index, pattern), pattern)}


def _matching(checkpoint: CheckpointRecord, patterns: Sequence[str], option: str) -> set[TensorRecord]:
    found: set[TensorRecord] = set()
    index = NameIndex.of(checkpoint.by_name if patterns else ())
    for pattern in patterns:
        hits = {checkpoint[name] for name in (*_names(index, pattern), pattern) if name in checkpoint.by_name}
        may_waive = option == "exclude" and static_state.PREFIX in pattern  # what the checkpoint only goes by
        if not hits and not may_waive:
            hint = hint_closest(pattern, list(checkpoint))
            raise RuleError(f"{option}={pattern!r} matches nothing in {checkpoint.path}{hint}")
        found |= hits
    return found


def _names(index: NameIndex, pattern: str) -> list[str]:
    """A pattern is a shell's, with `*` crossing slashes, and takes all that is under the names that it matches."""
    glob = re.sub(r"\{\w+\*?\}", "*", pattern).rstrip("/")
    skeleton = _WILDCARD.sub(GAP, glob)
    names = index.candidates(skeleton)
    if GAP in skeleton:
        return list(filter(re.compile(f"{translate(glob)}|{translate(glob + '/*')}").match, names))
    return [name for name in names if name == glob or name.startswith(glob + "/")]


def is_waived(source: CheckpointRecord, name: str) -> bool:
    """A draft lets its other side keep whatever did not pair, and that is not the user's word."""
    if not source.numbers:
        return source.spares(TensorRecord(name, Abstract((), "float32")))
    patterns = [number.owner for number in model_numbers.parsed(source.numbers) if number.use is NumberUse.PATTERN]
    return name in named_by(patterns, [name])
