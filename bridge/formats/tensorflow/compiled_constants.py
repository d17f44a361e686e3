"""Where each constant of a call that JAX compiled meets its weights."""

from __future__ import annotations

from bridge.core.sources import Source
from bridge.formats.tensorflow.compiled_program import CompiledProgram, CompiledValue

_MOST_BEHIND = 8
_RESULTS = ("dot_general", "bitcast_convert")  # a layer's, and a random draw's. What follows is on no weight
_SERIES = ("erf", "erfc", "erf_inv", "lgamma", "digamma", "bessel_i0e", "bessel_i1e")  # which JAX spells out


class CompiledConstants:
    """`weights` has the arguments that are weights, or their results."""

    def __init__(self, program: CompiledProgram, weights: set[CompiledValue]) -> None:
        self.scored_against: list[Source] = []  # the matrices that it multiplies by, after its last weights
        self.on_weights: list[Source] = []  # those that meet a weight itself
        self.with_results: list[Source] = []  # or anything that a weight has touched
        self.before_weights: list[Source] = []  # or an input before any weight has
        self.ids: list[Source] = []  # the integers that select among weights or their results
        behind: dict[CompiledValue, list[CompiledValue]] = {}  # of each value that is made from constants alone
        of_weights_alone, weighted = set(weights), set(weights)
        labels: list[Source] = []  # lists that results look up. They are ids if a weight follows
        for value in program.made:
            data = [given for given in value.operands if given.kind != "constant" and given not in behind]
            constants = [given for given in value.operands if given.constant or _has_ids(given)]
            if constants and program.primitive(value) in _SERIES:
                constants = []
            constants += [constant for given in value.operands for constant in behind.get(given, ())]
            if not data or value.kind == "get_dimension_size":
                behind[value] = sorted(dict.fromkeys(constants), key=_rank, reverse=True)[:_MOST_BEHIND]
                continue
            floats = [given.constant for given in constants if given.constant]
            integers = [given.integers for given in constants if given.integers]
            is_a_lookup = value.kind.endswith("gather") and value.operands[0] not in data
            if not weights.isdisjoint(data):
                self.scored_against.clear()
                self.ids += labels
                labels.clear()
            elif value.kind == "dot_general":
                self.scored_against += [constant for constant in floats if len(constant.shape) > 1][:1]
            if of_weights_alone.issuperset(data) and not any(given.kind in _RESULTS for given in data):
                of_weights_alone.add(value)
                self.on_weights += floats
            if is_a_lookup:
                self.ids += [table for table in integers if len(table.shape) > 1]
            if weighted.isdisjoint(data):  # a number for each id may be the length of its embedding
                self.before_weights += [constant for constant in floats if len(constant.shape) > 1 or not is_a_lookup]
            else:
                weighted.add(value)
                self.with_results += floats
                (labels if is_a_lookup else self.ids).extend(integers)
        self.with_results += [value.constant for value in program.outputs if value.constant]
        self.ids += [value.integers for value in program.outputs if value.integers]


def _has_ids(value: CompiledValue) -> bool:
    return value.integers is not None and bool(value.integers.shape)


def _rank(value: CompiledValue) -> int:
    return max(len(source.shape) for source in (value.constant, value.integers) if source)
