"""The pairs of a layer's outputs that a rotary embedding turns into each other.

A rotation is known by what it does, however it is written: on the way from a layer to an attention, it adds up two
different outputs of that layer. So each element on that way is labelled with the output that it comes from.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from bridge.core.log import debug
from bridge.core.regions import Shape
from bridge.migration.trace.operations import (
    BroadcastOp,
    ConcatenateOp,
    ContractionOp,
    ElementwiseOp,
    GatherOp,
    Op,
    OpaqueOp,
    Pointwise,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    Value,
    WindowKind,
    WindowOp,
    applies,
)
from bridge.migration.trace.program import Instruction, Program
from bridge.migration.trace.weight_use import OutputSubset, Use, WeightRole

# For each element of a value, the output of a use that it comes from, or _NONE. It takes no memory along an axis
# that it is broadcast along. Once two outputs have been mixed, the lesser stands for both.
Columns = np.ndarray
_NONE = -1
_MIXING = (Pointwise.ADD, Pointwise.SUBTRACT, Pointwise.COMPLEX)
_MOVING = ("gather", "scatter", "update", "roll")  # in the names of opaque operations that may only move elements
_CODE = 1.25  # added to a column's number, so that neither a zero nor a sum of two passes for one


def record(
    program: Program, uses: Iterable[Use], has_data: Callable[[Value], bool], narrowed: dict[Value, list[OutputSubset]]
) -> None:
    """Fills in each use's `partners`, and adds to `narrowed` the slices that come after a rotation.

    What goes to one attention as its queries or its keys is one portion, however the rotation slices it.
    """
    starts: dict[Value, list[tuple[Use, Sequence[int]]]] = defaultdict(list)
    for use in uses:
        for call in use.calls:
            starts[call.result].append((use, call.output_axes))
    layers = {value for value, found in starts.items() if any(use.role >= WeightRole.TABLE for use, _ in found)}
    attentions = {op for op in program.ops if op.output not in layers and _could_attend(op, has_data)}
    on_the_way = {value for op in attentions for value in op.inputs}
    for op in reversed(program.ops):
        if op.output in on_the_way and op.output not in layers:
            on_the_way.update(op.inputs)
    follower = _ColumnFollower(program, has_data)
    for op in program.ops:
        if op in attentions:
            follower.join_portions(op.inputs)
        if op.output not in on_the_way or (shape := program.shapes[op.output]) is None or 0 in shape:
            continue
        if op.output not in layers:
            follower.follow(op, shape)
        if isinstance(op, SliceOp):
            narrowed.setdefault(op.output, []).extend(follower.turned(op.output))
        for use, axes in starts.get(op.output, ()):
            if prod(shape[axis] for axis in axes) == len(use.outputs) > 1:
                follower.columns[op.output][use] = _numbered(shape, axes)


def _could_attend(op: Op, has_data: Callable[[Value], bool]) -> bool:
    """A product of two activations, or a custom kernel that takes three."""
    if isinstance(op, ContractionOp):
        return all(map(has_data, op.inputs))
    return isinstance(op, OpaqueOp) and sum(map(has_data, op.inputs)) >= 3


class _ColumnFollower:
    """The columns of some values, for each use that they are made from."""

    def __init__(self, program: Program, has_data: Callable[[Value], bool]) -> None:
        self.program = program
        self.has_data = has_data
        self.columns: dict[Value, dict[Use, Columns]] = defaultdict(dict)
        self._constants = dict(program.constants)

    def follow(self, op: Op, shape: Shape) -> None:
        operands = [self.columns[value] for value in op.inputs]
        activations = [found for found in operands if any(use.role is WeightRole.KERNEL for use in found)]
        if len(activations) > 1 and applies(op, Pointwise.MULTIPLY, Pointwise.DIVIDE):
            return  # a gate, or a square
        for use in dict.fromkeys(use for found in operands for use in found):
            result = self._result(op, shape, use, [found.get(use) for found in operands])
            if result is not None:
                self.columns[op.output][use] = np.broadcast_to(result, shape)
            else:
                self.join_portions(op.inputs)

    def turned(self, value: Value) -> Iterator[OutputSubset]:
        """The outputs that a value is made from, of each use that has been turned."""
        for use, columns in self.columns[value].items():
            if use.partners is not None and (present := np.setdiff1d(_compact(columns), [_NONE])).size:
                yield OutputSubset(use, np.union1d(present, use.partners[present]))

    def join_portions(self, values: Iterable[Value]) -> None:
        for value in values:
            for use, portion in self.turned(value):
                use.portions = {key: other for key, other in use.portions.items() if not np.isin(other, portion).any()}
                use.portions[portion.tobytes()] = portion

    def _result(self, op: Op, shape: Shape, use: Use, operands: list[Columns | None]) -> Columns | None:
        """None if the elements cannot be followed."""
        first = next(columns for columns in operands if columns is not None)
        if isinstance(op, ReshapeOp):
            return first.reshape(shape)
        if isinstance(op, TransposeOp):
            return first.transpose(op.order)
        if isinstance(op, SliceOp):
            return first[tuple(op.slices)]
        if isinstance(op, BroadcastOp):
            return first if op.axes is None else _placed(first, op.axes, len(shape))
        if isinstance(op, ConcatenateOp):
            return self._concatenated(op, operands)
        if isinstance(op, ElementwiseOp):
            return self._elementwise(op, use, operands)
        if isinstance(op, ContractionOp):
            return self._multiplied(op, use, operands)
        if _may_only_move(op):
            return self._as_it_runs(op, use, operands)
        return _summed_in_twos(use, first, shape) if isinstance(op, OpaqueOp) else None

    def _concatenated(self, op: ConcatenateOp, operands: list[Columns | None]) -> Columns | None:
        parts = []
        for value, columns in zip(op.inputs, operands, strict=True):
            if (shape := self.program.shapes[value]) is None:
                return None
            parts.append(np.broadcast_to(np.int64(_NONE), shape) if columns is None else columns)
        sizes = np.max([_compact(part).shape for part in parts], axis=0)
        needed = [slice(None if axis == op.axis else size) for axis, size in enumerate(sizes)]
        return np.concatenate([part[tuple(needed)] for part in parts], op.axis)

    def _elementwise(self, op: ElementwiseOp, use: Use, operands: list[Columns | None]) -> Columns | None:
        result, *others = [_compact(columns) for columns in operands if columns is not None]
        for other in others:
            if op.function in _MIXING:
                result = _mixed(use, result, other)
            elif (result != other).any():
                return self._as_it_runs(op, use, operands) if op.function is Pointwise.SELECT else None
        return result

    def _multiplied(self, op: ContractionOp, use: Use, operands: list[Columns | None]) -> Columns | None:
        """By a matrix that takes one or two columns for each result. Unless it is constant, it takes them all."""
        side = 1 if operands[0] is None else 0
        columns = operands[side]
        own = op.labels(side)
        other = op.labels(1 - side)
        summed = [label for label in own if label not in op.result]
        shape = self.program.shapes[op.inputs[1 - side]]
        if columns is None or operands[1 - side] is not None or shape is None:
            return None
        if len(summed) != 1 or summed[0] not in other:
            return None
        made = [label for label in other if label not in own]
        kept = [other.index(label) for label in (*summed, *made)]
        matrix = self._constant(op.inputs[1 - side])
        if matrix is None and shape[kept[0]] > 2:
            return None
        is_taken: Any = np.broadcast_to(True, shape) if matrix is None else np.asarray(matrix) != 0
        is_taken = np.moveaxis(is_taken, kept, range(len(kept))).any(axis=tuple(range(len(kept), len(shape))))
        counts = is_taken.sum(axis=0)
        if counts.max() > 2:
            return None
        rows = np.moveaxis(columns, own.index(summed[0]), -1)
        rows = _compact(rows, but=rows.ndim - 1)
        first = rows[..., is_taken.argmax(axis=0)]
        last = rows[..., len(is_taken) - 1 - is_taken[::-1].argmax(axis=0)]
        result = _mixed(use, np.where(counts > 0, first, _NONE), np.where(counts > 0, last, _NONE))
        labels = [label for label in (*own, *made) if label != summed[0]]
        return result.transpose([labels.index(label) for label in op.result])

    def _as_it_runs(self, op: Op, use: Use, operands: list[Columns | None]) -> Columns | None:
        """Runs the operation on the columns' numbers, to see where it moves them."""
        instruction = self._makers.get(op.output)
        if instruction is None:
            return None
        codes = {}
        for value, columns in zip(op.inputs, operands, strict=True):
            if columns is not None:
                codes[value] = self.program.engine.put(np.where(columns == _NONE, 0, columns + _CODE).astype("f4"))
        arrays = [codes[value] if value in codes else self._constant(value) for value in instruction.inputs]
        result = self._run(instruction, arrays, op.output)
        if result is None:
            return None
        sizes = np.abs(np.asarray(result))
        found = np.where(sizes == 0, _NONE, sizes - _CODE)
        return found.astype(np.int64) if np.isin(found, np.arange(_NONE, len(use.outputs))).all() else None

    def _constant(self, value: Value) -> Any:
        """None if it depends on a weight or an input."""
        if value not in self._constants and not self.has_data(value) and (instruction := self._makers.get(value)):
            self._constants[value] = self._run(instruction, list(map(self._constant, instruction.inputs)), value)
        return self._constants.get(value)

    def _run(self, instruction: Instruction, arrays: Sequence[Any], output: Value) -> Any:
        if any(array is None for array in arrays):
            return None
        try:
            with self.program.engine.context():
                return instruction.run(*arrays)[instruction.outputs.index(output)]
        except Exception as error:  # a framework refuses float32 in place of another type as it chooses
            debug(f"a rotary embedding cannot be followed: {error}")
            return None

    @cached_property
    def _makers(self) -> dict[Value, Instruction]:
        return {value: instruction for instruction in self.program.instructions for value in instruction.outputs}


def _may_only_move(op: Op) -> bool:
    if isinstance(op, OpaqueOp):
        return any(word in op.name.lower() for word in _MOVING)
    return isinstance(op, GatherOp) or (isinstance(op, WindowOp) and op.kind is WindowKind.PAD)


def _mixed(use: Use, first: Columns, second: Columns) -> Columns:
    """The columns of a sum of two values. Where those are different ones, they are recorded as partners."""
    first, second = np.broadcast_arrays(first, second)
    low, high = np.minimum(first, second), np.maximum(first, second)
    is_pair = (low != _NONE) & (low != high)
    if is_pair.any():
        if use.partners is None:
            use.partners = np.arange(len(use.outputs))
        use.partners[low[is_pair]] = high[is_pair]
        use.partners[high[is_pair]] = low[is_pair]
    return np.asarray(np.where(low == _NONE, high, low))


def _summed_in_twos(use: Use, columns: Columns, shape: Shape) -> Columns | None:
    """For an operation that takes away a last or second last axis of two, as a sum or a bit cast to complex does."""
    for axis in reversed(range(columns.ndim)[-2:]):
        if columns.shape[axis] == 2 and columns.strides[axis]:
            first, second = np.moveaxis(columns, axis, 0)
            return _mixed(use, _compact(first), _compact(second)) if np.shape(first) == shape else None
    return None


def _numbered(shape: Shape, axes: Sequence[int]) -> Columns:
    sizes = [shape[axis] for axis in axes]
    return np.broadcast_to(_placed(np.arange(prod(sizes)).reshape(sizes), axes, len(shape)), shape)


def _placed(columns: Columns, axes: Sequence[int], rank: int) -> Columns:
    """With its axes at these positions, among others of size one."""
    others = [axis for axis in range(rank) if axis not in axes]
    return np.expand_dims(columns.transpose(np.argsort(axes)), others)


def _compact(columns: Columns, but: int | None = None) -> Columns:
    """With one element along each axis that it is broadcast along."""
    columns = np.asarray(columns)
    parts = [slice(None if stride or axis == but else 1) for axis, stride in enumerate(columns.strides)]
    return np.asarray(columns[tuple(parts)])
