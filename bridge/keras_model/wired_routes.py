"""The routes of a Keras model's inputs and outputs through its steps, from its configuration."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping
from itertools import chain, repeat

from bridge.core import limits
from bridge.keras_model import (
    custom_options,
    feature_order,
    inbound_nodes,
    layer_kinds,
    model_numbers,
    step_routes,
    wired_slices,
)
from bridge.keras_model.inbound_nodes import Reference
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.model_numbers import Number, Standing
from bridge.keras_model.step_routes import Routes

_WITH_STATE = re.compile("Normalization|Rescaling|(String|Integer)Lookup|TextVectorization|Discretization|Hashing")
_COMPARES = re.compile("eq|ne|(not_)?equal|(greater|less)(_equal)?")
Results = list[Hashable]


def numbers(model: LayerConfig, with_weights: Container[str], given: Iterable[Number]) -> list[Number]:
    """`given` has its layers' numbers."""
    if not model.is_model:
        return []
    inputs: dict[Hashable, str] = {end.layer: end.layer for end in _ends_of(model, "input")} or {"input": "input"}
    wiring = _OpenedWiring(Routes(inputs), with_weights, given)
    outputs = wiring.results_of(model, list(inputs))
    positions = {key: str(position) for keys in (outputs, inputs) for position, key in enumerate(keys)}
    found = wiring.routes.numbers(feature_order.labels(inputs)[0], positions, outputs)
    is_counted = found and not any(layer.kind == "TimeDistributed" for layer in model.walk())
    return [*found, step_routes.ALL_COUNTED] if is_counted else found


class _OpenedWiring:
    """Goes through a configuration's layers, and those of the models among them."""

    def __init__(self, routes: Routes, with_weights: Container[str], given: Iterable[Number]) -> None:
        self.routes = routes
        self.with_weights = with_weights
        self.given: dict[str, dict[Number, None]] = defaultdict(dict)
        for number in given:
            self.given[number.owner][number] = None
        self.marks: dict[LayerConfig, list[str]] = {}
        self.calls = 0

    def results_of(self, model: LayerConfig, inputs: Results) -> Results:
        if not model.is_functional:
            for layer in model.layers:
                inputs = self._called(layer, inputs)
            return inputs
        starts, ends = _ends_of(model, "input"), _ends_of(model, "output")
        calls = {layer.name: list(map(_feeds, layer.calls)) for layer in model.layers}
        all_feeds = chain.from_iterable(calls.values())
        numbered = _numbered(chain(ends, *all_feeds))
        made = {(start.layer, start.call): [given] for start, given in zip(starts, inputs, strict=False)}
        pending: list[tuple[LayerConfig, int, list[Reference]]] = []
        for layer in model.layers:
            listed, numbers = calls[layer.name], numbered[layer.name]
            self.routes.are_known &= len(listed) in (0, len(numbers))
            pending += zip(repeat(layer), numbers, listed)
        for _ in range(limits.NESTING):  # a shared layer is listed at its first call
            waiting = []
            for layer, call, feeds in pending:
                if all(feed[:2] in made for feed in feeds):
                    made[layer.name, call] = self._called(layer, _among(made, feeds))
                else:
                    waiting.append((layer, call, feeds))
            pending = waiting
        self.routes.are_known &= not pending and len(starts) == len(inputs) and all(end[:2] in made for end in ends)
        return _among(made, ends) if self.routes.are_known else [None]

    def _called(self, layer: LayerConfig, operands: Results) -> Results:
        self.calls += 1
        self.routes.are_known &= self.calls < limits.TENSORS // 10  # shared models that share others multiply
        if layer.kind == "InputLayer" or not self.routes.are_known:
            return operands
        if layer.is_plain_model:
            return self.results_of(layer, operands)
        result = object()
        if layer.kind == "Normalization":
            self.routes.count(layer.name, [step_routes.NORMALIZES])
        elif layer_kinds.has_code(layer):
            self.routes.count(layer.name, [step_routes.call_of(layer.name)])
        if layer.name in self.with_weights and not _WITH_STATE.fullmatch(layer.kind):
            self.routes.add_weights(result, operands, layer.name)
        elif not _COMPARES.fullmatch(layer.function) or self.routes.are_from_weights(operands):
            marks = self._marks(layer) if len(operands) == 1 or layer.function else []
            self.routes.add(result, operands, tuple((result, mark) for mark in marks))
        return [result]

    def _marks(self, layer: LayerConfig) -> list[str]:
        if layer not in self.marks:
            is_idle = custom_options.is_idle_at_inference(layer.kind)
            is_named = _WITH_STATE.fullmatch(layer.kind) or (layer_kinds.has_code(layer) and not is_idle)
            curve = layer.function if layer.function in step_routes.CURVES else ""
            name = model_numbers.scope_of(layer.name) if is_named else curve
            own = (
                wired_slices.numbers(layer, "", Standing.GIVEN)
                if layer.kind in wired_slices.KINDS
                else self.given[layer.name]
            )
            self.marks[layer] = [*filter(None, [name]), *step_routes.marks_of(own)]
            self.routes.count(layer.name, self.marks[layer])
        return self.marks[layer]


def _ends_of(model: LayerConfig, which: str) -> list[Reference]:
    return inbound_nodes.references(model.options.get(f"{which}_layers"))


def _feeds(call: object) -> list[Reference]:
    arguments = inbound_nodes.arguments(call)
    data = {name: value for name, value in arguments.keywords.items() if "mask" not in name}
    return [*arguments.inputs, *inbound_nodes.references(data)]


def _numbered(ends: Iterable[Reference]) -> Mapping[str, list[int]]:
    """The calls of each layer that are used. Keras's versions count them from other starts."""
    found = defaultdict(list)
    for layer, call in sorted({end[:2] for end in ends}):
        found[layer].append(call)
    return found


def _among(made: Mapping[tuple[str, int], Results], ends: Iterable[Reference]) -> Results:
    """Only a model's outputs are told apart."""
    known = ((end.output, made[end.layer, end.call] or [None]) for end in ends)
    return [results[output] if 0 <= output < len(results) else results[0] for output, results in known]
