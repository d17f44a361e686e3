"""What a Keras model's SavedModel adds to the identities that its variables have by themselves.

tf-keras records its configuration. Keras 3 has none, but each operation in its graph has its layers' names as scopes.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.identity import WeightIdentity
from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow import compiled_steps, graph_file, saved_keras_model
from bridge.formats.tensorflow.flat_graph import COMPILED_CALL, GraphOp, Reach
from bridge.formats.tensorflow.graph_file import GraphFile
from bridge.formats.tensorflow.graph_state import ServedGraph
from bridge.keras_model import call_order, layer_positions, model_outline, weight_flow
from bridge.keras_model.model_config import unnumbered
from bridge.keras_model.model_outline import Outlines
from bridge.keras_model.weight_flow import Flow, FlowStep

_FIRST_OF_A_LAYER = ("kernel", "gamma", "embeddings")
Identities = dict[TensorRecord, WeightIdentity]
Reads = Mapping[GraphOp, TensorRecord]  # the weight that an operation reads


def complete(checkpoint: CheckpointRecord, stored: GraphFile) -> None:
    identities = {
        tensor: tensor.identity for tensor in checkpoint.tensors if tensor.identity and tensor.identity.outline
    }
    if not _has_like_weights(identities):
        return
    read: list[TensorRecord] = []
    if any(identity.path for identity in identities.values()):
        _add_configuration(identities, checkpoint)
    elif stored.message.meta_graphs:
        served = ServedGraph(stored, stored.message.meta_graphs[0], checkpoint, Reach.SIGNATURES)
        ops = [op for op in served.graph.served if op.scope]
        reads = {op: weight for op in ops for weight in map(served.variable, op.inputs) if weight in identities}
        _add_scopes(identities, reads)
        if call := next((op for op in served.graph.served if op.kind == COMPILED_CALL), None):
            read = _add_compiled_flow(identities, served, call)
        else:
            read = _captured(served, stored.message.meta_graphs[0])
        for weights, views in _flows(ops, reads, identities):
            for weight in weights:
                _add_views(identities, weight, views)
    for tensor, identity in identities.items():
        tensor.identity = identity
    call_order.record(read)


def _add_compiled_flow(identities: Identities, served: ServedGraph, call: GraphOp) -> list[TensorRecord]:
    """Returns the weights in the order in which it reads them. With no scopes, each kernel must stand for a layer."""
    count = len(call.inputs)
    given = {at - count: served.variable(call.origin(at)) for at in range(count)}
    weights: dict[Hashable, TensorRecord] = {
        at: weight for at, weight in given.items() if weight and weight in identities
    }
    steps = compiled_steps.flow_steps(graph_file.attribute(call.node, "module").s)
    kernels = [weight for weight in identities if identities[weight].variable in _FIRST_OF_A_LAYER]
    if not any(identities[kernel].is_frozen for kernel in kernels):  # otherwise, their order is not the layers'
        kernels.sort(key=lambda kernel: identities[kernel].order or 0)
        numbers = {kernel: number for number, kernel in enumerate(kernels)}
        holders = {at: numbers[weight] for at, weight in weights.items() if weight in numbers}
        held = [
            step._replace(holder=next((holders[at] for at in step.inputs if at in holders), None)) for step in steps
        ]
        views = model_outline.by_flow(Flow(held))
        for weight in identities:
            _add_views(identities, weight, views)
    return [weights[at] for step in steps for at in step.inputs if at in weights]


def _captured(served: ServedGraph, meta: Any) -> list[TensorRecord]:
    """A function captures each variable when it first reads it. Endpoints that read them in two orders tell nothing."""
    orders = set()
    for function in meta.object_graph_def.concrete_functions:
        handles = (GraphOp("VarHandleOp", "", object_id=number) for number in function.value.bound_inputs)
        orders.add(tuple(filter(None, map(served.variable, handles))))
    orders.discard(())
    return list(orders.pop()) if len(orders) == 1 else []


def _has_like_weights(identities: Identities) -> bool:
    """Whether any two have one shape, and one name but for numbers."""
    kinds = Counter((weight.shape, *map(unnumbered, found.variable.split("/"))) for weight, found in identities.items())
    return len(kinds) < len(identities)


def _add_views(identities: Identities, weight: TensorRecord, views: Sequence[str]) -> None:
    identities[weight] = identities[weight]._replace(outline=tuple(sorted({*identities[weight].outline, *views})))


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
    for op, weight in reads.items():
        *own, leaf = identities[weight].variable.split("/")
        if weight in names or not own or op.kind != "ReadVariableOp":
            continue
        scopes = op.name.split("/")[:-2]
        if own[-1] not in scopes:  # some releases number every scope once more
            scopes = [unnumbered(scope) for scope in scopes]
        inside = scopes[scopes.index(own[-1]) + 1 :] if own[-1] in scopes else []
        names[weight] = "/".join((*own, *inside, leaf))
    classes = layer_positions.likely_classes(names.values())
    for weight, name in names.items():
        automatic = layer_positions.automatic_in(name, classes)
        identities[weight] = identities[weight]._replace(variable=name, automatic=automatic)


def _flows(
    ops: Sequence[GraphOp], reads: Reads, identities: Identities
) -> Iterator[tuple[set[TensorRecord], list[str]]]:
    """Any scope may be a model's, and the scopes just inside it those of its layers."""
    models: dict[tuple[str, ...], dict[GraphOp, str]] = defaultdict(dict)
    for op in ops:
        parts = op.name.split("/")
        for depth in range(1, len(parts)):
            models[tuple(parts[:depth])][op] = parts[depth]
    for layer_of in models.values():
        held: dict[Hashable, set[int]] = defaultdict(set)
        weights = set()
        for op in layer_of.keys() & reads.keys():
            held[layer_of[op]].add(identities[reads[op]].order or 0)
            weights.add(reads[op])
        if len({identities[weight].variable.rpartition("/")[0] for weight in weights}) < 2:
            continue  # it is one layer's scope
        holders = weight_flow.holders(held)
        steps = []
        for op, layer in layer_of.items():
            steps.append(FlowStep(op, op.inputs, holders.get(layer), weight_flow.ACTIVATIONS & {op.kind.lower()}))
        yield weights, model_outline.by_flow(Flow(steps))
