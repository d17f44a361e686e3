"""What a call that JAX compiled shows of its layers' settings and its wiring, as a TF graph would show it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import isfinite
from operator import attrgetter

from bridge.core.sources import Source
from bridge.formats.tensorflow.compiled_program import CompiledProgram, CompiledValue
from bridge.formats.tensorflow.compiled_slices import CompiledIntegers
from bridge.formats.tensorflow.graph_constants import as_number
from bridge.keras_model import encoder_settings, listed_steps, model_numbers, step_lists, taken_positions
from bridge.keras_model.listed_steps import ListedStep
from bridge.keras_model.model_numbers import ON_THE_LEFT, Number, NumberUse, Standing
from bridge.keras_model.step_lists import AMONG, FIRST, LAST, PlacedStep
from bridge.keras_model.taken_positions import Taken
from bridge.reads import views

_ON_IDS = {"add": "+", "subtract": "-", "multiply": "*", "floor_divide": "?", "remainder": "?"}
# JAX's own functions, each with the operation that shows what it was given.
_FORMULAS = {"floor_divide": "divide", "remainder": "remainder", "_take": None, "take_along_axis": None}


def numbers(program: CompiledProgram, inputs: Iterable[CompiledValue], is_last: bool) -> Iterator[Number]:
    """`inputs` has the arguments that no weight has touched yet."""
    call = _CompiledCall(program, inputs, is_last)
    steps = {}
    for value in program.made:
        yield from call.settings(value)
        if value not in call.data:
            if value.kind == "compare" and (step := call.as_a_step(value, [])):  # a mask of constants alone
                steps[value] = PlacedStep(step, value.layer, AMONG)
            continue
        axes = call.integers.taken_by(value) if value.operands[0] in call.data else []
        yield from taken_positions.bounds(value.layer, axes, value in call.outer)
        yield from (*call.of_integers(value), *call.reversal(value))
        if step := call.as_a_step(value, axes):
            place = AMONG if value not in call.outer else LAST if value in call.weighted else FIRST
            steps[value] = PlacedStep(step, value.layer, place)
    yield from step_lists.in_order(program.outputs, attrgetter("operands"), steps)


class _CompiledCall:
    """What each value of one depends on, and what takes it."""

    def __init__(self, program: CompiledProgram, inputs: Iterable[CompiledValue], is_last: bool) -> None:
        self.program = program
        self.integers = CompiledIntegers(program)
        self.inputs = set(inputs)
        self.data = _after(program, self.inputs)
        self.weighted = _after(program, set(program.arguments) - self.inputs)
        self.takers: dict[CompiledValue, list[CompiledValue]] = defaultdict(list)
        for value in program.made:
            for operand in value.operands:
                self.takers[operand].append(value)
        last = set(program.outputs if is_last else ())
        for value in reversed(program.made):
            operands = self.weighted.intersection(value.operands)
            if value in last and (len(operands) == 1 or value.kind == "concatenate"):
                last |= operands
        self._listed: set[tuple[str, Source]] = set()
        self.outer = (self.data - self.weighted) | last

    def settings(self, value: CompiledValue) -> Iterator[Number]:
        """Each kind of layer is known by the operations around its number."""
        layer = value.layer
        takers = self.takers[value]
        constants = [operand.constant or operand.integers for operand in value.operands]
        constant = next((found for found in constants if found is not None and not found.shape), None)
        taken_by = {taker.kind for taker in takers}
        if value.kind == "compare" and "reduce" in taken_by and any(given.kind == "iota" for given in value.operands):
            is_a_sum = any(start.constant and not start.constant.read().any() for t in takers for start in t.operands)
            yield encoder_settings.setting(layer, "output_mode", "count" if is_a_sum else "multi_hot")
        if constant is None:
            return
        is_rounded = constant.dtype.endswith("float16")
        is_a_slope = value.kind == "multiply" and any(_takes_both(taker, value) for taker in takers)
        if value.kind == "add" and "rsqrt" in taken_by:
            yield as_number(layer, Standing.INNER, "+", constant)
        elif is_a_slope or (value.kind == "minimum" and value.scope and "float" in constant.dtype):  # or a cap
            yield as_number(layer, Standing.INNER, "?", constant)
        elif value.kind == "compare" and "reduce" in taken_by and value.scope and not is_rounded:
            yield from encoder_settings.mask_value(layer, constant.read().item())
        elif value.scope and "float" in constant.dtype and (layer, constant) not in self._listed:
            self._listed.add((layer, constant))
            use = step[1] if (step := value.step()) else "?"
            number = as_number(model_numbers.OF_JAX_FORMULAS.format(layer), Standing.INNER, use, constant)
            yield from [number] if number.amount and isfinite(number.amount) else []

    def of_integers(self, value: CompiledValue) -> Iterator[Number]:
        """Those that meet data. Unlike sizes, they may be what the wiring of a Keras model was given."""
        operation = self._as_written(value)
        for position, operand in enumerate(value.operands if operation else ()):
            if not (integers := self.integers.of(operand)):
                continue
            is_of_the_wiring = len(value.scope) < 2 and not self.inputs.isdisjoint(value.operands)
            if operation in _ON_IDS and any(integers) and is_of_the_wiring:
                use = _ON_IDS[operation] if position else ON_THE_LEFT[_ON_IDS[operation]]
                yield model_numbers.of_values(value.layer, Standing.OUTER, use, integers, 0)
            else:
                yield model_numbers.of_values("", Standing.HELD, NumberUse.UNKNOWN, integers, 0)

    def as_a_step(self, value: CompiledValue, axes: list[Taken]) -> ListedStep | None:
        if value.function == "_roll_static":  # it joins an axis's end to its start
            shifts = [-way for axis in axes if axis.start for way in axis.ways(axis.start)]
            return ListedStep(listed_steps.ROLL, shifts) if shifts else None
        if value.function == "_take" and len(axes) == 1:
            return ListedStep(listed_steps.TAKE, axes[0].ways(axes[0].start))
        if value.kind.endswith("pad"):
            fills = [given.constant for given in value.operands[1:2] if given.constant]
            filled_in = views.first_values(fills[0], 1).item() if fills else None
            return listed_steps.of_a_move("pad", self.integers.paddings(value), filled_in)
        if step := listed_steps.of_slice(axes) or listed_steps.of_a_curve(value.kind):
            return step
        operation = self._as_written(value)
        for operand in sorted(value.operands, key=lambda operand: len(self.integers.of(operand)) > 1):
            if integers := self.integers.of(operand):
                return listed_steps.of_integers(operation, integers)
            if operand.constant is not None and not operand.constant.shape:
                tolerance = model_numbers.tolerance_of(operand.constant.dtype)
                return listed_steps.of_operation(operation, views.first_values(operand.constant, 1).item(), tolerance)
        return None

    def _as_written(self, value: CompiledValue) -> str:
        """The name of the operation in the model's code. Empty for the rest of JAX's formula for it."""
        if value.function in _FORMULAS:
            return value.function if value.kind == _FORMULAS[value.function] else ""
        wraps_an_id = value.kind == "add" and any(_takes_both(taker, value) for taker in self.takers[value])
        if wraps_an_id or value.kind.endswith(("slice", "gather")):
            return ""
        if value.kind == "compare":
            return "equal" if self.program.asks_if_equal(value) else "less"
        return value.kind

    def reversal(self, value: CompiledValue) -> Iterator[Number]:
        """Of the channels. Any other in a model's wiring is spelled alike there, so that counts as one inside it."""
        if value.kind != "reverse":
            return
        last = len(self.program.shape(value)) - 1
        is_of_channels = last > 0 and last in self.program.axes(value)
        if is_of_channels or len(value.scope) == 1:
            standing = Standing.OUTER if is_of_channels and value in self.outer else Standing.INNER
            yield Number(value.layer, standing, NumberUse.TEXT, model_numbers.REVERSAL)


def _after(program: CompiledProgram, arguments: set[CompiledValue]) -> set[CompiledValue]:
    found = set(arguments)
    for value in program.made:
        if value.kind != "get_dimension_size" and not found.isdisjoint(value.operands):
            found.add(value)
    return found


def _takes_both(taker: CompiledValue, value: CompiledValue) -> bool:
    """Whether it chooses between a value and that value's operand."""
    return taker.kind == "select" and not set(taker.operands[1:]).isdisjoint(value.operands)
