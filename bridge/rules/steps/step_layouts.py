"""What becomes of a tensor's layout when a rule step changes its axes."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import Any

from bridge.core.layout import Layout, split_axes
from bridge.core.regions import Shape
from bridge.reads import shard_regions


def rearranged(layout: Layout | None, ndim: int, change: Callable[[list[Any]], list[Any]]) -> Layout | None:
    """`change` is given the mesh axes of each dimension."""
    return None if layout is None else Layout(layout.mesh, change(split_axes(layout, ndim)))


def reshaped(layout: Layout, old: Shape, new: Shape) -> Layout:
    """Among axes that hold the same elements, each mesh axis goes to the first new one that it divides."""
    old_spec = split_axes(layout, len(old))
    spec: list[list[str]] = [[] for _ in new]
    left = list(new)
    for before, after in shard_regions.axis_groups(old, new):
        for mesh_axis in chain.from_iterable(old_spec[before]):
            size = layout.mesh.axes[mesh_axis]
            fitting = [axis for axis in range(len(new))[after] if left[axis] > 1 and left[axis] % size == 0]
            if fitting:
                spec[fitting[0]].append(mesh_axis)
                left[fitting[0]] //= size
    return Layout(layout.mesh, spec)
