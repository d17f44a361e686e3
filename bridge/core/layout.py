"""Meshes and layouts that name no device."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.regions import Region, Shape

AxisSpec = None | str | tuple[str, ...]


@dataclass(frozen=True, init=False)
class Mesh:
    """Named axes and their sizes. It names no device, and with no axes it is one device.

    Args:
        axis_names: The axes' names, or a mapping of names to sizes.
        shape: The axes' sizes, unless `axis_names` has them.

    Example:
        >>> bridge.Mesh({"x": 4, "y": 2}) == bridge.Mesh(("x", "y"), (4, 2))
        True
    """

    axis_names: tuple[str, ...]
    shape: tuple[int, ...]

    def __init__(self, axis_names: Mapping[str, int] | Sequence[str] = (), shape: Sequence[int] = ()) -> None:
        sizes = tuple(axis_names.values() if isinstance(axis_names, Mapping) else shape)
        names = tuple(axis_names)
        if len(set(names)) != len(names) or len(names) != len(sizes) or not all(isinstance(n, str) for n in names):
            raise BridgeError(f"a mesh needs one distinct name, a string, for each size; got {names} and {sizes}")
        if not all(hasattr(size, "__index__") and size > 0 for size in sizes):
            raise BridgeError(f"a mesh's sizes must be positive integers; got {sizes}")
        object.__setattr__(self, "axis_names", names)
        object.__setattr__(self, "shape", tuple(map(int, sizes)))

    @property
    def size(self) -> int:
        """The number of devices."""
        return prod(self.shape)

    @property
    def axes(self) -> dict[str, int]:
        """Each axis's size, by its name."""
        return dict(zip(self.axis_names, self.shape, strict=True))

    def to_json(self) -> dict[str, Any]:
        """Returns the mesh as a dict that `json.dumps` takes."""
        return {"axis_names": list(self.axis_names), "shape": list(self.shape)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Mesh:
        """Returns the mesh that `data`, a result of `to_json`, describes."""
        return cls(data["axis_names"], data["shape"])

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.axes.items()) or "one device"


@dataclass(frozen=True, init=False)
class Layout:
    """How a tensor is split over a mesh.

    Args:
        mesh: The mesh.
        spec: For each dimension: None, the mesh axis that splits it, or several axes, the major one first.

    Example:
        >>> bridge.Layout(bridge.Mesh({"x": 2}), ["x", None]).regions((4, 3))
        [((0, 2), (0, 3)), ((2, 4), (0, 3))]
    """

    mesh: Mesh
    spec: tuple[AxisSpec, ...]

    def __init__(self, mesh: Mesh, spec: Iterable[str | Sequence[str] | None]) -> None:
        groups = [_axes(entry) for entry in spec]
        used = [axis for group in groups for axis in group]
        if len(set(used)) != len(used) or not set(used) <= set(mesh.axis_names):
            raise BridgeError(f"a layout may use each axis of its mesh ({mesh}) once, and no other; got {used}")
        object.__setattr__(self, "mesh", mesh)
        object.__setattr__(self, "spec", tuple(group[0] if len(group) == 1 else group or None for group in groups))

    def regions(self, shape: Shape) -> list[Region]:
        """Says which part of a tensor each device holds.

        Args:
            shape: The tensor's shape, which the layout must split evenly.

        Returns:
            For each mesh position, in C order, a (start, stop) pair for each dimension.
        """
        return list(_regions(self, shape))

    def to_json(self) -> dict[str, Any]:
        """Returns the layout as a dict that `json.dumps` takes."""
        return {"mesh": self.mesh.to_json(), "spec": [list(e) if isinstance(e, tuple) else e for e in self.spec]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Layout:
        """Returns the layout that `data`, a result of `to_json`, describes."""
        return cls(Mesh.from_json(data["mesh"]), data["spec"])

    def __str__(self) -> str:
        return f"({', '.join('+'.join(axes) or '-' for axes in split_axes(self))}) on {self.mesh}"


def _axes(entry: str | Sequence[str] | None) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def split_axes(layout: Layout, ndim: int = 0) -> list[tuple[str, ...]]:
    """The mesh axes of each dimension, with a short spec padded to `ndim`."""
    return [_axes(entry) for entry in layout.spec] + [()] * (ndim - len(layout.spec))


def shard_shape(layout: Layout, shape: Shape) -> Shape | None:
    """None if the layout does not split this shape evenly."""
    sizes = layout.mesh.axes
    ways = [prod(sizes[axis] for axis in axes) for axes in split_axes(layout, len(shape))]
    if len(ways) != len(shape) or any(dim % count for dim, count in zip(shape, ways, strict=True)):
        return None
    return tuple(dim // count for dim, count in zip(shape, ways, strict=True))


def _regions(layout: Layout, shape: Shape) -> Iterator[Region]:
    shard = shard_shape(layout, shape)
    if shard is None:
        raise BridgeError(f"the layout {layout} does not split the shape {shape} evenly")
    sizes = layout.mesh.axes
    groups = split_axes(layout, len(shape))
    for position in itertools.product(*map(range, layout.mesh.shape)):
        at = dict(zip(sizes, position, strict=True))
        region = []
        for axes, size in zip(groups, shard, strict=True):
            number = 0
            for axis in axes:
                number = number * sizes[axis] + at[axis]
            region.append((number * size, (number + 1) * size))
        yield tuple(region)


def shrunk(mesh: Mesh, devices: int) -> Mesh:
    """The mesh on at most `devices`. Each axis keeps a divisor of its size, so what it split evenly it still does."""
    sizes = [size if size <= 1 << 20 else gcd(size, 1 << 20) for size in mesh.shape]
    while prod(sizes) > devices:
        largest = sizes.index(max(sizes))
        sizes[largest] //= next(n for n in range(2, sizes[largest] + 1) if sizes[largest] % n == 0)
    return Mesh(mesh.axis_names, sizes)


def moved(layout: Layout, mesh: Mesh, shape: Shape | None = None) -> tuple[Layout, list[str]]:
    """The layout on another mesh, with axes matched by name, and the reasons for any that had to be left out."""
    sizes = mesh.axes
    spec, reasons = [], []
    for dim, axes in enumerate(split_axes(layout, len(shape or ()))):
        kept: list[str] = []
        for axis in axes:
            if axis not in sizes:
                if layout.mesh.axes[axis] > 1:
                    reasons.append(f"the mesh has no axis {axis!r}")
            elif shape is not None and shape[dim] % prod(sizes[name] for name in [*kept, axis]):
                reasons.append(f"{axis}={sizes[axis]} does not divide dimension {dim}, of {shape[dim]}")
            else:
                kept.append(axis)
        spec.append(kept)
    return Layout(mesh, spec), reasons


def spread(mesh: Mesh, shape: Shape, stack_axes: bool) -> Layout:
    """Gives each mesh axis, largest first, to the longest dimension that it divides."""
    left = list(shape)
    spec: list[list[str]] = [[] for _ in shape]
    for axis, size in sorted(mesh.axes.items(), key=lambda item: -item[1]):
        fitting = [dim for dim in range(len(shape)) if left[dim] % size == 0 and (stack_axes or not spec[dim])]
        if size > 1 and fitting:
            best = max(fitting, key=left.__getitem__)
            spec[best].append(axis)
            left[best] //= size
    return Layout(mesh, spec)
