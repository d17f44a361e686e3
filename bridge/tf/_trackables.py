"""A live TF object graph, presented as a checkpoint with the keys and the graph that TF itself would write."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import BridgeError
from bridge.core.sources import Abstract, InMemory, Source
from bridge.formats.tensorflow import loaded_graph, object_graph, tf_keys
from bridge.formats.tensorflow.object_graph import ObjectNode, Trail
from bridge.keras_model import layer_settings, live_identities, live_layers, live_lora, optimizer_settings
from bridge.migration.conventions import convention_table
from bridge.tf import _origins, _private, _variables
from bridge.tf._stateful import Stateful

# Keras's own registers of what a layer holds, which repeat its attributes or are not meant to be saved.
_KERAS_OWN = ("_layers", "_metrics", "_seed_generators", "_trainable_variables", "_non_trainable_variables")


class PresentedRoot:
    """A live TF object graph as a checkpoint. `variables` has the variable behind each key, `stateful` all other state.

    With `as_loaded`, a result of `bridge.tf.load` has the keys and the graph of the TF checkpoint that it came from.
    """

    def __init__(self, root: Any, values: bool, naming: Naming = Naming.AUTO, as_loaded: bool = False) -> None:
        _variables.require_eager()
        self.values = values
        self.nodes = [ObjectNode()]
        self.trails: list[Trail] = [()]
        self.objects = [root]
        self.numbers = {id(root): 0}
        self.variables: dict[str, Any] = {}
        self.sources: dict[str, Source] = {}
        self._walk(root)
        self._add_slots()
        self.stateful = Stateful(
            {self.trails[at]: obj for at, obj in enumerate(self.objects) if self._is_stateful(at, obj)}
        )
        self.stateful.add_to(self.nodes, self.trails, self.sources, self.variables)
        if as_loaded:
            self._graft_origins()
        self.checkpoint: CheckpointRecord = tf_keys.from_keys(
            "tf", "the TF object", self.sources, object_graph.serialize(self.nodes, self.stateful.savers), naming
        )
        layers = (type(obj) for obj in self.objects if hasattr(type(obj), "trainable_variables"))
        self.checkpoint.convention = (
            convention_table.of_live(self.checkpoint, layers, in_tf=True) or self.checkpoint.convention
        )
        for tensor in self.checkpoint.tensors:
            if tensor.key in self.variables:
                tensor.layout = _variables.layout_of(self.variables[tensor.key])
        self._identify_keras_weights()

    def _identify_keras_weights(self) -> None:
        """The graph gives a weight its path. Only its live model can tell where Keras's own files have it."""
        tensors = {id(self.variables[t.key]): t for t in self.checkpoint.tensors if t.key in self.variables}
        live_lora.mark(self.objects, lambda variable: tensors.get(id(_variables.as_variable(variable))))
        for trail, model in self._outermost_layers():
            for weight, identity in live_identities.identities(model, "/".join(trail)):
                tensor = tensors.pop(id(_variables.as_variable(weight)), None)
                if tensor is not None and tensor.identity is not None:
                    tensor.identity = identity._replace(path=tensor.identity.path)
                elif tensor is not None and tensor.role is None:
                    tensor.identity = identity._replace(path=tensor.name)

    def _outermost_layers(self) -> list[tuple[Trail, Any]]:
        """The largest first, since a root may hold a model, and beside it a part of that."""
        layers: dict[Trail, Any] = {}
        for trail, obj in zip(self.trails, self.objects, strict=False):
            if live_layers.is_layer(obj) and not any(trail[:depth] in layers for depth in range(len(trail))):
                layers[trail] = obj
        return sorted(layers.items(), key=lambda item: (-len(live_layers.weights_of(item[1])), item[0]))

    def _walk(self, root: Any) -> None:
        """Breadth first, as TF does, since a key is the first path that reaches a variable."""
        attached: dict[str, Any] = {}
        if isinstance(root, _private.Trackable) and _variables.as_variable(root) is None:
            self.objects[0], attached = _private.root_and_children(root)
            self.numbers[id(self.objects[0])] = 0
        elif not isinstance(root, _private.Trackable | Mapping | list | tuple):
            raise BridgeError(
                f"the root must be a trackable or a dict of them, not {type(root).__name__}. "
                "For a pytree, or Keras on the JAX backend, use bridge.jax"
            )
        for at, obj in enumerate(self.objects):
            variable = _variables.as_variable(obj)
            if variable is not None:
                self._add_variable(at, variable, object_graph.key_at(self.trails[at]))
            elif not isinstance(obj, _private.Trackable | Mapping | list | tuple):
                self._add_constant(at, obj)
            else:
                children = _children(obj)
                if at == 0:
                    children |= attached
                self.nodes[at].edges = {
                    name: self._number(child, (*self.trails[at], name)) for name, child in children.items()
                }

    def _number(self, obj: Any, trail: Trail) -> int:
        variable = _variables.as_variable(obj)
        identity = id(obj if variable is None else variable)
        if identity not in self.numbers or not isinstance(obj, _private.Trackable):
            self.numbers[identity] = len(self.objects)
            self.objects.append(obj)
            self.trails.append(trail)
            self.nodes.append(ObjectNode())
            if len(trail) > 256:
                raise BridgeError(f"{'/'.join(trail[:8])}/... never ends: a plain list or dict holds itself")
        return self.numbers[identity]

    def _add_variable(self, at: int, variable: Any, key: str) -> None:
        self.nodes[at].attributes.append((object_graph.VALUE, _variables.name_of(variable), key))
        self.variables[key] = variable
        self.sources[key] = (
            _variables.source_of(variable)
            if self.values or (variable.shape.rank == 0 and variable.dtype.is_floating)  # rules may need a rate
            else Abstract(_variables.shape_of(variable), variable.dtype.name)
        )

    def _add_constant(self, at: int, value: Any) -> None:
        if not self.values or not isinstance(value, tf.Tensor | np.ndarray | np.generic | int | float):
            name = "/".join(self.trails[at])
            raise BridgeError(f"{name} is a {type(value).__name__}, which TF does not track. Make it a tf.Variable")
        key = object_graph.key_at(self.trails[at])
        self.nodes[at].attributes.append((object_graph.VALUE, "", key))
        self.sources[key] = _variables.in_memory(value) if isinstance(value, tf.Tensor) else InMemory(np.array(value))

    def _add_slots(self) -> None:
        """Legacy optimizers keep slots outside the graph."""
        owners = [(at, _variables.as_variable(obj)) for at, obj in enumerate(self.objects)]
        for at, optimizer in enumerate(list(self.objects)):
            if not (isinstance(optimizer, _private.Trackable) and hasattr(optimizer, "get_slot_names")):
                continue
            slots = []
            for name in optimizer.get_slot_names():
                for owner, variable in owners:
                    try:
                        slot = None if variable is None else optimizer.get_slot(variable, name)
                    except (AttributeError, KeyError):
                        slot = None
                    if slot is not None and id(slot) not in self.numbers:
                        trail = "/".join(map(object_graph.escape, self.trails[owner]))
                        where = "/".join(map(object_graph.escape, (*self.trails[at], name)))
                        key = f"{trail}/.OPTIMIZER_SLOT/{where if self.trails[at] else '/' + where}"
                        slots.append((owner, name, self._number(slot, ())))
                        self._add_variable(slots[-1][2], slot, key + object_graph.ATTRIBUTES + object_graph.VALUE)
            self.nodes[at].slots = slots

    def _graft_origins(self) -> None:
        loose = dict(self.variables)
        for at, obj in reversed(list(enumerate(self.objects))):
            if (origin := _origins.attached_to(obj)) is not None:
                former = loaded_graph.graft(origin, at, self.trails[at], self.nodes, self.stateful.savers, self.sources)
                moved = {key: self.variables.pop(key) for key in set(former.values()) & self.variables.keys()}
                self.variables |= {new: moved[old] for new, old in former.items() if old in moved}
                loose = {key: variable for key, variable in loose.items() if key not in moved}
        _origins.warn_of_dependents(loose)

    def keras_settings(self) -> dict[str, dict[str, Any]]:
        """Each layer's class and the settings that no weight carries, by name and by path; each schedule, by path."""
        settings: dict[str, dict[str, Any]] = {}
        for obj, trail in zip(self.objects, self.trails, strict=True):
            if not isinstance(obj, _private.Trackable):
                continue
            if hasattr(obj, "count_params"):
                settings[obj.name] = settings["/".join(trail)] = layer_settings.of_layer(obj)
            elif type(obj).__module__.startswith("sonnet."):
                settings["/".join(trail)] = {"class": type(obj).__name__}
            elif hasattr(obj, "apply_gradients"):
                hyperparameters = optimizer_settings.of_optimizer(obj)
                settings["/".join(trail)] = {"schedule": _private.schedule_of(obj), "hyperparameters": hyperparameters}
        return settings

    def _is_stateful(self, at: int, obj: Any) -> bool:
        if not isinstance(obj, _private.Trackable):
            return False
        return _private.has_registered_saver(obj) or (not self.nodes[at].attributes and _private.saves_itself(obj))


def holds_trackables(root: Any) -> bool:
    if isinstance(root, _private.Trackable):
        return True
    if isinstance(root, dict):
        root = list(root.values())
    return isinstance(root, list | tuple) and any(map(holds_trackables, root))


def _children(obj: Any) -> dict[str, Any]:
    """Plain containers are read as they are: tracking one would replace the lists inside it with TF's wrappers."""
    if isinstance(obj, _private.Trackable):
        children = dict(tf.train.TrackableView.children(obj))
        if _variables.is_keras3(obj, "Layer"):
            children |= _overlooked(obj, children)
        return children
    items = obj.items() if isinstance(obj, Mapping) else zip(getattr(obj, "_fields", range(len(obj))), obj, strict=True)
    return {str(key): value for key, value in items if value is not None}


def _overlooked(layer: Any, children: Mapping[str, Any]) -> dict[str, Any]:
    """TF does not see the layers and weights that a Keras 3 layer keeps in a list or dict, and says nothing."""
    tracked = {id(child) for child in children.values()}
    if "_functional" in children or "_operations" in children:
        return {}

    def untracked(value: Any) -> Any:
        if _variables.is_keras3(value, "Layer") or _variables.is_keras3(value, "Variable"):
            return None if id(value) in tracked else value
        if not isinstance(value, Mapping | list | tuple):
            return None
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {key: found for key, item in items if (found := untracked(item)) is not None} or None

    found: dict[str, Any] = {}
    for name, value in vars(layer).items():
        is_new = name not in children and name not in _KERAS_OWN and not name.startswith("_self_")
        if is_new and isinstance(value, Mapping | list | tuple) and (inside := untracked(value)) is not None:
            found[name] = inside
    return found
