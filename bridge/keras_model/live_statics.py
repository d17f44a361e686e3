"""The state that live layers and modules keep outside their variables, as their files would have it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

from bridge.core import dtypes, limits, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.lazy import np
from bridge.core.sources import InMemory, Source
from bridge.core.static_state import CONSTANT, KEYS, STRINGS, VALUES, Group
from bridge.keras_model import given_arrays, static_digests, static_options
from bridge.keras_model.live_layers import attributes, is_layer, is_stock
from bridge.keras_model.model_config import snake_case, unnumbered
from bridge.keras_model.weight_places import WeightsByPlace

# Where a layer keeps an option under another name than its configuration does.
_ATTRIBUTES = {"mean": "input_mean", "variance": "input_variance", "idf_weights": "idf_weights_const"}
_OF_KERAS = re.compile(r"((^|/)(_functional|_operations|_?layers))+$")  # the edges to its own lists
_DIGESTS: WeakKeyDictionary[Any, dict[str, Source]] = WeakKeyDictionary()


def layers_of(model: Any) -> list[Any]:
    """Keras has no public list that reaches into a custom layer."""
    return list(model._flatten_layers())


def lookup_table_of(layer: Any) -> Any:
    """None if it is no lookup layer."""
    return getattr(getattr(layer, "_lookup_layer", layer), "lookup_table", None)


def of_layers(objects: Sequence[Any], homes: Mapping[int, str], as_digests: bool = False) -> list[Group]:
    """A layer must come before those that it holds, as TextVectorization does a lookup layer."""
    keyed = _under_keys(objects)
    groups: list[Group] = []
    tables = set()
    for layer in filter(is_layer, objects):
        kind = kind_of(layer)
        owner = homes.get(id(layer), "") + keyed.get(id(layer), layer.name)
        inner = getattr(layer, "_lookup_layer", layer)
        names = () if _adapts_boundaries(layer) else static_options.NUMBERS.get(kind, ())
        options = {name: getattr(inner, _ATTRIBUTES.get(name, name), None) for name in names}
        given = static_options.of_options(owner, kind, options)
        table = lookup_table_of(layer) if kind else None
        if table is None:
            groups += given if kind else held_arrays(layer, layer.name)
            groups += () if as_digests else _in_wiring(layer)
        elif id(table) not in tables:
            tables.add(id(table))
            is_hashed = inner.num_oov_indices > 1 and table.key_dtype.name == "string"
            parts = of_table(table, inner.num_oov_indices if is_hashed else 0, as_digests)
            groups.append((owner, parts | (given[0][1] if given else {})))
    return groups


def homes_of(places: Iterable[tuple[Any, str]], checkpoint: CheckpointRecord) -> dict[int, str]:
    """What leads the name of each preprocessing layer, if they are in several models that have weights."""
    layers = {id(obj): place for obj, place in places if is_layer(obj) and kind_of(obj)}
    if len(layers) < 2:
        return {}
    weights = WeightsByPlace(checkpoint.tensors)
    homes = {identity: _OF_KERAS.sub("", weights.around(place)) for identity, place in layers.items()}
    return {identity: f"{home}/" for identity, home in homes.items() if home} if len(set(homes.values())) > 1 else {}


def _under_keys(objects: Iterable[Any]) -> dict[int, str]:
    """A layer's key in a dict says what it is for. The number in a name that Keras gave it does not."""
    holders = [obj for obj in objects if hasattr(obj, "__dict__") and not is_stock(type(obj))]
    found: dict[int, str] = {}
    for name, held in (item for obj in holders for item in attributes(obj).items()):
        if isinstance(held, Mapping) and any(map(is_layer, islice(held.values(), limits.RANK))):
            found |= {id(layer): f"{name}/{key}/{layer.name}" for key, layer in held.items() if _is_unnamed(layer)}
    return found


def _is_unnamed(layer: Any) -> bool:
    return is_layer(layer) and unnumbered(layer.name) == snake_case(type(layer).__name__)


def adapted(layer: Any) -> Iterator[Group]:
    """The statistics of a Normalization layer whose variables no checkpoint has."""
    if "adapt_mean" in vars(layer):
        yield layer.name, {part: InMemory(np.asarray(vars(layer)[f"adapt_{part}"])) for part in ("mean", "variance")}


def _in_wiring(model: Any) -> Iterator[Group]:
    """The arrays that a Functional model's layers and operations are called with."""
    for nodes in getattr(model, "_nodes_by_depth", {}).values():
        for node in nodes:
            if hasattr(node, "arguments"):
                yield from given_arrays.in_calls(node.operation.name, [node.arguments.args, node.arguments.kwargs])
            else:
                yield from given_arrays.in_calls(node.layer.name, [node.call_args, node.call_kwargs])


def remembering(checkpoint: CheckpointRecord, groups: Sequence[Group]) -> CheckpointRecord:
    owners = tree.distinct(owner for owner, _ in groups)
    lines = [static_digests.line(owner, parts) for owner, (_, parts) in zip(owners, groups, strict=True)]
    return static_digests.remembered(checkpoint, lines)


def kind_of(layer: Any) -> str:
    """Empty unless it is a preprocessing layer."""
    return next((base.__name__ for base in type(layer).__mro__ if base.__name__ in static_options.NUMBERS), "")


def of_table(table: Any, buckets: int, as_digests: bool = False) -> dict[str, Source]:
    """Of a StaticHashTable. TF exports none that is uninitialized."""
    if as_digests and table.size():  # it cannot change, so a training loop pays once
        if table not in _DIGESTS:
            _DIGESTS[table] = static_digests.digested(of_table(table, buckets))
        return _DIGESTS[table]
    keys, values = table.export() if table.size() else (np.empty(0, np.int64),) * 2
    default = np.asarray(table.default_value.numpy(), object).item()
    return rows(np.asarray(keys), np.asarray(values)) | static_options.for_unknown_tokens(default, buckets)


def rows(keys: np.ndarray, values: np.ndarray) -> dict[str, Source]:
    order = np.argsort(values if values.dtype.kind == "i" else keys, kind="stable")
    return {KEYS: InMemory(keys[order]), VALUES: InMemory(values[order])}


def held_arrays(obj: Any, owner: str) -> Iterator[Group]:
    """The arrays among an object's attributes, which its graph would have as constants."""
    for name, value in getattr(obj, "__dict__", {}).items():
        if given_arrays.is_array(value) and prod(value.shape) > 1:
            dtype = value.dtype.name
            if dtype in dtypes.ITEMSIZE and dtype != "variant":
                part = STRINGS if dtype == "string" else CONSTANT
                yield f"{owner}.{name}".removeprefix("."), {part: InMemory(value, dtype)}


def has_copies(obj: Any) -> bool:
    """Whether it is a layer that computes with copies of its variables."""
    attributes = getattr(obj, "__dict__", {})
    is_copying = "adapt_mean" in attributes or "idf_weights_const" in attributes or _adapts_boundaries(obj)
    return is_copying and hasattr(type(obj), "finalize_state")


def _adapts_boundaries(obj: Any) -> bool:
    """Keras 2's Discretization works them out from a variable."""
    attributes = getattr(obj, "__dict__", {})
    return "input_bin_boundaries" in attributes and hasattr(attributes.get("summary"), "assign")


def forget_traces(objects: Sequence[Any]) -> None:
    """The functions that a model traced for `predict`, `evaluate` and `fit` hold the old copies."""
    if not any(map(has_copies, objects)):
        return
    for obj in objects:
        for name in ("predict_function", "test_function", "train_function"):
            if getattr(obj, "__dict__", {}).get(name) is not None:
                setattr(obj, name, None)
