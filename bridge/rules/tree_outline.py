"""What a pytree has that its tensors' names do not show, and that stock Orbax insists on when it restores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bridge.core import tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.sources import Abstract
from bridge.core.tensor import TensorRecord
from bridge.core.tree import Container
from bridge.rules.name_index import AnyOf, ancestors
from bridge.rules.patterns import pattern
from bridge.rules.rule_record import check_fields, texts

_EMPTY = {
    "none": Container.NONE, "empty_dict": Container.DICT, "empty_list": Container.LIST, "empty_tuple": Container.TUPLE,
}  # fmt: skip
BOX = "value"  # the level at which Orbax keeps the array of an NNX variable, or of linen's Partitioned


@dataclass(frozen=True)
class TreeOutline:
    """A `[source_tree]` or `[target_tree]` of a rules file."""

    empty: tuple[tuple[str, Container], ...] = ()  # places that hold nothing, such as a stateless step of Optax's
    numbered_dicts: tuple[str, ...] = ()  # whose keys are 0, 1 and so on, and that are no lists
    boxed: tuple[str, ...] = ()  # patterns of tensors

    @classmethod
    def parse(cls, fields: Any) -> TreeOutline:
        if not isinstance(fields, Mapping):
            raise ValueError(f"{fields!r} is not a table")
        check_fields(fields, [*_EMPTY, "numbered_dicts", "boxed"])
        empty = [(name, kind) for key, kind in _EMPTY.items() for name in texts(fields.get(key, ()), key)]
        boxed = tuple(pattern(text).text for text in texts(fields.get("boxed", ()), "boxed"))
        return cls(tuple(sorted(empty)), texts(fields.get("numbered_dicts", ()), "numbered_dicts"), boxed)

    def as_written(self) -> dict[str, list[str]]:
        fields = {key: [name for name, found in self.empty if found is kind] for key, kind in _EMPTY.items()}
        fields |= {"numbered_dicts": list(self.numbered_dicts), "boxed": list(self.boxed)}
        return {key: names for key, names in fields.items() if names}

    def __bool__(self) -> bool:
        return bool(self.empty or self.numbered_dicts or self.boxed)

    def imposed_on(self, checkpoint: CheckpointRecord) -> CheckpointRecord:
        if not self:
            return checkpoint
        tensors = [replace(tensor) for tensor in checkpoint.tensors]
        is_boxed = AnyOf(self.boxed)
        for tensor in tensors:
            if is_boxed.matches(tensor.name):
                tensor.box = BOX
        stand_ins = self._stand_ins(checkpoint)
        earlier = {**checkpoint.containers, **{tree.split(name): Container.DICT for name in self.numbered_dicts}}
        containers = tree.arrange([*tensors, *stand_ins], checkpoint.path, earlier)
        containers |= {stand_in.path: kind for stand_in, kind in stand_ins.items()}
        return replace(checkpoint, tensors=tensors, containers=containers)

    def _stand_ins(self, checkpoint: CheckpointRecord) -> dict[TensorRecord, Container]:
        """A tensor for each empty place that is free, so that lists are arranged with their gaps filled."""
        taken = {place for name in checkpoint for place in ancestors(name)}
        taken.update(place for name, _ in self.empty for place in ancestors(name)[:-1])
        stand_ins = {}
        for name, kind in dict(self.empty).items():
            if name not in taken and checkpoint.by_name.keys().isdisjoint(ancestors(name)):
                stand_ins[TensorRecord(name, Abstract((), "bool"), tree.split(name))] = kind
        return stand_ins
