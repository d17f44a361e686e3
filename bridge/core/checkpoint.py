"""The one model in the middle: a lazy tree of tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Protocol

from bridge.core import limits, tree
from bridge.core.errors import Malformed, UnknownTensorError
from bridge.core.tensor import Path, TensorRecord


class Naming(StrEnum):
    AUTO = "auto"
    PATHS = "paths"
    KEYS = "keys"


class Native(Protocol):
    """What only the format that gave the tensors their keys knows. It holds for as long as they keep those keys."""

    def key_at(self, path: str) -> str | None:
        """The key that a path leads to, where there are too many paths to list as aliases."""

    def without(self, keys: Collection[str]) -> Native: ...

    def takes_any_shape(self, key: str) -> bool:
        """Whether a target's leaf can grow or shrink, as a hash table does."""

    def named(self, checkpoint: CheckpointRecord, naming: Naming) -> CheckpointRecord:
        """The checkpoint with its names worked out afresh."""


@dataclass(eq=False, repr=False)
class CheckpointRecord(Mapping[str, TensorRecord]):
    """A checkpoint, of any format or framework. It maps each tensor's name, once, to the tensor.

    A lookup also takes a stored key or any alias.
    """

    format: str
    path: str
    tensors: Sequence[TensorRecord]
    containers: tree.Containers = field(default_factory=dict)
    native: Native | None = None
    naming: Naming = Naming.AUTO
    footprint: tuple[str, ...] = ()  # folders, files and prefixes that a conversion must not write into
    target_only: tuple[Callable[[TensorRecord], bool], ...] = ()  # each tells leaves that a target may keep
    requirements: tuple[Callable[[CheckpointRecord], None], ...] = ()  # each raises for a target that it rules out
    notes: tuple[str, ...] = ()
    convention: str = ""  # whose layouts its weights have, such as "keras", where that is known
    strays: Mapping[str, str] = field(default_factory=dict)  # a tensor, and the reversed rule that must not take it
    metadata: Mapping[str, Any] = field(default_factory=dict)  # the user's own, as JSON
    list_positions: re.Pattern[str] | None = None  # finds the keys and aliases that are only places in a list
    keeps_leaf_order: bool = False  # its tensors are in the order in which its framework flattens them
    left_behind: tuple[str, ...] = ()  # what was saved together with it, and is not in it
    set_aside: tuple[TensorRecord, ...] = ()  # static state that was left out, and that a target must still share
    numbers: tuple[str, ...] = ()  # the small constants that its model computes with, as `model_numbers` has them

    def __post_init__(self) -> None:
        limits.check(len(self.tensors), limits.TENSORS, "the number of tensors", self.path)
        self.by_name = {tensor.name: tensor for tensor in self.tensors}
        limits.check(max(map(len, self.by_name), default=0), limits.NAME_LENGTH, "the length of a name", self.path)
        if len(self.by_name) != len(self.tensors):
            raise Malformed("two tensors have one name")

    def __len__(self) -> int:
        return len(self.by_name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self.candidates(name))

    def __getitem__(self, name: str) -> TensorRecord:
        if name in self.by_name:
            return self.by_name[name]
        found = self.candidates(name) if isinstance(name, str) else []
        stored = [tensor for tensor in found if tensor.key == name]
        if len(stored or found) == 1:
            return (stored or found)[0]
        if found:
            raise UnknownTensorError(f"{name!r} could be {' or '.join(t.name for t in found)} in {self.path}")
        raise UnknownTensorError(f"{self.path} has no tensor {name!r}{hint_closest(str(name), list(self))}")

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.format}, {len(self)} tensors>"

    @property
    def is_remote(self) -> bool:
        return "://" in self.path

    def spares(self, leaf: TensorRecord) -> bool:
        """Whether a target's leaf that nothing here matches is to be left as it is."""
        return any(is_spared(leaf) for is_spared in self.target_only)

    def is_list_position(self, name: str) -> bool:
        return self.list_positions is not None and bool(self.list_positions.search(name))

    def candidates(self, name: str) -> list[TensorRecord]:
        found = self._by_any_name.get(name)
        if found is None and self.native is not None and (key := self.native.key_at(name)) is not None:
            found = self._by_any_name.get(key)
        return found or []

    @cached_property
    def _by_any_name(self) -> dict[str, list[TensorRecord]]:
        index: dict[str, list[TensorRecord]] = {}
        for tensor in self.tensors:
            place = tree.join((*tensor.path, tensor.box) if tensor.box else tensor.path)
            for name in {tensor.name, tensor.key or tensor.name, place, *tensor.aliases}:
                index.setdefault(name, []).append(tensor)
        return index


def of_tree(
    format: str, where: object, tensors: Sequence[TensorRecord], containers: dict[Path, tree.Container]
) -> CheckpointRecord:
    """Names the leaves of a tree by their paths, and checks that it is one."""
    tree.name_by_paths(tensors, containers)
    tree.build(((tensor.path, None) for tensor in tensors), containers)
    return CheckpointRecord(format, str(where), tensors, containers)


def hint_closest(name: str, names: Sequence[str]) -> str:
    """The end of an error about a name that is not there."""
    import difflib

    leaf = name.rpartition("/")[2]
    likely = [other for other in names if other.endswith(leaf)] or names
    near = difflib.get_close_matches(name, likely[:2000], n=1, cutoff=0.5)
    return f"; closest: {near[0]}" if near else ""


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
