"""Reads tensors onto JAX's devices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding, SingleDeviceSharding

from bridge.core import dtypes, regions
from bridge.core.errors import BridgeError, MismatchError
from bridge.core.regions import Shape
from bridge.core.tensor import Kind, TensorRecord
from bridge.jax import _private, _shardings
from bridge.transfer.fetching import fetch
from bridge.transfer.placement import Placer

_ON_HOST = "host"


def place(pairs: Sequence[tuple[TensorRecord, Any]], mesh: Any, shard: bool, remote: bool) -> list[Any]:
    """The value of each tensor, in the form and on the devices that its target leaf, or else its layout, asks for."""
    chooser = _Chooser(mesh, shard)
    places = [chooser.place(tensor, leaf) for tensor, leaf in pairs]
    problems = []
    requests = []
    for (tensor, _), where in zip(pairs, places, strict=True):
        try:
            wanted = (
                chooser.regions(where, tensor.shape) if isinstance(where, Sharding) else [regions.whole(tensor.shape)]
            )
            requests.append((tensor, wanted))
        except (ValueError, AssertionError, IndexError) as error:
            problems.append((tensor.name, f"{tensor.signature} cannot take the target's sharding: {error}"))
    if problems:
        raise MismatchError("the target's shardings do not fit its shapes, nothing was restored", problems)
    chooser.placer.warn_once()
    values = []
    for (tensor, leaf), where, buffers in zip(pairs, places, fetch(requests, remote), strict=True):
        if where is _ON_HOST:
            values.append(_on_host(tensor, leaf, buffers[0]))
            continue
        # JAX adopts an aligned buffer on the CPU, so none of these is ever used again.
        if isinstance(where, Sharding):
            with _private.without_mesh():
                parts = jax.device_put(buffers, chooser.devices(where))
            array = _private.assembled(tensor.shape, tensor.dtype, where, parts)
        else:
            array = jax.device_put(buffers[0])
        values.append(_as_key(tensor, array) if tensor.kind is Kind.PRNG_KEY else array)
    return values


def _as_key(tensor: TensorRecord, data: jax.Array) -> Any:
    try:
        return jax.random.wrap_key_data(data, impl=_private.key_impl_name(tensor.key_impl))
    except (ValueError, TypeError) as error:
        raise BridgeError(f"tensor {tensor.name!r} is not a PRNG key that this JAX knows: {error}") from error


def _on_host(tensor: TensorRecord, leaf: Any, values: np.ndarray) -> Any:
    if isinstance(leaf, np.generic) and tensor.kind is Kind.ARRAY:
        return values[()]
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "UT":
        return np.array([item.decode() for item in values.flat], str).reshape(values.shape)
    return tensor.as_saved(values)


class _Chooser:
    def __init__(self, mesh: Any, shard: bool) -> None:
        self.mesh_was_given = mesh is not None
        self.mesh = _private.active_mesh() if mesh is None else _shardings.to_mesh(mesh)
        ours = None if self.mesh is None else _shardings.from_mesh(self.mesh)
        self.placer = Placer(ours, jax.device_count(), shard, stack_axes=True)
        self.to_mesh = cache(_shardings.to_mesh)
        self.devices = cache(self._devices)
        self.regions = cache(self._regions)

    def place(self, tensor: TensorRecord, leaf: Any) -> Any:
        """A sharding, the host, or None for JAX's default device."""
        if tensor.kind in (Kind.SCALAR, Kind.STR, Kind.BYTES) or not _jax_can_hold(tensor):
            return _ON_HOST
        if isinstance(leaf, np.ndarray | np.generic) and not self.mesh_was_given:
            return _ON_HOST
        _private.require_dtype(tensor)
        own = getattr(leaf, "sharding", None)
        if isinstance(own, NamedSharding) and isinstance(own.mesh, jax.sharding.AbstractMesh):
            if not own.mesh.empty:
                mesh = self.mesh if self.mesh and self.mesh.shape == own.mesh.shape else self.to_mesh(own.mesh)
                return NamedSharding(mesh, own.spec, memory_kind=own.memory_kind)
        elif own is not None and (_private.is_committed(leaf) or own.num_devices > 1):
            return own
        elif own is not None and not self.mesh_was_given:
            return None  # an array that nobody placed stays free to move
        layout = self.placer.layout(tensor)
        return None if layout is None else _shardings.named(layout, self.mesh or self.to_mesh(layout.mesh))

    @staticmethod
    def _local(sharding: Sharding) -> list[Any]:
        return sorted(sharding.addressable_devices, key=lambda device: device.id)

    def _devices(self, sharding: Sharding) -> list[Sharding]:
        return [SingleDeviceSharding(device, memory_kind=sharding.memory_kind) for device in self._local(sharding)]

    def _regions(self, sharding: Sharding, shape: Shape) -> list[regions.Region]:
        indices = sharding.devices_indices_map(shape)
        return [_shardings.region_of(indices[device], shape) for device in self._local(sharding)]


def _jax_can_hold(tensor: TensorRecord) -> bool:
    """With x64 off, JAX would cut a 64-bit value down without a word."""
    return tensor.source.dtype not in dtypes.OPAQUE and jax.dtypes.canonicalize_dtype(tensor.dtype) == tensor.dtype
