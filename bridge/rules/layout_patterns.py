"""`layouts=`: patterns that give layouts to the tensors of a checkpoint that records none."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, MismatchError, some
from bridge.core.layout import Layout, Mesh, shard_shape, split_axes
from bridge.core.tensor import TensorRecord
from bridge.core.user_warnings import warn
from bridge.keras_model import object_paths
from bridge.rules import slot_trees

Spellings = dict[TensorRecord, list[str]]  # one way of naming the tensors
_WHAT_IT_TAKES = "layouts= is a LayoutMap of Keras or tf-keras, or a list of (regular expression, spec)"


@dataclass(frozen=True)
class LayoutPatterns:
    """Patterns in order, and their library's own way of matching and of choosing among them."""

    matchers: Mapping[str, Callable[[str], object]]  # each gives None for a name that its pattern does not match
    layout_for: Callable[[str], Layout]
    go_by_object_paths: bool = False
    unsized_axes: tuple[str, ...] = ()  # of bare specs, which take their sizes from the mesh of a load

    def applied(self, checkpoint: CheckpointRecord) -> CheckpointRecord:
        """A slot gets its weight's layout. A tensor that nothing matches keeps its own."""
        weight_of = {}
        for tensor, slot in slot_trees.find(checkpoint).items():
            if slot.variable in checkpoint.by_name:
                weight_of[tensor] = checkpoint[slot.variable]
        weights = [tensor for tensor in checkpoint.tensors if tensor.shape and tensor not in weight_of]
        layouts = self._layouts(weights, checkpoint.path)
        for tensor, weight in weight_of.items():
            if weight in layouts and weight.shape == tensor.shape:
                layouts[tensor] = layouts[weight]
        tensors = [replace(tensor, layout=layouts.get(tensor, tensor.layout)) for tensor in checkpoint.tensors]
        return replace(checkpoint, tensors=tensors)

    def require_axes_in(self, mesh: Mesh | None) -> None:
        if self.unsized_axes and mesh is None:
            raise BridgeError("the specs of layouts= do not say how large their axes are. Pass mesh= too")
        if mesh is not None and (unknown := [axis for axis in self.unsized_axes if axis not in mesh.axis_names]):
            raise BridgeError(f"layouts= names the axis {unknown[0]!r}, which the mesh ({mesh}) lacks. Rename it")

    def _layouts(self, weights: Sequence[TensorRecord], path: str) -> dict[TensorRecord, Layout]:
        layouts = {}
        problems = []
        for tensor, name in self._matched_names(weights, path).items():
            given = self.layout_for(name)
            spec = split_axes(given, len(tensor.shape))
            layouts[tensor] = Layout(given.mesh, spec[: len(tensor.shape)])
            if any(spec[len(tensor.shape) :]) or shard_shape(layouts[tensor], tensor.shape) is None:
                split = given.spec if self.unsized_axes else given
                problems.append((tensor.name, f"{tensor.signature} cannot be split as {split}   (narrow the pattern)"))
        if problems:
            raise MismatchError(f"layouts= does not fit {path}", problems)
        return layouts

    def _matched_names(self, weights: Sequence[TensorRecord], path: str) -> dict[TensorRecord, str]:
        """Each pattern goes by the first kind of name in which it finds anything, so no alias widens its reach."""
        kinds = object_paths.of(weights) if self.go_by_object_paths else []
        kinds.append({tensor: [tensor.name] for tensor in weights})
        kinds.append({tensor: list(tensor.aliases) for tensor in weights})
        matched: dict[TensorRecord, str] = {}
        idle = []
        for pattern, matcher in self.matchers.items():
            hits = _first_hits(matcher, kinds)
            matched = hits | matched
            if not hits:
                idle.append(repr(pattern))
        if idle:
            warn(f"in layouts=, {some(idle)} matches no weight of {path}. `ckpt-bridge ls --aliases` shows their names")
        return matched


def _first_hits(matcher: Callable[[str], object], kinds: Iterable[Spellings]) -> dict[TensorRecord, str]:
    hits: dict[TensorRecord, str] = {}
    for spellings in kinds:
        for tensor, names in spellings.items():
            for name in names:
                if matcher(name) is not None:
                    hits.setdefault(tensor, name)
        if hits:
            break
    return hits


def parse(layouts: Any) -> LayoutPatterns:
    """A LayoutMap is known by its attributes, so that no framework is imported."""
    if hasattr(layouts, "get_default_mesh"):
        return replace(_of_layout_map(layouts, layouts.get_default_mesh(), _of_dtensor), go_by_object_paths=True)
    if hasattr(layouts, "device_mesh"):
        return _of_layout_map(layouts, layouts.device_mesh, _of_keras)
    try:
        return _of_pairs(layouts.items() if isinstance(layouts, Mapping) else layouts)
    except (TypeError, ValueError, re.error) as error:
        raise BridgeError(f"{_WHAT_IT_TAKES}: {error}") from error


def _of_layout_map(layout_map: Any, mesh: Any, convert: Callable[[Any], Layout]) -> LayoutPatterns:
    """The library does the matching, since Keras, tf-keras and their releases each do it in their own way."""
    matchers = {}
    for pattern in layout_map:
        alone = type(layout_map)(mesh)
        alone[pattern] = layout_map[pattern]
        matchers[pattern] = alone.__getitem__

    def layout_for(name: str) -> Layout:
        try:
            return convert(layout_map[name])
        except ValueError as error:  # Keras takes no name that two patterns match
            raise BridgeError(f"layouts= is refused by its own library: {error}") from error

    return LayoutPatterns(matchers, layout_for)


def _of_dtensor(layout: Any) -> Layout:
    mesh = Mesh(layout.mesh.dim_names, layout.mesh.shape())
    return Layout(mesh, [None if axis == "unsharded" else axis for axis in layout.sharding_specs])


def _of_keras(layout: Any) -> Layout:
    return Layout(Mesh(layout.device_mesh.axis_names, layout.device_mesh.shape), layout.axes)


def _of_pairs(pairs: Iterable[tuple[Any, Any]]) -> LayoutPatterns:
    """A pattern may match anywhere in a name, and the first that does wins."""
    specs = [(re.compile(pattern), _sized_or_bare(spec)) for pattern, spec in pairs]
    axes: dict[str, int] = {}
    for _, spec in specs:
        if not isinstance(spec, Layout):
            axes |= {axis: 1 for entry in spec for axis in entry}
    layouts = [(regex, spec if isinstance(spec, Layout) else Layout(Mesh(axes), spec)) for regex, spec in specs]

    def layout_for(name: str) -> Layout:
        return next(layout for regex, layout in layouts if regex.search(name))

    return LayoutPatterns({regex.pattern: regex.search for regex, _ in layouts}, layout_for, unsized_axes=tuple(axes))


def _sized_or_bare(spec: Any) -> Layout | list[tuple[str, ...]]:
    """A layout of any library, or else the axes of each dimension."""
    if isinstance(spec, Layout):
        return spec
    if hasattr(spec, "sharding_specs"):
        return _of_dtensor(spec)
    if hasattr(spec, "mesh"):  # a NamedSharding
        return Layout(Mesh(dict(spec.mesh.shape)), spec.spec)
    if isinstance(spec, str):
        raise ValueError(f"a spec has an entry for each dimension, like (None, {spec!r})")
    entries: list[tuple[str, ...]] = []
    for entry in spec or ():
        if entry in (None, "-", "unsharded"):
            entries.append(())
        else:
            entries.append((entry,) if isinstance(entry, str) else tuple(entry))
    return entries
