"""Low-rank adapters (LoRA), which one model adds into a kernel or a table and another applies beside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from bridge.core.regions import Shape
from bridge.migration.trace.operations import (
    ContractionOp,
    ConvolutionOp,
    ElementwiseOp,
    GatherOp,
    Labels,
    Op,
    Pointwise,
    ReshapeOp,
    TransposeOp,
    Value,
    applies,
)
from bridge.migration.trace.program import Instruction, Program

_RANK = "rank"  # the label of the axis that an adapter's two factors share


class _Factor(NamedTuple):
    """An operand of an einsum."""

    value: Value
    labels: Labels


class _Adapted(NamedTuple):
    """A weight that is its base, if it has one, plus the product of two factors. Labels are the weight's axes."""

    base: _Factor | None
    first: _Factor
    second: _Factor

    def relabelled(self, labels: Labels) -> _Adapted:
        def renamed(factor: _Factor) -> _Factor:
            return _Factor(factor.value, [labels[axis] if isinstance(axis, int) else axis for axis in factor.labels])

        return _Adapted(self.base and renamed(self.base), renamed(self.first), renamed(self.second))


def separate(program: Program) -> None:
    """Describes each `x @ (w + a @ b)` as `x @ w + x @ a @ b`, and so too a convolution or a lookup.

    The three results are computed on the side, for comparing. The outputs still come from the model's own arithmetic.
    """
    program.prune()
    rewriter = _AdapterRewriter(program)
    ops = program.ops
    program.ops = []
    for op in ops:
        if not rewriter.rewrite(op):
            program.add(op)
    instructions: list[Instruction] = []
    for instruction in program.instructions:
        for output in instruction.outputs:
            instructions += rewriter.instructions_before.get(output, ())
        instructions.append(instruction)
    program.instructions = instructions


class _AdapterRewriter:
    """A finder of adapted weights in one program. What it adds in vain is pruned."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.instructions_before: dict[Value, list[Instruction]] = {}
        self._added: list[Instruction] = []
        self._op_of = {op.output: op for op in program.ops}
        self._makers = {value: maker for maker in program.instructions for value in maker.outputs}
        self._data = {port.value for port in program.inputs}
        self._of_weights = set(program.weights.values())
        for op in program.ops:
            if not self._data.isdisjoint(op.inputs):
                self._data.add(op.output)
            elif not self._of_weights.isdisjoint(op.inputs):
                self._of_weights.add(op.output)

    def rewrite(self, op: Op) -> bool:
        """Adds the operations that stand for this one, if it has an adapted weight."""
        if not isinstance(op, ContractionOp | ConvolutionOp | GatherOp) or op.output not in self._data:
            return False
        weight = next((value for value in op.inputs[:2] if value in self._of_weights), None)
        if weight is None or any(self.program.shapes[value] is None for value in (*op.inputs, op.output)):
            return False
        self._added = []
        results = []
        if adapted := self._adapted(weight):
            if adapted.base is None and not self._is_low_rank(adapted):
                return False
            if isinstance(op, ContractionOp):
                results = self._of_product(op, op.inputs.index(weight), adapted)
            else:
                results = self._of_convolution_or_lookup(op, weight, adapted)
        elif isinstance(op, ContractionOp) and weight == op.inputs[1]:
            results = self._of_product_with_merged_outputs(op)
        if not results:
            return False
        is_sum = len(results) > 1
        self.program.add(ElementwiseOp(results, op.output, Pointwise.ADD) if is_sum else ReshapeOp(results, op.output))
        self.program.guards += results
        self.instructions_before[op.output] = self._added
        return True

    def _is_low_rank(self, adapted: _Adapted) -> bool:
        """Unlike learned queries times their kernel."""
        rank = self._sizes(adapted.first)[_RANK]
        return all(prod(self._shape(factor.value)) > rank * rank for factor in (adapted.first, adapted.second))

    # The weight

    def _adapted(self, value: Value) -> _Adapted | None:
        op = self._op_of.get(value)
        if op is None or any(self.program.shapes[operand] is None for operand in (value, *op.inputs)):
            return None
        weights = [operand for operand in op.inputs if operand in self._of_weights]
        if isinstance(op, ContractionOp):
            return _factors(op) if len(weights) == 2 else None
        if isinstance(op, TransposeOp | ReshapeOp):
            inner = self._adapted(op.inputs[0])
            if inner is not None and isinstance(op, TransposeOp):
                return inner.relabelled(np.argsort(op.order).tolist())
            return inner and self._reshaped(inner, self._shape(op.inputs[0]), self._shape(value))
        if any(self._shape(weight) != self._shape(value) for weight in weights):
            return None
        if applies(op, Pointwise.MULTIPLY, Pointwise.DIVIDE) and len(weights) == 1:
            return self._adapted(weights[0])
        if applies(op, Pointwise.ADD) and len(weights) == len(op.inputs) == 2:
            for base, update in (weights, weights[::-1]):
                if (product := self._adapted(update)) and product.base is None:
                    return product._replace(base=_Factor(base, range(len(self._shape(base)))))
        return None

    def _reshaped(self, adapted: _Adapted, old: Shape, new: Shape) -> _Adapted | None:
        """None unless one factor has the leading axes and the other the rest, before and after."""
        if old == new:
            return adapted
        axes = [axis for axis, size in enumerate(old) if size > 1]
        factors = sorted(adapted[1:], key=lambda factor: not axes or axes[0] not in factor.labels)
        leading, trailing = ([axis for axis in axes if axis in factor.labels] for factor in factors)
        size = prod(old[axis] for axis in leading)
        cut = next((count for count in range(len(new) + 1) if prod(new[:count]) == size), None)
        if cut is None or leading + trailing != axes:
            return None
        sizes: dict[object, int] = {_RANK: self._sizes(adapted.first)[_RANK]}
        sizes.update(enumerate(new))

        def moved(factor: _Factor, order: Labels, labels: Labels) -> _Factor:
            return _Factor(self._arranged(factor, order, tuple(sizes[label] for label in labels)), labels)

        base = adapted.base and moved(adapted.base, axes, range(len(new)))
        first = moved(factors[0], [*leading, _RANK], [*range(cut), _RANK])
        return _Adapted(base, first, moved(factors[1], [_RANK, *trailing], [_RANK, *range(cut, len(new))]))

    # Its layer

    def _of_product(self, op: ContractionOp, side: int, adapted: _Adapted) -> list[Value]:
        data = _Factor(op.inputs[1 - side], op.labels(1 - side))
        base, down, up = adapted.relabelled(op.labels(side))
        summed = [label for label, size in self._sizes(data).items() if label not in op.result and size > 1]
        if any(label in up.labels for label in summed):
            down, up = up, down
        if op.group_axes or any(label in up.labels or label not in down.labels for label in summed):
            return []
        labels = [label for label in dict.fromkeys([*data.labels, *down.labels]) if label in (*op.result, _RANK)]
        results = [] if base is None else [self._product(data, base, op.result)]
        hidden = _Factor(self._product(data, down, labels), labels)
        return [*results, self._product(hidden, up, op.result)]

    def _of_product_with_merged_outputs(self, op: ContractionOp) -> list[Value]:
        """Keras flattens a kernel of several heads to a matrix, where each factor has a part of the last axis."""
        flattening = self._op_of.get(op.inputs[1])
        adapted = self._adapted(flattening.inputs[0]) if isinstance(flattening, ReshapeOp) else None
        if flattening is None or adapted is None or adapted.base is None or op.right[1:] != op.result[-1:]:
            return []
        rows, *heads = self._shape(flattening.inputs[0])
        if rows != self._shape(op.inputs[1])[0]:
            return []
        labels = [("head", axis) for axis in range(len(heads))]
        unmerged = replace(op, right=[op.right[0], *labels], result=[*op.result[:-1], *labels])
        results = self._of_product(unmerged, 1, adapted)
        if not results:
            return []
        total = self.program.derive(ElementwiseOp, results, self._shape(results[0]), Pointwise.ADD)
        self.program.guards += results
        maker = self._makers[op.output]
        self._compute(lambda *arrays: np.reshape(maker.run(*arrays)[0], self._shape(total)), maker.inputs, total)
        return [total]

    def _of_convolution_or_lookup(self, op: ConvolutionOp | GatherOp, weight: Value, adapted: _Adapted) -> list[Value]:
        shape, result_shape = self._shape(weight), self._shape(op.output)
        if isinstance(op, ConvolutionOp):
            axis, result_axis = op.kernel_axes[0], op.result_axes[1]
            is_plain = shape[op.kernel_axes[1]] == self._shape(op.inputs[0])[op.data_axes[1]]  # with no groups
        else:
            axis, result_axis = 1, len(result_shape) - 1
            is_plain = list(op.indexed_axes) == [0] and shape[1:] == result_shape[-1:]
        base, down, up = adapted
        if axis in down.labels:
            down, up = up, down
        rank = self._sizes(up)[_RANK]
        maker = self._makers[op.output]
        if not is_plain or weight not in maker.inputs or prod(self._shape(up.value)) != rank * shape[axis]:
            return []
        if axis in down.labels or rank > shape[axis]:
            return []

        def applied(factor: _Factor, width: int) -> Value:
            order = [_RANK if n == axis and factor is down else n for n in range(len(shape))]
            own = self._arranged(factor, order, _with_size(shape, axis, width))
            output = self.program.value(_with_size(result_shape, result_axis, width))
            self.program.add(replace(op, inputs=[own if v == weight else v for v in op.inputs], output=output))
            position = maker.inputs.index(weight)
            padding = [(0, size - part) for size, part in zip(shape, self._shape(own), strict=True)]

            def run(*arrays: Any) -> Any:
                """The framework's operation is made for the weight's own shape."""
                padded = self.program.engine.put(np.pad(np.asarray(arrays[position]), padding))
                (result,) = maker.run(*arrays[:position], padded, *arrays[position + 1 :])
                return np.take(np.asarray(result), range(width), result_axis)

            self._compute(run, [own if value == weight else value for value in maker.inputs], output)
            return output

        results = [] if base is None else [applied(base, shape[axis])]
        labels: list[object] = [("result", n) for n in range(len(result_shape))]
        hidden = _Factor(applied(down, rank), [*labels[:result_axis], _RANK, *labels[result_axis + 1 :]])
        matrix = _Factor(self._arranged(up, [_RANK, axis], (rank, shape[axis])), [_RANK, labels[result_axis]])
        return [*results, self._product(hidden, matrix, labels)]

    # Values on the side

    def _arranged(self, factor: _Factor, order: Labels, shape: Shape) -> Value:
        """With its axes in this order, and then reshaped. Either may lack axes of size one."""
        labels = list(factor.labels)
        axes = [labels.index(label) for label in order if label in labels]
        axes += [axis for axis in range(len(labels)) if axis not in axes]
        sizes = tuple(self._shape(factor.value)[axis] for axis in axes)
        output = self.program.derive(ReshapeOp, [self.program.derive(TransposeOp, [factor.value], sizes, axes)], shape)
        self._compute(lambda array: np.asarray(array).transpose(axes).reshape(shape), [factor.value], output)
        return output

    def _product(self, left: _Factor, right: _Factor, result: Labels) -> Value:
        sizes = self._sizes(left, right)
        numbers = list(sizes)
        subscripts = [[numbers.index(label) for label in labels] for labels in (left.labels, right.labels, result)]

        def run(a: Any, b: Any) -> Any:
            a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
            return np.einsum(a, subscripts[0], b, subscripts[1], subscripts[2], optimize=True)

        inputs = [left.value, right.value]
        shape = tuple(sizes[label] for label in result)
        output = self.program.derive(ContractionOp, inputs, shape, left.labels, right.labels, result)
        self._compute(run, inputs, output)
        return output

    def _compute(self, run: Callable[..., np.ndarray], inputs: Sequence[Value], output: Value) -> None:
        put = self.program.engine.put
        self._added.append(Instruction(lambda *arrays: [put(run(*arrays))], inputs, [output]))

    def _shape(self, value: Value) -> Shape:
        return self.program.shapes[value] or ()

    def _sizes(self, *factors: _Factor) -> dict[object, int]:
        sizes: dict[object, int] = {}
        for factor in factors:
            for label, size in zip(factor.labels, self._shape(factor.value), strict=True):
                sizes[label] = max(size, sizes.get(label, 1))
        return sizes


def _factors(product: ContractionOp) -> _Adapted | None:
    summed = {*product.left, *product.right} - set(product.result)
    if len(summed) != 1 or not summed <= set(product.left) & set(product.right):
        return None
    factors = []
    for side in (0, 1):
        labels = [_RANK if label in summed else product.result.index(label) for label in product.labels(side)]
        factors.append(_Factor(product.inputs[side], labels))
    return _Adapted(None, *factors)


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
