"""Reads tensors onto JAX's devices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding, SingleDeviceSharding

from bridge.core import dtypes, regions
from bridge.core.errors import BridgeError, MismatchError
from bridge.core.layout import Layout, Mesh
from bridge.core.regions import Shape
from bridge.core.tensor import Kind, TensorRecord, reading
from bridge.jax import _private, _shardings
from bridge.jax._flax_annotations import Annotation
from bridge.rules.layout_patterns import LayoutPatterns
from bridge.transfer.device_loads import BufferUse, LoadOptions, Request, fetch
from bridge.transfer.placement import Placer

_ON_HOST = "host"


class Destination(NamedTuple):
    """A tensor to load, with the target's leaf that it replaces, and what a box around that leaf asks for."""

    tensor: TensorRecord
    leaf: Any = None
    annotation: Annotation | None = None


def place(destinations: Sequence[Destination], chooser: DeviceChooser, options: LoadOptions) -> list[Any]:
    """The value of each tensor, in the form and on the devices that its target leaf, or else its layout, asks for."""
    places = [chooser.place(*destination) for destination in destinations]
    problems = []
    requests = []
    for (tensor, _, _), where in zip(destinations, places, strict=True):
        try:
            requests.append(chooser.request(tensor, where))
        except (ValueError, AssertionError, IndexError) as error:
            problems.append((tensor.name, f"{tensor.signature} cannot take the target's sharding: {error}"))
    if problems:
        raise MismatchError("the target's shardings do not fit its shapes, nothing was restored", problems)
    chooser.placer.warn_once()
    values = []
    for (tensor, leaf, _), where, parts in zip(destinations, places, fetch(requests, options), strict=True):
        if where is _ON_HOST:
            values.append(_on_host(tensor, leaf, parts[0]))
            continue
        array = parts[0] if where is None else _private.assembled(tensor.shape, tensor.dtype, where, parts)
        if tensor.kind is Kind.PRNG_KEY:
            array = _as_key(tensor, array)
        elif where is not None and where is getattr(leaf, "sharding", None):
            array = _private.with_device_layout_of(array, leaf)
        values.append(array)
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


class DeviceChooser:
    """Chooses where each tensor of one load goes, and which regions this process must read for that."""

    def __init__(self, mesh: Any, shard: bool, layouts: LayoutPatterns | None) -> None:
        self.was_asked_to_place = mesh is not None or layouts is not None
        self.has_layouts = layouts is not None
        self.mesh = _private.active_mesh() if mesh is None else _shardings.to_mesh(mesh)
        ours = None if self.mesh is None else _shardings.from_mesh(self.mesh)
        if layouts is not None:
            layouts.require_axes_in(ours)
        self.placer = Placer(ours, jax.device_count(), shard, stack_axes=True)
        self.to_mesh = cache(_shardings.to_mesh)
        self.from_mesh = cache(_shardings.from_mesh)
        self.devices = cache(self._devices)
        self.regions = cache(self._regions)

    def place(self, tensor: TensorRecord, leaf: Any, annotation: Annotation | None) -> Any:
        """A sharding, the host, or None for JAX's default device."""
        if tensor.source.dtype == dtypes.UNKNOWN:
            with reading(tensor.name):
                tensor.source.check_size()  # which says why it cannot be read
        if tensor.kind in (Kind.SCALAR, Kind.STR, Kind.BYTES) or not _jax_can_hold(tensor):
            return _ON_HOST
        if isinstance(leaf, np.ndarray | np.generic) and not self.was_asked_to_place:
            return _ON_HOST
        _private.require_dtype(tensor)
        own = getattr(leaf, "sharding", None)
        mesh = self.mesh
        if isinstance(own, NamedSharding) and isinstance(own.mesh, jax.sharding.AbstractMesh):
            if not own.mesh.empty:
                mesh = self._concrete(own.mesh)
                # `jax.eval_shape` under a mesh calls replicated whatever it was told nothing of.
                if any(own.spec) or not (annotation or self.has_layouts):
                    return NamedSharding(mesh, own.spec, memory_kind=own.memory_kind)
        elif own is not None and (_private.is_committed(leaf) or own.num_devices > 1):
            return own
        elif own is not None and not self.was_asked_to_place:
            return None  # an array that nobody placed stays free to move
        if annotation is not None and annotation.mesh is not None:
            mesh = self._concrete(annotation.mesh)
        return self._by_layout(tensor, annotation, mesh)

    def _concrete(self, mesh: Any) -> Any:
        if isinstance(mesh, jax.sharding.AbstractMesh) and self.mesh and self.mesh.shape == mesh.shape:
            return self.mesh
        return self.to_mesh(mesh)

    def _by_layout(self, tensor: TensorRecord, annotation: Annotation | None, mesh: Any) -> Any:
        ours = None if mesh is None else self.from_mesh(mesh)
        if annotation is not None and ours is not None:
            tensor = replace(tensor, layout=self._annotated(tensor, annotation, ours))
        layout = self.placer.layout(tensor, ours)
        return None if layout is None else _shardings.named(layout, mesh or self.to_mesh(layout.mesh))

    def _annotated(self, tensor: TensorRecord, annotation: Annotation, mesh: Mesh) -> Layout | None:
        spec = [_shardings.axes_of(entry) for entry in annotation.spec]
        if len(spec) > len(tensor.shape):  # Adafactor's rows and columns come in their weight's box
            return tensor.layout
        for axis in chain.from_iterable(spec):
            if axis not in mesh.axis_names:
                self.placer.note(tensor, f"the target's axis {axis!r} is not in the mesh, nor in Flax's axis rules")
                return tensor.layout
        return Layout(mesh, spec)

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
