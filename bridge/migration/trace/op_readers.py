"""What both frameworks share in reading their own operations as a program's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from bridge.core.regions import Shape
from bridge.migration.trace.operations import (
    ElementwiseOp,
    OpaqueOp,
    Pointwise,
    RandomOp,
    RankingOp,
    ReshapeOp,
    Value,
)
from bridge.migration.trace.program import Program


class NotInGraphError(Exception):
    """A shape or an index that, with abstract inputs, the graph does not give."""


@dataclass
class FrameworkOp:
    """One application of a framework's operation, with its operands and results as values of a program."""

    program: Program
    name: str
    attributes: Mapping[str, Any]
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def shape(self, value: Value) -> Shape:
        shape = self.program.shapes[value]
        if shape is None:
            raise NotInGraphError
        return shape

    def shaped(self, position: int) -> Value:
        """An operand whose shape must be known."""
        self.shape(self.inputs[position])
        return self.inputs[position]

    def scalar(self, position: int) -> float | None:
        return self.program.scalars.get(self.inputs[position])


AnyOp = TypeVar("AnyOp", bound=FrameworkOp)


class OpReaders(Generic[AnyOp]):
    """For each operation of one framework, the function that adds what it stands for to a program.

    The arguments name those that need no function of the framework's own.
    """

    def __init__(
        self,
        functions: Mapping[Pointwise, str],
        reshapes: str,
        rankings: str,
        stack: str,
        unstack: str,
        is_random: Callable[[str], bool],
    ) -> None:
        self._readers: dict[str, Callable[[AnyOp], None]] = {stack: _stack, unstack: _unstack}
        self._is_random = is_random
        self._functions = {name: function for function, names in functions.items() for name in names.split()}
        self.reads(*self._functions)(self._elementwise)
        self.reads(*reshapes.split())(_reshape)
        self.reads(*rankings.split())(_ranking)

    def reads(self, *names: str) -> Callable[[Callable[[AnyOp], None]], None]:
        return lambda reader: self._readers.update(dict.fromkeys(names, reader))

    def describe(self, op: AnyOp) -> None:
        reader = _random if self._is_random(op.name) else self._readers.get(op.name, opaque)
        try:
            reader(op)
        except NotInGraphError:
            opaque(op)

    def _elementwise(self, op: AnyOp) -> None:
        function = self._functions[op.name]
        if function is Pointwise.MAXIMUM and 0 in (op.scalar(0), op.scalar(1)):
            function = Pointwise.RELU
        elif function is Pointwise.POWER and len(op.inputs) == 2 and op.scalar(1) in (0.5, -0.5):
            function = Pointwise.ROOT
        op.program.add(ElementwiseOp(op.inputs, op.output, function))


def opaque(op: FrameworkOp) -> None:
    for output in op.outputs:
        op.program.add(OpaqueOp(op.inputs, output, op.name))


def _random(op: FrameworkOp) -> None:
    for output in op.outputs:
        op.program.add(RandomOp([], output))


def _ranking(op: FrameworkOp) -> None:
    for output in op.outputs:
        op.program.add(RankingOp(op.inputs, output, op.name))


def _reshape(op: FrameworkOp) -> None:
    op.program.add(ReshapeOp(op.inputs[:1], op.output))


def _stack(op: FrameworkOp) -> None:
    op.program.add_stack(op.inputs, op.attributes["axis"] % (len(op.shape(op.inputs[0])) + 1), op.output)


def _unstack(op: FrameworkOp) -> None:
    for position, output in enumerate(op.outputs):
        op.program.add_item(op.shaped(0), op.attributes["axis"], position, output)
