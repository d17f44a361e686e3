"""New variables for a checkpoint's tensors, in a trackable of the checkpoint's shape."""

from __future__ import annotations

from collections import deque
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.experimental import dtensor

from bridge.core import dtypes, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError
from bridge.core.layout import Layout
from bridge.core.tensor import Path, TensorRecord
from bridge.core.user_warnings import warn
from bridge.formats.tensorflow.graph_identities import is_register
from bridge.formats.tensorflow.protobufs import DTYPE_NUMBERS
from bridge.formats.tensorflow.tf_keys import tf_keys_of
from bridge.tf import _device_values, _layouts, _origins, _private
from bridge.transfer.device_loads import LoadOptions, fetch
from bridge.transfer.placement import Placer

_NO_KERNELS = ("float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz", "qint16", "quint16")


class Loaded(_private.AutoTrackable):  # type: ignore[misc]
    """Children are attributes, and also items, for names that are no identifiers."""

    def __getitem__(self, name: str | int) -> Any:
        return vars(self)[str(name)]

    def __contains__(self, name: str | int) -> bool:
        return str(name) in vars(self)

    def __setattr__(self, name: str, value: Any) -> None:
        """TF would go on saving the variable that was there."""
        if isinstance(vars(self).get(name), tf.Variable) and not isinstance(value, _private.Trackable):
            raise BridgeError(f"{name!r} is a variable, and only a variable can replace it. Use .assign(...), or del")
        super().__setattr__(name, value)

    __iter__ = None  # or Python would iterate by asking for items 0, 1, ...


def build(source: CheckpointRecord, mesh: Any, shard: bool, fetching: LoadOptions) -> Any:
    for tensor in source.tensors:
        if tensor.source.dtype not in DTYPE_NUMBERS or tensor.source.dtype in _NO_KERNELS:
            raise BridgeError(f"a TF variable cannot hold {tensor.name!r}, a {tensor.signature}. Cast it with a rule")
        _private.require_dtype(tensor)
    tensors = [tensor for tensor in source.tensors if tensor.source.dtype != "variant"]
    leaves: list[tuple[Any, Any]] = [(t.path, None) for t in source.tensors if t.source.dtype == "variant"]
    if leaves:
        warn(
            f"{tree.join(leaves[0][0])} is an iterator's state, which only bridge.tf.restore can bring back: it is None"
        )
    origin = _origins.of(source)
    layouts = _layouts_for(tensors, mesh, shard)
    types = [tf.as_dtype(DTYPE_NUMBERS[tensor.source.dtype]) for tensor in tensors]
    fetched = deque(fetch(_device_values.requests_for(zip(tensors, types, layouts, strict=True)), fetching))
    for tensor, dtype, layout in zip(tensors, types, layouts, strict=True):  # in one order on every host
        parts = fetched.popleft()
        trainable = (dtype.is_floating or dtype.is_complex) and tensor.role is None
        if layout is None:
            variable = tf.Variable(parts[0], trainable)
        else:
            variable = dtensor.DVariable(dtensor.pack(parts, layout), trainable=trainable)
        if origin is not None:
            _origins.note_dependence(variable, tensor)
        leaves.append((tensor.path, variable))
    root = _private.tracked(_trackable(_tree_of(leaves, source)))
    if origin is not None:
        _origins.attach(root, origin)
    _origins.remember(root, source)
    return root


def _tree_of(leaves: list[tuple[Path, Any]], source: CheckpointRecord) -> Any:
    """A tied variable is in each of the objects that held it."""
    values = dict(leaves)
    tied = [(path, values[tensor.path]) for tensor in source.tensors for path in _other_paths(tensor, source)]
    if not tied:
        return tree.build(leaves, source.containers)
    places = [TensorRecord("", source.tensors[0].source, path) for path, _ in (*leaves, *tied)]
    containers = tree.arrange(places, source.path, source.containers)
    placed = zip(places, (*leaves, *tied), strict=True)
    return tree.build(((place.path, value) for place, (_, value) in placed), containers)


def _other_paths(tensor: TensorRecord, source: CheckpointRecord) -> list[Path]:
    """The attributes that lead to a variable, if it is named by one. Keras's lists of what it holds are left out."""
    keys = tf_keys_of(source)
    if keys is None or not tensor.aliases or tensor.role or keys.key_at(tensor.name) != tensor.key:
        return []
    paths = [tree.split(alias) for alias in tensor.aliases if keys.key_at(alias) == tensor.key]
    return [path for path in paths if not any(is_register(str(edge)) for edge in path)]


def _layouts_for(tensors: list[TensorRecord], mesh: Any, shard: bool) -> list[Any]:
    devices = None if mesh is None else _layouts.to_mesh(mesh)
    if devices is None and not shard and not any(tensor.layout for tensor in tensors):
        return [None] * len(tensors)
    ours = None if devices is None else _layouts.from_mesh(devices)
    placer = Placer(ours, _layouts.device_count(), shard, stack_axes=False)
    chosen = [placer.layout(tensor) for tensor in tensors]
    placer.warn_once()
    chosen = [layout if layout and (ours or layout.mesh.size > 1) else None for layout in chosen]
    # DTensor ops take no ordinary variable, so beside sharded ones the rest are replicated.
    usual = next((layout.mesh for layout in chosen if layout), None)
    rebuilt = cache(lambda saved: devices or _layouts.to_mesh(_layouts.with_safe_names(saved)))
    layouts = []
    for tensor, layout in zip(tensors, chosen, strict=True):
        if layout is None and usual is not None:
            layout = Layout(usual, [None] * len(tensor.shape))
        is_plain = layout is None or tensor.source.dtype in dtypes.OPAQUE
        layouts.append(None if layout is None or is_plain else _layouts.on_mesh(layout, rebuilt(layout.mesh)))
    return layouts


def _trackable(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return type(node)(map(_trackable, node))
    if not isinstance(node, dict):
        return node
    loaded = Loaded()
    for key, child in node.items():
        setattr(loaded, str(key), _trackable(child))
    return loaded
