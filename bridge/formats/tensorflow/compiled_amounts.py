"""The constants of a call that JAX compiled, whichever layers they are in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import isfinite, prod
from operator import attrgetter

from bridge.core import limits
from bridge.core.sources import Source
from bridge.formats.tensorflow.compiled_program import CompiledProgram, CompiledValue
from bridge.formats.tensorflow.graph_constants import as_number
from bridge.keras_model import encoder_settings, model_numbers
from bridge.keras_model.model_numbers import OF_A_COMPILED_CALL, Number, Standing

_MOST_EXPONENT = 64


def numbers(program: CompiledProgram, constants: Mapping[int, Source]) -> Iterator[Number]:
    """`constants` has them by their attributes. One that is only a factor stands for no root of itself."""
    uses = defaultdict(set)
    for value in program.made:
        step = value.step()
        for operand in filter(attrgetter("constant"), value.operands):
            uses[operand.attributes[0]].add(step[1] if step else "?")
    yield model_numbers.of_values(OF_A_COMPILED_CALL, Standing.INNER, "?", 0)  # in case it has no other
    means = sum(value.is_a_mean for value in program.made)  # since what they divide by does not count
    yield encoder_settings.setting(OF_A_COMPILED_CALL, "means", means).at_most(Standing.INNER)
    for attribute, source in constants.items():
        if "float" in source.dtype:
            is_a_factor = not source.shape and uses[attribute] in ({"*"}, {"/"})
            number = as_number(OF_A_COMPILED_CALL, Standing.INNER, min(uses[attribute]) if is_a_factor else "?", source)
            is_a_size = attribute in program.counts and not uses[attribute]
            yield number if (number.size > 1 or isfinite(number.amount)) and not is_a_size else number.explaining()
    for source in constants.values():
        if source.dtype in ("int32", "int64") and not source.shape:  # most are sizes, and some are a clip's bounds
            yield as_number("", Standing.INNER, "?", source)
        elif source.dtype == "int32" and 1 < prod(source.shape) <= limits.RANK:  # its lists of axes are int64
            yield model_numbers.of_tokens(OF_A_COMPILED_CALL, Standing.INNER, source.read().reshape(-1))
    yield from (model_numbers.of_values("", Standing.INNER, "?", exponent) for exponent in _exponents(program))


def _exponents(program: CompiledProgram) -> list[int]:
    """JAX multiplies a whole power out, where TF has its exponent."""
    powers: dict[CompiledValue, tuple[CompiledValue, int]] = {}
    for value in program.made:
        factors = [powers.get(operand, (operand, 1)) for operand in value.operands]
        if value.kind == "multiply" and len({base for base, _ in factors}) == 1:
            powers[value] = factors[0][0], min(sum(exponent for _, exponent in factors), _MOST_EXPONENT)
    on_the_way = {operand for power in powers for operand in power.operands}
    return sorted({exponent for power, (_, exponent) in powers.items() if power not in on_the_way})
