"""The tree of groups in a `.weights.h5`, and the identities that it gives the weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bridge.core.identity import UNKNOWN_NAME, LayerPath, ListOrder, Outline, WeightIdentity
from bridge.keras_model import layer_positions, model_outline
from bridge.keras_model.model_config import LayerConfig, unnumbered
from bridge.keras_model.model_outline import Outlines
from bridge.keras_model.variables import KerasVariable

_LAYERS_IN_2_13 = "_layer_checkpoint_dependencies"


@dataclass(eq=False)
class Hdf5Group:
    """An object if it has `vars`; otherwise a list or a dict of objects."""

    edge: str = ""
    children: dict[str, Hdf5Group] = field(default_factory=dict)
    variables: dict[int, KerasVariable] = field(default_factory=dict)
    is_object: bool = False
    name: str = ""
    has_own_name: bool = False  # the file records it
    kind: str = ""  # its class, in snake case
    config: LayerConfig | None = None

    def at(self, path: Sequence[str]) -> Hdf5Group:
        group = self
        for edge in path:
            edge = "layers" if edge == _LAYERS_IN_2_13 else edge
            group = group.children.setdefault(edge, Hdf5Group(edge))
        return group

    @property
    def entries(self) -> list[KerasVariable]:
        return [self.variables[number] for number in sorted(self.variables)]

    @property
    def is_empty(self) -> bool:
        return not self.variables and all(child.is_empty for child in self.children.values())

    def by_class(self) -> dict[str, list[Hdf5Group]]:
        found = defaultdict(list)
        for edge in sorted(self.children, key=lambda edge: (len(edge), edge)):
            found[unnumbered(edge)].append(self.children[edge])
        return found


class _StoredWeight(NamedTuple):
    """A weight, with the objects from the model down to its own layer."""

    entry: KerasVariable
    number: int
    key: str
    objects: tuple[Hdf5Group, ...]

    @property
    def listed_layer(self) -> Hdf5Group | None:
        """The outermost of them that is no Functional or Sequential model."""
        return next((group for group in self.objects if group.config is None or not group.config.is_model), None)


def give_identities(root: Hdf5Group, version: str) -> None:
    """The variables must have their names, and the slots their weights."""
    weights = list(_weights_in(root, (), (root,)))
    classes = {group.kind for weight in weights for group in weight.objects}
    classes |= layer_positions.likely_classes(weight.entry.name for weight in weights)
    layers = _configured_layers(root, weights)
    outlines = _outlines(root, weights, version)
    trained = _trained_order(root)
    for position, weight in enumerate(weights):
        own = weight.objects[-1]
        variable = weight.entry.name.removesuffix(f"vars/{weight.number}")
        variable += UNKNOWN_NAME if variable != weight.entry.name else ""
        identity = WeightIdentity(
            variable=variable,
            keys=(weight.key,),
            is_named=own.has_own_name or own.config is not None,
            automatic=layer_positions.automatic_in(variable, classes),
            outline=outlines[position],
        )
        if layers is None:
            order = position if _is_in_class_order(weight) else None
            weight.entry.identity = identity._replace(
                layers=((),), order=order, listed=ListOrder.BY_CLASS, trained_as=trained.get(weight.entry.key)
            )
        elif weight.listed_layer is None:
            weight.entry.identity = identity._replace(layers=((0,),), order=weight.number)
        else:
            order = weight.number if own is weight.listed_layer else None
            weight.entry.identity = identity._replace(layers=tuple(layers[weight.listed_layer.name]), order=order)


def _weights_in(group: Hdf5Group, key: tuple[str, ...], objects: tuple[Hdf5Group, ...]) -> Iterator[_StoredWeight]:
    for number, entry in sorted(group.variables.items()):
        if entry.role is None:
            yield _StoredWeight(entry, number, "/".join((*key, str(number))), objects)
    for kind, members in group.by_class().items():
        for count, child in enumerate((member for member in members if not member.is_empty), 1):
            edge = layer_positions.attribute(child.edge) if group.is_object else layer_positions.member(kind, count)
            yield from _weights_in(child, (*key, edge), (*objects, child) if child.is_object else objects)


def _outlines(root: Hdf5Group, weights: Sequence[_StoredWeight], version: str) -> list[Outline]:
    """Each weight's: by the configuration, and by the file's own lists of layers where that has none."""
    names = [[group.name for group in weight.objects[1:]] for weight in weights]
    configured = Outlines(root.config, set().union(*names), version) if root.config else None
    models = {group for weight in weights for group in weight.objects if "layers" in group.children}
    views = {model: model_outline.by_classes(_classified(model)) for model in models if model.has_own_name}
    outlines = []
    for weight, inside in zip(weights, names, strict=True):
        outline = configured.of(inside) if configured else ()
        for group in weight.objects:
            if group in models and not (group.config and group.config.is_model):
                outline += (views[group],) if group in views else model_outline.UNKNOWN
        outlines.append(tuple(sorted(set(outline))))
    return outlines


def _classified(model: Hdf5Group) -> list[str]:
    found = []
    for kind, layers in sorted(model.children.get("layers", Hdf5Group()).by_class().items()):
        for layer in layers:
            if kind in ("functional", "sequential"):
                found += _classified(layer)
            elif layer.is_empty:
                found.append(model_outline.classified(kind, layer.name))
    return found


def _trained_order(root: Hdf5Group) -> dict[str, int]:
    """By their keys, the order in which the model's optimizer has the weights whose slots are certain."""
    state = root.children.get("optimizer", Hdf5Group()).entries
    keys = dict.fromkeys(entry.role.variable for entry in state if entry.role and entry.is_slot)
    return {key: number for number, key in enumerate(keys)}


def _configured_layers(root: Hdf5Group, weights: Sequence[_StoredWeight]) -> dict[str, list[LayerPath]] | None:
    """Where each layer is, by its name. None unless the configuration lists them all."""
    if root.config is None or not root.config.is_model:
        return None
    names = {weight.listed_layer.name for weight in weights if weight.listed_layer is not None}
    layers = layer_positions.layers_by_name(root.config, names)
    return layers if layers.keys() == names else None


def _is_in_class_order(weight: _StoredWeight) -> bool:
    """Only the model's own list has the layers of each class in order, and only Keras's own are plain inside."""
    if not weight.key.startswith("layers/") or len(weight.objects) < 2:
        return False
    layer = weight.objects[1]
    is_plain = layer is weight.objects[-1] or bool(layer_positions.automatic_in(layer.kind))
    return is_plain and "layers" not in layer.children
