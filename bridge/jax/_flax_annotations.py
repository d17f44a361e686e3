"""The shardings that Flax's boxes ask for: linen's `Partitioned` with its logical axes, and an NNX variable's."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from bridge.core.tensor import TensorRecord
from bridge.jax import _private
from bridge.jax._pytrees import PresentedTree


class Annotation(NamedTuple):
    """The mesh axes of each dimension, and the mesh if the box has one. An axis that no rule maps keeps its name."""

    spec: PartitionSpec
    mesh: Any


def of_target(target: PresentedTree) -> dict[TensorRecord | None, Annotation | None]:
    if not any(tensor.box for tensor in target.checkpoint.tensors):
        return {}
    tree = _private.with_nnx_models_opened(target.structure.unflatten(target.leaves))
    annotations: list[Annotation | None] = []
    for node in jax.tree.leaves(tree, is_leaf=_is_box):
        if _is_box(node):
            annotations += [_annotation(node)] * len(jax.tree.leaves(node))
        else:
            annotations.append(None)
    return dict(zip(target.records, annotations, strict=True))


def _is_box(node: Any) -> bool:
    return _is_linen_box(node) or _is_nnx_box(node)


def _is_linen_box(node: Any) -> bool:
    meta = sys.modules.get("flax.core.meta")
    return meta is not None and isinstance(node, meta.Partitioned)


def _is_nnx_box(node: Any) -> bool:
    return any(c.__module__.startswith("flax.nnx.") and c.__name__.startswith("Variable") for c in type(node).__mro__)


def _annotation(box: Any) -> Annotation | None:
    if _is_linen_box(box):
        return Annotation(_linen_spec(box), box.mesh)
    metadata = box.get_metadata()
    if isinstance(sharding := metadata.get("out_sharding"), NamedSharding):
        return Annotation(sharding.spec, sharding.mesh)
    specs = jax.tree.leaves(sys.modules["flax.nnx"].get_partition_spec(box))
    return Annotation(specs[0], metadata.get("mesh")) if len(specs) == 1 and len(specs[0]) else None


def _linen_spec(box: Any) -> Any:
    """As in linen, a logical axis that the rules leave out is replicated. With no rules, the names are the mesh's."""
    linen = sys.modules.get("flax.linen")
    if linen is None:
        return box.get_partition_spec()
    rules = getattr(box, "rules", None) or linen.get_logical_axis_rules()
    logical_names = [name for name, _ in rules]
    is_logical = isinstance(box, linen.LogicallyPartitioned) or any(name in logical_names for name in box.names)
    return linen.logical_to_mesh_axes(box.names, rules) if rules and is_logical else box.get_partition_spec()
