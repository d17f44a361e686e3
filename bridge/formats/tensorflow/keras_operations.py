"""What Keras's preprocessing layers compute with, as their operations in a graph show it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bridge.core.lazy import np
from bridge.core.sources import InMemory, Source
from bridge.core.static_state import Group
from bridge.formats.tensorflow import graph_constants, graph_file, static_tables
from bridge.formats.tensorflow.flat_graph import FlatGraph, GraphOp
from bridge.storage.location import Location


class Statistics(NamedTuple):
    """The constants that a Normalization layer computes with."""

    layer: str
    mean: GraphOp
    variance: GraphOp
    is_inverse: bool


def statistics(ops: Sequence[GraphOp]) -> list[Statistics]:
    """Once for a layer, however often it is called."""
    found: dict[GraphOp, Statistics] = {}
    for call in normalizations(ops):
        found.setdefault(call.variance, call)
    return list(found.values())


def normalizations(ops: Sequence[GraphOp]) -> list[Statistics]:
    """Keras computes `(x - mean) / maximum(sqrt(variance), epsilon)`, or its inverse."""
    means: dict[str, GraphOp] = {}
    variances: dict[str, GraphOp] = {}
    subtracting = {op.scope for op in ops if op.kind == "Sub"}
    for op in ops:
        constants = [given for given in op.origins() if given.kind == "Const"] if op.scope else []
        if op.kind in ("Sub", "Add", "AddV2") and constants:
            means.setdefault(op.scope, constants[0])
        root = op.origin(0) if op.kind == "Maximum" else None
        variance = root.origin(0) if root and root.kind == "Sqrt" else None
        if variance and variance.kind == "Const":
            variances.setdefault(op.scope, variance)
    return [
        Statistics(scope.rpartition("/")[2], means[scope], variance, scope not in subtracting)
        for scope, variance in variances.items()
        if scope in means
    ]


def idf_weights(graph: FlatGraph, file: Location) -> dict[GraphOp, Source]:
    """By table. A lookup layer multiplies by no other floats."""
    tables = {layer: table for table, layer in static_tables.users(graph).items()}
    found = {}
    for op in graph.served:
        if op.kind == "Mul" and op.layer in tables:
            factors = [graph_constants.source_of(given.node, file) for given in op.origins() if given.kind == "Const"]
            if factors and len(factors[0].shape) == 1 and "float" in factors[0].dtype:
                found[tables[op.layer]] = factors[0]
    return found


def boundaries(ops: Sequence[GraphOp]) -> list[Group]:
    """Of Discretization, and of TF1's bucketized columns."""
    found = {}
    for op in ops:
        if op.kind == "Bucketize":
            values = graph_file.attribute(op.node, "boundaries").list.f
            found[op.layer, tuple(values)] = {"bin_boundaries": InMemory(np.array(values, np.float32))}
    layers = {values: layer for layer, values in found if layer}  # each layer's own function has no scope
    return [(layer or "bins", dict(parts)) for (layer, values), parts in found.items() if layer or values not in layers]
