"""Decides the layout of each loaded tensor whose target does not, the same way for both frameworks."""

from __future__ import annotations

from bridge.core.errors import BridgeError
from bridge.core.layout import Layout, Mesh, moved, shrunk, split_axes, spread
from bridge.core.tensor import Kind, TensorRecord
from bridge.core.user_warnings import warn

LARGE_BYTES = 64 << 10  # below this, sharding saves too little to be worth the communication


class Placer:
    """Fits layouts to `mesh`, the caller's. With `stack_axes` off, a dimension gets at most one axis, as in DTensor."""

    def __init__(self, mesh: Mesh | None, devices: int, shard: bool, stack_axes: bool) -> None:
        if shard and mesh is None:
            raise BridgeError("shard=True needs a mesh to shard over; pass mesh= too")
        self.mesh = mesh
        self.devices = devices
        self.shard = shard
        self.stack_axes = stack_axes
        self.compromises: dict[str, list[str]] = {}

    def layout(self, tensor: TensorRecord, targets_mesh: Mesh | None = None) -> Layout | None:
        mesh = targets_mesh or self.mesh
        saved = tensor.layout
        if saved is None or not saved.mesh.shape:
            if mesh is None:
                return None
            if self.shard and tensor.nbytes >= LARGE_BYTES and tensor.kind is Kind.ARRAY:
                return spread(mesh, tensor.shape, self.stack_axes)
            return Layout(mesh, [None] * len(tensor.shape))
        layout, reasons = moved(saved, mesh or shrunk(saved.mesh, self.devices), tensor.shape)
        if not self.stack_axes:
            layout, stacked = one_axis_each(layout)
            reasons += [f"DTensor cannot split one dimension over {' and '.join(axes)}" for axes in stacked]
        for reason in reasons:
            self.note(tensor, reason)
        return layout

    def note(self, tensor: TensorRecord, compromise: str) -> None:
        self.compromises.setdefault(compromise, []).append(tensor.name)

    def warn_once(self) -> None:
        causes = [
            f"{reason} ({names[0]}{f' and {len(names) - 1} more' if names[1:] else ''})"
            for reason, names in self.compromises.items()
        ]
        if causes:
            warn(f"Some tensors are replicated along axes that they were sharded on: {'; '.join(causes[:10])}")


def one_axis_each(layout: Layout) -> tuple[Layout, list[tuple[str, ...]]]:
    """The nearest layout that keeps only the major axis of each dimension, and the groups that this cut short."""
    sizes = layout.mesh.axes
    groups = [tuple(axis for axis in axes if sizes[axis] > 1) or axes[:1] for axes in split_axes(layout)]
    return Layout(layout.mesh, [axes[:1] for axes in groups]), [axes for axes in groups if len(axes) > 1]
