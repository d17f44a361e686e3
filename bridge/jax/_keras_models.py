"""A tree that holds Keras models of the JAX backend, which are no pytrees, as one that holds their arrays."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax

from bridge.core import tree as trees
from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import BridgeError
from bridge.core.tensor import Purpose
from bridge.jax import _private
from bridge.jax._keras_variables import Variables, keras
from bridge.jax._pytrees import PresentedTree, present
from bridge.keras_model import live_identities, live_lora, static_digests
from bridge.keras_model.layer_positions import LIST_POSITION
from bridge.keras_model.variables import OPTIMIZER, named_tensors


def _is_keras(leaf: Any) -> bool:
    return isinstance(leaf, keras().Layer | keras().optimizers.Optimizer | keras().Variable)


def keras_objects_in(tree: Any) -> dict[str, Any]:
    """By their places in the tree."""
    leaves = jax.tree_util.tree_leaves_with_path(tree, is_leaf=_is_keras)
    return {_private.path_text(path): leaf for path, leaf in leaves if _is_keras(leaf)}


class KerasTree:
    """A `LiveTree` with Keras objects in it. An optimizer that is not built is, if `to_receive` has slots for it."""

    def __init__(self, tree: Any, to_receive: CheckpointRecord | None = None) -> None:
        self.tree = tree
        self.is_target = to_receive is not None
        self.objects = keras_objects_in(tree)
        self._stored = {tensor.key: tensor.name for tensor in (to_receive.tensors if to_receive is not None else ())}
        has_slots = to_receive is not None and any(t.shape and t.is_for(*_STATE) for t in to_receive.tensors)
        for model in self._of_type(keras().Layer).values():
            _prepare(model, has_slots)

    def _of_type(self, kind: type) -> dict[str, Any]:
        return {place: leaf for place, leaf in self.objects.items() if isinstance(leaf, kind)}

    def present(self, values: bool, naming: Naming = Naming.AUTO) -> PresentedTree:
        found = self._found = self._variables()
        held = {id(variable): variable for leaf in self.objects.values() for variable in _variables_of(leaf)}
        entries = [*found.entries.items(), *found.repeats]
        self._held = [held[identity] for identity, _ in entries]
        rest = jax.tree.map(lambda leaf: None if _is_keras(leaf) else leaf, self.tree, is_leaf=_is_keras)
        others = present(rest, values)
        arrays = present([variable.value for variable in self._held], values)
        own = named_tensors([entry for _, entry in entries], naming)
        for tensor, array, variable in zip(own, arrays.checkpoint.tensors, self._held, strict=True):
            tensor.source, tensor.layout = array.source, array.layout
            if not values and static_digests.may_be_adapted(tensor):  # a target may keep these, so they count
                tensor.source = present([variable.value], True).checkpoint.tensors[0].source
        by_variables = dict(zip(map(id, reversed(self._held)), reversed(own), strict=True))
        live_lora.mark(found.layers.values(), lambda variable: by_variables.get(id(variable)))
        tensors = [*others.checkpoint.tensors, *own]
        if clash := others.checkpoint.by_name.keys() & {tensor.name for tensor in own}:
            raise BridgeError(f"{min(clash)!r} names both a leaf of the tree and a Keras variable. Rename one")
        parents = {tensor.path[:depth] for tensor in others.checkpoint.tensors for depth in range(len(tensor.path))}
        kept = {path: kind for path, kind in others.checkpoint.containers.items() if path and path in parents}
        checkpoint = CheckpointRecord("pytree", "the Keras model", tensors, trees.arrange(tensors, "the tree", kept))
        checkpoint.convention = "keras"
        checkpoint.list_positions = LIST_POSITION
        structure = jax.tree.structure((rest, arrays.leaves))
        leaves, records = [*others.leaves, *arrays.leaves], [*others.records, *own]
        return replace(
            others, checkpoint=checkpoint, leaves=leaves, records=records, structure=structure, settings=found.settings
        )

    def layer_places(self) -> list[tuple[Any, str]]:
        """What the keys of each one's weights start with."""
        found = self._variables()
        return [(found.layers[identity], place) for identity, place in found.places.items()]

    def _variables(self) -> Variables:
        """A lone model's variables have the names that its files give them, wherever in the tree it is."""
        found, models = Variables(self.is_target), self._of_type(keras().Layer)
        optimizers = self._of_type(keras().optimizers.Optimizer)
        for place, model in models.items():
            root = tuple(place.split("/")) if len(models) > 1 else ()
            found.add_layer(model, root, root)
            paths = live_identities.paths(model, "/".join(root))
            for weight, identity in live_identities.identities(model, "/".join(root)):
                entry = found.entries.get(id(weight))
                if entry is not None and entry.identity is None:
                    entry.identity = identity._replace(path=paths.get(id(weight), ""))
                    found.model_weights.append(weight)
            if getattr(model, "optimizer", None) not in (None, *optimizers.values()):
                optimizers["/".join((*root, OPTIMIZER))] = model.optimizer
        for place, variable in self._of_type(keras().Variable).items():
            found.add_loose(variable, place or variable.name)
        for place, optimizer in optimizers.items():
            found.add_optimizer(optimizer, place or OPTIMIZER, self._stored)
        for place, model in models.items():
            for number, weight in enumerate(model.weights):
                found.add_loose(weight, "/".join(filter(None, (place, "_weights", str(number)))))
        return found

    def assigned(self, filled: Any) -> Any:
        rest, arrays = filled
        for variable, array in zip(self._held, arrays, strict=True):
            if array is not variable.value:
                variable.assign(array)
        for layer in self._normalizations():
            layer.finalize_state()
        return self._with_objects(rest)

    @contextmanager
    def holding(self, filled: Any) -> Iterator[Any]:
        rest, arrays = filled
        before = [(layer, layer.mean, layer.variance) for layer in self._normalizations()]
        try:
            with keras().StatelessScope(list(zip(self._held, arrays, strict=True))):
                for layer, _, _ in before:
                    layer.finalize_state()
                yield self._with_objects(rest)
        finally:
            for layer, mean, variance in before:
                layer.mean, layer.variance = mean, variance

    def _normalizations(self) -> list[Any]:
        """They compute with copies of their weights."""
        layers = self._found.layers.values()
        return [layer for layer in layers if isinstance(layer, keras().layers.Normalization) and layer.weights]

    def _with_objects(self, rest: Any) -> Any:
        return jax.tree.map(lambda own, new: own if _is_keras(own) else new, self.tree, rest, is_leaf=_is_keras)


_STATE = (Purpose.SLOT, Purpose.OPTIMIZER)


def _prepare(model: Any, needs_slots: bool) -> None:
    if not model.built and not model.weights:
        raise BridgeError(f"the Keras model {model.name!r} has no weights yet. Call it on an input, or build it, first")
    if hasattr(model, "jax_state_sync"):
        model.jax_state_sync()  # during fit(), the trainer holds the values and the variables have none
    optimizer = getattr(model, "optimizer", None)
    if needs_slots and optimizer is not None and not optimizer.built:
        optimizer.build(model.trainable_variables)


def _variables_of(leaf: Any) -> list[Any]:
    if isinstance(leaf, keras().Variable):
        return [leaf]
    optimizer = getattr(leaf, "optimizer", None)
    return [*leaf.variables, *(optimizer.variables if optimizer is not None else ())]
