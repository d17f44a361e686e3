"""How data flows between the layers of a Keras 3 export, whose operations have their layers' names as scopes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from bridge.core.identity import WeightIdentity
from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow import compiled_layers
from bridge.formats.tensorflow.flat_graph import Body, GraphOp
from bridge.keras_model import model_outline, weight_flow
from bridge.keras_model.weight_flow import Flow, FlowStep

Reads = Sequence[tuple[GraphOp, TensorRecord]]  # each operation that reads a weight, in order


def link_inputs(signatures: Sequence[Body]) -> list[GraphOp]:
    """Gives an operation to each input of the one function that they call, which has those in the model's order."""
    ops = [op for signature in signatures for op in signature.ops]
    called = {id(body): body for op in ops for body in op.bodies}
    if len(called) != 1:
        return []
    (body,) = called.values()
    inputs = {name: GraphOp(compiled_layers.INPUT, "") for name in body.inputs}
    for op in body.ops:
        op.inputs = [inputs.get(name, given) for name, given in zip(op.node.input, op.inputs, strict=False)]
    return list(inputs.values())


def views(
    ops: Sequence[GraphOp], reads: Reads, identities: Mapping[TensorRecord, WeightIdentity], inputs: Sequence[GraphOp]
) -> Iterator[tuple[TensorRecord, list[str]]]:
    """Any scope may be a model's, and the scopes just inside it those of its layers."""
    models: dict[tuple[str, ...], dict[GraphOp, str]] = defaultdict(dict)
    for op in ops:
        parts = op.name.split("/")
        for depth in range(1, len(parts)):
            models[tuple(parts[:depth])][op] = parts[depth]
    weights_of: dict[GraphOp, list[TensorRecord]] = defaultdict(list)
    for op, weight in reads:
        weights_of[op].append(weight)
    for scope, layer_of in models.items():
        held: dict[Hashable, set[int]] = defaultdict(set)
        weights: dict[TensorRecord, str] = {}  # each with its layer
        for op in filter(weights_of.__contains__, layer_of):
            held[layer_of[op]].update(identities[weight].order or 0 for weight in weights_of[op])
            weights |= dict.fromkeys(weights_of[op], layer_of[op])
        if len({identities[weight].variable.rpartition("/")[0] for weight in weights}) < 2:
            continue  # it is one layer's scope
        holders = weight_flow.holders(held)
        steps = []
        for op, layer in layer_of.items():
            steps.append(FlowStep(op, op.inputs, holders.get(layer), weight_flow.activations([op.kind.lower()])))
        flow = Flow(steps, inputs if len(scope) == 1 else ())
        of_all = model_outline.by_flow(flow)
        for weight, layer in weights.items():
            yield weight, [*of_all, model_outline.by_own_flow(flow, holders[layer])] if layer in holders else of_all
