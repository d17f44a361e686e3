"""Low-rank adapters (LoRA), which one model adds into a kernel and another applies beside it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge.migration.trace.operations import (
    ContractionOp,
    ElementwiseOp,
    Labels,
    Op,
    Pointwise,
    ReshapeOp,
    TransposeOp,
    Value,
    applies,
)
from bridge.migration.trace.program import Instruction, Program


class _Factor(NamedTuple):
    """An operand of an einsum."""

    value: Value
    labels: Labels


class _Adapted(NamedTuple):
    """A kernel that is `base + down @ up`."""

    base: _Factor
    down: _Factor
    up: _Factor


def separate(program: Program) -> None:
    """Describes each `x @ (w + a @ b)` as `x @ w + x @ a @ b`.

    The three products are computed on the side, for comparing. The outputs still come from the model's own arithmetic.
    """
    program.prune()
    rewriter = _AdapterRewriter(program)
    ops = program.ops
    program.ops = []
    for op in ops:
        if not (isinstance(op, ContractionOp) and rewriter.rewrite(op)):
            program.add(op)
    instructions: list[Instruction] = []
    for instruction in program.instructions:
        for output in instruction.outputs:
            instructions += rewriter.instructions_before.get(output, ())
        instructions.append(instruction)
    program.instructions = instructions


class _AdapterRewriter:
    """A finder of adapted kernels in one program."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.instructions_before: dict[Value, list[Instruction]] = {}
        self._op_of = {op.output: op for op in program.ops}
        self._data = {port.value for port in program.inputs}
        self._of_weights = set(program.weights.values())
        for op in program.ops:
            if not self._data.isdisjoint(op.inputs):
                self._data.add(op.output)
            elif not self._of_weights.isdisjoint(op.inputs):
                self._of_weights.add(op.output)

    def rewrite(self, op: ContractionOp) -> bool:
        """Adds the operations that stand for this one, if it has an adapted kernel."""
        if op.group_axes:
            return False
        side = 0 if op.inputs[0] in self._of_weights else 1
        data = _Factor(op.inputs[1 - side], op.labels(1 - side))
        summed = set(data.labels) - set(op.result)
        adapted = self._adapted(_Factor(op.inputs[side], op.labels(side)), summed)
        if adapted is None or self.program.shapes[data.value] is None:
            return False
        base, down, up = adapted
        hidden_labels = [label for label in dict.fromkeys([*data.labels, *down.labels]) if label not in summed]
        plain = self._product(data, base, op.result, op.output)
        hidden = self._product(data, down, hidden_labels, op.output)
        update = self._product(hidden, up, op.result, op.output)
        self.program.add(ElementwiseOp([plain.value, update.value], op.output, Pointwise.ADD))
        return True

    def _adapted(self, kernel: _Factor, summed: set[object]) -> _Adapted | None:
        total, labels = self._maker(kernel)
        if kernel.value not in self._of_weights or total is None or not applies(total, Pointwise.ADD):
            return None
        if len(total.inputs) != 2 or any(
            self.program.shapes[v] != self.program.shapes[total.output] for v in total.inputs
        ):
            return None
        for base, update in (total.inputs, total.inputs[::-1]):
            product, own_labels = self._maker(_Factor(update, labels))
            if not isinstance(product, ContractionOp) or not self._of_weights.issuperset([base, *product.inputs]):
                continue
            first, second = _factors(product, own_labels)
            for down, up in ((first, second), (second, first)):
                if summed <= set(down.labels) and summed.isdisjoint(up.labels):
                    return _Adapted(_Factor(base, labels), down, up)
        return None

    def _maker(self, factor: _Factor) -> tuple[Op | None, Labels]:
        """The operation that makes a value, behind casts, transposes and constant factors, with its result's labels."""
        value, labels = factor
        while (op := self._op_of.get(value)) is not None:
            weights = [operand for operand in op.inputs if operand in self._of_weights]
            is_scalable = isinstance(op, ReshapeOp) or applies(op, Pointwise.MULTIPLY, Pointwise.DIVIDE)
            if isinstance(op, TransposeOp):
                labels = [labels[list(op.order).index(axis)] for axis in range(len(labels))]
            elif not is_scalable or len(weights) != 1 or self.program.shapes[weights[0]] != self.program.shapes[value]:
                break
            value = weights[0] if weights else op.inputs[0]
        return op, labels

    def _product(self, left: _Factor, right: _Factor, result: Labels, before: Value) -> _Factor:
        program = self.program
        sizes: dict[object, int] = {}
        for factor in (left, right):
            for label, size in zip(factor.labels, program.shapes[factor.value] or (), strict=True):
                sizes[label] = max(size, sizes.get(label, 1))
        numbers = list(sizes)
        subscripts = [[numbers.index(label) for label in labels] for labels in (left.labels, right.labels, result)]

        def run(a: Any, b: Any) -> Sequence[Any]:
            a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
            return [program.engine.put(np.einsum(a, subscripts[0], b, subscripts[1], subscripts[2], optimize=True))]

        inputs = [left.value, right.value]
        shape = tuple(sizes[label] for label in result)
        output = program.derive(ContractionOp, inputs, shape, left.labels, right.labels, result)
        self.instructions_before.setdefault(before, []).append(Instruction(run, inputs, [output]))
        program.guards.append(output)
        return _Factor(output, result)


def _factors(product: ContractionOp, result: Labels) -> list[_Factor]:
    """Its operands, in the labels that its result has elsewhere."""
    renamed = dict(zip(product.result, result, strict=True))
    factors = []
    for side in (0, 1):
        labels = [renamed.get(label, ("rank", label)) for label in product.labels(side)]
        factors.append(_Factor(product.inputs[side], labels))
    return factors
