"""Which inputs and outputs of two traces are the same."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from bridge.core.regions import Shape
from bridge.migration.by_dataflow.structure import Structure
from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.operations import GatherOp, Op, OpaqueOp, Value, WindowOp
from bridge.migration.trace.program import Port, Program
from bridge.migration.trace.traces import Traced
from bridge.migration.trace.weight_use import WeightRole


class Paired(NamedTuple):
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
    sources, targets = list(sources), list(targets)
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
    for start in (1, 0) if array.ndim == len(shape) > 1 else ():
        for moved in (np.moveaxis(array, start, -1), np.moveaxis(array, -1, start)):
            if moved.shape == shape:
                return moved
    return None


def telling_inputs(source: Traced, target: Traced) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The traced inputs, except that data which is all one number becomes random: it would hide most faults."""
    ours, theirs = list(source.inputs or ()), list(target.inputs or ())
    random = np.random.default_rng(0)
    data, other_data = _data_inputs(source.graph), _data_inputs(target.graph)
    for port, other in paired(source.program.inputs, target.program.inputs).pairs:
        a, b = source.program.inputs.index(port), target.program.inputs.index(other)
        if port.value not in data or other.value not in other_data or not _are_one_number(ours[a], theirs[b]):
            continue
        rows = min(data[port.value], other_data[other.value])
        drawn = random.integers(0, rows, ours[a].shape) if rows else random.normal(size=ours[a].shape)
        if not rows and ours[a].dtype.kind in "iub":
            drawn = random.integers(0, 2 if ours[a].dtype.kind == "b" else 128, ours[a].shape)
        drawn = drawn.astype(ours[a].dtype)
        if (moved := laid_out_as(drawn, theirs[b].shape)) is not None:
            ours[a], theirs[b] = drawn, moved.astype(theirs[b].dtype)
    return ours, theirs


def _are_one_number(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype.kind in "OSU" or b.dtype.kind in "OSU" or min(a.size, b.size) == 0:
        return False
    return bool((a == a.flat[0]).all() and (b == a.flat[0]).all())


def _data_inputs(graph: LayerGraph) -> dict[Value, int]:
    """The values that a first layer reads, unlike masks. For an index, with the rows of its table; else 0."""
    program = graph.program
    first_reads = [node.calls[0].data for node in graph.kernels if not node.parents]
    found = dict.fromkeys(_upstream(program, first_reads, stop_at=(GatherOp,)), 0)
    for node in graph.others:
        if node.role is WeightRole.TABLE:
            rows = prod(node.place.shape) // node.width
            for value in _upstream(program, [call.data for call in node.calls], stop_at=(OpaqueOp, WindowOp)):
                found[value] = min(found.get(value) or rows, rows)
    return found


def _upstream(program: Program, values: Iterable[Value | None], stop_at: tuple[type[Op], ...]) -> set[Value]:
    due = [value for value in values if value is not None]
    seen = set(due)
    while due:
        op = program.op_of.get(due.pop())
        if op is not None and not isinstance(op, stop_at):
            due += [value for value in op.inputs if value not in seen]
            seen.update(op.inputs)
    return seen
