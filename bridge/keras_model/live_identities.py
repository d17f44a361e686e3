"""The identities of a live model's weights, in any version of Keras and on any backend. Keras is not imported."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from bridge.core.identity import LayerPath, WeightIdentity
from bridge.keras_model import layer_positions
from bridge.keras_model.model_config import snake_case

_OWN_MODULES = ("keras", "tf_keras", "tensorflow")
# The lists in which each version keeps a layer's own weights, in the order in which it saves them.
_KERAS_3_WEIGHTS = ("_trainable_variables", "_non_trainable_variables")
_KERAS_2_WEIGHTS = ("_trainable_weights", "_non_trainable_weights")
# Keras's registers of a layer's sublayers, which it does not save by.
_REGISTERS = frozenset(
    {"_layers", "_operations", "_operations_by_depth", "_functional", "_input_layers", "_output_layers",
     "_self_tracked_trackables", "_self_unconditional_dependency_names"}
)  # fmt: skip
_DEEPEST_CONTAINER = 8


def is_layer(obj: Any) -> bool:
    """In Keras 2, a metric is a layer too."""
    return hasattr(type(obj), "count_params") and _is_a(obj, "Layer") and not hasattr(type(obj), "update_state")


def weights_of(layer: Any) -> list[Any]:
    with suppress(ValueError):  # Keras 2 raises this for a model that is not built
        return list(layer.weights)
    return []


def identities(model: Any, at: str) -> list[tuple[Any, WeightIdentity]]:
    """Each weight of a model, or of a layer by itself, with its identity. `at` is the model's path in a checkpoint."""
    saved = _SavedKeys(model)
    layers: dict[int, list[LayerPath]] = defaultdict(list)
    order: dict[int, int] = {}
    for path, weights in _listed_layers(model, ()):
        for number, weight in enumerate(weights):
            layers[id(weight)].append(path)
            order.setdefault(id(weight), number)
    weights = weights_of(model)
    trained = {id(weight) for weight in model.trainable_weights} if weights else set()
    found = []
    for weight in weights:
        name = getattr(weight, "path", None) or _name_of(weight)
        identity = WeightIdentity(
            variable=name,
            model=at,
            keys=tuple(saved.keys[id(weight)]),
            layers=tuple(layers[id(weight)]),
            order=order.get(id(weight)),
            is_frozen=id(weight) not in trained,
            automatic=layer_positions.automatic_in(name, saved.classes),
            activation=saved.activations.get(id(weight), ""),
        )
        found.append((weight, identity))
    return found


def _name_of(weight: Any) -> str:
    """In Keras 2, a lookup layer's table is among its weights, and has no name."""
    return str(getattr(weight, "name", "")).removesuffix(":0")


def _may_hold_layers(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping) or is_layer(value)


def _is_a(layer: Any, *names: str) -> bool:
    return any(base.__name__ in names and base.__module__.startswith(_OWN_MODULES) for base in type(layer).__mro__)


def _is_wired(layer: Any) -> bool:
    return _is_a(layer, "Functional", "Sequential")


def _is_keras_2(layer: Any) -> bool:
    return _KERAS_2_WEIGHTS[0] in vars(layer)


def _listed_layers(layer: Any, at: LayerPath) -> Iterator[tuple[LayerPath, list[Any]]]:
    """The layers that a configuration would list, with their weights. The outermost model lists its own in any case."""
    if not (_is_wired(layer) if at else _is_a(layer, "Model")):
        yield at, weights_of(layer)
        return
    yield (*at, 0), _own_weights(layer)
    for number, inner in enumerate(filter(weights_of, layer.layers), 1):
        yield from _listed_layers(inner, (*at, number))


def _own_weights(layer: Any) -> list[Any]:
    lists = _KERAS_2_WEIGHTS if _is_keras_2(layer) else _KERAS_3_WEIGHTS
    return [weight for name in lists for weight in getattr(layer, name, ())]


def _saved_weights(layer: Any) -> list[Any]:
    """What the layer saves as `vars/0`, `vars/1` and so on. Empty where its own code decides."""
    saver = next((base for base in type(layer).__mro__ if "save_own_variables" in vars(base)), None)
    if saver is None or not saver.__module__.startswith(_OWN_MODULES):
        return []
    weights = _own_weights(layer)
    if saver.__name__ == "Layer" or not weights:
        return weights
    specs = getattr(layer, "variable_serialization_spec", None) or {}
    spec = specs.get(getattr(layer, "quantization_mode", None))
    if spec is not None:
        held = [getattr(layer, f"_{name}" if hasattr(layer, f"_{name}") else name, None) for name in spec]
        return [weight for weight in held if weight is not None]
    # LoRA's factors are added into the kernel, and quantizing a layer moves its kernel behind its bias.
    plain = [weight for weight in weights if not _name_of(weight).startswith("lora_")]
    return sorted(plain, key=lambda weight: _name_of(weight) not in ("kernel", "embeddings"))


class _SavedKeys:
    """Where `model.save` would put each weight. A shared layer goes where the walk first meets it."""

    def __init__(self, model: Any) -> None:
        self.keys: dict[int, list[str]] = defaultdict(list)
        self.classes: set[str] = set()
        self.activations: dict[int, str] = {}
        self._seen: set[int] = set()
        self._is_keras_2 = _is_keras_2(model)
        self._visit(model, ())

    def _visit(self, node: Any, at: tuple[str, ...], depth: int = 0) -> bool:
        """Returns whether anything is stored there."""
        if is_layer(node):
            return self._visit_layer(node, at)
        if not isinstance(node, list | tuple | Mapping) or depth > (0 if self._is_keras_2 else _DEEPEST_CONTAINER):
            return False
        stored: Counter[str] = Counter()
        items = node.values() if isinstance(node, Mapping) else node
        for item in filter(_may_hold_layers, items):
            kind = snake_case(type(item).__name__) if is_layer(item) else "container"
            stored[kind] += self._visit(item, (*at, layer_positions.member(kind, stored[kind] + 1)), depth + 1)
        return stored.total() > 0

    def _visit_layer(self, layer: Any, at: tuple[str, ...]) -> bool:
        if id(layer) in self._seen:
            return False
        self._seen.add(id(layer))
        self.classes.add(snake_case(type(layer).__name__))
        for number, weight in enumerate(_saved_weights(layer)):
            self.keys[id(weight)].append("/".join((*at, str(number))))
        activation = getattr(vars(layer).get("activation"), "__name__", "")
        self.activations |= dict.fromkeys(map(id, _own_weights(layer)), activation)
        stores = bool(_own_weights(layer))
        for name, value in self._attributes(layer):
            stores |= self._visit(value, (*at, layer_positions.attribute(name)))
        return stores

    def _attributes(self, layer: Any) -> list[tuple[str, Any]]:
        """Keras reads every property too, which may change a model. We take one only where it stands for `_name`."""
        found = {}
        for name, value in vars(layer).items():
            if name not in _REGISTERS and _may_hold_layers(value):
                is_public = isinstance(getattr(type(layer), name.removeprefix("_"), None), property)
                found[name.removeprefix("_") if is_public else name] = value
        if _is_a(layer, "Model"):
            found["layers"] = layer.layers
        if self._is_keras_2:
            return [(name, found[name]) for name in sorted(found, reverse=True)]
        names = sorted(found, key=lambda name: (name.startswith("_"), name))
        if _is_wired(layer):
            names.insert(0, "layers")
        return [(name, found[name]) for name in names]
