"""The variables of a live Keras 3 model, under the names that they have in its files."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from bridge.core.sources import Abstract
from bridge.core.tensor import Purpose, Role
from bridge.keras_model import layer_settings, optimizer_settings, slot_names, slot_order
from bridge.keras_model.model_config import snake_case
from bridge.keras_model.slot_order import Trained
from bridge.keras_model.variables import KerasVariable
from bridge.keras_model.weight_roles import UNTRAINED

_SEED = "seed_generator_state"


def keras() -> Any:
    """Whoever has a model has imported Keras."""
    return sys.modules["keras"]


class Variables:
    """The variables of some live models and optimizers. `entries` has each variable once, by its identity."""

    def __init__(self, is_target: bool) -> None:
        self.is_target = is_target
        self.entries: dict[int, KerasVariable] = {}
        self.repeats: list[tuple[int, KerasVariable]] = []
        self.settings: dict[str, dict[str, Any]] = {}
        self.layers: dict[int, Any] = {}
        self.places: dict[int, str] = {}  # of those layers
        self.model_weights: list[Any] = []  # in their models' order
        self._weights: list[tuple[str, KerasVariable]] = []
        self._inherited = set(dir(keras().layers.Layer(name="plain")))

    def add_layer(self, layer: Any, place: tuple[str, ...], trail: tuple[str, ...] = ()) -> None:
        """In the order in which Keras saves, since a shared layer's place is the first that leads to it."""
        self.layers[id(layer)] = layer
        self.places[id(layer)] = "/".join(place)
        children = [(at, child) for at, child in self._children(layer) if child is not layer]
        inside = {id(variable) for _, child in children for variable in child.variables}
        settings = layer_settings.of_layer(layer)
        own = [weight for weight in layer.weights if id(weight) not in inside]
        for number, weight in enumerate(own):
            leaf = "depthwise_kernel" if isinstance(layer, _depthwise()) and number == 0 else weight.name
            entry = self._new(weight, "/".join((*place, "vars", str(number))), weight.path)
            entry.trail = (*trail, leaf)
            entry.place = "/".join((*place, leaf))
            entry.aliases = ("/".join((*trail, weight.name)), "/".join(entry.trail), entry.key)
            self._weights.append((weight.path, entry))
            self.settings |= dict.fromkeys((weight.path.rpartition("/")[0], "/".join(place)), settings)
        seeds = [v for v in layer.variables if v.name == _SEED and id(v) not in inside]
        for number, seed in enumerate(seeds):
            ending = f"{_SEED}_{number}" if number else _SEED
            entry = self._new(seed, "/".join((*place, ending)), "/".join((*trail, ending)))
            entry.place = entry.key
            entry.role = Role(Purpose.BOOKKEEPING)
            entry.aliases = (seed.path,) if self.is_target else ()  # which has a number that few runs repeat
        for at, child in children:
            if id(child) not in self.layers:
                self.add_layer(child, (*place, *at), (*trail, child.name))

    def add_optimizer(self, optimizer: Any, name: str, stored: Mapping[str, str]) -> None:
        """`stored` has the names of the tensors that it is to receive, by their keys."""
        fresh = [(n, variable) for n, variable in enumerate(optimizer.variables) if id(variable) not in self.entries]
        state = [(variable.path, self._new(variable, f"{name}/vars/{number}", "")) for number, variable in fresh]
        slot_names.tie(state, self._weights, name)
        has_the_same_list = {key for key in stored if key.startswith(f"{name}/vars/")} == {e.key for _, e in state}
        if has_the_same_list and self._shows_what_it_trains():
            for (number, _), (_, entry) in zip(fresh, state, strict=True):
                if stored[entry.key] == f"{name}/_variables/{number}":  # its file only numbers it, as Keras loads it
                    slot_names.as_unknown(entry, name, number)
        self.settings[name] = {"optimizer": type(optimizer).__name__.lower()}
        self.settings[name]["hyperparameters"] = optimizer_settings.of_optimizer(optimizer)
        if f"{name}/inner_optimizer/vars/0" in stored and hasattr(optimizer, "inner_optimizer"):
            self._repeat(optimizer.inner_optimizer.variables, f"{name}/inner_optimizer")

    def _shows_what_it_trains(self) -> bool:
        """Whether no other choice of frozen layers would give an optimizer slots of the same shapes."""
        layers = []
        shapes = []
        for _, of_layer in groupby(self.model_weights, lambda weight: weight.path.rpartition("/")[0]):
            weights = [weight for weight in of_layer if weight.trainable or weight.name not in UNTRAINED]
            is_mixed = len({weight.trainable for weight in weights}) > 1
            layers.append(Trained([self.entries[id(weight)] for weight in weights], is_custom=is_mixed))
            shapes += [tuple(weight.shape) for weight in weights if weight.trainable]
        return slot_order.shapes_settle(layers, shapes)

    def _repeat(self, variables: list[Any], name: str) -> None:
        """Under loss scaling, Keras's files hold the inner optimizer's state twice."""
        for number, variable in enumerate(variables):
            key = f"{name}/vars/{number}"
            entry = KerasVariable(
                key, Abstract(tuple(variable.shape), variable.dtype), key, role=Role(Purpose.OPTIMIZER)
            )
            self.repeats.append((id(variable), entry))

    def add_loose(self, variable: Any, name: str) -> None:
        if id(variable) not in self.entries:
            self._weights.append((variable.path, self._new(variable, name, name)))

    def _new(self, variable: Any, key: str, name: str) -> KerasVariable:
        entry = KerasVariable(key, Abstract(tuple(variable.shape), variable.dtype), name)
        kept = self.entries.setdefault(id(variable), entry)
        return kept if kept is entry else KerasVariable(key, entry.source)

    def _children(self, layer: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
        if isinstance(layer, keras().Sequential | keras().Function):
            yield from _members(layer.layers, ("layers",))
            return
        for name in sorted(set(dir(layer)) - self._inherited, key=lambda name: (name.startswith("_"), name)):
            if name in vars(layer) or name == "layers" or name.endswith("_dense"):  # the last two are properties
                value = getattr(layer, name, None)
                yield from [((name,), value)] if isinstance(value, keras().Layer) else _members(value, (name,))


def _members(container: Any, at: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(container, list | tuple | Mapping) or len(at) > 8:
        return
    uses: Counter[str] = Counter()
    items = container.values() if isinstance(container, Mapping) else container
    for item in items:
        is_layer = isinstance(item, keras().Layer)
        kind = snake_case(type(item).__name__) if is_layer else "container"
        edge = f"{kind}_{uses[kind]}" if uses[kind] else kind
        uses[kind] += is_layer or isinstance(item, list | tuple | Mapping)
        yield from [((*at, edge), item)] if is_layer else _members(item, (*at, edge))


def _depthwise() -> tuple[type, ...]:
    return keras().layers.DepthwiseConv1D, keras().layers.DepthwiseConv2D
