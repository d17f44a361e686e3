"""Follows each weight through a program, to where and how it meets the data."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import nan, prod
from typing import NamedTuple

import numpy as np

from bridge.core.regions import Shape
from bridge.migration.trace import grids
from bridge.migration.trace.grids import Grid
from bridge.migration.trace.operations import (
    BroadcastOp,
    ConcatenateOp,
    ContractionOp,
    ConvolutionOp,
    ElementwiseOp,
    GatherOp,
    Op,
    OpaqueOp,
    Pointwise,
    RandomOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    UnknownLayerOp,
    Value,
    WindowOp,
    applies,
)
from bridge.migration.trace.program import Program
from bridge.migration.trace.weight_use import Attention, Call, Sum, Summand, Use, WeightRole

_REARRANGING = (ReshapeOp, TransposeOp, BroadcastOp, SliceOp)
_ROOM_TO_GROW = 16  # upsampling and concatenation must not make one axis's numbers run into another's


class _Ingredient(NamedTuple):
    """A weight inside a value that no data has reached."""

    grid: Grid
    is_aligned: bool = True  # the grid still has the value's shape
    is_negated: bool = False
    is_rooted: bool = False
    shift: float = 0.0


@dataclass(eq=False)
class _Term:
    """One summand of a value. The grid says which of the use's outputs each element has."""

    use: Use
    grid: Grid
    is_whole: bool = True
    is_spent: bool = False

    def outputs(self) -> np.ndarray:
        return np.unique(self.grid.merged(self.grid.varying) + self.grid.offset)


class _Data(NamedTuple):
    terms: tuple[_Term, ...] = ()
    shift: float = 0.0
    scale: float = 1.0  # by which the terms have been multiplied, as in x / 6 + 0.5
    behind: str = ""  # an unknown layer since the last kernel
    origin: Grid | None = None  # where each element was in the result of the last kernel
    scores_of: tuple[Value, Value] | None = None  # for attention scores, `origin` marks the axes of the second instead


class Uses:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.sums: list[Sum] = []
        self.attentions: list[Attention] = []
        self.narrowed: dict[Value, list[tuple[Use, np.ndarray]]] = {}  # slices, with the outputs that each kept
        self._uses: dict[object, Use] = {}
        self._held: dict[Value, tuple[_Ingredient, ...]] = {}
        self._data: dict[Value, _Data] = {port.value: _Data() for port in program.inputs}
        self._names, self._starts = list(program.weights), [0]
        for value in program.weights.values():
            shape = program.shapes[value] or ()
            if prod(shape):
                self._held[value] = (_Ingredient(grids.numbered(shape, offset=self._starts[-1])),)
            self._starts.append(self._starts[-1] + prod(shape))
        for op in program.ops:
            self._follow(op)
        for port in program.outputs:
            self._spend([port.value])

    @property
    def all(self) -> Iterable[Use]:
        return self._uses.values()

    def has_data(self, value: Value) -> bool:
        return value in self._data

    def tensor_at(self, number: int) -> tuple[str, Shape, int]:
        """The name and shape of the weight that has an element, and the number of its first."""
        position = bisect_right(self._starts, number) - 1
        name = self._names[position]
        return name, self.program.shapes[self.program.weights[name]] or (), self._starts[position]

    def _follow(self, op: Op) -> None:
        shape = self.program.shapes[op.output]
        has_weights = any(value in self._held for value in op.inputs)
        has_data = isinstance(op, RandomOp) or any(value in self._data for value in op.inputs)
        if has_weights and self._is_layer(op, shape):
            return
        if not has_data:
            if has_weights:
                self._held[op.output] = self._combined(op, shape)
        elif isinstance(op, _REARRANGING):
            self._data[op.output] = self._rearranged(op, shape)
        elif isinstance(op, ElementwiseOp):
            self._data[op.output] = self._elementwise(op, shape)
        elif isinstance(op, UnknownLayerOp):
            self._spend(op.inputs, more=nan)
            self._data[op.output] = self._passed(op, shape)._replace(behind=op.name)
        else:
            self._spend(op.inputs)
            self._meet(op, op.inputs, None)
            self._data[op.output] = (
                self._attended(op, shape) if isinstance(op, ContractionOp) else self._passed(op, shape)
            )

    # Weights alone

    def _combined(self, op: Op, shape: Shape | None) -> tuple[_Ingredient, ...]:
        if isinstance(op, ConcatenateOp):
            parts = [self._plain_grid(value) for value in op.inputs]
            known = [part for part in parts if part is not None]
            if len(known) == len(parts) and (grid := grids.concatenated(known, op.axis)):
                return (_Ingredient(grid),)
        found = []
        for position, value in enumerate(op.inputs):
            for ingredient in self._held.get(value, ()):
                grid = _moved(ingredient.grid, op, shape) if ingredient.is_aligned else None
                if isinstance(op, ElementwiseOp):
                    ingredient = self._after_arithmetic(ingredient, op, position)
                found.append(ingredient._replace(grid=grid) if grid else ingredient._replace(is_aligned=False))
        return tuple({(item.grid.offset, item.is_aligned): item for item in found}.values())

    def _plain_grid(self, value: Value) -> Grid | None:
        held = self._held.get(value, ())
        return held[0].grid if len(held) == 1 and held[0].is_aligned else None

    def _after_arithmetic(self, ingredient: _Ingredient, op: Op, position: int) -> _Ingredient:
        if applies(op, Pointwise.NEGATE) or (applies(op, Pointwise.SUBTRACT) and position == 1):
            return ingredient._replace(is_negated=not ingredient.is_negated)
        if applies(op, Pointwise.ROOT):
            return ingredient._replace(is_rooted=True)
        return ingredient._replace(shift=ingredient.shift + self._constant_added(op))

    def _constant_added(self, op: Op) -> float:
        return sum(self.program.scalars.get(value, 0.0) for value in op.inputs) if applies(op, Pointwise.ADD) else 0.0

    # Kernels and tables

    def _is_layer(self, op: Op, shape: Shape | None) -> bool:
        """Records the operation if a weight is its kernel or its table."""
        if isinstance(op, GatherOp) and (grid := self._main_grid(op.inputs[0], range(0))):
            columns = [axis for axis in range(len(grid.axes)) if axis not in op.indexed_axes]
            use = self._use(WeightRole.TABLE, grid, (), op.indexed_axes, columns)
            use.calls.append(Call(op.inputs[-1], op.output))
            self._meet(op, op.inputs, None, but=grid)
            self._data[op.output] = _Data()
            return True
        if isinstance(op, ConvolutionOp) and (grid := self._main_grid(op.inputs[1], op.kernel_axes)):
            kernel = op.kernel_axes
            use = self._use(WeightRole.KERNEL, grid, kernel[2:], kernel[1:2], kernel[:1])
            self._apply(use, grid, op, Call(op.inputs[0], op.output, op.data_axes[1:2], op.result_axes[1:2]), shape)
            return True
        if not isinstance(op, ContractionOp):
            return False
        for side in (1, 0):
            own, other, result = op.labels(side), list(op.labels(1 - side)), list(op.result)
            summed = [label for label in other if label in own and label not in result]
            if grid := self._main_grid(op.inputs[side], [own.index(label) for label in summed]):
                outputs = [axis for axis in grid.varying if own[axis] in result]
                use = self._use(WeightRole.KERNEL, grid, (), [own.index(label) for label in summed], outputs)
                input_axes, output_axes = map(other.index, summed), (result.index(own[axis]) for axis in outputs)
                call = Call(op.inputs[1 - side], op.output, list(input_axes), list(output_axes))
                self._apply(use, grid, op, call, shape)
                return True
        return False

    def _main_grid(self, value: Value, needed: Iterable[int]) -> Grid | None:
        """Of the weights in a value, as under weight normalisation, the one that varies along the most axes."""
        aligned = [ingredient.grid for ingredient in self._held.get(value, ()) if ingredient.is_aligned]
        grid = max(aligned, key=lambda grid: len(grid.varying), default=None)
        if grid is None or any(len(grid.axes[axis]) > 1 and axis not in grid.varying for axis in needed):
            return None
        return grid

    def _use(
        self, role: WeightRole, grid: Grid, window: Iterable[int], inputs: Iterable[int], outputs: Iterable[int]
    ) -> Use:
        axes = grid.merged(window), grid.merged(inputs), grid.merged(outputs)
        key = (max(role, WeightRole.VARIANCE), grid.offset, *(axis.tobytes() for axis in axes))
        use = self._uses.setdefault(key, Use(role, grid.offset, *axes))
        use.role = max(use.role, role)
        return use

    def _apply(self, use: Use, grid: Grid, op: Op, call: Call, shape: Shape | None) -> None:
        if not use.calls and call.data in self._data:
            use.data_order = _order(self._data[call.data], call.input_axes, len(use.inputs))
            use.behind = self._data[call.data].behind
        use.calls.append(call)
        self._spend(op.inputs)
        self._meet(op, op.inputs, None, but=grid)
        if shape is None:
            use.is_taken_whole, self._data[op.output] = True, _Data()
            return
        rows = [axis for axis in range(len(shape)) if axis not in call.output_axes]
        origin = grids.numbered(shape, [*rows, *call.output_axes], slack=_ROOM_TO_GROW)
        self._data[op.output] = _Data((_Term(use, grids.numbered(shape, call.output_axes)),), origin=origin)

    # Other weights

    def _meet(self, op: Op, values: Iterable[Value], data: _Data | None, but: Grid | None = None) -> list[_Term]:
        """Records the weights in `values` as meeting the data here. Returns the biases among them."""
        shape, biases = self.program.shapes[op.output], []
        met = next((value for value in op.inputs if value in self._data), None)
        for position, value in enumerate(values):
            for ingredient in self._held.get(value, ()):
                grid, is_aligned = ingredient.grid, ingredient.is_aligned and data is not None
                if but is not None and self.tensor_at(grid.offset) == self.tensor_at(but.offset):
                    continue
                if is_aligned and shape is not None:
                    grid = grid.broadcast(shape)
                use = self._use(_role_of(ingredient, op, position), grid, (), (), grid.varying)
                if not use.calls:
                    use.shift = 0.0 if ingredient.is_rooted else ingredient.shift
                    if is_aligned and data is not None and shape is not None:
                        use.data_order, use.behind = _order(data, grid.varying, len(use.outputs)), data.behind
                use.calls.append(Call(met, op.output))
                if use.role is WeightRole.BIAS and is_aligned and shape is not None:
                    biases.append(_Term(use, grids.numbered(shape, grid.varying)))
                else:
                    use.is_taken_whole = True
        return biases

    # Data

    def _rearranged(self, op: Op, shape: Shape | None) -> _Data:
        data = self._data[op.inputs[0]]
        terms: list[_Term] = []
        for term in _unspent(data):
            grid = _moved(term.grid, op, shape)
            if grid is None:
                self._spend(op.inputs)
                terms = []
                break
            is_cut = isinstance(op, SliceOp) and any(grid.shape[n] < term.grid.shape[n] for n in term.grid.varying)
            terms.append(replace(term, grid=grid, is_whole=term.is_whole and not is_cut))
            if term.is_whole and is_cut:
                outputs = terms[-1].outputs()
                term.use.first_portions[outputs.tobytes()] = outputs
        if isinstance(op, SliceOp):
            self.narrowed[op.output] = [(term.use, term.outputs()) for term in terms if not term.is_whole]
        return data._replace(terms=tuple(terms), origin=data.origin and _moved(data.origin, op, shape))

    def _elementwise(self, op: Op, shape: Shape | None) -> _Data:
        operands = [self._data[value] for value in op.inputs if value in self._data]
        full = [data for data in operands if data.origin is not None and data.origin.shape == shape]
        lead = next((data for data in full if data.scores_of), full[0] if full else _Data())
        result = _Data(origin=lead.origin, scores_of=lead.scores_of, behind=lead.behind)
        biases = self._meet(op, op.inputs, result)
        is_rescaling = applies(op, Pointwise.MULTIPLY, Pointwise.DIVIDE) and any(
            value in self.program.scalars for value in op.inputs
        )
        if shape is None or not (applies(op, Pointwise.ADD) or is_rescaling):
            self._spend(op.inputs)
            for term in biases:
                term.use.is_taken_whole = True
            return result
        terms = [replace(term, grid=term.grid.broadcast(shape)) for data in operands for term in _unspent(data)]
        summed, factor = [data for data in operands if _unspent(data)], self._constant_factor(op)
        shift = sum(data.shift for data in summed) * factor + self._constant_added(op)
        scale = summed[0].scale * factor if len(summed) == 1 and not biases else 1.0
        return result._replace(terms=(*terms, *biases), shift=shift, scale=scale)

    def _constant_factor(self, op: Op) -> float:
        number = self.program.scalars.get(op.inputs[-1])
        if applies(op, Pointwise.MULTIPLY):
            return number or self.program.scalars.get(op.inputs[0]) or 1.0
        return 1 / number if applies(op, Pointwise.DIVIDE) and number else 1.0

    def _passed(self, op: Op, shape: Shape | None) -> _Data:
        data = self._data.get(op.inputs[0], _Data()) if op.inputs else _Data()
        if data.origin is None or shape is None:
            return _Data()
        if isinstance(op, WindowOp | ConcatenateOp) or (isinstance(op, OpaqueOp) and data.origin.shape == shape):
            return _Data(origin=data.origin.resized(shape), scores_of=data.scores_of, behind=data.behind)
        return _Data()

    def _attended(self, op: ContractionOp, shape: Shape | None) -> _Data:
        """Of the two operands that made some scores, the keys are those whose axis the next product sums over."""
        for side, value in enumerate(op.inputs):
            data = self._data.get(value, _Data())
            if data.scores_of and data.origin:
                first, second = data.scores_of
                is_second_summed = any(op.labels(side)[axis] not in op.result for axis in data.origin.varying)
                query, key = (first, second) if is_second_summed else (second, first)
                self.attentions.append(Attention(query, key, op.inputs[1 - side]))
                return _Data()
        of_second = [axis for axis, label in enumerate(op.result) if label not in op.left]
        if shape is None or all(shape[axis] == 1 for axis in of_second):
            return _Data()
        return _Data(origin=grids.numbered(shape, of_second), scores_of=(op.inputs[0], op.inputs[1]))

    def _spend(self, values: Iterable[Value], more: float = 0.0) -> None:
        """The sums in these values end here, with `more` added."""
        for value in values:
            data, summands = self._data.get(value, _Data()), []
            for term in _unspent(data):
                term.is_spent = True
                if term.is_whole:
                    term.use.is_taken_whole = True
                    summands.append(Summand(term.use, 0))
                else:
                    outputs = term.outputs()
                    term.use.portions[outputs.tobytes()] = outputs
                    summands.append(Summand(term.use, int(outputs[0])))
            if summands:
                self.sums.append(Sum(summands, _rounded(data.shift / data.scale) + more))


def _rounded(number: float) -> float:
    """To what float32 can tell, so that 0.5 over a stored 1/6 is 3."""
    return float(f"{number:.6g}")


def _unspent(data: _Data) -> list[_Term]:
    return [term for term in data.terms if not term.is_spent]


def _moved(grid: Grid, op: Op, shape: Shape | None) -> Grid | None:
    if isinstance(op, TransposeOp):
        return grid.transposed(op.order)
    if isinstance(op, SliceOp):
        return grid.sliced(op.slices)
    if shape is None:
        return None
    if isinstance(op, ReshapeOp):
        return grid.reshaped(shape)
    if isinstance(op, BroadcastOp):
        return grid.broadcast(shape, op.axes)
    return grid.broadcast(shape) if isinstance(op, ElementwiseOp) else None


def _role_of(ingredient: _Ingredient, op: Op, position: int) -> WeightRole:
    if not isinstance(op, ElementwiseOp) or not ingredient.is_aligned:
        return WeightRole.OTHER
    if applies(op, Pointwise.MULTIPLY, Pointwise.DIVIDE):
        return WeightRole.VARIANCE if ingredient.is_rooted else WeightRole.SCALE
    if applies(op, Pointwise.ADD, Pointwise.SUBTRACT):
        is_subtracted = applies(op, Pointwise.SUBTRACT) and position == 1
        return WeightRole.BIAS if ingredient.is_negated == is_subtracted else WeightRole.MEAN
    return WeightRole.OTHER


def _order(data: _Data, axes: Sequence[int], count: int) -> np.ndarray | None:
    if data.origin is None or data.scores_of:
        return None
    numbers = data.origin.merged(axes)
    return np.argsort(numbers) if len(np.unique(numbers)) == len(numbers) == count else None
