"""The one model in the middle: a lazy tree of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from bridge.core import limits, tree
from bridge.core.errors import UnknownTensorError
from bridge.core.tensor import Tensor


@dataclass(eq=False, repr=False)
class Checkpoint(Mapping[str, Tensor]):
    """Maps each tensor's name, once, to the tensor. A lookup also takes a stored key or any alias."""

    format: str
    path: str
    _tensors: Sequence[Tensor]
    _containers: tree.Containers = field(default_factory=dict)
    _tf_graph: bytes | None = None  # set while keys are TF's own: the object graph, or b"" for a name-based file
    _tf_names: bool = False  # names and nesting follow from keys and graph, so a TF file need not record them
    _walk: Callable[[str], str | None] | None = None  # any attribute path to its key: a cycle has endless aliases
    _footprint: tuple[str, ...] = ()  # folders, files and prefixes that a conversion must not write into
    _target_only: Callable[[Tensor], bool] = lambda leaf: False  # leaves of a target that are to be left as they are
    _notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        limits.check(len(self._tensors), limits.TENSORS, "the number of tensors", self.path)
        self._by_name = {tensor.name: tensor for tensor in self._tensors}
        limits.check(max(map(len, self._by_name), default=0), limits.NAME_LENGTH, "the length of a name", self.path)
        if len(self._by_name) != len(self._tensors):
            raise ValueError("two tensors have one name")

    def __len__(self) -> int:
        return len(self._by_name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._candidates(name))

    def __getitem__(self, name: str) -> Tensor:
        if name in self._by_name:
            return self._by_name[name]
        found = self._candidates(name) if isinstance(name, str) else []
        stored = [tensor for tensor in found if tensor.key == name]
        if len(stored or found) == 1:
            return (stored or found)[0]
        if found:
            raise UnknownTensorError(f"{name!r} could be {' or '.join(t.name for t in found)} in {self.path}")
        near = closest(str(name), list(self))
        raise UnknownTensorError(f"{self.path} has no tensor {name!r}" + (f"; closest: {near}" if near else ""))

    def tree(self) -> Any:
        """Reads everything, into nested containers of NumPy arrays."""
        return tree.build(((t._path, t._as_saved(t.read())) for t in self._tensors), self._containers)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.format}, {len(self)} tensors>"

    @property
    def _is_remote(self) -> bool:
        return "://" in self.path

    @cached_property
    def _by_any_name(self) -> dict[str, list[Tensor]]:
        index: dict[str, list[Tensor]] = {}
        for tensor in self._tensors:
            place = tree.join((*tensor._path, tensor._box) if tensor._box else tensor._path)
            for name in {tensor.name, tensor.key or tensor.name, place, *tensor.aliases}:
                index.setdefault(name, []).append(tensor)
        return index

    def _candidates(self, name: str) -> list[Tensor]:
        found = self._by_any_name.get(name)
        if found is None and self._walk is not None and (key := self._walk(name)) is not None:
            found = self._by_any_name.get(key)
        return found or []


def closest(name: str, names: Sequence[str]) -> str | None:
    import difflib

    leaf = name.rpartition("/")[2]
    likely = [other for other in names if other.endswith(leaf)] or names
    return next(iter(difflib.get_close_matches(name, likely[:2000], n=1, cutoff=0.5)), None)
