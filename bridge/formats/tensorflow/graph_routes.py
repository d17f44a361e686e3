"""The routes of a graph's inputs and outputs through its steps."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from itertools import accumulate

from bridge.formats.tensorflow import graph_features
from bridge.formats.tensorflow.flat_graph import Body, GraphOp
from bridge.formats.tensorflow.graph_dependence import COMPARISONS, Dependence, Stage
from bridge.keras_model import feature_order, model_numbers, step_routes
from bridge.keras_model.model_numbers import Number
from bridge.keras_model.step_routes import Routes

_BY_LAYER_NAMES = "_wrapped_model"  # tf-keras's, whose results are not in its model's order


def numbers(body: Body, flow: Dependence, steps: Mapping[GraphOp, Sequence[Number]]) -> list[Number]:
    """`steps` has the operations that apply a statistic or a vocabulary. A mask's route is not followed."""
    inputs = graph_features.arguments_of(body)
    routes = Routes(inputs)
    ops = _of_data(body, flow, inputs)
    with_weights = {scope for op, has_weights in ops.items() if has_weights for scope in _around(op)}
    scopes = {scope for op in steps for scope in _around(op) if model_numbers.scope_of(scope)} - with_weights
    for scope in sorted(scopes):
        routes.count(scope.rpartition("/")[2], [model_numbers.scope_of(scope)])
    for op, has_weights in ops.items():
        operands: list[Hashable] = [given or name for given, name in zip(op.inputs, op.node.input, strict=False)]
        if has_weights:
            routes.add_weights(op, operands, op.layer)
        elif op.kind not in COMPARISONS:
            curve = [op.kind.lower()] if op.kind.lower() in step_routes.CURVES else []
            marks = [*curve, *step_routes.marks_of(steps.get(op, ()))]
            routes.count(op.layer or body.name or op.name, marks)
            by_name = ((scope, model_numbers.scope_of(scope)) for scope in _around(op) if scope in scopes)
            routes.add(op, operands, (*by_name, *((op, mark) for mark in marks)))
    names, positions = feature_order.labels(inputs)
    outputs = graph_features.results_of(body)
    if body.name != _BY_LAYER_NAMES:
        positions |= {output: str(position) for position, output in enumerate(outputs)}
    return routes.numbers(names, positions, outputs)


def _of_data(body: Body, flow: Dependence, inputs: Container[Hashable]) -> dict[GraphOp, bool]:
    """The operations that the inputs lead to, and whether each takes weights too."""
    found: dict[GraphOp, bool] = {}
    for op in filter(flow.stage, body.needed()):
        others = [given for given in op.inputs if given and given not in found and given not in inputs]
        if len(others) < len(op.inputs) and op not in inputs:
            found[op] = Stage.WEIGHT in map(flow.stage, others)
    return found


def _around(op: GraphOp) -> list[str]:
    """Its scope and those that hold it, but for the outermost model's."""
    return list(accumulate(op.scope.split("/"), "{}/{}".format))[1:]
