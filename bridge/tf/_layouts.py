"""DTensor layouts to and from ours."""

from __future__ import annotations

import re
from typing import Any

import tensorflow as tf
from tensorflow.experimental import dtensor

from bridge.core.errors import BridgeError
from bridge.core.layout import Layout, Mesh, moved, shrunk
from bridge.core.regions import Region, Shape
from bridge.core.user_warnings import warn
from bridge.transfer.placement import one_axis_each

_RESERVED = ("scalar", "unsharded", "match", "any")


def from_dtensor(layout: Any) -> Layout:
    """Describes a DTensor layout with no devices.

    Args:
        layout: A `dtensor.Layout`.

    Returns:
        The layout.
    """
    if layout.is_single_device():
        return Layout(Mesh(), ())
    specs = layout.sharding_specs
    if layout.to_string().startswith("parted:") or not set(specs) <= {dtensor.UNSHARDED, *layout.mesh.dim_names}:
        raise BridgeError(f"the layout {specs} is parted or unresolved, so its shards are not one tensor. Relayout it")
    return Layout(from_mesh(layout.mesh), [None if spec == dtensor.UNSHARDED else spec for spec in specs])


def to_dtensor(layout: Layout, mesh: Any = None) -> Any:
    """Puts a layout on TF's devices.

    Args:
        layout: The layout.
        mesh: A `dtensor.Mesh` or `bridge.Mesh`, whose axes are matched by name. By default the layout's own, shrunk
            to the devices present.

    Returns:
        The `dtensor.Layout`.
    """
    if mesh is None and not layout.mesh.shape:
        return dtensor.Layout.from_device(local_devices()[0])
    devices = to_mesh(shrunk(layout.mesh, device_count()) if mesh is None else mesh)
    layout, reasons = moved(layout, from_mesh(devices))
    layout, stacked = one_axis_each(layout)
    if stacked:
        raise BridgeError(
            f"DTensor splits a dimension over one mesh axis; this layout splits one over {' and '.join(stacked[0])}. "
            "Use a mesh where those are one axis; bridge.tf.load takes the nearest layout by itself"
        )
    if reasons:
        warn(f"The DTensor layout is replicated along axes that the layout splits: {'; '.join(reasons)}")
    return on_mesh(layout, devices)


def on_mesh(layout: Layout, mesh: Any) -> Any:
    """Axes go by position, since `mesh` may have had to rename them."""
    names = dict(zip(layout.mesh.axis_names, mesh.dim_names, strict=True))
    return dtensor.Layout([dtensor.UNSHARDED if axis is None else names[str(axis)] for axis in layout.spec], mesh)


def from_mesh(mesh: Any) -> Mesh:
    return Mesh(mesh.dim_names, mesh.shape())


def _is_safe(axis: str) -> bool:
    """TF crashes the process on some other names, so they must never reach it."""
    return re.fullmatch(r"[A-Za-z0-9_]+", axis) is not None and axis not in _RESERVED


def with_safe_names(mesh: Mesh) -> Mesh:
    names = [
        axis if _is_safe(axis) else f"axis{n}_{re.sub('[^A-Za-z0-9]', '_', axis)}"
        for n, axis in enumerate(mesh.axis_names)
    ]
    if tuple(names) != mesh.axis_names:
        warn(f"DTensor cannot take the axis names {mesh.axis_names}, so the mesh has {tuple(names)}")
    return Mesh(names, mesh.shape)


def local_devices() -> list[str]:
    found = tf.config.list_logical_devices(dtensor.preferred_device_type())
    return [
        tf.DeviceSpec.from_string(device.name)
        .replace(job=dtensor.job_name(), replica=0, task=dtensor.client_id())
        .to_string()
        for device in found
    ]


def device_count() -> int:
    return int(dtensor.num_global_devices(dtensor.preferred_device_type()))


def to_mesh(mesh: Any) -> Any:
    if isinstance(mesh, dtensor.Mesh):
        return mesh
    if not isinstance(mesh, Mesh):
        raise BridgeError(f"mesh= takes a dtensor.Mesh or a bridge.Mesh, not {type(mesh).__name__}")
    if unsafe := [axis for axis in mesh.axis_names if not _is_safe(axis)]:
        raise BridgeError(
            f"DTensor cannot take the axis name {unsafe[0]!r}: it allows letters, digits and underscores, and reserves "
            f"{', '.join(_RESERVED)}. Rename the axis, or pass a mesh="
        )
    is_distributed = dtensor.num_clients() > 1
    if not mesh.shape or mesh.size > device_count() or (is_distributed and mesh.size != device_count()):
        raise BridgeError(f"the mesh ({mesh}) does not fit TF's {device_count()} devices. Pass a mesh= that does")
    axes = list(mesh.axes.items())
    if is_distributed:
        return dtensor.create_distributed_mesh(axes, device_type=dtensor.preferred_device_type())
    return dtensor.create_mesh(axes, devices=local_devices()[: mesh.size])


def local_positions(mesh: Any) -> list[int]:
    """Where this client's devices are in the mesh, in C order, listed as `pack` and `unpack` list them."""
    positions = []
    for location in mesh.local_device_locations():
        position = 0
        for axis in mesh.dim_names:
            position = position * mesh.dim_size(axis) + location[axis]
        positions.append(position)
    return positions


def local_regions(layout: Any, shape: Shape) -> list[Region]:
    everywhere = from_dtensor(layout).regions(shape)
    return everywhere if layout.is_single_device() else [everywhere[at] for at in local_positions(layout.mesh)]
