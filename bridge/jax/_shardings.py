"""JAX shardings to and from layouts. Only positions in a mesh count, never device ids."""

from __future__ import annotations

from math import prod
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from bridge.core.errors import BridgeError
from bridge.core.layout import Layout, Mesh, moved, shrunk, split_axes
from bridge.core.regions import Region, Shape
from bridge.core.user_warnings import warn
from bridge.jax import _private


def from_sharding(sharding: Sharding, ndim: int) -> Layout:
    """Describes a JAX sharding with no devices. Axis types and memory kinds are not kept.

    Args:
        sharding: A `NamedSharding`, or any sharding that replicates.
        ndim: The array's number of dimensions.

    Returns:
        The layout.
    """
    if not isinstance(sharding, NamedSharding):
        if not sharding.is_fully_replicated:
            raise BridgeError(f"a {type(sharding).__name__} names no mesh axes. Place the array with a NamedSharding")
        return Layout(Mesh({"replica": sharding.num_devices} if sharding.num_devices > 1 else {}), [None] * ndim)
    spec = sharding.spec
    if getattr(spec, "unreduced", None):
        raise BridgeError(f"an array with {spec} holds partial sums, not its values. Reduce it with jax.reshard first")
    entries = list(getattr(spec, "partitions", spec))
    if any(entry is PartitionSpec.UNCONSTRAINED for entry in entries) or any(entries[ndim:]):
        raise BridgeError(f"{spec} does not say where each part of an array of {ndim} dimensions is")
    axes = [axes_of(entry) for entry in entries[:ndim]]
    return Layout(from_mesh(sharding.mesh), [*axes, *[None] * (ndim - len(axes))])


def axes_of(entry: Any) -> list[str]:
    """An entry of a `PartitionSpec` is None, an axis or several."""
    axes = entry if isinstance(entry, tuple) else (entry,)
    return [str(axis) for axis in axes if axis is not None]


def to_sharding(layout: Layout, mesh: jax.sharding.Mesh | Mesh | None = None) -> Sharding:
    """Puts a layout on JAX's devices.

    Args:
        layout: The layout.
        mesh: The mesh, whose axes are matched by name. By default the layout's own, shrunk to the devices present.

    Returns:
        The sharding.
    """
    if mesh is None and not layout.mesh.shape:
        return SingleDeviceSharding(jax.local_devices()[0])
    devices = to_mesh(shrunk(layout.mesh, jax.device_count()) if mesh is None else mesh)
    layout, reasons = moved(layout, from_mesh(devices))
    if reasons:
        warn(f"The sharding is replicated along axes that the layout splits: {'; '.join(reasons)}")
    return named(layout, devices)


def named(layout: Layout, mesh: jax.sharding.Mesh) -> NamedSharding:
    own = {str(axis): axis for axis in mesh.axis_names}
    entries = [tuple(own[axis] for axis in axes) for axes in split_axes(layout)]
    # One axis goes bare, as people write it: older releases of JAX tell P("x") from P(("x",)).
    return NamedSharding(mesh, PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in entries)))


def from_mesh(mesh: Any) -> Mesh:
    return Mesh({str(axis): size for axis, size in mesh.shape.items()})


def to_mesh(mesh: Any) -> jax.sharding.Mesh:
    """Puts one of our meshes, or an abstract one of JAX's, on the first devices."""
    if isinstance(mesh, jax.sharding.Mesh):
        return mesh
    if not isinstance(mesh, Mesh | jax.sharding.AbstractMesh):
        raise BridgeError(f"mesh= takes a jax.sharding.Mesh or a bridge.Mesh, not {type(mesh).__name__}")
    if mesh.size > jax.device_count():
        raise BridgeError(
            f"the mesh {mesh} needs {mesh.size} devices, and JAX has {jax.device_count()}. Use a smaller one"
        )
    devices = _ordered_devices(mesh.shape if isinstance(mesh, Mesh) else tuple(mesh.shape.values()))
    if isinstance(mesh, Mesh):
        return jax.sharding.Mesh(devices, mesh.axis_names)
    return _private.on_devices(mesh, devices)


def _ordered_devices(shape: Shape) -> np.ndarray:
    """As `jax.make_mesh` orders them. On a TPU that follows the wiring, and `jit` takes no arrays in two orders."""
    devices = jax.devices()[: prod(shape)]
    try:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    except (AssertionError, NotImplementedError, ValueError):  # several slices, or a part of one: JAX has no order
        return np.array(devices, object).reshape(shape)


def region_of(index: Any, shape: Shape) -> Region:
    return tuple(part.indices(dim)[:2] for part, dim in zip(index, shape, strict=True))
