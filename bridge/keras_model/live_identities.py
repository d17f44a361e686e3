"""The identities of a live model's weights, in any version of Keras and on any backend."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bridge.core.identity import NTH_LAYER, LayerPath, Outline, WeightIdentity
from bridge.keras_model import layer_positions, live_config, live_layers
from bridge.keras_model.live_layers import is_a, is_keras_2, is_layer, is_wired, own_weights, weights_of
from bridge.keras_model.model_config import snake_case
from bridge.keras_model.model_outline import Outlines

_DEEPEST_CONTAINER = 8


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
    classes = {snake_case(type(layer).__name__) for layer in saved.layers}
    names = [getattr(weight, "path", None) or _name_of(weight) for weight in weights]
    automatic = [layer_positions.automatic_in(name, classes) for name in names]
    outlines = _outlines(saved.layers) if any(automatic) else {}
    found = []
    for weight, name, stems in zip(weights, names, automatic, strict=True):
        identity = WeightIdentity(
            variable=name,
            model=at,
            keys=tuple(saved.keys[id(weight)]),
            layers=tuple(layers[id(weight)]),
            order=order.get(id(weight)),
            is_frozen=id(weight) not in trained,
            automatic=stems,
            outline=outlines.get(id(weight), ()),
        )
        found.append((weight, identity))
    return found


def paths(model: Any, at: str) -> dict[int, str]:
    """By `id`, the path that a TF checkpoint would have to each weight, for backends that have no such graph."""
    found = {id(model): at}
    due = [model]
    for holder in due:
        for edge, held in _edges(holder):
            if id(held) not in found:
                found[id(held)] = f"{found[id(holder)]}/{edge}".removeprefix("/")
                due += [held] if live_layers.may_hold_layers(held) else []
    return found


def _edges(holder: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(holder, Mapping):
        yield from sorted((key, held) for key, held in holder.items() if isinstance(key, str))
    elif isinstance(holder, list | tuple):
        yield from ((str(number), held) for number, held in enumerate(holder))
    else:
        for number, layer in enumerate(filter(weights_of, holder.layers) if is_wired(holder) else (), 1):
            yield f"{NTH_LAYER}{number}", layer
        for name, held in sorted(live_layers.attributes(holder).items()):
            yield layer_positions.PUBLIC.get(name, name), held


def _outlines(layers: Sequence[Any]) -> dict[int, Outline]:
    """By `id` of a weight. `layers` is the outermost, and all that are in it."""
    models = [layer for layer in layers if is_wired(layer)]
    inner = {id(layer) for model in models for layer in model.layers}
    found: dict[int, Outline] = defaultdict(tuple)
    for model in models:
        if id(model) in inner or not _has_a_fork(model) or (config := live_config.of(model)) is None:
            continue
        holders = list(_holders(model))
        version = "2" if is_keras_2(model) else "3"
        outlines = Outlines(config, {layer.name for layer in holders}, version, is_outermost=model is layers[0])
        for layer in holders:
            for weight in weights_of(layer):
                found[id(weight)] = tuple(sorted({*found[id(weight)], *outlines.of([layer.name])}))
    return found


def _has_a_fork(model: Any) -> bool:
    """Only saves the time that a configuration takes."""
    depths = {} if is_a(model, "Sequential") else model._nodes_by_depth
    return any(len(nodes) > 1 for nodes in depths.values()) or any(map(_has_a_fork, filter(is_wired, model.layers)))


def _holders(model: Any) -> Iterator[Any]:
    for layer in filter(weights_of, model.layers):
        yield layer
        yield from _holders(layer) if is_wired(layer) else ()


def _name_of(weight: Any) -> str:
    """In Keras 2, a lookup layer's table is among its weights, and has no name."""
    return str(getattr(weight, "name", "")).removesuffix(":0")


def _listed_layers(layer: Any, at: LayerPath) -> Iterator[tuple[LayerPath, list[Any]]]:
    """The layers that a configuration would list, with their weights. The outermost model lists its own in any case."""
    if not (is_wired(layer) if at else is_a(layer, "Model")):
        yield at, weights_of(layer)
        return
    yield (*at, 0), own_weights(layer)
    for number, inner in enumerate(filter(weights_of, layer.layers), 1):
        yield from _listed_layers(inner, (*at, number))


def _saved_weights(layer: Any) -> list[Any]:
    """What the layer saves as `vars/0`, `vars/1` and so on. Empty where its own code decides."""
    saver = next((base for base in type(layer).__mro__ if "save_own_variables" in vars(base)), None)
    if saver is None or not saver.__module__.startswith(live_layers.OWN_MODULES):
        return []
    weights = own_weights(layer)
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
        self.layers: list[Any] = []
        self._seen: set[int] = set()
        self._is_keras_2 = is_keras_2(model)
        self._visit(model, ())

    def _visit(self, node: Any, at: tuple[str, ...], depth: int = 0) -> bool:
        """Returns whether anything is stored there."""
        if is_layer(node):
            return self._visit_layer(node, at)
        if not isinstance(node, list | tuple | Mapping) or depth > (0 if self._is_keras_2 else _DEEPEST_CONTAINER):
            return False
        stored: Counter[str] = Counter()
        items = node.values() if isinstance(node, Mapping) else node
        for item in filter(live_layers.may_hold_layers, items):
            kind = snake_case(type(item).__name__) if is_layer(item) else "container"
            stored[kind] += self._visit(item, (*at, layer_positions.member(kind, stored[kind] + 1)), depth + 1)
        return stored.total() > 0

    def _visit_layer(self, layer: Any, at: tuple[str, ...]) -> bool:
        if id(layer) in self._seen:
            return False
        self._seen.add(id(layer))
        self.layers.append(layer)
        for number, weight in enumerate(_saved_weights(layer)):
            self.keys[id(weight)].append("/".join((*at, str(number))))
        stores = bool(own_weights(layer))
        for name, value in self._attributes(layer):
            stores |= self._visit(value, (*at, layer_positions.attribute(name)))
        return stores

    def _attributes(self, layer: Any) -> list[tuple[str, Any]]:
        """Keras reads every property too, which may change a model. We take one only where it stands for `_name`."""
        found = {}
        for name, value in live_layers.attributes(layer).items():
            if live_layers.may_hold_layers(value):
                is_public = isinstance(getattr(type(layer), name.removeprefix("_"), None), property)
                found[name.removeprefix("_") if is_public else name] = value
        if is_a(layer, "Model"):
            found["layers"] = layer.layers
        if self._is_keras_2:
            return [(name, found[name]) for name in sorted(found, reverse=True)]
        names = sorted(found, key=lambda name: (name.startswith("_"), name))
        if is_wired(layer):
            names.insert(0, "layers")
        return [(name, found[name]) for name in names]
