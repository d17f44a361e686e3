"""One call of a model, flattened: no functions and no loops, and nothing of either framework but callables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Concatenate, NamedTuple, ParamSpec

import numpy as np

from bridge.core.errors import BridgeError
from bridge.core.regions import Shape
from bridge.migration.trace.operations import BroadcastOp, ConcatenateOp, Op, ReshapeOp, SliceOp, Value

Values = dict[Value, Any]
Details = ParamSpec("Details")
EXACT_IN_BFLOAT16 = 256
_LARGEST_COUNT = 60_000  # float16 holds no more


class Instruction(NamedTuple):
    """One step of running a program, on the framework's own kernels."""

    run: Callable[..., Sequence[Any]]
    inputs: Sequence[Value]
    outputs: Sequence[Value]


class Engine(NamedTuple):
    """The framework that runs a program's instructions."""

    name: str
    put: Callable[[np.ndarray], Any]
    context: Callable[[], AbstractContextManager[Any]]


class Port(NamedTuple):
    """An input or an output of a program."""

    label: str  # its path in the nest of inputs or outputs
    value: Value


class BranchChangedError(BridgeError):
    """A run that would take another branch than the traced one."""

    def __init__(self) -> None:
        super().__init__(
            "the model branches on its values, and with these it takes another path than the one that was traced. "
            "Load the weights into it, trace it again, and check with no rules"
        )


@dataclass(eq=False)
class Program:
    """One call of a model, twice over: as `ops` to analyse, and as `instructions` to run. They share their values."""

    engine: Engine
    shapes: list[Shape | None] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    constants: Values = field(default_factory=dict)
    scalars: dict[Value, float] = field(default_factory=dict)  # the constants that are one number
    weights: dict[str, Value] = field(default_factory=dict)  # by tensor
    carried: list[str] = field(default_factory=list)  # the keys of variables that hold state from call to call
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    guards: list[Value] = field(default_factory=list)  # must be computed, though no output needs them
    rounding: float = float(np.finfo(np.float32).eps)  # of the model's coarsest arithmetic. It is run in float32
    rounded: dict[Value, float] = field(default_factory=dict)  # values that stay so coarse, with their own rounding

    def value(self, shape: Shape | None) -> Value:
        self.shapes.append(shape)
        return len(self.shapes) - 1

    def constant(self, array: Any) -> Value:
        value = self.value(tuple(np.shape(array)))
        self.fix(value, array)
        return value

    def fix(self, value: Value, array: Any) -> None:
        self.constants[value] = array
        if self.shapes[value] is not None and all(dim == 1 for dim in self.shapes[value] or ()):
            try:
                self.scalars[value] = float(np.asarray(array).item())
            except (TypeError, ValueError):
                return  # a key, a string or a handle

    def pass_on_rounding(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        """A constant that is worked out from a coarse one is as coarse."""
        if self.rounded and (unit := max((self.rounded.get(value, 0.0) for value in inputs), default=0.0)):
            self.rounded |= dict.fromkeys(outputs, unit)

    def add(self, op: Op) -> None:
        self.ops.append(op)

    def derive(
        self,
        op_type: Callable[Concatenate[Sequence[Value], Value, Details], Op],
        inputs: Sequence[Value],
        shape: Shape | None,
        /,
        *details: Details.args,
        **named: Details.kwargs,
    ) -> Value:
        """Adds an operation, and returns the new value that it makes."""
        output = self.value(shape)
        self.add(op_type(inputs, output, *details, **named))
        return output

    # Both frameworks have these, and each is made of plainer operations. The array's shape must be known.

    def add_slice(self, array: Value, slices: Sequence[slice], output: Value) -> None:
        """The output may lack or add axes of size one."""
        shape = tuple(len(range(size)[part]) for size, part in zip(self._shape(array), slices, strict=True))
        self.add(ReshapeOp([self.derive(SliceOp, [array], shape, slices)], output))

    def add_item(self, array: Value, axis: int, position: int, output: Value) -> None:
        self.add_slice(array, self._along(array, [axis], slice(position, position + 1)), output)

    def add_split(self, array: Value, axis: int, outputs: Sequence[Value]) -> None:
        start = 0
        for output in outputs:
            stop = start + self._shape(output)[axis]
            self.add(SliceOp([array], output, self._along(array, [axis], slice(start, stop))))
            start = stop

    def add_flip(self, array: Value, axes: Collection[int], output: Value) -> None:
        self.add(SliceOp([array], output, self._along(array, axes, slice(None, None, -1))))

    def add_stack(self, arrays: Sequence[Value], axis: int, output: Value) -> None:
        shape = self._shape(arrays[0])
        parts = [self.derive(ReshapeOp, [array], (*shape[:axis], 1, *shape[axis:])) for array in arrays]
        self.add(ConcatenateOp(parts, output, axis))

    def add_tile(self, array: Value, counts: Sequence[int], output: Value) -> None:
        shape: list[int] = []
        for count, size in zip(counts, self._shape(array), strict=True):
            shape += [count, size]
        repeated = self.derive(BroadcastOp, [array], tuple(shape), range(1, len(shape), 2))
        self.add(ReshapeOp([repeated], output))

    def _shape(self, value: Value) -> Shape:
        return self.shapes[value] or ()

    def _along(self, array: Value, axes: Collection[int], part: slice) -> list[slice]:
        slices = [slice(None)] * len(self._shape(array))
        for axis in axes:
            slices[axis] = part
        return slices

    def prune(self) -> None:
        """Forgets whatever no output depends on."""
        self.ops = _needed(self.ops, {port.value for port in self.outputs}, lambda op: (op.output,))
        needed = {*(port.value for port in self.outputs), *self.guards}
        self.instructions = _needed(self.instructions, needed, lambda instruction: instruction.outputs)
        self.weights = {name: value for name, value in self.weights.items() if value in needed}
        self.constants = {value: array for value, array in self.constants.items() if value in needed}

    def up_to(self, values: Collection[Value]) -> Program:
        """The part that computes these values, as its outputs."""
        part = replace(self, outputs=[Port("", value) for value in values], guards=[])
        part.prune()
        return part

    def run(
        self,
        weights: Mapping[str, np.ndarray],
        inputs: Sequence[np.ndarray],
        keep: Collection[Value] | None = None,
        amendments: Mapping[Value, Callable[[Any], Any]] | None = None,
    ) -> Values:
        """The outputs and the values in `keep`, or all values. An amendment replaces a value as soon as it is made."""
        kept = {*(range(len(self.shapes)) if keep is None else keep), *(port.value for port in self.outputs)}
        with self.engine.context():
            values = dict(self.constants)
            values |= {value: self.engine.put(weights[name]) for name, value in self.weights.items() if value in kept}
            values |= {port.value: self.engine.put(array) for port, array in zip(self.inputs, inputs, strict=True)}
            self.execute(self.instructions, values, weights, kept, amendments)
        return values

    def execute(
        self,
        instructions: Sequence[Instruction],
        values: Values,
        weights: Mapping[str, np.ndarray],
        kept: Collection[Value],
        amendments: Mapping[Value, Callable[[Any], Any]] | None = None,
    ) -> None:
        """Adds to `values`. The framework holds a weight, or any value that is not kept, only while it is needed."""
        amendments = amendments or {}
        last_reader = {value: number for number, (_, needs, _) in enumerate(instructions) for value in needs}
        for number, (run, needs, makes) in enumerate(instructions):
            for value in needs:
                if value not in values:
                    values[value] = self.engine.put(weights[self._tensor_of[value]])
            for value, array in zip(makes, run(*[values[value] for value in needs]), strict=True):
                values[value] = amendments[value](array) if value in amendments else array
            for value in (*needs, *makes):
                if last_reader.get(value, number) == number and value not in kept:
                    values.pop(value, None)

    @cached_property
    def op_of(self) -> dict[Value, Op]:
        return {op.output: op for op in self.ops}

    @cached_property
    def readers(self) -> dict[Value, list[int]]:
        readers = defaultdict(list)
        for number, instruction in enumerate(self.instructions):
            for value in instruction.inputs:
                readers[value].append(number)
        return readers

    @cached_property
    def _tensor_of(self) -> dict[Value, str]:
        return {value: name for name, value in self.weights.items()}


def _needed(items: Sequence[Any], needed: set[Value], outputs_of: Callable[[Any], Sequence[Value]]) -> list[Any]:
    """Adds to `needed` all that those items take."""
    kept = []
    for item in reversed(items):
        if not needed.isdisjoint(outputs_of(item)):
            kept.append(item)
            needed.update(item.inputs)
    return kept[::-1]


def rounding_of(dtype: str) -> float:
    return {"bfloat16": 2.0**-7, "float16": 2.0**-10}.get(dtype, 0.0)


def rounded_counts(array: np.ndarray, dtype: Any) -> np.ndarray | None:
    """What a narrow type makes of positions or ids that it cannot hold. That is a fault, and not a matter of precision.

    None for any other array.
    """
    if array.size < 2 or array.flat[-1] % 1 or not EXACT_IN_BFLOAT16 < array.max() <= _LARGEST_COUNT:
        return None
    return None if (array % 1).any() else array.astype(dtype).astype(np.float32)
