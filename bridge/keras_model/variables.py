"""A Keras model's variables with all that they are called, and the checkpoint that they make."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bridge.core import static_state, tree
from bridge.core.checkpoint import CheckpointRecord, Naming, renamed
from bridge.core.identity import WeightIdentity
from bridge.core.sources import Source
from bridge.core.tensor import Purpose, Role, TensorRecord
from bridge.keras_model.layer_positions import LIST_POSITION
from bridge.keras_model.model_config import LayerConfig

OPTIMIZER = "optimizer"


@dataclass(eq=False)
class KerasVariable:
    """A weight, or a variable of an optimizer or a metric, in a Keras file or a live model."""

    key: str
    source: Source
    name: str = ""  # a slot has none: it is called after its weight
    trail: tuple[str, ...] = ()  # the models and layers that it is in, then its own name
    place: str = ""  # by classes and positions, which is what Keras 3 goes by when it loads
    aliases: tuple[str, ...] = ()
    role: Role | None = None  # a slot's has its weight's key
    identity: WeightIdentity | None = None

    @property
    def is_slot(self) -> bool:
        return self.role is not None and self.role.purpose is Purpose.SLOT


@dataclass(frozen=True)
class KerasModel:
    """What a checkpoint keeps of Keras while its tensors have Keras's keys."""

    entries: Sequence[KerasVariable]
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # of layers and optimizers, by name
    config: LayerConfig | None = None
    version: str = ""
    convention: str = "keras"
    is_by_position: bool = True  # it has the layout of a `.weights.h5`
    notes: tuple[str, ...] = ()
    doubt: str = ""  # why its configuration, which it did not come with, may not say what it computes

    def holders(self) -> set[str]:
        """The names of the layers that have weights."""
        return {name for entry in self.entries if entry.role is None for name in entry.trail}

    def key_at(self, path: str) -> str | None:
        return None

    def without(self, keys: Collection[str]) -> KerasModel:
        return self

    def takes_any_shape(self, key: str) -> bool:
        return False

    def named(self, checkpoint: CheckpointRecord, naming: Naming) -> CheckpointRecord:
        before = {tensor.key: tensor for tensor in checkpoint.tensors}
        tensors = [
            replace(before[new.key], name=new.name, path=new.path, aliases=new.aliases, role=new.role)
            for new in named_tensors(self.entries, naming)
            if new.key in before
        ]
        tensors += [replace(tensor) for tensor in checkpoint.tensors if static_state.is_static(tensor)]
        containers = tree.arrange(tensors, checkpoint.path)
        return replace(checkpoint, tensors=tensors, containers=containers, naming=naming)

    def checkpoint(self, format: str, where: object, naming: Naming) -> CheckpointRecord:
        tensors = named_tensors(self.entries, naming)
        found = CheckpointRecord(format, str(where), tensors, tree.arrange(tensors, where), self)
        found.convention, found.notes = self.convention, self.notes
        found.list_positions = LIST_POSITION
        found.naming = Naming.AUTO if naming is Naming.KEYS else naming
        return renamed(found, naming)


def keras_model_of(checkpoint: CheckpointRecord) -> KerasModel | None:
    return checkpoint.native if isinstance(checkpoint.native, KerasModel) else None


def named_tensors(entries: Sequence[KerasVariable], naming: Naming) -> list[TensorRecord]:
    names = _names([entry for entry in entries if not entry.is_slot], naming)
    for entry in entries:
        if entry.role and entry.is_slot:
            names[entry.key] = [f"{entry.role.optimizer}/{entry.role.slot}/{n}" for n in names[entry.role.variable]]
    own = dict(zip(names, tree.distinct(called[0] for called in names.values()), strict=True))
    uses = Counter(name for key, called in names.items() for name in {key, *called})
    tensors = []
    for entry in entries:
        name, role = own[entry.key], entry.role
        if role and entry.is_slot:
            role = role._replace(variable=own[role.variable])
        aliases = tuple(alias for alias in dict.fromkeys(names[entry.key]) if alias != name and uses[alias] == 1)
        tensor = TensorRecord(name, entry.source, tree.split(name), entry.key, aliases, role=role)
        tensor.identity = entry.identity
        tensors.append(tensor)
    return tensors


def _names(entries: Sequence[KerasVariable], naming: Naming) -> dict[str, list[str]]:
    """Each one's name, then its aliases. Layers of one name are told apart by the models that they are in."""
    uses = Counter(entry.name for entry in entries)
    repeated = {name.rpartition("/")[0] for name, count in uses.items() if count > 1}
    names = {}
    for entry in entries:
        is_unclear = entry.name.rpartition("/")[0] in repeated and entry.trail
        names[entry.key] = ["/".join(entry.trail) if is_unclear else entry.name, *entry.aliases]
    uses = Counter(called[0] for called in names.values())
    for entry in entries:
        if entry.place and naming is Naming.PATHS:
            names[entry.key] = [entry.place]
        elif entry.place:
            names[entry.key].insert(0 if uses[names[entry.key][0]] > 1 else 1, entry.place)
    return names
