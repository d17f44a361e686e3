"""Names the variables of a `.weights.h5`, which files them by class and position: `layers/dense_1/vars/0`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from bridge.core.tensor import Purpose, Role
from bridge.formats.keras.hdf5_groups import Hdf5Group, give_identities
from bridge.keras_model import layer_settings, optimizer_settings, slot_names, slot_order, weight_roles
from bridge.keras_model.model_config import LayerConfig, snake_case, unnumbered
from bridge.keras_model.slot_order import Optimizer, Trained
from bridge.keras_model.variables import KerasModel, KerasVariable

if TYPE_CHECKING:
    from bridge.formats.keras.hdf5 import Contents

_METRICS = ("metrics", "_metrics", "_compile_metrics", "_loss_tracker")
_RECURRENT = re.compile(r"simple_rnn|lstm|gru|conv_lstm[123]d")
# The sublayers of Keras's own layers, in the order in which they are made, and their names.
_PROJECTIONS = {"query_dense": "query", "key_dense": "key", "value_dense": "value", "output_dense": "attention_output"}
_ORDER = ("forward_layer", "backward_layer", *_PROJECTIONS)


def has_layout(contents: Contents) -> bool:
    return any(path.rpartition("/")[2] == "vars" for path in contents.groups)


def model(contents: Contents, config: LayerConfig | None, optimizer: LayerConfig | None, version: str) -> KerasModel:
    root = Hdf5Group(is_object=True, config=config)
    entries = []
    for path in contents.groups:
        *edges, last = re.split(r"[/\\]", path)  # Keras 2 on Windows joined them with backslashes
        if last == "vars":
            group = root.at(edges)
            group.is_object = True
            group.name = contents.text(path, "name") or group.name
            group.has_own_name = bool(group.name)
    for key, source in contents.datasets.items():
        entries.append(entry := KerasVariable(key, source, key))
        edges = re.split(r"[/\\]", key)
        if edges[-2:-1] == ["vars"] and re.fullmatch(r"0|[1-9]\d{0,8}", edges[-1], re.ASCII):
            root.at(edges[:-2]).variables[int(edges[-1])] = entry
    is_keras_3 = not version.startswith("2") if version else any("name" in own for own in contents.groups.values())
    namer = _VariableNamer(is_keras_3, _repeated(config))
    trained = namer.visit(root, (), (), ())
    for place, group in namer.optimizers:
        own = optimizer if place == "optimizer" else None
        if place == "optimizer/inner_optimizer" and optimizer is not None:
            own = optimizer.inner.get("inner_optimizer", optimizer)  # which is recorded alone if compile() wrapped it
        _name_optimizer(group, place, trained, own, version, namer.settings)
    give_identities(root, "3" if is_keras_3 else "2")
    order = {layer.name: number for number, layer in enumerate(config.layers if config else ())}
    entries.sort(key=lambda entry: (bool(entry.role), order.get("".join(entry.trail[:1]), -1), _naturally(entry.key)))
    notes = [
        f"the file does not name its optimizer. The two slots of each weight are called {place}/m and v, as Adam's are"
        for place, group in namer.optimizers
        if not namer.settings.get(place, {}).get("optimizer")
        and any(e.role and e.role.slot == "m" for e in group.entries)
    ]
    return KerasModel(entries, namer.settings, config, version, notes=tuple(notes))


def _repeated(model: LayerConfig | None) -> set[LayerConfig]:
    """A layer that two models share is in both their configurations, and is stored only where it is first met."""
    first: dict[tuple[str, str], LayerConfig] = {}
    return {c for c in (model.walk() if model else ()) if first.setdefault((c.kind, c.name), c) is not c}


def _naturally(key: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), key)


class _VariableNamer:
    """A walk over a file's groups that names their variables, and gathers the settings and the optimizers."""

    def __init__(self, is_keras_3: bool, repeated: set[LayerConfig]) -> None:
        self.is_keras_3, self.repeated = is_keras_3, repeated
        self.settings: dict[str, dict[str, Any]] = {}
        self.optimizers: list[tuple[str, Hdf5Group]] = []

    def visit(
        self, group: Hdf5Group, place: tuple[str, ...], scope: tuple[str, ...], trail: tuple[str, ...]
    ) -> Trained:
        """`scope` starts its variables' names. `trail` also has the models that add nothing to that."""
        config = group.config
        if config is not None:
            group.kind = snake_case(config.kind)
            group.name = group.name or config.name
        scope = self._scope(group, place, scope)
        trail = (*trail, group.name) if place else trail
        trained = self._name_variables(group, place, scope, trail)
        known: dict[int, Trained] = {}
        for edge, child in group.children.items():
            if child.is_empty:
                continue
            if edge.endswith("optimizer") and child.variables and not child.entries[0].source.shape:
                self._find_optimizers(child, (*place, edge))
            elif edge in _METRICS:
                self._name_metrics(child, (*place, edge))
            elif child.is_object:
                self._identify(child, group)
                found = self.visit(child, (*place, edge), scope, trail)
                if edge.lstrip("_") in _ORDER:
                    known[_ORDER.index(edge.lstrip("_"))] = found
                else:
                    trained.chains.append([found])
            else:
                listed = config.layers if config is not None and edge in ("layers", "cells") else []
                trained.chains += self._visit_list(child, listed, (*place, edge), scope, trail)
        if known and group.kind in ("bidirectional", "multi_head_attention", "grouped_query_attention"):
            trained.chains.append([known[number] for number in sorted(known)])
        else:
            trained.chains += [[found] for found in known.values()]
        return trained

    def _scope(self, group: Hdf5Group, place: tuple[str, ...], outer: tuple[str, ...]) -> tuple[str, ...]:
        """The layers of a Functional model are built before it is. Keras 2 gives no model's layers its name."""
        config = group.config
        has_inputs = (
            "input_layer" in group.children.get("layers", Hdf5Group()).by_class() and group.kind != "sequential"
        )
        is_functional = has_inputs or (config is not None and config.is_functional)  # a subclass has its own settings
        if not place:
            return (group.name,) if self.is_keras_3 and group.name and not is_functional else ()
        if config is None and not self.is_keras_3:  # positions are unique only within one list
            return outer if place[-1] == "layer" else (*outer, group.name)
        if group.kind == "functional" or is_functional:
            return ()
        is_unnamed = group.kind == "sequential" or place[-1] == "layer"
        return outer if is_unnamed and not self.is_keras_3 else (*outer, group.name)

    def _identify(self, group: Hdf5Group, parent: Hdf5Group) -> None:
        """Finds the class and the name of a layer that is an attribute of another."""
        edge = group.edge.lstrip("_")
        inner = parent.config.inner if parent.config else {}
        group.config = inner.get(edge) or (inner.get("layer") if edge in _ORDER[:2] else None)
        name = group.config.name if group.config else ""
        if edge in _ORDER[:2]:
            direction = edge.removesuffix("layer")
            name = direction + (name.removeprefix(direction) or "layer")
        elif edge in _PROJECTIONS:
            group.kind, name = "einsum_dense", _PROJECTIONS[edge]
            if parent.kind in ("", "multi_head_attention") and len(_PROJECTIONS.keys() & _edges(parent)) == 4:
                parent.kind = "multi_head_attention"
        elif edge == "cell" and group.config is None and (_RECURRENT.fullmatch(parent.kind) or _is_cell(group)):
            group.kind = "lstm_cell"  # every cell's weights have the same names
            name = f"{parent.kind}_cell" if _RECURRENT.fullmatch(parent.kind) else "cell"
        if group.config is None and not group.kind:
            if weight_roles.is_known(unnumbered(group.name)):
                group.kind = unnumbered(group.name)
            elif "layers" in group.children:
                group.kind = "functional" if "input_layer" in group.children["layers"].children else "sequential"
            elif edge in _ORDER[:2] and _is_cell(group):  # CuDNN's layers hold their weights themselves
                group.kind = "lstm_cell"
            elif all(child.is_empty for child in group.children.values()):
                sources = [entry.source for entry in group.entries]
                group.kind = weight_roles.class_by_shapes(f"{edge}_{group.name}".lower(), sources)
        group.name = group.name or name or group.edge

    def _visit_list(
        self,
        group: Hdf5Group,
        configs: Sequence[LayerConfig],
        place: tuple[str, ...],
        scope: tuple[str, ...],
        trail: tuple[str, ...],
    ) -> list[list[Trained]]:
        chains, in_config = [], {}
        for kind, members in group.by_class().items():
            self._match(members, [config for config in configs if snake_case(config.kind) == kind])
            chains.append(chain := list[Trained]())
            for member in members:
                if member.is_empty:
                    continue
                if not member.is_object:
                    chains += self._visit_list(member, (), (*place, member.edge), scope, trail)
                    continue
                member.kind, outer = kind, scope
                if not member.name and member.config is None:
                    member.name = member.edge
                    outer = scope if group.edge in ("layers", "cells") else (*scope, group.edge)
                chain.append(self.visit(member, (*place, member.edge), outer, trail))
                if member.config is not None:
                    in_config[member.config] = chain[-1]
        if len(in_config) == sum(map(len, chains)):
            return [[in_config[config] for config in configs if config in in_config]]
        return [chain for chain in chains if chain]

    def _match(self, members: Sequence[Hdf5Group], configs: Sequence[LayerConfig]) -> None:
        """Gives the layers of one class their configurations. Only in Keras 3 is a number always a position."""
        by_name = {config.name: config for config in configs}
        by_edge = {f"{snake_case(c.kind)}_{n}" if n else snake_case(c.kind): c for n, c in enumerate(configs)}
        stored = configs if len(members) == len(configs) else [c for c in configs if c not in self.repeated]
        for number, member in enumerate(members):
            if member.name:
                member.config = by_name.get(member.name)
            elif len(members) == len(stored):
                member.config = stored[number]
            elif self.is_keras_3 and all(other.edge in by_edge for other in members):
                member.config = by_edge[member.edge]

    def _name_variables(
        self, group: Hdf5Group, place: tuple[str, ...], scope: tuple[str, ...], trail: tuple[str, ...]
    ) -> Trained:
        config, entries = group.config, group.entries
        roles = weight_roles.of_class(group.kind, config.options if config else {}, [e.source for e in entries])
        if group.variables.keys() != set(range(len(entries))):
            roles = [None] * len(entries)
        for number, entry, role in zip(sorted(group.variables), entries, roles, strict=True):
            leaves = [role or f"vars/{number}"]
            if role == "depthwise_kernel" and group.kind.startswith("depthwise"):
                leaves.insert(0 if self.is_keras_3 else 1, "kernel")
            entry.name = "/".join((*scope, leaves[0]))
            entry.trail = (*trail, role or leaves[0])
            entry.place = "/".join((*place, role or leaves[0]))
            entry.aliases = tuple("/".join((*start, leaf)) for start in (scope, trail) for leaf in leaves)
        settings = _convolution_class(group.kind) if config is None else layer_settings.of_config(config)
        if settings:
            self.settings |= dict.fromkeys(("/".join(scope), "/".join(trail), "/".join(place)), settings)
        floats = [(entry, role) for entry, role in zip(entries, roles, strict=True) if "int" not in entry.source.dtype]
        trained = [entry for entry, role in floats if role not in weight_roles.UNTRAINED]
        return Trained(trained, is_custom=not weight_roles.is_known(group.kind))

    def _name_metrics(self, group: Hdf5Group, place: tuple[str, ...]) -> None:
        roles = weight_roles.of_class(unnumbered(group.edge), {}, [entry.source for entry in group.entries])
        for number, entry, role in zip(sorted(group.variables), group.entries, roles, strict=True):
            entry.name, entry.role = "/".join((*place, role or f"vars/{number}")), Role(Purpose.BOOKKEEPING)
        for edge, child in group.children.items():
            self._name_metrics(child, (*place, edge))

    def _find_optimizers(self, group: Hdf5Group, place: tuple[str, ...]) -> None:
        self.optimizers.append(("/".join(place), group))
        for edge, child in group.children.items():
            self._find_optimizers(child, (*place, edge))


def _convolution_class(kind: str) -> dict[str, Any]:
    """Of all classes, it is these that shapes do not tell apart."""
    is_convolution = re.fullmatch(r"(depthwise_)?conv[123]d(_transpose)?", kind)
    return {"class": kind.title().replace("_", "")} if is_convolution else {}


def _edges(group: Hdf5Group) -> Iterator[str]:
    return (edge.lstrip("_") for edge in group.children)


def _is_cell(group: Hdf5Group) -> bool:
    shapes = [entry.source.shape for entry in group.entries]
    return len(shapes) in (2, 3) and len(shapes[0]) == len(shapes[1]) > 1 and len({s[-1:] for s in shapes}) == 1


def _name_optimizer(
    group: Hdf5Group, name: str, model: Trained, config: LayerConfig | None, version: str, settings: dict[str, Any]
) -> None:
    state = group.entries
    for number, entry in group.variables.items():
        slot_names.as_unknown(entry, name, number)
    kind = config.kind.lower() if config else unnumbered(group.name).replace("_", "").lower()
    if unnumbered(group.name) == "loss_scale_optimizer" and len(state) >= 4:  # only Keras 3 records that name
        for number, scalar in ((2, "step_counter"), (3, "dynamic_scale")):
            slot_names.as_scalar(state[number], name, scalar)
            state[number].aliases = (f"{name}/_variables/{number}",)
    if kind == "lossscaleoptimizer" and config is not None and "inner_optimizer" in config.inner and len(state) > 4:
        config, state = config.inner["inner_optimizer"], state[4:]
        kind = config.kind.lower()
    if not state or state[0].source.shape or "int" not in state[0].source.dtype:
        return
    slot_names.as_scalar(state.pop(0), name, "iteration")
    has_rate = bool(state) and not state[0].source.shape and not version.startswith("2")
    if has_rate:
        slot_names.as_scalar(state.pop(0), name, "learning_rate")
    if kind == "nadam" and state and not state[-1].source.shape:
        slot_names.as_scalar(state.pop(), name, "_u_product")
    options = config.options if config is not None and config.options else None
    generation = "keras 2" if version.startswith("2") else "keras 3"
    slot_order.tie(state, [model], Optimizer(name, kind, options, generation))
    settings[name] = {"optimizer": kind, "hyperparameters": optimizer_settings.of_options(options or {})}
