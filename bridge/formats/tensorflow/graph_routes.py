"""The routes of a graph's inputs and outputs through its steps."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate

from bridge.formats.tensorflow import graph_features
from bridge.formats.tensorflow.flat_graph import Body, GraphOp
from bridge.formats.tensorflow.graph_dependence import COMPARISONS, Dependence, Stage
from bridge.keras_model import model_numbers, step_routes
from bridge.keras_model.model_numbers import Number
from bridge.keras_model.step_routes import Routes


def numbers(body: Body, flow: Dependence, steps: Mapping[GraphOp, Sequence[Number]]) -> list[Number]:
    """`steps` has the operations that apply a statistic or a vocabulary. A mask's route is not followed."""
    routes = Routes(graph_features.arguments_of(body))
    scopes = {scope for op in steps for scope in _around(op)}
    for scope in sorted(scopes):
        routes.count(scope.rpartition("/")[2], filter(None, [model_numbers.scope_of(scope)]))
    of_data: set[Hashable] = {None, *routes.inputs}
    for op in filter(flow.stage, body.needed()):
        if op in of_data or of_data.isdisjoint(op.inputs):
            continue
        of_data.add(op)
        has_weights = any(flow.stage(given) == Stage.WEIGHT and given not in of_data for given in op.inputs)
        operands: list[Hashable] = [given or name for given, name in zip(op.inputs, op.node.input, strict=False)]
        by_value = step_routes.marks_of(steps.get(op, ()))
        routes.count(op.layer or body.name, by_value)
        by_name = (model_numbers.scope_of(scope) for scope in _around(op) if scope in scopes)
        routes.add(op, [] if op.kind in COMPARISONS else operands, [*filter(None, by_name), *by_value], has_weights)
    return routes.numbers(graph_features.results_of(body))


def _around(op: GraphOp) -> list[str]:
    """Its scope and those that hold it, but for the outermost model's."""
    return list(accumulate(op.scope.split("/"), "{}/{}".format))[1:]
