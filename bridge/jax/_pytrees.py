"""A pytree, presented as a checkpoint."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from bridge.core import dtypes, limits, regions, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError
from bridge.core.sources import Abstract, InMemory, Shards, Source
from bridge.core.tensor import Kind, Path, TensorRecord, host_array, python_value
from bridge.core.tree import Container
from bridge.formats.numpy_trees import checked_key
from bridge.jax import _host_copies, _private
from bridge.jax._shardings import from_sharding, region_of
from bridge.migration.conventions import convention_table
from bridge.reads.spanning_shards import SpanningShards

_SETTINGS = {"epsilon": "epsilon", "eps": "epsilon", "transpose_kernel": "transpose_kernel"}
_BOXES = ("Variable", "VariableState", "AxisMetadata")


@dataclass
class PresentedTree:
    """`structure` puts `leaves` back together. `records` has each leaf's tensor, or None for a function."""

    checkpoint: CheckpointRecord
    leaves: list[Any]
    records: list[TensorRecord | None]
    structure: Any
    settings: dict[str, dict[str, Any]]  # of NNX and Equinox layers, by path: their class, and what no weight carries


def present(pytree: Any, values: bool) -> PresentedTree:
    """Without `values` only shapes, dtypes and scalars are taken, and leaves may be abstract."""
    pytree = _private.with_nnx_models_opened(pytree)
    leaves, structure = jax.tree.flatten(pytree)
    places: list[tuple[Path, str]] = []
    containers: dict[Path, Container] = {}
    settings: dict[str, dict[str, Any]] = {}
    types: set[type] = set()
    _walk(pytree, (), places, containers, settings, types)
    records: list[TensorRecord | None] = []
    for (path, box), leaf in zip(places, leaves, strict=True):
        if _is_function(leaf):
            containers[path] = Container.NONE  # so that a list keeps its positions
            records.append(None)
            continue
        try:
            tensor = _tensor(path, leaf, values)
        except (BridgeError, ValueError) as error:
            raise BridgeError(f"the leaf {tree.join(path)!r} cannot be saved or restored: {error}") from error
        tensor.box = box
        records.append(tensor)
    tensors = [tensor for tensor in records if tensor is not None]
    tree.demote_sequences_with_gaps(tensors, containers)
    tree.name_by_paths(tensors, containers)
    checkpoint = CheckpointRecord("pytree", "the pytree", tensors, containers, keeps_leaf_order=True)
    checkpoint.convention = convention_table.of_live(checkpoint, types, in_tf=False)
    return PresentedTree(checkpoint, leaves, records, structure, settings)


def _is_function(leaf: Any) -> bool:
    """A model that is no pytree is callable too, and to skip it would lose its weights."""
    return callable(leaf) and not _holds_arrays(leaf, set())


def _holds_arrays(value: Any, seen: set[int]) -> bool:
    if id(value) in seen or inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return False
    seen.add(id(value))
    if hasattr(type(value), "shape") and hasattr(type(value), "dtype"):
        return True
    if isinstance(value, list | tuple):
        return any(_holds_arrays(item, seen) for item in value)
    if isinstance(value, Mapping):
        return any(_holds_arrays(member, seen) for member in value.values())
    slots = [name for name, member in inspect.getmembers(type(value)) if inspect.ismemberdescriptor(member)]
    members = [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]
    return any(_holds_arrays(member, seen) for member in members)


def _walk(
    node: Any,
    path: Path,
    places: list[tuple[Path, str]],
    containers: dict[Path, Container],
    settings: dict[str, Any],
    types: set[type],
) -> None:
    limits.check(len(path), limits.NESTING, "the nesting", "the pytree")
    if isinstance(node, jax.Array | np.ndarray):
        places.append((path, ""))
        return
    children, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    if children and not children[0][0]:
        places.append((path, ""))
        return
    keys = [_key(keypath[0], path) for keypath, _ in children]
    if len(keys) == 1 and _is_box(node, children[0][0][0]) and jax.tree_util.all_leaves([children[0][1]]):
        places.append((path, str(keys[0])))
        return
    if (children and isinstance(children[0][0][0], SequenceKey | FlattenedIndexKey)) or type(node) in (list, tuple):
        containers[path] = Container.TUPLE if isinstance(node, tuple) else Container.LIST
    elif not children:  # Orbax, too, has None for an empty namedtuple or dataclass
        containers[path] = Container.DICT if isinstance(node, Mapping) else Container.NONE
    elif 0 in keys or "0" in keys:
        containers[path] = Container.DICT
    types.add(type(node))
    if type(node).__module__.startswith(("flax.nnx.nn.", "equinox.nn.")):
        known = {name: getattr(node, field) for field, name in _SETTINGS.items() if hasattr(node, field)}
        settings[tree.join(path)] = {"class": type(node).__name__, **known}
    for key, (_, child) in zip(keys, children, strict=True):
        _walk(child, (*path, key), places, containers, settings, types)


def _is_box(node: Any, key: Any) -> bool:
    """An NNX variable, or linen's Partitioned."""
    is_flax = any(base.__module__.startswith("flax.") and base.__name__ in _BOXES for base in type(node).__mro__)
    return is_flax and isinstance(key, GetAttrKey)


def _key(entry: Any, path: Path) -> str | int:
    if isinstance(entry, SequenceKey):
        return int(entry.idx)
    if isinstance(entry, GetAttrKey):
        return checked_key(entry.name, path)
    return checked_key(entry.key if isinstance(entry, DictKey | FlattenedIndexKey) else str(entry), path)


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and bool(jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _key_impl_and_data(shape: tuple[int, ...], dtype: Any) -> tuple[str, Any]:
    """Traced, because an abstract key has no other public way to say what it is."""
    impls = []

    def data(key: Any) -> Any:
        impls.append(_private.key_impl_name(jax.random.key_impl(key)))
        return jax.random.key_data(key)

    abstract = jax.eval_shape(data, jax.ShapeDtypeStruct(shape, dtype))
    return impls[0], abstract


def _tensor(path: Path, leaf: Any, values: bool) -> TensorRecord:
    if isinstance(leaf, str | bytes) or not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        return python_value(path, leaf)
    if values and not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        raise ValueError(f"it is a {type(leaf).__name__}, which has no values")
    if isinstance(leaf, jax.core.Tracer) and values:
        raise ValueError("it is being traced; save outside jit")
    kind, key_impl = Kind.ARRAY, ""
    if is_key(leaf):
        kind = Kind.PRNG_KEY
        key_impl, abstract = _key_impl_and_data(tuple(leaf.shape), leaf.dtype)
        leaf = jax.random.key_data(leaf) if values else abstract
    dtype = dtypes.from_numpy(np.dtype(leaf.dtype))
    if not values:
        # Drafting may need a step or a learning rate.
        source = InMemory(leaf, dtype) if _is_concrete_scalar(leaf) else Abstract(tuple(leaf.shape), dtype)
        return TensorRecord("", source, path, kind=kind, key_impl=key_impl)
    if not isinstance(leaf, jax.Array):
        return host_array(path, leaf)
    if leaf.is_deleted():
        raise ValueError("its buffer was donated or deleted")
    layout = from_sharding(leaf.sharding, leaf.ndim) if isinstance(leaf.sharding, NamedSharding) else None
    return TensorRecord("", _shards(leaf, dtype), path, layout=layout, kind=kind, key_impl=key_impl)


def _is_concrete_scalar(leaf: Any) -> bool:
    if leaf.shape or isinstance(leaf, jax.core.Tracer):
        return False
    if isinstance(leaf, jax.Array):
        return not leaf.is_deleted() and leaf.is_fully_replicated
    return isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "iuf"


def _shards(array: jax.Array, dtype: str) -> Source:
    if array.sharding.num_devices == 1 and array.is_fully_addressable:
        return _host_copies.source_of(array, dtype)
    parts: dict[regions.Region, Source] = {}
    for shard in array.addressable_shards:
        region = region_of(shard.index, array.shape)
        if region not in parts:
            parts[region] = _host_copies.source_of(shard.data, dtype)
    if array.is_fully_addressable:
        return Shards(array.shape, dtype, list(parts.items()), None)
    # A host that is a step ahead then waits here for the others' collectives, and never meets their earlier save.
    array.block_until_ready()
    return SpanningShards(array.shape, dtype, list(parts.items()), array, _host_copies.gathered)
