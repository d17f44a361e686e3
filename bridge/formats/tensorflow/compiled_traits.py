"""The architecture of a call that JAX compiled."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import isnan

from bridge.formats.tensorflow.compiled_program import CompiledProgram, CompiledValue
from bridge.formats.tensorflow.compiled_slices import CompiledIntegers
from bridge.keras_model import architecture_traits as traits
from bridge.keras_model.architecture import Architecture
from bridge.keras_model.architecture_steps import CONSTANT, VARIABLE, ArchitectureStep
from bridge.keras_model.architecture_traits import ANYTHING, Formula, Trait
from bridge.keras_model.model_numbers import OF_A_COMPILED_CALL

_BY_KIND: dict[str, Sequence[Trait]] = {
    **dict.fromkeys(("round_nearest_even", "round_nearest_afz"), (traits.ROUNDING,)),
    **dict.fromkeys(("case", "if", "fft"), (ANYTHING,)),
    "tanh": (traits.TANH,), "logistic": (traits.SIGMOID,), "abs": (traits.ABS,),
    **dict.fromkeys(("sqrt", "rsqrt"), (Formula.ROOT,)),
    "multiply": (Formula.TIMES,), "subtract": (Formula.MINUS,), "concatenate": (Formula.CONCATENATION,),
    "or": (Formula.ANY,),
    "exponential_minus_one": traits.OF_AN_EXPONENTIAL, "clamp": (traits.CAP.perhaps(), *traits.OF_A_MAXIMUM),
}  # fmt: skip
# JAX's own functions, each with the operation that stands for it. The rest of their formulas do not count.
_FUNCTIONS = {
    "leaky_relu": ("multiply", traits.LEAKY), "elu": ("exponential_minus_one", traits.ELU),
    "selu": ("multiply", traits.SELU), "softplus": ("log_plus_one", traits.SOFTPLUS),
    "logaddexp": ("log_plus_one", traits.SOFTPLUS.perhaps()), "soft_sign": ("abs", traits.ABS.perhaps()),
}  # fmt: skip
_WITH_NO_TRAIT = ("remainder", "floor_divide")
_TESTS = {"gt": "greater", "ge": "greaterequal", "lt": "less", "le": "lessequal", "eq": "equal", "ne": "notequal"}
_POOLINGS = {"reduce_sum": traits.SUM_OF_ALL, "reduce_max": traits.MAXIMUM_OF_ALL}
_OF_REDUCTIONS = {"reduce_sum": Formula.REDUCTION, "reduce_or": Formula.ANY}
_PRODUCTS = ("dot_general", "convolution", "dynamic_conv", "case", "if")  # a branch may have one


def add(found: Architecture, program: CompiledProgram, given: Sequence[ArchitectureStep]) -> list[ArchitectureStep]:
    """Gives the step of each result."""
    steps = program.given(given)
    integers = CompiledIntegers(program)
    found.add((), OF_A_COMPILED_CALL, _sizes(program, integers))
    if not program.is_read:
        return [found.add(given, OF_A_COMPILED_CALL, [ANYTHING], True)]
    for value in program.made:
        if value.kind != "get_dimension_size":
            operands = [steps[operand] for operand in _operands_of(value) if operand in steps]
            is_a_lookup = value.kind.endswith("gather") and operands[:1] == [VARIABLE]
            is_a_product = is_a_lookup or (value.kind in _PRODUCTS and value.function != "_resize")
            steps[value] = found.add(operands, value.layer, _of(value, program, integers), is_a_product)
        if loop := program.loops.get(value):
            met = [steps[each] for each in (*loop.operands, *loop.results) if each in steps]
            whole = found.add_a_loop(met, value.layer, [traits.UNMASKED_LOOP])
            steps |= {result: whole for result in loop.results if result not in loop.operands}
    return [steps.get(output, CONSTANT) for output in program.outputs]


def _operands_of(value: CompiledValue) -> Sequence[CompiledValue]:
    """A `take` fills in for the ids that are out of range, which is no join of ids and rows."""
    fills = [given.constant.read() for given in value.operands[2:] if given.constant and not given.constant.shape]
    return value.operands[1:] if value.kind == "select" and any(map(isnan, fills)) else value.operands


def _sizes(program: CompiledProgram, integers: CompiledIntegers) -> Iterator[Trait]:
    counts = (count for loop in program.loops.values() for count in integers.of(loop.bound)[:1])
    yield from (traits.of_a_loop(count) for count in counts if count > 0)
    for maker, shape in program.shaped:
        if maker == "_resize":
            yield from traits.of_a_resizing(shape[-3:-1])
        elif maker == "top_k":
            yield from map(traits.of_a_ranking, shape[-1:])
        elif maker == "repeat":
            for count in (count for count in shape if count > 1):
                yield from (traits.of_a_repetition(count), traits.of_a_sampling(True))
        else:
            yield from traits.of_a_reshape(shape)
    if any(value.kind == "fft" for value in program.made):  # its frames start at the multiples of a hop
        scaled = (v for v in program.made if v.kind == "multiply" and any(each.kind == "iota" for each in v.operands))
        hops = (integers.of(operand) for value in scaled for operand in value.operands if operand.integers)
        yield from (traits.of_frames(hop[0]) for hop in hops if hop > [1])


def _of(value: CompiledValue, program: CompiledProgram, integers: CompiledIntegers) -> Iterator[Trait]:
    primitive = program.primitive(value)
    if value.function in _FUNCTIONS:
        kind, trait = _FUNCTIONS[value.function]
        yield from [trait] if value.kind == kind else []
        if value.function == "elu" and (step := value.step()) and not step[2].shape:
            yield from traits.of_an_elu(step[2].read().item())
    elif value.function == "_resize":
        yield from _of_a_resizing(value)
    elif (value.function, value.kind) == ("_pad", "concatenate"):
        yield from (*traits.of_a_pad(()), traits.COPIES)
    elif value.function in _WITH_NO_TRAIT or (value.function == "_var" and value.kind in ("compare", "select")):
        return
    elif primitive in ("erf", "erfc"):  # which may be spelled out, with one absolute value
        yield from [traits.GELU] if value.kind in ("abs", "composite", "custom_call") else []
    elif primitive.startswith(("reduce_window", "conv_general")):
        yield from _of_a_window(value, program, primitive)
    elif value.kind.endswith("pad"):
        yield from (*traits.of_a_pad(integers.paddings(value)), traits.ZEROS)
    elif value.kind == "reduce":
        yield from _of_a_reduction(value, program, primitive)
    elif value.kind == "compare":
        yield Formula.TEST
        if primitive == "gt" and any(bound.constant and bound.constant.read().any() for bound in value.operands[1:]):
            yield Formula.BOUND
        if primitive not in ("lt", "ge") and _is_of_zero(value):
            yield traits.MASK if primitive == "ne" else traits.MASK.perhaps()
    elif value.is_a_mean and (len(program.shape(value.operands[0])), program.axes(value.operands[0])) == (3, [1]):
        yield from (Formula.DIVISION, traits.UNMASKED_MEAN)
    elif value.kind == "and" and not any(_is_one_value(operand, program) for operand in value.operands):
        yield Formula.BOTH
    elif value.kind == "exponential" and [operand.kind for operand in value.operands] not in ([], ["negate"]):
        yield from _of_an_exponential(value.operands[0], program)
    elif value.kind == "reverse":  # of a sequence, it may be what a loop then goes over
        is_over_time = program.loops and len(program.shape(value)) == 3 and program.axes(value) in ([0], [1])
        yield traits.BACKWARDS if is_over_time else traits.BACKWARDS.perhaps()
    elif value.kind == "select" and len(value.operands) == 3:
        yield from _of_a_choice(value, program)
    else:
        yield from _BY_KIND.get(value.kind) or _of_a_formula(value)
        if value.kind.endswith(("slice", "gather")):
            yield from _of_a_part(value, program, integers)


def _of_a_resizing(value: CompiledValue) -> Iterator[Trait]:
    if value.kind.endswith("gather"):
        yield traits.of_a_sampling(True)
    elif value.kind == "dot_general":
        yield from (traits.of_a_sampling(False), traits.of_a_grid())
    else:
        return
    for image in value.operands[: 2 if value.kind == "dot_general" else 1]:
        if image.function not in ("_resize", "_where"):  # which make the weights of its samples
            yield traits.CROPPED if image.kind.endswith(("slice", "gather")) else traits.WHOLE


def _is_one_value(value: CompiledValue, program: CompiledProgram) -> bool:
    return value.kind == "constant" and all(array.size == 1 for array in program.arrays(value))


def _of_a_part(value: CompiledValue, program: CompiledProgram, integers: CompiledIntegers) -> Iterator[Trait]:
    sizes = program.shape(value)
    taken = integers.taken_by(value) if len(sizes) == 3 else []
    if len(taken) == 1 and (taken[0].stop - taken[0].start, taken[0].size) == (1, sizes[1]):
        yield from traits.of_a_position(-1 if taken[0].stop == sizes[1] else taken[0].start)


def _of_a_formula(value: CompiledValue) -> Iterator[Trait]:
    bounds = [operand.constant for operand in value.operands if operand.constant]
    amounts = [bound.read().item() for bound in bounds if not bound.shape]
    if value.kind == "maximum" and not (any(bound.read().any() for bound in bounds) or _bounds_a_variance(value)):
        yield from [traits.RELU] if value.function == "relu" else (Formula.MAXIMUM, *traits.OF_A_MAXIMUM)
    elif value.kind == "minimum":  # a clip converts the integers that it is given
        bounds += [given.integers for given in value.operands if given.integers and value.function == "clip"]
        yield from traits.of_a_minimum([float(bound.read()) for bound in bounds if not bound.shape])
    elif value.kind.endswith("dynamic_slice") and any(map(_counts_down, value.operands[1:2])):
        yield traits.BACKWARDS
    elif value.kind == "add" and bounds and any(_is_of(operand, "exponential", "negate") for operand in value.operands):
        yield traits.SIGMOID
    elif value.kind == "add":
        yield from (Formula.PLUS, *traits.of_a_shift(amounts))
    elif value.kind == "power":
        yield from traits.of_a_power(amounts)
    elif value.kind == "divide":
        yield Formula.DIVISION


def _of_a_reduction(value: CompiledValue, program: CompiledProgram, primitive: str) -> Iterator[Trait]:
    summed = value.operands[0] if value.operands else value
    rank = len(program.shape(value))
    if primitive in _OF_REDUCTIONS:
        yield _OF_REDUCTIONS[primitive]
    if summed.kind == "abs" or (summed.kind == "multiply" and len(set(summed.operands)) == 1):
        yield traits.of_a_sum(len(summed.operands))
    elif primitive in _POOLINGS and rank > 2 and {0, rank - 1}.isdisjoint(program.axes(value)):
        yield _POOLINGS[primitive]


def _bounds_a_variance(maximum: CompiledValue) -> bool:
    return any(
        given.kind == "subtract" and any(each.is_a_mean for each in given.operands) for given in maximum.operands
    )


def _of_an_exponential(exponent: CompiledValue, program: CompiledProgram) -> Iterator[Trait]:
    """A softmax takes the maximum from its scores."""
    if not (_is_of(exponent, "subtract", "maximum") or _is_of(exponent, "subtract", "reduce")):
        yield from traits.OF_AN_EXPONENTIAL
        return
    scores, greatest = exponent.operands[0], exponent.operands[-1]
    for reduction in (each for each in (greatest, *greatest.operands) if each.kind == "reduce"):
        yield traits.of_a_softmax(program.axes(reduction) == [len(program.shape(reduction)) - 1])
    yield from (traits.SOFTMAX, traits.UNMASKED_ATTENTION)
    if scores.kind in ("dot_general", "multiply", "divide"):
        yield traits.UNMASKED
    elif scores.kind in ("add", "subtract", "select"):
        yield traits.MASKED


def _counts_down(position: CompiledValue) -> bool:
    """As a reversed scan does, with `length - 1 - i`. A position may be wrapped around, or joined with others."""
    ways = (position, *position.operands, *(inner for operand in position.operands for inner in operand.operands))
    return any(_is_of(way, "subtract", "subtract") for way in ways)


def _is_of(value: CompiledValue, kind: str, fed_by: str) -> bool:
    return value.kind == kind and any(operand.kind == fed_by for operand in value.operands)


def _is_of_zero(comparison: CompiledValue) -> bool:
    constants = (operand.constant or operand.integers for operand in comparison.operands)
    return any(constant is not None and not constant.read().any() for constant in constants)


def _of_a_choice(select: CompiledValue, program: CompiledProgram) -> Iterator[Trait]:
    test, *branches = select.operands
    if (
        test.kind == "compare"
        and test.function not in (*_FUNCTIONS, *_WITH_NO_TRAIT, "_var")
        and program.primitive(test) in _TESTS
    ):
        if not program.asks_if_equal(test) and any(operand.constant for operand in test.operands):
            yield from traits.OF_A_CHOICE
        steps = (branch.step() for branch in branches)
        numbers = [step[2].read().item() if step and not step[2].shape else None for step in steps]
        yield from traits.of_a_choice(_TESTS[program.primitive(test)], numbers)


def _of_a_window(value: CompiledValue, program: CompiledProgram, primitive: str) -> Iterator[Trait]:
    """Its attributes are in the order of their names. Where a size is open, its padding is an operand."""
    settings = [array.reshape(-1).tolist() for array in program.arrays(value)]  # a repeated value is there once
    if value.kind == "convolution" and len(settings) == 8:
        _, axes, spread, _, amounts, dilations, _, strides = settings
        window = [size for axis, size in enumerate(program.shape(value, 1)) if axis in axes]
        if max(spread) > 1 or _is_of(value, "convolution", "reverse"):  # it is a transposed one
            yield from (*traits.of_a_convolution(window, spread, dilations, None), *traits.of_a_pad(()))
        else:
            found = traits.of_a_convolution(window, strides, dilations, traits.of_paddings(amounts * 2))
            yield from _with_its_edges(found, amounts * 2, program.shape(value))
    elif value.kind == "reduce_window" and len(settings) == 5:
        _, amounts, _, window, strides = settings
        if not value.function.lstrip("_").startswith("cum"):
            found = traits.of_a_pooling("maximum" if "max" in primitive else "mean", window, strides, any(amounts))
            if not program.counts_windows:
                found = (traits.PADDING_COUNTS if trait == traits.PADDING_LEFT_OUT else trait for trait in found)
            yield from _with_its_edges(found, amounts * 2, program.shape(value))
            yield traits.SAME.perhaps()  # a stride may leave nothing to pad
    elif value.kind in ("dynamic_conv", "custom_call"):
        yield ANYTHING


def _with_its_edges(found: Iterable[Trait], amounts: Sequence[int], shape: Sequence[int]) -> Iterator[Trait]:
    """JAX has worked its padding out. On an odd size, a same one is even."""
    for trait in found:
        if trait == traits.MORE_AFTER and any(size % 2 for size in shape[1:-1]):
            yield from (trait.perhaps(), traits.EVENLY.perhaps())
        else:
            yield traits.edges_of(amounts) if trait == traits.MORE_AFTER else trait
