"""The routes of a graph's inputs and outputs through its steps."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from itertools import accumulate
from math import gcd

from bridge.formats.tensorflow import graph_features
from bridge.formats.tensorflow.flat_graph import COMPILED_CALL, VARIABLES, Body, GraphOp
from bridge.formats.tensorflow.graph_dependence import COMPARISONS, Dependence
from bridge.formats.tensorflow.keras_operations import Statistics
from bridge.keras_model import feature_order, model_numbers, step_routes
from bridge.keras_model.model_numbers import Number
from bridge.keras_model.step_routes import Routes

_BY_LAYER_NAMES = "_wrapped_model"  # tf-keras's, whose results are not in its model's order
_LOOKUP = "LookupTableFind"
WITH_TABLES = (_LOOKUP, "Bucketize", "StringToHashBucket")
GraphSteps = Mapping[GraphOp, Sequence[Number]]  # the operations that apply a statistic or a vocabulary


class GraphRoutes:
    """Gathers those of a graph's functions. If they take other ways through its model, it has none."""

    def __init__(self, normalizations: Sequence[Statistics]) -> None:
        self.ranks = _ranks(normalizations)
        self.ways: set[tuple[Number, ...]] = set()
        self.has_other_steps = False

    def add(self, body: Body, flow: Dependence, steps: GraphSteps, is_the_model: bool) -> None:
        is_compiled = any(op.kind == COMPILED_CALL for op in body.ops)
        found = self._of(body, flow, steps) if steps and is_the_model and not is_compiled else []
        self.add_way(found)
        self.has_other_steps |= is_compiled or bool(steps and not found)

    def add_way(self, numbers: Sequence[Number]) -> None:
        if numbers:
            self.ways.add(tuple(numbers))

    def numbers(self) -> tuple[Number, ...]:
        if len(self.ways) > 1:
            return ()
        return (*next(iter(self.ways), ()), *(() if self.has_other_steps else [step_routes.ALL_COUNTED]))

    def _of(self, body: Body, flow: Dependence, steps: GraphSteps) -> list[Number]:
        inputs = graph_features.arguments_of(body)
        routes = Routes(inputs)
        ops = _of_data(body, flow, inputs)
        with_weights = {scope for op, has_weights in ops.items() if has_weights for scope in _around(op)}
        scopes = {scope for op in steps for scope in _around(op) if model_numbers.scope_of(scope)} - with_weights
        for scope in sorted(scopes):
            routes.count(scope.rpartition("/")[2], [model_numbers.scope_of(scope)])
        self._count_calls(routes, filter(_around, steps))
        for scope, calls in _calls_of(set(map(model_numbers.scope_of, scopes)), ops, steps).items():
            routes.count(scope.rpartition("/")[2], [step_routes.call_of(scope)] * calls)
        for op, has_weights in ops.items():
            operands: list[Hashable] = [given or name for given, name in zip(op.inputs, op.node.input, strict=False)]
            if has_weights:
                routes.add_weights(op, operands, op.layer)
            elif op.kind not in COMPARISONS or routes.are_from_weights(operands):
                marks = step_routes.marks_of(steps.get(op, ()))
                marks += [op.kind.lower()] if op.kind.lower() in step_routes.CURVES else []
                marks += [self.ranks[op.layer]] if op in steps and op.layer in self.ranks else []
                routes.count(op.layer or body.name or op.name, marks)
                by_name = ((scope, model_numbers.scope_of(scope)) for scope in _around(op) if scope in scopes)
                routes.add(op, operands, (*by_name, *((op, mark) for mark in marks)))
        names, positions = feature_order.labels(inputs)
        outputs = graph_features.results_of(body)
        if body.name != _BY_LAYER_NAMES:
            positions |= {output: str(position) for position, output in enumerate(outputs)}
        return routes.numbers(names, positions, outputs)

    def _count_calls(self, routes: Routes, steps: Iterable[GraphOp]) -> None:
        called = {}
        for op in steps:
            if op.layer in self.ranks:
                routes.count(op.layer, [step_routes.NORMALIZES])
                called[self.ranks[op.layer]] = op.layer
            elif op.kind.startswith(_LOOKUP) and len(_around(op)) > 1:  # which has a scope of its own
                routes.count(op.layer, [step_routes.LOOKS_UP])
        for layer in called.values():
            routes.count(layer, [step_routes.NORMALIZERS])


def _calls_of(layers: Container[str], ops: Iterable[GraphOp], steps: GraphSteps) -> dict[str, int]:
    """By their scopes. Keras 2 has all of a layer's calls in one, which then has each operation as often."""
    inside: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for op in ops:
        for scope in _around(op):
            if model_numbers.scope_of(scope) in layers:
                inside[scope][op.kind, *step_routes.marks_of(steps.get(op, ()))] += 1
    return {scope: gcd(*counts.values()) for scope, counts in inside.items()}


def _ranks(calls: Sequence[Statistics]) -> dict[str, str]:
    """A mark for each call's layer, by the order in which Keras numbered them. An adapted one has no fixed values."""
    ranks = {}
    layers: dict[str, dict[GraphOp, int]] = defaultdict(dict)
    for call in sorted(calls, key=lambda call: [part.zfill(20) for part in re.split("([0-9]+)", call.layer)]):
        like = layers[name := model_numbers.scope_of(call.layer)]
        ranks[call.layer] = f"{name}#{like.setdefault(call.variance, len(like))}"
    return ranks


def _of_data(body: Body, flow: Dependence, inputs: Container[Hashable]) -> dict[GraphOp, bool]:
    """The operations that the inputs lead to, and whether each takes weights too."""
    found: dict[GraphOp, bool] = {}
    weights: set[GraphOp] = set()
    for op in filter(flow.stage, body.needed()):
        others = [given for given in op.inputs if given and given not in found and given not in inputs]
        has_weights = any(given in weights or given.kind in VARIABLES for given in others)
        if len(others) < len(op.inputs) and op not in inputs:
            found[op] = has_weights
        elif has_weights and "Random" not in op.kind:  # a generator's state is a variable too
            weights.add(op)
    return found


def _around(op: GraphOp) -> list[str]:
    """Its scope and those that hold it, but for the outermost model's."""
    return list(accumulate(op.scope.split("/"), "{}/{}".format))[1:]
