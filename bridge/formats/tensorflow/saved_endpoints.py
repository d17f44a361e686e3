"""What an export's endpoints need each weight for, as its identity has that."""

from __future__ import annotations

from collections import defaultdict

from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow.flat_graph import GraphOp
from bridge.formats.tensorflow.graph_needs import FunctionNeeds
from bridge.formats.tensorflow.graph_state import ServedGraph
from bridge.keras_model import call_order, model_outline
from bridge.keras_model.model_config import unnumbered


def mark(served: ServedGraph) -> None:
    def kind_of(op: GraphOp) -> object:
        weight = served.variable(op)
        name = weight.identity.variable if weight and weight.identity else ""
        return weight and (weight.shape, [unnumbered(part) for part in name.split("/")[-3:]])

    entries = dict(sorted(served.graph.named_entries.items()))
    if len(entries) > 1:
        entries.pop("serving_default", None)  # which is whichever was added first
    needed: dict[str, list[TensorRecord]] = {}
    endpoints: dict[TensorRecord, list[str]] = defaultdict(list)
    for name, entry in entries.items():
        needs = FunctionNeeds(entry.as_written())
        needed[name] = list(filter(None, map(served.variable, needs.variables)))
        for weight in needed[name]:
            endpoints[weight].append(name)
        for op, digest in needs.undecided(kind_of).items():
            _add_view(served.variable(op), model_outline.by_program([digest]))
    if len(entries) > 1:
        for weight, names in endpoints.items():
            _add_view(weight, model_outline.by_endpoints(names))
    if needed:
        call_order.record_needed(needed[max(needed, key=lambda name: len(needed[name]))])


def _add_view(weight: TensorRecord | None, view: str) -> None:
    if weight is not None and weight.identity is not None:
        weight.identity = model_outline.with_views(weight.identity, [view])
