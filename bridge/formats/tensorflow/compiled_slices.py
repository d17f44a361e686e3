"""The positions that a call which JAX compiled takes of its data. It works them out from integers and sizes."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from itertools import chain

from bridge.core import limits
from bridge.formats.tensorflow.compiled_program import CompiledProgram, CompiledValue
from bridge.keras_model.taken_positions import Taken

_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_MOST = 4096  # positions in a list that is worked out


class CompiledIntegers:
    """The short lists that are made of constants and sizes. A size that is not known counts as 0."""

    def __init__(self, program: CompiledProgram) -> None:
        self.program = program
        self._made: dict[CompiledValue, list[int]] = {}
        for value in program.made:
            if found := self._worked_out(value):
                self._made[value] = found

    def of(self, value: CompiledValue) -> list[int]:
        """Empty for any other value."""
        if value.integers is None:
            return self._made.get(value, [])
        return value.integers.read().reshape(-1).tolist() if max(value.integers.shape, default=1) <= limits.RANK else []

    def _worked_out(self, value: CompiledValue) -> list[int]:
        if value.kind == "get_dimension_size":
            return [0]
        if value.kind == "iota":
            return list(range(min(max(self.program.shape(value), default=0), _MOST)))
        operands = list(map(self.of, value.operands))
        if value.kind == "select" and len(operands) == 3 and operands[1]:  # it wraps a negative position around
            return operands[2]
        if value.kind == "clamp" and len(operands) == 3:  # it keeps a slice inside its axis
            return operands[1]
        if value.kind == "concatenate" and all(operands):
            return [integer for operand in operands for integer in operand][:_MOST]
        if value.kind in _ARITHMETIC and len(operands) == 2 and all(operands):
            count = max(map(len, operands))
            found = map(_ARITHMETIC[value.kind], *(_for_each(operand, count) for operand in operands))
            return [integer for integer in found if integer.bit_length() < 64]
        return []

    def taken_by(self, value: CompiledValue) -> list[Taken]:
        """Of the axes that an operation takes a part of."""
        if not value.kind.endswith(("slice", "gather")):
            return []
        sizes = self.program.shape(value)
        operands = list(map(self.of, value.operands[1:]))
        settings = [array.reshape(-1).tolist() for array in self.program.arrays(value) if array.dtype.kind == "i"]
        axes: list[Taken] = []
        if value.kind == "slice" and len(settings) == 3:
            stops, starts, strides = settings
            axes = _of_each_axis(starts, stops, strides, sizes)
        elif value.kind == "real_dynamic_slice" and len(operands) == 3:
            axes = _of_each_axis(operands[0], operands[1], operands[2], sizes)
        elif value.kind == "dynamic_slice" and settings and all(operands):
            starts = [start for start, *_ in operands]
            stops = list(map(operator.add, starts, _for_each(settings[0], len(starts))))
            axes = _of_each_axis(starts, stops, [1], sizes)
        elif value.kind.endswith("gather") and operands and len(settings) > 1:
            lengths = operands[1] if len(operands) > 1 else settings[-2]
            axes = _gathered(self._by_axis(value.operands[1], settings[-1]), _for_each(lengths, len(sizes)), sizes)
        return [axis for axis in axes if not axis.is_all]

    def paddings(self, value: CompiledValue) -> list[int]:
        """Before and after each axis."""
        settings = [array.reshape(-1).tolist() for array in self.program.arrays(value)]
        amounts = list(map(self.of, value.operands[2:4])) if value.kind == "dynamic_pad" else settings[:2][::-1]
        rank = len(self.program.shape(value))
        sides = [_for_each(side, rank) for side in amounts]
        return list(chain.from_iterable(zip(*sides, strict=False)))

    def _by_axis(self, index: CompiledValue, axes: list[int]) -> dict[int, list[int]]:
        """The positions that a gather has on each of its axes."""
        if len(axes) == 1:
            return {axes[0]: self.of(index)}
        if index.kind == "concatenate" and len(index.operands) == len(axes):
            return dict(zip(axes, map(self.of, index.operands), strict=True))
        starts = _for_each(self.of(index), len(axes))
        return {axis: [start] for axis, start in zip(axes, starts, strict=True)} if len(starts) == len(axes) else {}


def _for_each(integers: list[int], count: int) -> list[int]:
    """A list that repeats one is stored as that."""
    return integers * count if len(integers) == 1 else integers


def _of_each_axis(starts: list[int], stops: list[int], strides: list[int], sizes: Sequence[int]) -> list[Taken]:
    return list(map(Taken, *(_for_each(bound, len(sizes)) for bound in (starts, stops, strides)), sizes))


def _gathered(positions: Mapping[int, list[int]], lengths: list[int], sizes: Sequence[int]) -> list[Taken]:
    """A slice with a stride lists its positions. Any other list is one of ids."""
    found = []
    for axis, starts in positions.items():
        strides = set(map(operator.sub, starts[1:], starts))
        if not (starts and 0 <= axis < len(lengths) == len(sizes)):
            continue
        if len(starts) == 1:
            found.append(Taken(starts[0], starts[0] + lengths[axis], 1, sizes[axis]))
        elif len(strides) == 1 and min(strides) > 1:
            found.append(Taken(starts[0], 0, min(strides), sizes[axis]))
    return found
