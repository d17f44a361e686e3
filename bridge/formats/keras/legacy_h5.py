"""Names the variables of an `.h5`, which has a group for each layer and lists that layer's weights by name."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import dropwhile, groupby
from typing import TYPE_CHECKING, Any

from bridge.core.errors import Malformed
from bridge.core.identity import LayerPath, ListOrder, Outline, WeightIdentity
from bridge.core.tensor import Purpose, Role
from bridge.formats import schema
from bridge.keras_model import (
    layer_positions,
    layer_settings,
    model_config,
    model_outline,
    slot_names,
    slot_order,
    weight_roles,
)
from bridge.keras_model.model_config import LayerConfig, snake_case, unnumbered
from bridge.keras_model.model_outline import Outlines
from bridge.keras_model.slot_order import Optimizer, Trained
from bridge.keras_model.variables import OPTIMIZER, KerasModel, KerasVariable

if TYPE_CHECKING:
    from bridge.formats.keras.hdf5 import Contents

Named = tuple[str, KerasVariable]  # with the variable's own name

_OWN_WEIGHTS = "top_level_model_weights"
_STATE = "optimizer_weights"
_KERAS_1_NAME = re.compile(
    r"([^/]+?)_([WUb](?:_[icfozrh]|_carry)?|gamma|beta|running_(?:mean|std)|alphas|(?:depth|point)wise_kernel)(_\d+)?"
)
_NUMBERED_ROLE = re.compile(r"((?:\w+_)?kernel|bias|gamma|beta|moving_mean|moving_variance|embeddings|alpha)_\d+")
_UNTRAINED = weight_roles.UNTRAINED | {"running_mean", "running_std"}


def has_layout(contents: Contents) -> bool:
    return "nb_layers" in contents.groups[""] or any(
        name.startswith("layer_names") for group in ("", "model_weights") for name in contents.groups.get(group, ())
    )


def model(contents: Contents, where: object) -> KerasModel:
    root = "model_weights" if "model_weights" in contents.groups and not contents.texts("", "layer_names") else ""
    version = contents.text(root, "keras_version") or contents.text("", "keras_version")
    config = model_config.parsed(_json(contents, "model_config", where))
    configs = {layer.name: layer for layer in config.walk()} if config else {}
    layers = {
        layer: _listed(contents, f"{root}/{layer}".removeprefix("/"))
        for layer in (*contents.texts(root, "layer_names"), _OWN_WEIGHTS)
    }
    weights = [named for listed in layers.values() for named in listed]
    is_keras_1 = version.startswith(("0", "1")) or (not version and any(_KERAS_1_NAME.fullmatch(n) for n, _ in weights))
    is_standalone = is_keras_1 or bool(re.fullmatch(r"2\.[0-3]\.\d+", version))
    for layer, listed in layers.items():
        _name_weights(layer, listed, configs, is_keras_1, is_standalone)
    _give_identities(layers, config, "1" if is_keras_1 else version)
    settings: dict[str, Mapping[str, Any]] = {name: layer_settings.of_config(layer) for name, layer in configs.items()}
    for _, entry in weights:
        if owner := next((configs[part] for part in reversed(entry.trail[:-1]) if part in configs), None):
            is_own = owner.name == entry.trail[-2] and "layer" not in owner.inner
            holder = owner if is_own else owner.inner.get("layer", owner)
            settings[entry.name.rpartition("/")[0]] = layer_settings.of_config(holder)
    # Keras 1 records no backend, but only TF's variables end in ":0".
    backend = contents.text(root, "backend") or contents.text("", "backend")
    has_tf_names = any(entry.key.endswith(":0") for _, entry in weights)
    is_theano = backend == "theano" or (is_keras_1 and not backend and not has_tf_names)
    state = _listed(contents, _STATE)
    if state:
        training = _json(contents, "training_config", where)
        optimizer = model_config.parsed(training.get("optimizer_config") if isinstance(training, dict) else None)
        slot_names.tie(state, weights)
        if not any(entry.is_slot for _, entry in state):
            may_be_sorted = is_keras_1 or version.startswith("2.0.")
            _tie_by_order(state, _orders(weights, may_be_sorted, is_theano), optimizer, version)
        settings[OPTIMIZER] = {"optimizer": optimizer.kind.lower() if optimizer else ""}
    entries = {entry.key: entry for _, entry in (*weights, *state)}
    for key, source in contents.datasets.items():  # in transformers' shards, no layer lists its weights
        entries.setdefault(key, KerasVariable(key, source, key.removesuffix(":0")))
    convention = "keras on theano" if is_theano else "keras 1" if is_keras_1 else "keras"
    if not weights and "nb_layers" in contents.groups[""]:  # before Keras 1, nothing says what a weight is
        convention = ""
    version = version or ("1" if is_keras_1 else "")
    return KerasModel(list(entries.values()), settings, config, version, convention, is_by_position=False)


def _json(contents: Contents, attribute: str, where: object) -> Any:
    text = contents.text("", attribute)
    return schema.load_json(text.encode("utf-8", "replace"), object, where) if text else None


def _listed(contents: Contents, group: str) -> list[Named]:
    found = []
    for name in dict.fromkeys(contents.texts(group, "weight_names")):
        key = "/".join(part for part in (name if name.startswith("/") else f"{group}/{name}").split("/") if part)
        if key not in contents.datasets:
            raise Malformed(f"it lists the weight {name!r}, which it does not hold")
        found.append((name.removesuffix(":0"), KerasVariable(key, contents.datasets[key])))
    return found


def _name_weights(
    layer: str, listed: Sequence[Named], configs: Mapping[str, LayerConfig], is_keras_1: bool, is_standalone: bool
) -> None:
    config = configs.get(layer)
    kind = snake_case(config.kind) if config else unnumbered(layer)
    roles = weight_roles.of_class(kind, config.options if config else {}, [entry.source for _, entry in listed])
    has_one_scope = len({name.partition("/")[0] for name, _ in listed}) == 1
    layer_names = configs or ([layer] if has_one_scope else [])
    for (name, entry), role in zip(listed, roles, strict=True):
        *scope, leaf = name.strip("/").split("/")
        if is_keras_1 and (split := _KERAS_1_NAME.fullmatch(name)):
            scope, leaf = [split[1]], split[2]
            if re.match("(for|back)ward_", name):
                scope.insert(0, _wrapper_of(split[1], config) or layer)
        elif re.fullmatch(r"(param|[vV]ariable)(_\d+)?", leaf) and role and not is_keras_1:
            leaf = role
        elif is_standalone:  # a model that is built twice in one graph gets `dense_1_1/kernel` or `dense_1/kernel_1`
            leaf = numbered[1] if (numbered := _NUMBERED_ROLE.fullmatch(leaf)) else leaf
            if scope and scope[0] not in configs and unnumbered(scope[0]) in layer_names:
                scope[0] = unnumbered(scope[0])
        if not scope and layer != _OWN_WEIGHTS:
            scope = [layer]
        entry.name = "/".join((*scope, leaf))
        entry.trail = (*scope[scope.index(layer) :], leaf) if layer in scope else (layer, *scope, leaf)
        entry.aliases = (name,) if layer == _OWN_WEIGHTS else (name, "/".join(entry.trail))


def _give_identities(layers: Mapping[str, Sequence[Named]], config: LayerConfig | None, version: str) -> None:
    names = (entry.name for listed in layers.values() for _, entry in listed)
    classes = layer_positions.classes_in(config) | layer_positions.likely_classes(names)
    configs = {layer.name: layer for layer in config.layers} if config else {}
    outlines = _outlines(layers, config, version)
    with_weights = [layer for layer, listed in layers.items() if listed]
    for number, layer in enumerate(with_weights, 1):
        entries = [entry for _, entry in layers[layer]]
        outer = 0 if layer == _OWN_WEIGHTS else number
        for order, (entry, inner) in enumerate(zip(entries, _inner_layers(entries, configs.get(layer)), strict=True)):
            entry.identity = WeightIdentity(
                variable=entry.name,
                layers=tuple((outer, *path) for path in inner),
                order=order,
                listed=ListOrder.FROZEN_LAST,
                automatic=layer_positions.automatic_in(entry.name, classes),
                outline=outlines[entry],
            )


def _outlines(
    layers: Mapping[str, Sequence[Named]], config: LayerConfig | None, version: str
) -> dict[KerasVariable, Outline]:
    entries = [entry for listed in layers.values() for _, entry in listed]
    named = [(layer, bool(listed)) for layer, listed in layers.items() if layer != _OWN_WEIGHTS]
    own: Outline = (model_outline.by_names(named, model_outline.generation_of(version)),)
    if config is None or not config.is_model:
        return dict.fromkeys(entries, own)
    outlines = Outlines(config, {name for entry in entries for name in entry.trail[:-1]}, version)
    if outlines.is_whole:
        own = ()
    return {entry: outlines.of(entry.trail[:-1]) + own for entry in entries}


def _inner_layers(entries: Sequence[KerasVariable], config: LayerConfig | None) -> list[list[LayerPath]]:
    """Where each weight of a nested model is inside it. Their names tell, given its configuration."""
    unknown: list[list[LayerPath]] = [[()]] * len(entries)
    if config is None or not config.is_model:
        return unknown
    listed = layer_positions.layers_by_name(config, {layer.name for layer in config.walk()})
    owners = [next((part for part in entry.name.split("/")[:-1] if part in listed), "") for entry in entries]
    if not all(owners):
        return unknown
    paths = layer_positions.layers_by_name(config, set(owners))
    return [paths[owner] for owner in owners]


def _wrapper_of(direction: str, config: LayerConfig | None) -> str:
    """The Bidirectional layer, which may be inside a nested model."""
    wrapped = direction.partition("_")[2]
    owners = (c for c in (config.walk() if config else ()) if "layer" in c.inner and c.inner["layer"].name == wrapped)
    return next((owner.name for owner in owners), "")


def _tie_by_order(
    state: Sequence[Named], orders: Sequence[Trained], optimizer: LayerConfig | None, version: str
) -> None:
    """Keras gave its slots no names before it became a part of TF, and Keras 3.0 gave its weights no scopes."""
    slots = [entry for _, entry in state]
    kind, options = (optimizer.kind.lower(), optimizer.options) if optimizer else ("", {})
    if state[0][0].rpartition("/")[2] == "iteration":  # since 2.11, with another order of slots
        generation = "keras 2" if version.startswith("2") else "keras 3"
        slots = [entry for entry in slots if entry.source.shape]
        slot_order.tie(slots, orders, Optimizer(OPTIMIZER, kind, options, generation))
        return
    if not slots[0].source.shape:
        slot_names.as_scalar(slots.pop(0), OPTIMIZER, "iterations")
    slots = list(dropwhile(lambda entry: not entry.source.shape, slots))
    third = len(slots) // 3
    if options.get("amsgrad") is False and third and all(entry.source.shape == (1,) for entry in slots[-third:]):
        for entry in slots[-third:]:
            entry.role = Role(Purpose.BOOKKEEPING)  # a placeholder where AMSGrad would have a slot
        slots = slots[:-third]
    slot_order.tie(slots, orders, Optimizer(OPTIMIZER, kind, options, "legacy"))


def _orders(weights: Sequence[Named], may_be_sorted: bool, is_theano: bool) -> list[Trained]:
    """Until some release of 2.0, Keras sorted the weights by name: under Theano, by names that no file has."""
    trained = [(name, entry) for name, entry in weights if entry.trail[-1] not in _UNTRAINED]
    if not may_be_sorted:
        return [Trained(chains=[_layers(trained)])]
    if is_theano:
        return [Trained(chains=[[Trained([entry])] for _, entry in trained])]
    by_name = sorted(trained, key=lambda named: f"{named[0]}:0")
    return [Trained(chains=[_layers(order)]) for order in (trained, by_name)]


def _layers(weights: Sequence[Named]) -> list[Trained]:
    entries = (entry for _, entry in weights)
    return [Trained(list(of_layer)) for _, of_layer in groupby(entries, lambda entry: entry.trail[:-1])]
