"""Follows each weight through a program, to where and how it meets the data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import nan
from typing import Any

from bridge.migration.trace import grids, rotations, unknown_layers
from bridge.migration.trace.activations import Activation, Pick, Term, shared_values
from bridge.migration.trace.grids import Grid
from bridge.migration.trace.operations import (
    BroadcastOp,
    ConcatenateOp,
    ContractionOp,
    ConvolutionOp,
    ElementwiseOp,
    GatherOp,
    Labels,
    Op,
    OpaqueOp,
    Pointwise,
    RandomOp,
    RankingOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    UnknownLayerOp,
    Value,
    WindowOp,
)
from bridge.migration.trace.program import Program
from bridge.migration.trace.weight_expressions import Ingredient, WeightExpressions, constant_added
from bridge.migration.trace.weight_use import Attention, Call, OutputSubset, Sum, Use, WeightRole

_ROOM_TO_GROW = 16  # upsampling and concatenation must not make one axis's numbers run into another's
_BOUNDS = (Pointwise.MINIMUM, Pointwise.MAXIMUM, Pointwise.CLAMP)
_CLIPS = (Pointwise.RELU, *_BOUNDS)
_WEIGHING = (Pointwise.EXP, Pointwise.RELU, Pointwise.SIGMOID)
_NOTHING_KNOWN = Activation()


class Uses:
    """All the uses of a program's weights, with the sums and the attentions that their results take part in."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.weights = WeightExpressions(program)
        self.sums: list[Sum] = []
        self.attentions: list[Attention] = []
        self.narrowed: dict[Value, list[OutputSubset]] = {}  # the results of slices, with the outputs that each kept
        self._uses: dict[object, Use] = {}
        self._picked_from: set[Use] = set()  # stacks of experts that at first looked like tables
        self._in_unknown_order = unknown_layers.flattened_after_one(program)
        self._data = {port.value: _NOTHING_KNOWN for port in program.inputs}
        # What an operation does when a weight is its kernel or its table. False if none is.
        self._as_layer: dict[type[Op], Callable[[Any], bool]] = {
            GatherOp: self._as_table,
            ConvolutionOp: self._as_convolution,
            ContractionOp: self._as_product,
        }
        # What it does to data otherwise.
        self._on_data: dict[type[Op], Callable[[Any], Activation]] = {
            **dict.fromkeys((ReshapeOp, TransposeOp, BroadcastOp, SliceOp), self._rearranged),
            WindowOp: self._resized,
            ConcatenateOp: self._joined,
            **dict.fromkeys((OpaqueOp, RankingOp), self._opaque),
            ElementwiseOp: self._elementwise,
            ContractionOp: self._of_two_activations,
            UnknownLayerOp: self._unknown_layer,
        }
        shared = shared_values(program)
        for op in program.ops:
            self._follow(op)
            if op.output in shared and op.output in self._data:
                self._end_sum(self._data[op.output])
        self._consume([port.value for port in program.outputs])
        rotations.record(program, self.all, self.has_data, self.narrowed)

    @property
    def all(self) -> Iterable[Use]:
        return [use for use in self._uses.values() if use not in self._picked_from]

    def has_data(self, value: Value) -> bool:
        return value in self._data

    def _follow(self, op: Op) -> None:
        has_weights = any(value in self.weights for value in op.inputs)
        if has_weights and type(op) in self._as_layer and self._as_layer[type(op)](op):
            return
        if isinstance(op, RandomOp) or any(value in self._data for value in op.inputs):
            read: Callable[[Any], Activation] = self._on_data.get(type(op)) or self._taken
            self._data[op.output] = read(op)
        elif has_weights:
            self.weights.follow(op)

    # Kernels and tables

    def _as_table(self, op: GatherOp) -> bool:
        grid = self.weights.main_grid(op.inputs[0])
        if grid is None:
            return False
        columns = [axis for axis in range(len(grid.axes)) if axis not in op.indexed_axes]
        use = self._use(WeightRole.TABLE, grid, (), op.indexed_axes, columns)
        use.calls.append(Call(op.inputs[-1], op.output))
        self._meet(op, but=grid)
        self._data[op.output] = _NOTHING_KNOWN
        shape = self.program.shapes[op.output]
        row = Grid(grid.offset, grid.axes[1:])
        if list(op.indexed_axes) == [0] and shape and shape[-len(row.axes) :] == row.shape:
            self._data[op.output] = Activation(pick=Pick(use, row.broadcast(shape)))
        return True

    def _as_convolution(self, op: ConvolutionOp) -> bool:
        grid = self.weights.main_grid(op.inputs[1], op.kernel_axes)
        if grid is None:
            return False
        outputs, inputs, *window = op.kernel_axes
        use = self._use(WeightRole.KERNEL, grid, window, [inputs], [outputs])
        self._apply(use, grid, op, Call(op.inputs[0], op.output, op.data_axes[1:2], op.result_axes[1:2]))
        return True

    def _as_product(self, op: ContractionOp) -> bool:
        for side in (1, 0):
            own = op.labels(side)
            grid = self.weights.main_grid(op.inputs[side], [own.index(label) for label in op.summed(side)])
            if grid is not None:
                self._multiply(op, side, grid, own, op.group_axes if side == 1 else ())
                return True
        return False

    def _multiply(self, op: ContractionOp, side: int, grid: Grid, own: Labels, experts: Sequence[int]) -> None:
        """The kernel is the operand on one side. `own` labels the axes of its grid."""
        other = op.labels(1 - side)
        summed = [label for label in op.summed(side) if not experts or own.index(label) in grid.varying]
        inputs = [own.index(label) for label in summed]
        features = [axis for axis in grid.varying if own[axis] in op.result]
        use = self._use(WeightRole.KERNEL, grid, (), inputs, [*experts, *features])
        use.input_sizes = [grid.shape[axis] for axis in inputs if grid.shape[axis] > 1]
        use.is_routed = bool(experts)
        use.reads_by_expert = use.is_routed or any(own[axis] in other for axis in features)
        input_axes = [other.index(label) for label in summed]
        output_axes = [op.result.index(own[axis]) for axis in features]
        self._apply(use, grid, op, Call(op.inputs[1 - side], op.output, input_axes, output_axes))

    def _of_two_activations(self, op: ContractionOp) -> Activation:
        """One may be the kernels of the experts that each row has picked."""
        for side in (1, 0):
            pick = self._data.get(op.inputs[side], _NOTHING_KNOWN).pick
            if pick is None or len(self.weights.tensor_at(pick.grid.offset).shape) < 3:
                continue
            varying = {op.labels(side)[axis] for axis in pick.grid.varying}
            if varying.intersection(op.summed(side)) and varying.difference(op.labels(1 - side)):
                self._picked_from.add(pick.table)
                self._multiply(op, side, pick.stacked, ["expert", *op.labels(side)], [0])
                return self._data[op.output]
        return self._attended(op)

    def _picked_biases(self, op: ElementwiseOp, operands: Sequence[Activation]) -> list[Term]:
        """Rows of a table that are added to the results of as many experts."""
        shape = self.program.shapes[op.output]
        counts = {term.use.stack_size for data in operands for term in data.live_terms if term.use.is_routed}
        biases = []
        for pick in (data.pick for data in operands):
            if pick and shape and op.function is Pointwise.ADD and len(pick.table.inputs) in counts:
                self._picked_from.add(pick.table)
                use = self._use(WeightRole.BIAS, pick.stacked, (), (), pick.stacked.varying)
                use.is_routed = True
                use.calls.append(Call(op.inputs[0], op.output))
                biases.append(Term(use, grids.numbered(shape, pick.grid.broadcast(shape).varying)))
        return biases

    def _use(
        self, role: WeightRole, grid: Grid, window: Iterable[int], inputs: Iterable[int], outputs: Sequence[int]
    ) -> Use:
        axes = (grid.merged(window), grid.merged(inputs), grid.merged(outputs))
        key = (max(role, WeightRole.VARIANCE), grid.offset, *(axis.tobytes() for axis in axes))
        use = self._uses.setdefault(key, Use(role, grid.offset, *axes))
        use.role = max(use.role, role)
        if len(outputs) > 1:
            use.stack_size = grid.shape[outputs[0]]
        return use

    def _apply(self, use: Use, grid: Grid, op: Op, call: Call) -> None:
        if not use.calls and call.data in self._data:
            use.data_order = self._data[call.data].order_along(call.input_axes, len(use.inputs))
            use.behind = self._data[call.data].behind
            use.flattened_after = self._in_unknown_order.get(call.data, "")
        use.calls.append(call)
        self._consume(op.inputs)
        self._meet(op, but=grid)
        shape = self.program.shapes[op.output]
        if shape is None:
            use.is_taken_whole = True
            self._data[op.output] = _NOTHING_KNOWN
            return
        rows = [axis for axis in range(len(shape)) if axis not in call.output_axes]
        origin = grids.numbered(shape, [*rows, *call.output_axes], slack=_ROOM_TO_GROW)
        term = Term(use, grids.numbered(shape, call.output_axes))
        self._data[op.output] = Activation((term,), origin=origin)

    # Other weights

    def _meet(self, op: Op, data: Activation | None = None, but: Grid | None = None) -> list[Term]:
        """Records the weights among the operands as meeting the data here. Returns the biases among them.

        `data` is given for an elementwise operation, in which weights line up with it. `but` is a kernel to leave out.
        """
        shape = self.program.shapes[op.output]
        met = next((value for value in op.inputs if value in self._data), None)
        biases = []
        for position, value in enumerate(op.inputs):
            for ingredient in self.weights.ingredients(value):
                grid = ingredient.grid
                if but is not None and self.weights.tensor_at(grid.offset) == self.weights.tensor_at(but.offset):
                    continue
                is_lined_up = ingredient.is_aligned and data is not None and shape is not None
                if is_lined_up:
                    grid = grid.broadcast(shape or ())
                use = self._use(ingredient.role_in(op, position), grid, (), (), grid.varying)
                if not use.calls:
                    use.shift = 0.0 if ingredient.is_rooted else ingredient.shift
                    if is_lined_up and data is not None:
                        use.data_order = data.order_along(grid.varying, len(use.outputs))
                        use.behind = data.behind
                axes = grid.varying if is_lined_up else _as_gain(ingredient, op, position)
                use.calls.append(Call(met, op.output, (), axes))
                if use.role is WeightRole.BIAS and is_lined_up:
                    biases.append(Term(use, grids.numbered(grid.shape, grid.varying)))
                else:
                    use.is_taken_whole = True
        return biases

    # Data

    def _rearranged(self, op: Op) -> Activation:
        shape = self.program.shapes[op.output]
        data = self._data[op.inputs[0]]
        terms: list[Term] = []
        for term in data.terms:
            grid = grids.moved(op, term.grid, shape)
            if grid is None:
                self._consume(op.inputs)
                terms = []
                break
            is_cut = isinstance(op, SliceOp) and any(grid.shape[n] < term.grid.shape[n] for n in term.grid.varying)
            terms.append(replace(term, grid=grid, is_whole=term.is_whole and not is_cut))
            if term.is_whole and is_cut:
                outputs = terms[-1].outputs()
                term.use.first_portions[outputs.tobytes()] = outputs
        if isinstance(op, SliceOp):
            self.narrowed[op.output] = [OutputSubset(term.use, term.outputs()) for term in terms if not term.is_whole]
        picked = data.pick and grids.moved(op, data.pick.grid, shape)
        pick = data.pick._replace(grid=picked) if data.pick and picked else None
        return data._replace(terms=tuple(terms), origin=data.origin and grids.moved(op, data.origin, shape), pick=pick)

    def _elementwise(self, op: ElementwiseOp) -> Activation:
        shape = self.program.shapes[op.output]
        operands = [self._data[value] for value in op.inputs if value in self._data]
        full = [data for data in operands if data.origin is not None and data.origin.shape == shape]
        lead = next((data for data in full if data.scores_of), full[0] if full else _NOTHING_KNOWN)
        is_weighed = lead.is_weighed or op.function in _WEIGHING
        result = Activation(origin=lead.origin, scores_of=lead.scores_of, behind=lead.behind, is_weighed=is_weighed)
        biases = self._meet(op, result) + self._picked_biases(op, operands)
        factor = self._constant_factor(op)
        if shape is None or factor is None:
            if op.function in _CLIPS:
                # A constant before a clip belongs to the activation function, as in a hard sigmoid, and not to a bias.
                for data in operands:
                    self._end_sum(data._replace(shift=0.0))
            if op.function in _BOUNDS and len(operands) == 1 and not any(v in self.weights for v in op.inputs):
                return result._replace(terms=tuple(operands[0].live_terms))  # a fused layer may be cut after its clip
            self._consume(op.inputs)
            for term in biases:
                term.use.is_taken_whole = True
            return result
        terms = []
        for data in operands:
            terms += [replace(term, grid=term.grid.broadcast(shape)) for term in data.live_terms]
        open_sums = [data for data in operands if any(not term.is_summed for term in data.live_terms)]
        for bias in biases:
            bias.is_summed = not open_sums  # as a norm's is: no kernel's bias can stand in for it
        shift = sum(data.shift for data in open_sums) * factor + constant_added(self.program, op)
        scale = open_sums[0].scale * factor if len(open_sums) == 1 and not biases else 1.0
        return result._replace(terms=(*terms, *biases), shift=shift, scale=scale)

    def _constant_factor(self, op: ElementwiseOp) -> float | None:
        """By which an operation multiplies the terms of a sum. None if the sum does not go on through it."""
        numbers = [self.program.scalars.get(value) for value in op.inputs]
        if op.function is Pointwise.ADD:
            return 1.0
        if all(number is None for number in numbers):
            return None
        if op.function is Pointwise.MULTIPLY:
            return numbers[-1] or numbers[0] or 1.0
        if op.function is Pointwise.DIVIDE:
            return 1 / (numbers[-1] or 1.0)
        return None

    def _taken(self, op: Op) -> Activation:
        """For an operation after which nothing is known of the data."""
        self._consume(op.inputs)
        self._meet(op)
        return _NOTHING_KNOWN

    def _resized(self, op: Op) -> Activation:
        """For one whose result has the axes of its first operand."""
        self._taken(op)
        shape = self.program.shapes[op.output]
        data = self._data.get(op.inputs[0], _NOTHING_KNOWN)
        if data.origin is None or shape is None:
            return _NOTHING_KNOWN
        return data._replace(terms=(), shift=0.0, scale=1.0, origin=data.origin.resized(shape))

    def _joined(self, op: ConcatenateOp) -> Activation:
        """Features from several positions, as where patches are merged, are in an order that no first part shows."""
        joined = self._resized(op)
        origins = [self._data.get(value, _NOTHING_KNOWN).origin for value in op.inputs]
        offsets = [origin.offset for origin in origins if origin]
        if joined.origin and max(offsets) - min(offsets) > joined.origin.axes[op.axis].max(initial=0):
            return joined._replace(origin=None)
        return joined

    def _opaque(self, op: OpaqueOp) -> Activation:
        keeps_shape = self.program.shapes[op.inputs[0]] == self.program.shapes[op.output]
        return self._resized(op) if keeps_shape else self._taken(op)

    def _unknown_layer(self, op: UnknownLayerOp) -> Activation:
        for value in op.inputs:
            self._end_sum(self._data.get(value, _NOTHING_KNOWN)._replace(shift=nan))
        return self._opaque(op)._replace(behind=op.name)

    def _attended(self, op: ContractionOp) -> Activation:
        """Of the two operands that made some scores, the keys are those whose axis the next product sums over."""
        self._taken(op)
        for side, value in enumerate(op.inputs[:2]):
            data = self._data.get(value, _NOTHING_KNOWN)
            if data.scores_of and data.is_weighed and data.origin:
                is_second_summed = any(op.labels(side)[axis] not in op.result for axis in data.origin.varying)
                query, key = data.scores_of if is_second_summed else data.scores_of[::-1]
                self.attentions.append(Attention(query, key, op.inputs[1 - side]))
                return _NOTHING_KNOWN
        shape = self.program.shapes[op.output]
        of_second = [axis for axis, label in enumerate(op.result) if label not in op.left]
        if shape is None or all(shape[axis] == 1 for axis in of_second):
            return _NOTHING_KNOWN
        return Activation(origin=grids.numbered(shape, of_second), scores_of=(op.inputs[0], op.inputs[1]))

    def _consume(self, values: Iterable[Value]) -> None:
        """Records how the terms in these values were cut when something took them."""
        for value in values:
            data = self._data.get(value, _NOTHING_KNOWN)
            self._end_sum(data)
            for term in data.live_terms:
                term.is_consumed = True
                if term.is_whole:
                    term.use.is_taken_whole = True
                else:
                    outputs = term.outputs()
                    term.use.portions[outputs.tobytes()] = outputs

    def _end_sum(self, data: Activation) -> None:
        summands = []
        for term in data.live_terms:
            if not term.is_summed:
                term.is_summed = True
                summands.append(OutputSubset(term.use, term.outputs()))
        if summands:
            self.sums.append(Sum(summands, _rounded(data.shift / data.scale)))


def _as_gain(ingredient: Ingredient, op: Op, position: int) -> Sequence[int]:
    """For a weight inside a kernel that has a value for each output, as under weight normalisation, their axes."""
    if not isinstance(op, ContractionOp) or position > 1 or not ingredient.is_aligned:
        return ()
    labels = [op.labels(position)[axis] for axis in ingredient.grid.varying]
    return [op.result.index(label) for label in labels] if set(labels) <= set(op.result) else ()


def _rounded(number: float) -> float:
    """To what float32 can tell, so that 0.5 over a stored 1/6 is 3."""
    return float(f"{number:.6g}")
