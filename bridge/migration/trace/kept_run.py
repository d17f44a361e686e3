"""A run of a program, of which enough is kept to see quickly what another value of a weight would change."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from math import prod
from operator import or_

import numpy as np

from bridge.migration.trace.operations import Value
from bridge.migration.trace.program import Program, Values

_MOST_ELEMENTS = 1 << 18  # of a value that is kept only to save computing it again


class KeptRun:
    """`values` has the outputs and those in `keep`."""

    def __init__(
        self, program: Program, weights: Mapping[str, np.ndarray], inputs: Sequence[np.ndarray], keep: Collection[Value]
    ) -> None:
        self._program, self._weights = program, weights
        self._makers = {value: number for number, made in enumerate(program.instructions) for value in made.outputs}
        given = {*program.constants, *(port.value for port in program.inputs)}
        small = {value for value in _joining(program) if prod(program.shapes[value] or ()) <= _MOST_ELEMENTS}
        self.values = program.run(weights, inputs, {*keep, *given, *small})

    def with_weight(self, name: str, array: np.ndarray, wanted: Collection[Value]) -> Values:
        """The wanted values, which must have been kept. Nothing is computed beyond the last of them."""
        program = self._program
        last = max((self._makers.get(value, -1) for value in wanted), default=-1)
        changing = self._downstream(program.weights[name], last)
        instructions = [program.instructions[number] for number in sorted(self._with_forgotten(changing))]
        values = {}
        for value in (*wanted, *(value for instruction in instructions for value in instruction.inputs)):
            if value in self.values:
                values[value] = self.values[value]
        with program.engine.context():
            values[program.weights[name]] = program.engine.put(array)
            program.execute(instructions, values, self._weights, wanted)
        return {value: values[value] for value in wanted}

    def _downstream(self, value: Value, last: int) -> set[int]:
        """The numbers of the instructions that depend on a value, up to `last`."""
        found: set[int] = set()
        due = [value]
        while due:
            for number in self._program.readers.get(due.pop(), ()):
                if number <= last and number not in found:
                    found.add(number)
                    due += self._program.instructions[number].outputs
        return found

    def _with_forgotten(self, numbers: Iterable[int]) -> set[int]:
        """With the instructions that make again what these read, and what was not kept."""
        found = set(numbers)
        due = list(found)
        while due:
            for value in self._program.instructions[due.pop()].inputs:
                if value not in self.values and value in self._makers and self._makers[value] not in found:
                    found.add(self._makers[value])
                    due.append(self._makers[value])
        return found


def _joining(program: Program) -> set[Value]:
    """The values that meet another that depends on other weights. A change to a weight needs no others."""
    weights_in = {value: 1 << number for number, value in enumerate(program.weights.values())}  # as bits
    found: set[Value] = set()
    for _, inputs, outputs in program.instructions:
        bits = reduce(or_, (weights_in.get(value, 0) for value in inputs), 0)
        found.update(value for value in inputs if weights_in.get(value, 0) != bits)
        weights_in |= dict.fromkeys(outputs, bits)
    return found
