"""The shifts and scales that a TFLite or a TensorFlow.js graph applies before its first weights, or after its last."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from bridge.core import limits
from bridge.core.lazy import np
from bridge.core.tensor import TensorRecord
from bridge.formats.unreadable import Unreadable
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import Number, NumberUse, Sight, Standing


class ExportedStep(NamedTuple):
    """An operation. Its operator is empty unless it is arithmetic."""

    name: str
    operator: str
    operands: Sequence[Hashable]
    results: Sequence[Hashable]


def lines(steps: Sequence[ExportedStep], stored: Mapping[Hashable, TensorRecord]) -> tuple[str, ...]:
    """A converter may fold such a step into the weights. A model that has it too would then apply it twice."""
    constants = dict(stored)
    for step in steps:
        if len(step.operands) == 1 and step.operands[0] in constants:  # as where it is cast from 16 bits
            constants |= dict.fromkeys(step.results, constants[step.operands[0]])
    small = {key for step in steps if step.operator for key in step.operands if _is_small(constants.get(key))}
    weights = {key for key, tensor in constants.items() if tensor.role is None} - small
    weighted = _after(steps, weights)
    inner = weighted & _before_a_meeting(steps, constants.keys() - weights)
    found = []
    for step in steps:
        for position, key in enumerate(step.operands):
            if step.operator and key in small:
                use = step.operator if position else model_numbers.ON_THE_LEFT[step.operator]
                if constants[key].shape and (use == "*" or weighted.intersection(step.results)):  # it may be a bias
                    found += _explanations(constants[key], (1, -1, -2))  # a converter makes a factor of a variance
                elif inner.intersection(step.results):
                    found += _explanations(constants[key], (1,))
                else:
                    values, tolerance = constants[key].read(), model_numbers.tolerance_of(constants[key].source.dtype)
                    found.append(model_numbers.of_values(_layer(step), Standing.GIVEN_OUTER, use, values, tolerance))
    return model_numbers.lines(found, [Sight.GRAPH, model_numbers.FOLDS])


def _explanations(tensor: TensorRecord, powers: Sequence[int]) -> list[Number]:
    """With no owner, they only account for another model's numbers."""
    tolerance = 4 * model_numbers.tolerance_of(tensor.source.dtype)
    with np.errstate(all="ignore"):
        forms = [tensor.read().astype(np.float64) ** power for power in powers]
    return [model_numbers.of_values("", Standing.HELD, NumberUse.UNKNOWN, values, tolerance) for values in forms]


def _is_small(tensor: TensorRecord | None) -> bool:
    if tensor is None or isinstance(tensor.source, Unreadable):
        return False
    return "float" in tensor.source.dtype and 0 < prod(tensor.shape) <= limits.RANK


def _after(steps: Sequence[ExportedStep], weights: set[Hashable]) -> set[Hashable]:
    found = set(weights)
    for step in steps:
        if not found.isdisjoint(step.operands):
            found.update(step.results)
    return found


def _before_a_meeting(steps: Sequence[ExportedStep], of_the_program: set[Hashable]) -> set[Hashable]:
    """The values that go on to meet weights or other data."""
    found: set[Hashable] = set()
    for step in reversed(steps):
        if len(set(step.operands) - of_the_program) > 1 or not found.isdisjoint(step.results):
            found.update(step.operands)
    return found


def _layer(step: ExportedStep) -> str:
    return step.name.partition(";")[0].rpartition("/")[0].rpartition("/")[2] or "graph"
