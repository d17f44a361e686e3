"""The values of a program that is being made from a TF graph, with their tensors for as long as those are needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import tensorflow as tf

from bridge.core import regions
from bridge.core.errors import BridgeError
from bridge.core.regions import Shape
from bridge.core.sources import InMemory
from bridge.core.tensor import TensorRecord
from bridge.migration.trace import low_rank
from bridge.migration.trace.operations import OpaqueOp, ReshapeOp, SliceOp, Value
from bridge.migration.trace.program import Engine, Instruction, Port, Program, rounding_of
from bridge.tf import _float32_nodes
from bridge.tf._graph_nodes import TensorName
from bridge.tf._graph_weights import ConstantWeights

_ELEMENTS_BETWEEN_RELEASES = 1 << 24


@dataclass(eq=False)
class Variable:
    """A variable's handle. An assignment changes only what later reads in the program see."""

    value: Value
    is_reference: bool = False  # TF1's kind, which operations take as if it were its value


@dataclass(eq=False)
class TensorArray:
    """The handle of TF1's list of tensors."""

    size: int
    items: dict[int, Value] = field(default_factory=dict)


Operand = Value | Variable | TensorArray
Scope = dict[TensorName, Operand]
Inline = Callable[[Callable[..., Sequence[Any]], Sequence[Value], Sequence[Any]], list[Value]]


def value_of(operand: Operand) -> Value:
    if isinstance(operand, TensorArray):
        raise BridgeError("the graph uses a TensorArray in a way that cannot be traced. Pair it from files instead")
    return operand.value if isinstance(operand, Variable) else operand


def tensor_of(array: Any) -> Any:
    return _float32_nodes.widened(tf.convert_to_tensor(array))


def _uncopied(tensor: TensorRecord) -> Any:
    """A live variable's own tensor, which no later assignment changes."""
    source = tensor.source
    return source.array if isinstance(source, InMemory) and isinstance(source.array, tf.Tensor) else tensor.read()


class GraphValues:
    """A program under construction. With `can_run`, each value is computed as soon as it is made."""

    def __init__(self, can_run: bool) -> None:
        self.can_run = can_run
        self.program = Program(Engine("TF", tensor_of, _float32_nodes.without_tensor_float_32))
        self.arrays: dict[Value, Any] = {}
        self.frozen: ConstantWeights | None = None  # of a graph from a file
        self._variables: dict[TensorRecord, Variable] = {}
        self._scopes: list[Scope] = []
        self._elements_since_release = 0

    def known(self, tensor: Any) -> Value:
        value = self.program.value(tuple(tensor.shape))
        self.arrays[value] = tensor
        self._elements_since_release += prod(self.program.shapes[value] or ())
        return value

    def constant(self, tensor: Any) -> Value:
        value = self.known(_float32_nodes.widened(tensor))
        if self.arrays[value] is not tensor:
            self.program.rounded[value] = rounding_of(tensor.dtype.name)
        self.fix(value)
        return value

    def fix(self, value: Value) -> None:
        if self.arrays[value].dtype in (tf.resource, tf.variant):
            self.program.constants[value] = self.arrays[value]
        else:
            self.program.fix(value, self.arrays[value])

    def input(self, label: str, array: Any) -> Value:
        value = self._given(tuple(array.shape), lambda: array)
        self.program.inputs.append(Port(label, value))
        return value

    def weight(self, tensor: TensorRecord) -> Value:
        if tensor.key not in self.program.weights:
            self.program.weights[tensor.key] = self._given(tensor.shape, lambda: _uncopied(tensor))
        return self.program.weights[tensor.key]

    def frozen_weight(self, node: str, array: np.ndarray) -> Value | None:
        """None if this constant is no weight."""
        tensor = self.frozen.held_by(node, array) if self.frozen else None
        if tensor is None:
            return None
        whole = self.weight(tensor)
        shape = array.shape
        if shape == tensor.shape:
            return whole
        value = self.program.derive(ReshapeOp, [whole], shape)
        self.program.instructions.append(Instruction(lambda weight: [tf.reshape(weight, shape)], [whole], [value]))
        if whole in self.arrays:
            self.arrays[value] = tf.reshape(self.arrays[whole], shape)
        return value

    def variable(
        self, tensor: TensorRecord, part: regions.Region | None = None, is_reference: bool = False
    ) -> Variable:
        """One that holds a weight, or a part of it."""
        whole = self.weight(tensor)
        if part is None:
            return self._variables.setdefault(tensor, Variable(whole, is_reference))
        slices = tuple(slice(*ends) for ends in part)
        value = self.program.derive(SliceOp, [whole], regions.extent(part), slices)
        self.program.instructions.append(Instruction(lambda array: [array[slices]], [whole], [value]))
        if whole in self.arrays:
            self.arrays[value] = self.arrays[whole][slices]
        return Variable(value, is_reference)

    def finished(self, labels: Sequence[str], results: Sequence[Operand]) -> Program:
        program = self.program
        program.outputs = [Port(label, value_of(result)) for label, result in zip(labels, results, strict=True)]
        self._fix_state()
        low_rank.separate(program)
        program.prune()
        self.arrays.clear()  # the lowering is in a cycle, and would hold a copy of every weight until that is collected
        return program

    @contextmanager
    def holding(self, scope: Scope) -> Iterator[None]:
        self._scopes.append(scope)
        try:
            yield
        finally:
            self._scopes.pop()

    def release_unheld(self) -> None:
        """Now and then, forgets the tensors that no later node can read."""
        if self._elements_since_release < _ELEMENTS_BETWEEN_RELEASES:
            return
        self._elements_since_release = 0
        held = {*self.program.constants, *self.program.weights.values()}
        for scope in self._scopes:
            for operand in scope.values():
                held.update(operand.items.values() if isinstance(operand, TensorArray) else [value_of(operand)])
        for value in self.arrays.keys() - held:
            if len(self.program.shapes[value] or ()) > 1:  # cuDNN's operations go back to the vectors that were packed
                del self.arrays[value]

    def _given(self, shape: Shape, read: Callable[[], Any]) -> Value:
        return self.known(tensor_of(read())) if self.can_run else self.program.value(shape)

    def _fix_state(self) -> None:
        """A variable in which the call keeps something of its input, as a stateful RNN does, is no weight."""
        of_inputs = {port.value for port in self.program.inputs}
        for instruction in self.program.instructions:
            if not of_inputs.isdisjoint(instruction.inputs):
                of_inputs.update(instruction.outputs)
        for tensor, variable in self._variables.items():
            if variable.value in of_inputs and not self._is_handed_back(tensor, variable.value):
                self.program.fix(self.program.weights.pop(tensor.key), tensor_of(tensor.read()))
                self.program.carried.append(tensor.key)

    def _is_handed_back(self, tensor: TensorRecord, new: Value) -> bool:
        """Keras on JAX assigns every untrained variable what its one compiled call returns, changed or not."""
        is_opaque = any(isinstance(op, OpaqueOp) and op.output == new for op in self.program.ops)
        return is_opaque and new in self.arrays and np.array_equal(self.arrays[new], tensor.read())
