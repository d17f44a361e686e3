"""Groups a model's weights into layers, by their names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from bridge.core.tensor import TensorRecord
from bridge.migration.conventions.convention_table import CONVENTIONS, Belief
from bridge.migration.conventions.forms import Form, Layer

Settings = Mapping[str, Mapping[str, Any]]  # a layer's name or path -> its "class" and whatever else is known of it

# Weights get renamed, so any library's word for a role is understood in every checkpoint.
_SPELLINGS = {spelling: role for convention in CONVENTIONS for spelling, role in convention.spellings.items()}
_COLLECTIONS = {name: home for convention in CONVENTIONS for name, home in convention.collections.items()}
SPARE = {role for convention in CONVENTIONS for role in convention.spare}
_COMMON = {"kernel", "recurrent_kernel", "bias", "scale", "embedding", "mean", "var", *SPARE}
_STATISTICS = {"mean", "var", *SPARE}


def stored_roles(form: Form) -> list[str]:
    return [role for roles in form.weights.values() for role in roles.split()]


_FORMS = [form for convention in CONVENTIONS for form in convention.layers]
_ROLES = {*_COMMON, *_SPELLINGS.values(), *(role for form in _FORMS for role in stored_roles(form))} - {"value", "out"}


def covered(form: Form, layer: Layer) -> int:
    """How many of the layer's weights the form accounts for: none, if the layer cannot have that form."""
    lines = [[role in layer.weights for role in roles.split()] for roles in form.weights.values()]
    if not all(lines[0]) or any(any(line) and not all(line) for line in lines) or not form.when(layer):
        return 0
    return sum(map(sum, lines))


def segments(name: str) -> list[str]:
    """Without TF's `:0`, or the level that Orbax gives an NNX variable. A flat name may be split by dots."""
    parts = re.split("/" if "/" in name else r"\.", name.removesuffix(":0"))
    return parts[:-1] if parts[-1] == "value" and len(parts) > 1 else parts


def find(tensors: Iterable[TensorRecord], settings: Settings, belief: Belief) -> list[Layer]:
    groups: dict[str, dict[str, TensorRecord]] = defaultdict(dict)
    values, own = [], belief.presumed
    roles = _ROLES.union(*map(stored_roles, own.layers)) - {"value", "out"}
    for tensor in tensors:
        name, role = _place(tensor)
        role = own.spellings.get(role, role)
        if role in roles and role not in groups.get(name, ()):
            groups[name][role] = tensor
        else:
            values.append(_value(tensor))
    _rejoin_statistics(groups)
    simple = {name: _simple(name, weights) for name, weights in groups.items()}
    layers = [*values, *_with_sublayers(simple, belief), *simple.values()]
    for layer in layers:
        for each in (layer, *layer.parts):
            each.settings = _settings_of(each, settings)
    for convention in CONVENTIONS:
        layers = [part for layer in layers for part in convention.divide(layer)]
    return layers


def without(layers: Sequence[Layer], settled: Collection[str]) -> Iterator[Layer]:
    """What is left of the layers once some weights are accounted for."""
    for layer in layers:
        left = {role: tensor for role, tensor in layer.weights.items() if tensor.name not in settled}
        if len(left) == len(layer.weights):
            yield layer
        elif layer.parts and any("/" in role for role in left):
            yield from without(layer.parts, settled)
        elif left:
            yield Layer(layer.name, left, layer.settings, list(without(layer.parts, settled)))


def _role_of(segment: str) -> str:
    segment = segment.removeprefix("_")
    return _SPELLINGS.get(segment, segment)


def _place(tensor: TensorRecord) -> tuple[str, str]:
    """Its layer's name, and its role there."""
    parts = segments(tensor.name)
    separator = "/" if "/" in tensor.name else "."
    for length in (3, 2):
        if len(parts) >= length and (ending := "/".join(parts[-length:])) in _SPELLINGS:
            return separator.join(parts[:-length]), _SPELLINGS[ending]
    return separator.join(parts[:-1]), _role_of(parts[-1])


def _value(tensor: TensorRecord) -> Layer:
    return Layer(tensor.name.removesuffix(":0").removesuffix("/value"), {"value": tensor})


def _simple(name: str, weights: dict[str, TensorRecord]) -> Layer:
    """A name such as `weight` or `alpha` may be a layer's, or just what someone called a tensor."""
    common = {}
    for role, tensor in weights.items():
        if role in _COMMON and "/" in tensor.name and segments(tensor.name)[-1] not in ("weights", "biases"):
            common[role] = tensor
    if len(common) == len(weights):
        return Layer(name, weights)
    parts = [_value(tensor) for role, tensor in weights.items() if role not in common]
    return Layer(name, weights, parts=[*parts, Layer(name, common)] if common else parts)


def _rejoin_statistics(groups: dict[str, dict[str, TensorRecord]]) -> None:
    """Some libraries file a layer's statistics in a collection apart from its parameters."""
    apart = [name for name, weights in groups.items() if weights.keys() <= _STATISTICS]
    norms: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, weights in groups.items():
        if apart and weights.keys() <= {"scale", "bias"}:
            for outline in _outlines(name):
                norms[outline].append(name)
    for name in apart:
        homes = {"/".join(_COLLECTIONS.get(part, part) for part in name.split("/"))} - {name}
        if not homes and not SPARE.isdisjoint(groups[name]):  # Haiku's state goes by any name that its user likes
            homes = next((set(norms[outline]) for outline in _outlines(name) if norms[outline]), set())
        if len(homes) == 1 and _STATISTICS.isdisjoint(groups.get(home := homes.pop(), ())):
            groups[home].update(groups.pop(name))


def _outlines(name: str) -> list[tuple[str, ...]]:
    """The name with each segment but the last blanked in turn."""
    parts = name.split("/")
    return [(*parts[:at], "", *parts[at + 1 :]) for at in range(len(parts) - 1)]


def _with_sublayers(simple: dict[str, Layer], belief: Belief) -> list[Layer]:
    """Takes the layers that make up attention or a cell out of `simple`."""
    children: dict[str, dict[str, Layer]] = defaultdict(dict)
    for name, layer in simple.items():
        parent, _, child = name.rpartition("/")
        children[parent][_role_of(child)] = layer
    own = [form for convention in belief.possible for form in convention.layers]
    forms = [form for form in _FORMS if "/" in stored_roles(form)[0] and (form in own or not form.is_divisible)]
    wanted = {form: sorted({role.partition("/")[0] for role in stored_roles(form)}) for form in forms}
    layers = []
    for parent, found in children.items():
        for form, names in wanted.items():
            if not all(name in found for name in names):
                continue
            weights = {f"{name}/{role}": tensor for name in names for role, tensor in found[name].weights.items()}
            layer = Layer(parent, weights)
            if covered(form, layer):
                parts = [simple.pop(found.pop(name).name) for name in names]
                layer.parts = parts if form.is_divisible else ()
                layers.append(layer)
    return layers


def _settings_of(layer: Layer, settings: Settings) -> Mapping[str, Any]:
    parts = layer.name.split("/")
    names = [layer.name, parts[-1], *(parts[-2:-1] if "recurrent_kernel" in layer.weights else ())]
    return next((settings[name] for name in names if name in settings), {})
