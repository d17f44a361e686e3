"""The shifts, scales and bounds that a TFLite or a TensorFlow.js graph applies, and the columns that it takes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, zip_longest
from math import prod
from typing import Any, NamedTuple

from bridge.core import limits
from bridge.core.lazy import np
from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow import operation_traits
from bridge.formats.tensorflow.graph_dependence import BOUNDS, COMPARISONS, INPUTS, OPERATORS
from bridge.formats.unreadable import Unreadable
from bridge.keras_model import listed_steps, model_numbers, step_lists, step_routes, taken_positions, trait_counts
from bridge.keras_model.architecture import Architecture
from bridge.keras_model.architecture_steps import INPUT
from bridge.keras_model.architecture_traits import ANYTHING
from bridge.keras_model.listed_steps import ListedStep
from bridge.keras_model.model_numbers import ON_THE_LEFT, Number, NumberUse, Sight, Standing
from bridge.keras_model.step_lists import AMONG, FIRST, LAST, PlacedStep
from bridge.keras_model.step_routes import Routes
from bridge.keras_model.taken_positions import Taken, WrittenSlice

_USES = {kind: OPERATORS.get(kind, "?") for kind in (*OPERATORS, *BOUNDS, "Select", "SelectV2") if kind != "BiasAdd"}
_SLICE = "StridedSlice"
_REPEATED = {"BroadcastTo": 0, "Fill": 1}  # the operand that is no shape


class ExportedStep(NamedTuple):
    """An operation. Its kind is TF's name for it, where that matters here."""

    name: str
    kind: str
    operands: Sequence[Hashable]
    results: Sequence[Hashable]
    settings: Mapping[str, Any] = {}  # of its window
    fused: Sequence[str] = ()  # the kinds of the operations that were made a part of it


def lines(
    steps: Sequence[ExportedStep], stored: Mapping[Hashable, TensorRecord], ranges: Iterable[Number] = ()
) -> tuple[str, ...]:
    """A converter may fold such a step into the weights. A model that has it too would then apply it twice."""
    graph = _ExportedGraph(steps, stored)
    found: list[Number] = []
    routes = Routes(graph.inputs)
    for step in steps:
        numbers = list(graph.numbers(step))
        found += numbers
        for result in step.results:
            if not graph.weights.isdisjoint(step.operands):
                routes.add_weights(result, step.operands, "")
            elif step.kind not in COMPARISONS or routes.are_from_weights(step.operands):
                marks = [] if result in graph.inner else step_routes.marks_of(numbers)
                routes.count(_layer(step), marks)
                routes.add(result, step.operands, tuple((result, mark) for mark in marks))
    found += [*routes.numbers({}, {}, graph.outputs), *graph.lists(), *ranges, *graph.architecture(steps)]
    return model_numbers.lines(found, [Sight.GRAPH, model_numbers.FOLDS])


class _ExportedGraph:
    """Tells its weights from its small constants, and what is among the weights from what is outside them."""

    def __init__(self, steps: Sequence[ExportedStep], stored: Mapping[Hashable, TensorRecord]) -> None:
        self.makers = {result: step for step in steps for result in step.results}
        self.constants = constants = dict(stored)
        for step in steps:
            copied = step.operands[_REPEATED[step.kind] :][:1] if step.kind in _REPEATED else step.operands
            if len(copied) == 1 and copied[0] in constants:  # as where it is cast from 16 bits
                constants |= dict.fromkeys(step.results, constants[copied[0]])
        operands = {key for step in steps for key in step.operands}
        self.inputs = operands - self.makers.keys() - constants.keys()
        self.outputs = [result for result in self.makers if result not in operands]
        applied = {key for step in steps if step.kind in _USES for key in step.operands}
        self.small = {key for key in applied if _is_small(constants.get(key), "float")}
        self.weights = {key for key, tensor in constants.items() if tensor.role is None} - self.small
        self.weighted = _after(steps, self.weights)
        self.inner = self.weighted & _before_a_meeting(steps, constants.keys() - self.weights)

    def numbers(self, step: ExportedStep) -> Iterator[Number]:
        is_inner = not self.inner.isdisjoint(step.results)
        if step.kind == _SLICE and not is_inner:  # a converter has its own spelling for all but where it starts
            yield from WrittenSlice(self._integers(step), [], []).numbers(_layer(step), Standing.OUTER)
        if step.kind == "SplitV":
            parts = taken_positions.parts(list(accumulate(self._integers(step)[:-1])))
            yield from taken_positions.bounds(_layer(step), parts, not is_inner)
        for position, key in enumerate(step.operands):
            if step.kind not in _USES or key not in self.small:
                continue
            constant = self.constants[key]
            use = _USES[step.kind] if position else ON_THE_LEFT[_USES[step.kind]]
            may_be_a_weight = use == "*" or (use != "?" and self.weighted.intersection(step.results))
            if constant.shape and may_be_a_weight:
                yield from _explanations(constant, (1, -1, -2))  # a converter makes a factor of a variance
                continue
            standing = Standing.INNER if is_inner else Standing.OUTER if use == "?" else Standing.GIVEN_OUTER
            tolerance = model_numbers.tolerance_of(constant.source.dtype)
            yield model_numbers.of_values(_layer(step), standing, use, constant.read(), tolerance)
            yield from _explanations(constant, (1,) if is_inner else ())

    def lists(self) -> Iterator[Number]:
        found = {}
        for result, step in self.makers.items():
            if taken := listed_steps.of_a_curve(step.kind) or self._as_a_step(step):
                place = AMONG if result in self.inner else LAST if result in self.weighted else FIRST
                found[result] = PlacedStep(taken, _layer(step), place)
        operands = {result: step.operands for result, step in self.makers.items()}
        return step_lists.in_order(self.outputs, lambda key: operands.get(key, ()), found)

    def architecture(self, steps: Sequence[ExportedStep]) -> list[Number]:
        """A converter has many operations of its own, and may leave an activation to a quantized range."""
        found = Architecture(())
        found.shows_joins = False
        found.add([INPUT], "graph", [ANYTHING], True)
        made = dict.fromkeys(self.inputs, INPUT)
        for step in steps:
            operands = [INPUT] if step.kind in INPUTS else [made[key] for key in step.operands if key in made]
            for kind in (step.kind, *step.fused):
                own = operation_traits.of(kind, step.settings, partial(self._values, step))
                is_a_product = bool(operation_traits.PRODUCT.fullmatch(kind))
                operands = [found.add(operands, _layer(step), own, is_a_product)]
            made |= dict.fromkeys(step.results, operands[0])
        return trait_counts.numbers(found)

    def _as_a_step(self, step: ExportedStep) -> ListedStep | None:
        if step.kind == _SLICE:
            starts, stops = self._integers(step), self._integers(step, 2)
            moved = [Taken(start, stop) for start, stop in zip_longest(starts, stops[: len(starts)], fillvalue=0)]
            return listed_steps.of_slice(moved)
        if listed_steps.is_a_move(step.kind):
            return listed_steps.of_a_move(step.kind, self._integers(step))
        constants = [self.constants[key] for key in step.operands if key in self.constants]
        if [constant.shape for constant in constants] != [()] or not _is_small(constants[0], "int", "float"):
            return None
        tolerance = model_numbers.tolerance_of(constants[0].source.dtype)
        return listed_steps.of_operation(step.kind, constants[0].read().item(), tolerance)

    def _integers(self, step: ExportedStep, position: int = 1) -> list[int]:
        return self._values(step, position, ("int",))

    def _values(
        self, step: ExportedStep, position: int, kinds: Sequence[str] = ("int32", "int64", "float")
    ) -> list[Any]:
        constant = self.constants.get(step.operands[position]) if len(step.operands) > position else None
        return constant.read().reshape(-1).tolist() if constant and _is_small(constant, *kinds) else []


def _explanations(tensor: TensorRecord, powers: Sequence[int]) -> list[Number]:
    """With no owner, they only account for another model's numbers."""
    tolerance = 4 * model_numbers.tolerance_of(tensor.source.dtype)
    with np.errstate(all="ignore"):
        forms = [tensor.read().astype(np.float64) ** power for power in powers]
    return [model_numbers.of_values("", Standing.HELD, NumberUse.UNKNOWN, values, tolerance) for values in forms]


def _is_small(tensor: TensorRecord | None, *kinds: str) -> bool:
    if tensor is None or isinstance(tensor.source, Unreadable):
        return False
    return any(kind in tensor.source.dtype for kind in kinds) and 0 < prod(tensor.shape) <= limits.RANK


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
        meets = step.kind not in ("ConcatV2", "Pack") and len(set(step.operands) - of_the_program) > 1
        if meets or not found.isdisjoint(step.results):
            found.update(step.operands)
    return found


def _layer(step: ExportedStep) -> str:
    return step.name.partition(";")[0].rpartition("/")[0].rpartition("/")[2] or "graph"
