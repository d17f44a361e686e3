"""What a SavedModel's graph adds to the identities that its variables have by themselves.

tf-keras records its configuration. Keras 3 has none, but each operation in its graph has its layers' names as scopes.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.identity import ListOrder, WeightIdentity
from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow import compiled_layers, graph_flows, saved_endpoints, saved_keras_model
from bridge.formats.tensorflow.flat_graph import COMPILED_CALL, GraphOp, Reach
from bridge.formats.tensorflow.graph_file import GraphFile
from bridge.formats.tensorflow.graph_flows import Reads
from bridge.formats.tensorflow.graph_state import ServedGraph
from bridge.keras_model import call_order, layer_positions, model_outline
from bridge.keras_model.model_config import unnumbered
from bridge.keras_model.model_outline import Outlines

_FUNCTIONAL = re.compile(r"(?<![^/])functional(_\d+)?/(?=.*/)")  # whose layers were built outside it
Identities = dict[TensorRecord, WeightIdentity]


def complete(checkpoint: CheckpointRecord, stored: GraphFile) -> None:
    if all(tensor.identity.listed is ListOrder.BY_NAME for tensor in checkpoint.tensors if tensor.identity):
        _of_a_tree(checkpoint, stored)
        return
    identities = {
        tensor: tensor.identity for tensor in checkpoint.tensors if tensor.identity and tensor.identity.outline
    }
    if not (_has_like_weights(identities) or _is_from_jax(identities, stored)):
        return
    served = None
    read: list[TensorRecord] = []
    if any(identity.path for identity in identities.values()):
        _add_configuration(identities, checkpoint)
    elif stored.message.meta_graphs:
        meta = stored.message.meta_graphs[0]
        served = ServedGraph(stored, meta, checkpoint, Reach.SIGNATURES)
        if _is_from_jax(identities, stored):
            read = _add_compiled_calls(identities, served)
        else:
            _add_graph(identities, served)
            read = _captured(served, meta)
    for tensor, identity in identities.items():
        tensor.identity = identity
    call_order.record(read)
    if served is not None:
        saved_endpoints.mark(served)


def _of_a_tree(checkpoint: CheckpointRecord, stored: GraphFile) -> None:
    """As jax2tf and orbax-export write one."""
    if not (stored.message.meta_graphs and COMPILED_CALL.encode() in stored.outline):
        return
    for tensor in checkpoint.tensors:
        call_order.as_a_leaf(tensor)
    if any(tensor.identity for tensor in checkpoint.tensors):
        saved_endpoints.mark(ServedGraph(stored, stored.message.meta_graphs[0], checkpoint, Reach.ENTRIES))


def _add_graph(identities: Identities, served: ServedGraph) -> None:
    inputs = graph_flows.link_inputs(served.graph.entries)
    reads = _reads(served.graph.served, served, identities)
    _add_scopes(identities, reads)
    for weight, views in graph_flows.views(served.graph.served, reads, identities, inputs):
        _add_views(identities, weight, views)


def _add_compiled_calls(identities: Identities, served: ServedGraph) -> list[TensorRecord]:
    """Returns the weights of the call that reads the most, in that order. The others only add names."""
    calls = {call: compiled_layers.operations(call) for call in _compiled_calls(served)}
    reads = {call: _reads(ops, served, identities) for call, ops in calls.items()}
    if not calls:
        return []
    main = max(calls, key=lambda call: len(reads[call]))
    _add_compiled_scopes(identities, main, [*reads[main], *chain(*reads.values())])
    inputs = [op for op in calls[main] if op.kind == compiled_layers.INPUT]
    for weight, views in graph_flows.views(calls[main], reads[main], identities, inputs):
        _add_views(identities, weight, views)
    return [weight for _, weight in reads[main]]


def _compiled_calls(served: ServedGraph) -> list[GraphOp]:
    return [op for op in served.graph.served if op.kind == COMPILED_CALL]


def _reads(ops: Sequence[GraphOp], served: ServedGraph, among: Collection[TensorRecord]) -> Reads:
    return [(op, weight) for op in ops for weight in map(served.variable, op.inputs) if weight and weight in among]


def _add_compiled_scopes(identities: Identities, call: GraphOp, reads: Reads) -> None:
    """From JAX, a variable's own name has none of its layers. Before Keras 3.8, neither have the operations."""
    scopes = {weight: op.scope for op, weight in reversed(reads)}
    names = {weight: f"{scope}/{identities[weight].variable}" for weight, scope in scopes.items() if scope}
    _rename(identities, {weight: _FUNCTIONAL.sub("", name) for weight, name in names.items()})
    if nameless := [weight for weight, scope in scopes.items() if not scope]:
        view = model_outline.by_program(compiled_layers.described(call))
        for weight in nameless:
            _add_views(identities, weight, [view])


def _captured(served: ServedGraph, meta: Any) -> list[TensorRecord]:
    """By the function that reads the most. It captures each variable when it first reads it."""
    orders = []
    for function in sorted(meta.object_graph_def.concrete_functions, key=lambda entry: entry.key):
        handles = (GraphOp("VarHandleOp", "", object_id=number) for number in function.value.bound_inputs)
        orders.append(list(filter(None, map(served.variable, handles))))
    return max(orders, key=len, default=[])


def _is_from_jax(identities: Identities, stored: GraphFile) -> bool:
    lists = {identity.listed for identity in identities.values()}
    return lists == {ListOrder.TRAINED_FIRST} and COMPILED_CALL.encode() in stored.outline


def _has_like_weights(identities: Identities) -> bool:
    """Whether any two have one shape, and one name but for numbers."""
    kinds = Counter((weight.shape, *map(unnumbered, found.variable.split("/"))) for weight, found in identities.items())
    return len(kinds) < len(identities)


def _add_views(identities: Identities, weight: TensorRecord, views: Sequence[str]) -> None:
    identities[weight] = model_outline.with_views(identities[weight], views)


def _add_configuration(identities: Identities, checkpoint: CheckpointRecord) -> None:
    model = saved_keras_model.model(checkpoint)
    if model is None or model.config is None:
        return
    layers = {entry.key: entry.trail[:-1] for entry in model.entries}
    outlines = Outlines(model.config, {name for trail in layers.values() for name in trail}, "2")
    for weight in identities:
        _add_views(identities, weight, outlines.of(layers.get(weight.key, ())))


def _add_scopes(identities: Identities, reads: Reads) -> None:
    """Inside a subclass or a custom layer, a variable's own name leaves out the layers that it is in."""
    names = {}
    namesakes = Counter(identity.variable for identity in identities.values())
    for op, weight in reads:
        *own, leaf = identities[weight].variable.split("/")
        if weight in names or not own or op.kind != "ReadVariableOp":
            continue
        scopes = op.name.split("/")[:-2]
        inside = scopes if namesakes[identities[weight].variable] > 1 else []  # an endpoint may call a part by itself
        if own[-1] not in scopes:  # some releases number every scope once more
            scopes = [unnumbered(scope) for scope in scopes]
        if own[-1] in scopes:
            inside = scopes[scopes.index(own[-1]) + 1 :]
        names[weight] = "/".join((*own, *inside, leaf))
    _rename(identities, names)


def _rename(identities: Identities, names: Mapping[TensorRecord, str]) -> None:
    classes = layer_positions.likely_classes(names.values())
    for weight, name in names.items():
        automatic = layer_positions.automatic_in(name, classes)
        identities[weight] = identities[weight]._replace(variable=name, automatic=automatic)
