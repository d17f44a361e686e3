"""The variables and mutable tables that a trace reads, and the values of those that a root does not hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from bridge.core.sources import InMemory, Source, objects
from bridge.formats.tensorflow.flat_graph import FlatGraph
from bridge.formats.tensorflow.graph_needs import FunctionNeeds
from bridge.keras_model import untracked_variables
from bridge.keras_model.model_numbers import Number
from bridge.tf import _private, _variables
from bridge.tf._trackables import PresentedRoot


def reader(root: PresentedRoot) -> Callable[[Any], Source | None]:
    tracked = {id(part) for variable in root.variables.values() for part in _private.parts_of(variable)}
    tracked |= set(map(id, root.objects))

    def read(given: Any) -> Source | None:
        if untracked_variables.is_a_table(given):
            return None if id(given) in tracked else _contents(given)
        variable = _variables.as_variable(given)
        is_untracked = variable is not None and tracked.isdisjoint(map(id, _private.parts_of(variable)))
        return _variables.source_of(variable) if is_untracked else None

    return read


def _contents(table: Any) -> Source:
    keys, values = (part.numpy() for part in table.export())
    rows = sorted(map(repr, zip(keys.tolist(), values.tolist(), strict=True)))
    return InMemory(objects([row.encode() for row in rows], (len(rows),)))


def variables_used(trace: Any, graph: FlatGraph) -> tuple[Number, ...]:
    """Those that its outputs depend on, in the order in which they need them."""
    (body,) = graph.entries
    needed = [op.name for op in (*FunctionNeeds(body).variables, *body.needed())]
    by_handle = {id(part.handle): variable for variable in trace.variables for part in _private.parts_of(variable)}
    captures = zip(trace.captured_inputs, trace.inputs[len(trace.inputs) - len(trace.captured_inputs) :], strict=True)
    by_name = {placeholder.op.name: by_handle.get(id(captured)) for captured, placeholder in captures}
    used = map(by_name.get, dict.fromkeys(needed))
    return tuple(untracked_variables.references(variable for variable in used if variable is not None))
