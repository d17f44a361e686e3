"""Reads tensors onto JAX's devices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding, SingleDeviceSharding

from bridge.core import dtypes, regions
from bridge.core.errors import BridgeError, MismatchError
from bridge.core.regions import Shape
from bridge.core.tensor import Kind, TensorRecord, reading
from bridge.jax import _private, _shardings
from bridge.transfer.device_loads import BufferUse, LoadOptions, Request, fetch
from bridge.transfer.placement import Placer

_ON_HOST = "host"


def place(pairs: Sequence[tuple[TensorRecord, Any]], mesh: Any, shard: bool, fetching: LoadOptions) -> list[Any]:
    """The value of each tensor, in the form and on the devices that its target leaf, or else its layout, asks for."""
    chooser = _Chooser(mesh, shard)
    places = [chooser.place(tensor, leaf) for tensor, leaf in pairs]
    problems = []
    requests = []
    for (tensor, _), where in zip(pairs, places, strict=True):
        try:
            requests.append(chooser.request(tensor, where))
        except (ValueError, AssertionError, IndexError) as error:
            problems.append((tensor.name, f"{tensor.signature} cannot take the target's sharding: {error}"))
    if problems:
        raise MismatchError("the target's shardings do not fit its shapes, nothing was restored", problems)
    chooser.placer.warn_once()
    values = []
    for (tensor, leaf), where, parts in zip(pairs, places, fetch(requests, fetching), strict=True):
        if where is _ON_HOST:
            values.append(_on_host(tensor, leaf, parts[0]))
            continue
        array = parts[0] if where is None else _private.assembled(tensor.shape, tensor.dtype, where, parts)
        values.append(_as_key(tensor, array) if tensor.kind is Kind.PRNG_KEY else array)
    return values


def _put(devices: Sequence[Sharding] | None, use: BufferUse, positions: list[int], buffers: list[np.ndarray]) -> Any:
    if devices is None:
        parts = [jax.device_put(buffers[0])]
    else:
        with _private.without_mesh():
            parts = jax.device_put(buffers, [devices[position] for position in positions])
    return jax.block_until_ready(parts) if use is BufferUse.COPIED else parts


def _buffer_use(tensor: TensorRecord, platform: str) -> BufferUse:
    """JAX adopts an aligned buffer on the CPU, unless it has to pack several values into each byte."""
    return BufferUse.KEPT if platform == "cpu" and tensor.source.dtype not in dtypes.SUB_BYTE else BufferUse.COPIED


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
    """Chooses where each tensor of one load goes, and which regions this process must read for that."""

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
        if tensor.source.dtype == dtypes.UNKNOWN:
            with reading(tensor.name):
                tensor.source.check_size()  # which says why it cannot be read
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

    def request(self, tensor: TensorRecord, where: Any) -> Request:
        if where is _ON_HOST:
            return Request(tensor, [regions.whole(tensor.shape)])
        if where is None:
            use = _buffer_use(tensor, jax.default_backend())
            return Request(tensor, [regions.whole(tensor.shape)], use, partial(_put, None, use))
        use = _buffer_use(tensor, next(iter(where.device_set)).platform)
        return Request(tensor, self.regions(where, tensor.shape), use, partial(_put, self.devices(where), use))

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
