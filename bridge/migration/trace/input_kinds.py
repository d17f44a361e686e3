"""What each input of a traced model is: data, indices into a table, a mask or lengths."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from math import prod
from typing import NamedTuple

import numpy as np

from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.operations import GatherOp, Op, OpaqueOp, Value, WindowOp
from bridge.migration.trace.program import Program
from bridge.migration.trace.weight_use import WeightRole


class InputKind(Enum):
    """What an input's values mean, and so which others would be valid."""

    DATA = auto()  # any numbers
    INDICES = auto()
    MASK = auto()
    LENGTHS = auto()  # of the sequences in a batch
    OTHER = auto()


class InputUse(NamedTuple):
    """How a model reads one input."""

    kind: InputKind
    rows: int = 0  # of the smallest table that it indexes


def input_uses(graph: LayerGraph, arrays: Sequence[np.ndarray]) -> list[InputUse]:
    program = graph.program
    first_reads = [node.calls[0].data for node in graph.kernels if not node.parents]
    data = upstream(program, first_reads if graph.kernels else [port.value for port in program.outputs], (GatherOp,))
    rows = _table_rows(graph)
    sequences = []  # the inputs that a mask or lengths could be about
    for port, array in zip(program.inputs, arrays, strict=True):
        is_ids = port.value in rows or (array.dtype.kind in "iu" and not _is_binary(array))
        if array.ndim > 2 or (array.ndim == 2 and is_ids):
            sequences.append(array)
    found = []
    for port, array in zip(program.inputs, arrays, strict=True):
        others = [other for other in sequences if other is not array]
        if array.dtype.kind in "OSU":
            found.append(InputUse(InputKind.OTHER))
        elif port.value in rows and array.dtype.kind != "b":
            found.append(InputUse(InputKind.INDICES, rows[port.value]))
        elif any(_is_mask_of(array, other) for other in others):
            found.append(InputUse(InputKind.MASK))
        elif any(_is_lengths_of(array, other) for other in others):
            found.append(InputUse(InputKind.LENGTHS))
        else:
            found.append(InputUse(InputKind.DATA if port.value in data else InputKind.OTHER))
    return found


def _is_binary(array: np.ndarray) -> bool:
    return bool(((array == 0) | (array == 1)).all())


def _is_mask_of(array: np.ndarray, sequence: np.ndarray) -> bool:
    if array.ndim < 2 or not _is_binary(array):
        return False
    if array.shape == sequence.shape[:2]:
        return True
    is_one_channel = array.shape == (*sequence.shape[:2], 1) and sequence.shape != array.shape
    is_for_attention = array.dtype.kind in "iub" or array.ndim > sequence.ndim
    return is_one_channel or (is_for_attention and array.shape[-1] == sequence.shape[1])


def _is_lengths_of(array: np.ndarray, sequence: np.ndarray) -> bool:
    if array.dtype.kind not in "iu" or array.shape != sequence.shape[:1]:
        return False
    return bool(((array > 0) & (array <= sequence.shape[1])).all())


def _table_rows(graph: LayerGraph) -> dict[Value, int]:
    found: dict[Value, int] = {}
    for node in graph.others:
        if node.role is WeightRole.TABLE:
            rows = prod(node.place.shape) // node.width
            for value in upstream(graph.program, [call.data for call in node.calls], (OpaqueOp, WindowOp)):
                found[value] = min(found.get(value, rows), rows)
    return found


def upstream(program: Program, values: Iterable[Value | None], stop_at: tuple[type[Op], ...] = ()) -> set[Value]:
    """The values, and all that they are made from, short of the operands of some kinds of operation.

    A lookup that is among those stops only the way to its indices.
    """
    due = [value for value in values if value is not None]
    seen = set(due)
    while due:
        op = program.op_of.get(due.pop())
        if op is None:
            continue
        operands = op.inputs
        if isinstance(op, stop_at):
            operands = operands[:1] if isinstance(op, GatherOp) else ()
        due += [value for value in operands if value not in seen]
        seen.update(operands)
    return seen
