"""Which inputs and outputs of two traces are the same."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge.core.regions import Shape
from bridge.migration.by_dataflow.structure import Structure
from bridge.migration.trace.input_kinds import InputKind, input_uses
from bridge.migration.trace.program import Port
from bridge.migration.trace.traces import Traced


class Paired(NamedTuple):
    """The ports of two programs, in pairs and alone."""

    sure: list[tuple[Port, Port]]
    guessed: list[tuple[Port, Port]]  # named on one side and not, or otherwise, on the other
    source_only: list[Port]
    target_only: list[Port]

    @property
    def pairs(self) -> list[tuple[Port, Port]]:
        return [*self.sure, *self.guessed]


def paired(sources: Sequence[Port], targets: Sequence[Port], key: Callable[[Port], Hashable] | None = None) -> Paired:
    """By name, or by position where neither side has names. The order of names says little, so `key` goes first."""
    if not any(map(_is_named, (*sources, *targets))):
        sure = list(zip(sources, targets, strict=False))
        return Paired(sure, [], list(sources[len(sure) :]), list(targets[len(sure) :]))
    sources = list(sources)
    targets = list(targets)
    sure = _take_alike(sources, targets, lambda port: port.label if _is_named(port) else None)
    if len(sources) == len(targets) == 1:
        sure.append((sources.pop(), targets.pop()))
    guessed = _take_alike(sources, targets, key) if key else []
    if len(sources) == len(targets) or not sure:
        while sources and targets:
            guessed.append((sources.pop(0), targets.pop(0)))
    return Paired(sure, guessed, sources, targets)


def _is_named(port: Port) -> bool:
    return any(character.isalpha() for character in port.label)


def _take_alike(sources: list[Port], targets: list[Port], key: Callable[[Port], Hashable]) -> list[tuple[Port, Port]]:
    """Removes and returns the pairs that alone have their key."""
    groups: dict[Hashable, tuple[list[Port], list[Port]]] = defaultdict(lambda: ([], []))
    for side, own in enumerate((sources, targets)):
        for port in own:
            groups[key(port)][side].append(port)
    pairs = [(a[0], b[0]) for found, (a, b) in groups.items() if found is not None and len(a) == len(b) == 1]
    for source, target in pairs:
        sources.remove(source)
        targets.remove(target)
    return pairs


def outputs_of(structure: Structure) -> Paired:
    """Outputs whose names do not say go by the kernels that make them."""
    makers = {
        id(port): structure.numbers(graph.frontiers.get(port.value, ())) or None
        for graph in (structure.source, structure.target)
        for port in graph.program.outputs
    }
    return paired(structure.source.program.outputs, structure.target.program.outputs, lambda port: makers[id(port)])


def as_numbers(array: Any) -> np.ndarray:
    found = np.asarray(array)
    return found if found.dtype == object else found.astype(np.promote_types(found.dtype, np.float32), copy=False)


def laid_out_as(array: np.ndarray, shape: Shape) -> np.ndarray | None:
    """With channels moved between first and last, or axes of size one added or dropped, if that gives the shape."""
    if [size for size in array.shape if size != 1] == [size for size in shape if size != 1]:
        return array.reshape(shape)
    if array.ndim != len(shape) or array.ndim < 2:
        return None
    for start in (1, 0):
        for moved in (np.moveaxis(array, start, -1), np.moveaxis(array, -1, start)):
            if moved.shape == shape:
                return moved
    return None


def telling_inputs(source: Traced, target: Traced) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The traced inputs, except that data which is all one number becomes random: it would hide most faults."""
    ours = list(source.inputs or ())
    theirs = list(target.inputs or ())
    random = np.random.default_rng(0)
    for port, other in paired(source.program.inputs, target.program.inputs).pairs:
        here = source.program.inputs.index(port)
        there = target.program.inputs.index(other)
        if not _are_one_number(ours[here], theirs[there]):
            continue
        uses = input_uses(source.graph, source.inputs or ())[here], input_uses(target.graph, target.inputs or ())[there]
        if all(use.kind in (InputKind.DATA, InputKind.INDICES) for use in uses):
            drawn = _drawn_like(ours[here], min(use.rows for use in uses), random)
            if (moved := laid_out_as(drawn, theirs[there].shape)) is not None:
                ours[here] = drawn
                theirs[there] = moved.astype(theirs[there].dtype)
    return ours, theirs


def _drawn_like(array: np.ndarray, rows: int, random: np.random.Generator) -> np.ndarray:
    """Indices into a table of so many rows, if any. They leave out 0, which often means padding."""
    if rows:
        return random.integers(1 if rows > 2 else 0, rows, array.shape).astype(array.dtype)
    if array.dtype.kind in "iub":
        return random.integers(0, 2 if array.dtype.kind == "b" else 128, array.shape).astype(array.dtype)
    return random.normal(size=array.shape).astype(array.dtype)


def _are_one_number(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype.kind in "OSU" or b.dtype.kind in "OSU" or min(a.size, b.size) == 0:
        return False
    return bool((a == a.flat[0]).all() and (b == a.flat[0]).all())
